//! The file for an HTML report.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Keeping, OutputFile, OutputKind, Outputs, Staging};
use crate::error::Result;

const PAGE: OutputKind = OutputKind { name: "an HTML page", is_text: true, recognizes: is_page };

/// The path for an HTML report. Like a model, the page is written completely or not at all. It
/// overwrites only an earlier HTML page or an empty file.
#[derive(Clone, Debug)]
pub struct HtmlFile(PathBuf);

impl HtmlFile {
    /// Checks the path now, so that a mistake is found before the report is computed.
    pub fn new(path: impl Into<PathBuf>) -> Result<Self> {
        let page = Self(path.into());
        outputs(&[page.holding("")]).check().map(|()| page)
    }

    /// Writes the page.
    pub fn write(&self, html: &str) -> Result<()> {
        Staging::new(outputs(&[self.holding(html)]), Keeping::Nothing, &[])?.commit()
    }

    fn holding(&self, html: &str) -> OutputFile {
        OutputFile::holding(&self.0, html.into()).of_kind(PAGE)
    }
}

fn outputs(files: &[OutputFile]) -> Outputs<'_> {
    Outputs { files, folders: &[], inputs: &[] }
}

fn is_page(path: &Path) -> bool {
    const DOCTYPE: &[u8] = b"<!doctype html";
    let mut start = [0; DOCTYPE.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.eq_ignore_ascii_case(DOCTYPE)
}
