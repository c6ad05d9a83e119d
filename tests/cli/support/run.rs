//! A finished process, and assertions that show what it printed when they fail.

use std::fmt;
use std::process::{Command, ExitStatus, Output};

pub const REQUANT: &str = env!("CARGO_BIN_EXE_requant");

pub const FAILED_JOB: i32 = 1;
pub const WRONG_USAGE: i32 = 2;

pub struct Run {
    command: String,
    status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Runs the command to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self::finished(command, output)
    }

    pub fn finished(command: &Command, output: Output) -> Self {
        Self {
            command: format!("{command:?}"),
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    pub fn code(&self) -> Option<i32> {
        self.status.code()
    }

    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn exits_with(&self, code: i32) -> &Self {
        assert_eq!(self.code(), Some(code), "{self}");
        // A worker thread can panic without changing the exit code.
        assert!(!self.stderr.contains("panicked"), "{self}");
        self
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        assert!(self.stderr.contains(words), "expected {words:?} on stderr of {self}");
        self
    }

    /// Standard output, which must be one JSON document and nothing else.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self}"))
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "{command}\n{status}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

/// The items of a JSON array.
#[track_caller]
pub fn items(array: &serde_json::Value) -> &[serde_json::Value] {
    array.as_array().unwrap_or_else(|| panic!("{array} is not an array"))
}
