//! A small text file with a fixed name, such as a model card, which its user may go on to edit.

use std::fs;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use super::{Keeping, OutputFile, OutputKind, Outputs, Staging};
use crate::error::Result;

const UNEDITED: OutputKind =
    OutputKind { name: "as requant wrote it", is_text: true, recognizes: is_unedited };

/// No generated file is larger, so a larger one is not read.
const LONGEST: u64 = 16 << 20;

/// The path of a generated text. Its last line is a comment with a checksum of the rest, so that it
/// replaces only a file that requant wrote and nobody has changed.
#[derive(Clone, Debug)]
pub struct GeneratedFile(PathBuf);

impl GeneratedFile {
    /// Checks the path now, so that a refusal comes before the work.
    pub fn new(path: impl Into<PathBuf>) -> Result<Self> {
        let file = Self(path.into());
        outputs(&[file.holding(String::new())]).check().map(|()| file)
    }

    /// Where it goes.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Writes these lines, completely or not at all. The comment has the syntax of XML in a `.md`
    /// or `.svg` file, and starts with `#` in any other.
    pub fn write(&self, lines: &[String]) -> Result<()> {
        let body = lines.join("\n") + "\n";
        let is_markup = self.0.extension().is_some_and(|end| end == "md" || end == "svg");
        let seal = seal_of(&body);
        let comment = if is_markup { format!("<!-- {seal} -->") } else { format!("# {seal}") };
        let file = self.holding(format!("{body}{comment}\n"));
        Staging::new(outputs(&[file]), Keeping::Nothing, &[])?.commit()
    }

    /// The lines that were written. None if there is no file, or if it has been changed.
    pub fn read(&self) -> Option<String> {
        unedited_body(&self.0)
    }

    fn holding(&self, text: String) -> OutputFile {
        OutputFile::holding(&self.0, text.into()).of_kind(UNEDITED)
    }
}

fn outputs(files: &[OutputFile]) -> Outputs<'_> {
    Outputs { files, folders: &[], inputs: &[] }
}

fn seal_of(body: &str) -> String {
    format!("written by requant: {:016x}", xxh3_64(body.as_bytes()))
}

fn is_unedited(path: &Path) -> bool {
    unedited_body(path).is_some()
}

fn unedited_body(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|file| file.is_file() && file.len() <= LONGEST)?;
    // Git may have checked it out with Windows' line ends.
    let text = fs::read_to_string(path).ok()?.replace("\r\n", "\n");
    let (body, comment) = text.split_at(text.trim_end().rfind('\n')? + 1);
    let seal = comment.trim_matches(['<', '!', '-', '>', '#', ' ', '\n']);
    (seal == seal_of(body)).then(|| body.into())
}
