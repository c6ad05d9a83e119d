//! A folder that a test owns, and commands that run in it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::run::{REQUANT, Run};

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        // The system's folder may be held in memory, where reading a sparse file fills its holes.
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        let bytes = fs::read(self.path(name));
        bytes.unwrap_or_else(|error| panic!("{name}: {error}; there is {:?}", self.names()))
    }

    /// The names in the folder, hidden ones included.
    pub fn names(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// A command that runs in this folder. `arguments` is split at white space.
    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    pub fn requant(&self, arguments: &str) -> Run {
        Run::of(&mut self.command(REQUANT, arguments))
    }

    /// For tests that are not about backends, and so need not wait for a graphics driver.
    pub fn requant_on_cpu(&self, arguments: &str) -> Run {
        self.requant(&format!("{arguments} --backend cpu"))
    }

    /// Puts an earlier file at `output`, and checks that `job` neither harms it nor leaves another.
    #[track_caller]
    pub fn leaves_no_trace(&self, output: &str, job: impl FnOnce() -> Run) -> Run {
        const EARLIER: &[u8] = b"an earlier output";
        self.write(output, EARLIER);
        let names = self.names();
        let run = job();
        assert_eq!(self.names(), names, "the folder changed after {run}");
        assert!(self.read(output) == EARLIER, "{output} changed after {run}");
        run
    }
}

/// NTFS gives disk space to a file's holes unless it is marked as sparse, and one fixture has 16 GiB
/// of them.
pub fn allow_holes(file: &Path) {
    if cfg!(windows) {
        // A failure costs only space, and some file systems have no such mark.
        let _ = Command::new("fsutil").args(["sparse", "setflag"]).arg(file).output();
    }
}
