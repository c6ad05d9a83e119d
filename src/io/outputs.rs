//! All that a job will write, and the checks on what it may overwrite.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use same_file::is_same_file;

use super::names::hidden_sibling;
use super::{OutputFile, OutputKind, folder, target};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct Outputs<'a> {
    /// A file that refers to others comes after them.
    pub files: &'a [OutputFile],
    /// Each will hold exactly those `files` whose paths start with it.
    pub folders: &'a [PathBuf],
    /// Files and folders that no output may replace.
    pub inputs: &'a [PathBuf],
}

impl Outputs<'_> {
    /// Refuses outputs that would destroy an input, each other, or anything else of value.
    pub fn check(&self) -> Result<()> {
        let is_loose =
            |file: &&OutputFile| !self.folders.iter().any(|folder| file.path.starts_with(folder));
        let files =
            self.files.iter().filter(is_loose).map(|file| (&file.path, self.check_file(file)));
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
        let siblings =
            ["partial", "previous", "resume"].map(|suffix| hidden_sibling(&path, suffix));
        siblings.iter().try_for_each(|sibling| self.check_is_no_input(sibling))?;
        if siblings.iter().chain([&path]).any(|path| path.exists() && !path.is_file()) {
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
        let is_same =
            |input: &&PathBuf| input.is_file() && is_same_file(input, path).unwrap_or(false);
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
        let [partial, previous] =
            ["partial", "previous"].map(|suffix| hidden_sibling(&path, suffix));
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
