//! Which steps of a release are done, so that the same command goes on after an interruption. A step
//! that was cut off resumes by its own progress.

use std::fs;
use std::path::{Path, PathBuf};

use requant::{Error, GeneratedFile};
use xxhash_rust::xxh3::xxh3_64;

use super::files::{file_name, remove};
use crate::failure::Failure;

const NAME: &str = ".requant-release";

/// Each line is a digest: of a name that the release has taken, or of the job and the files that one
/// step has written.
pub struct Journal {
    file: GeneratedFile,
    job: String,
    lines: Vec<String>,
}

impl Journal {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let file = GeneratedFile::new(folder.join(NAME))?;
        let lines = file.read().unwrap_or_default().lines().map(Into::into).collect();
        Ok(Self { file, job: String::new(), lines })
    }

    /// Takes the names of the `outputs`. `settings` and the `inputs` are all that those depend on.
    pub fn begin(
        &mut self,
        settings: &str,
        inputs: &[PathBuf],
        outputs: &[PathBuf],
    ) -> Result<(), Error> {
        self.job = format!("{} {settings} {}", env!("CARGO_PKG_VERSION"), stamps(inputs));
        self.lines.extend(outputs.iter().map(|path| digest(&file_name(path))));
        self.file.write(&self.lines)
    }

    pub fn has_claimed(&self, path: &Path) -> bool {
        self.lines.contains(&digest(&file_name(path)))
    }

    /// Whether this job has written these files or folders, and nothing has changed them since.
    pub fn has(&self, outputs: &[PathBuf]) -> bool {
        self.lines.contains(&self.line(outputs))
    }

    pub fn add(&mut self, outputs: &[PathBuf]) -> Result<(), Error> {
        self.lines.push(self.line(outputs));
        self.file.write(&self.lines)
    }

    pub fn finish(self) -> Result<(), Failure> {
        remove(self.file.path())
    }

    fn line(&self, outputs: &[PathBuf]) -> String {
        digest(&format!("{} {}", self.job, stamps(outputs)))
    }
}

fn digest(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

/// The size and the time of each file. A folder stands for the files in it.
fn stamps(paths: &[PathBuf]) -> String {
    let mut files = Vec::new();
    for path in paths {
        match fs::read_dir(path) {
            Ok(entries) => files.extend(entries.flatten().map(|entry| entry.path())),
            Err(_) => files.push(path.clone()),
        }
    }
    files.retain(|file| !file.is_dir());
    files.sort();
    let stamp = |file: &PathBuf| {
        let metadata = file.metadata().ok();
        format!("{:?} {:?}", file.file_name(), metadata.map(|it| (it.len(), it.modified().ok())))
    };
    files.iter().map(stamp).collect()
}
