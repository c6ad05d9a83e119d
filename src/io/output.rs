//! What a job will write, and the checks on what it may overwrite.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use same_file::is_same_file;

use super::names::hidden_sibling;
use super::{folder, target};
use crate::error::{Error, Result};

/// A file whose size and layout are known. Bytes that no literal or task fills are zero.
pub struct OutputFile {
    pub path: PathBuf,
    pub len: u64,
    /// Bytes known at planning time, such as headers, each with its offset.
    pub literals: Vec<(u64, Vec<u8>)>,
    /// Limits the mode to 0640.
    #[cfg_attr(not(unix), expect(dead_code, reason = "only Unix has modes"))]
    pub is_private: bool,
    /// None for a model.
    pub kind: Option<OutputKind>,
    /// A fingerprint of the model that it is made from, which the manifest of its folder keeps.
    pub source: Option<u64>,
}

/// An output, such as an imatrix, that may overwrite only a file of the same kind. If a user
/// forgets its name on a command line, the next argument, often a model, is taken for it.
#[derive(Clone, Copy)]
pub struct OutputKind {
    /// For messages, with its article: "an HTML page".
    pub name: &'static str,
    pub is_text: bool,
    pub recognizes: fn(&Path) -> bool,
}

#[derive(Clone, Copy)]
pub struct Outputs<'a> {
    /// A file that refers to others comes after them.
    pub files: &'a [OutputFile],
    /// Each will hold exactly those `files` whose paths start with it.
    pub folders: &'a [PathBuf],
    /// Files and folders that no output may replace.
    pub inputs: &'a [PathBuf],
}

impl OutputFile {
    pub fn new(path: impl Into<PathBuf>, len: u64, header: Vec<u8>) -> Self {
        Self {
            path: path.into(),
            len,
            literals: vec![(0, header)],
            is_private: false,
            kind: None,
            source: None,
        }
    }

    pub fn holding(path: impl Into<PathBuf>, bytes: Vec<u8>) -> Self {
        Self::new(path, bytes.len() as u64, bytes)
    }

    pub fn of_kind(self, kind: OutputKind) -> Self {
        Self { kind: Some(kind), ..self }
    }
}

impl Outputs<'_> {
    /// Refuses outputs that would destroy an input, each other, or anything else of value.
    pub fn check(&self) -> Result<()> {
        let is_loose =
            |file: &&OutputFile| !self.folders.iter().any(|folder| file.path.starts_with(folder));
        let files = self.files.iter().filter(is_loose).map(|it| (&it.path, self.check_file(it)));
        let folders = self.folders.iter().map(|path| (path, self.check_folder(path)));
        let mut writers = HashMap::new();
        for (named, resolved) in folders.chain(files) {
            if let Some(other) = writers.insert(resolved.map_err(Error::write(named))?, named) {
                let problem = format!("it is also the output {}; choose another", other.display());
                return Err(Error::write(named)(io::Error::other(problem)));
            }
        }
        Ok(())
    }

    fn check_file(&self, OutputFile { path, kind, .. }: &OutputFile) -> io::Result<PathBuf> {
        self.check_is_no_input(path)?;
        if target::is_stream(path) {
            return Ok(target::stream_name(path));
        }
        let path = target::resolve(path)?;
        let siblings = ["partial", "previous", "resume"].map(|it| hidden_sibling(&path, it));
        siblings.iter().try_for_each(|sibling| self.check_is_no_input(sibling))?;
        if siblings.iter().chain([&path]).any(|it| it.exists() && !it.is_file()) {
            return Err(io::Error::other("it exists and is not a regular file"));
        }
        let has_content = path.metadata().is_ok_and(|file| file.len() > 0);
        match kind.filter(|kind| has_content && !(kind.recognizes)(&path)) {
            Some(OutputKind { name, .. }) => {
                Err(io::Error::other(format!("it exists and is not {name}; choose another name")))
            }
            None => Ok(path),
        }
    }

    fn check_is_no_input(&self, path: &Path) -> io::Result<()> {
        // Only regular files are compared, since opening a pipe would block.
        let is_same = |it: &&PathBuf| it.is_file() && is_same_file(it, path).unwrap_or(false);
        match path.is_file().then(|| self.inputs.iter().find(is_same)).flatten() {
            Some(input) => Err(io::Error::other(format!(
                "it is the input {}; choose another name",
                input.display()
            ))),
            None => Ok(()),
        }
    }

    fn check_folder(&self, named: &Path) -> io::Result<PathBuf> {
        let path = target::resolve(named)?;
        let [partial, previous] = ["partial", "previous"].map(|it| hidden_sibling(&path, it));
        let is_inside = |input: &&PathBuf| {
            let input = input.canonicalize().unwrap_or_default();
            [&path, &partial, &previous].iter().any(|folder| input.starts_with(folder))
        };
        if let Some(input) = self.inputs.iter().find(is_inside) {
            let problem = format!("it holds the input {}; choose another name", input.display());
            return Err(io::Error::other(problem));
        }
        folder::check_replaceable(&path, named, self.files).map(|()| path)
    }
}
