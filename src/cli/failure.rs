//! How a command fails: a line on standard error, an exit status, and with `--json` a document.

use std::io;
use std::path::PathBuf;

use requant::Error;
use serde::Serialize;
use serde_json::json;

use super::terminal::{note, print_json};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Job(#[from] Error),
    #[error("{}", first_paragraph(.0))]
    Arguments(clap::Error),
    #[error("cannot write to standard output: {0}")]
    Report(io::Error),
    #[error("cannot start a thread: {0}; pass fewer --threads")]
    NoThread(rayon::ThreadPoolBuildError),
    #[error("interrupted")]
    Signal,
    #[error("the GPU's bytes differ from the CPU's; please report this with `requant devices`")]
    Disagreement,
    #[error("{} is already the output of {}; rename one of the two models", output.display(), first.display())]
    SameName { output: PathBuf, first: PathBuf },
    #[error("{failed} of {total} models failed")]
    Batch { failed: usize, total: usize },
}

/// A failure in JSON.
#[derive(Serialize)]
pub struct Description {
    kind: &'static str,
    pub message: String,
    path: Option<String>,
    tensor: Option<String>,
}

/// What clap says is wrong, in one line and without its tips and usage.
fn first_paragraph(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}

impl Failure {
    pub fn usage(problem: impl Into<String>) -> Self {
        Self::Job(Error::Usage(problem.into()))
    }

    pub fn describe(&self) -> Description {
        let kind = match self {
            Self::Job(Error::Usage(_)) | Self::Arguments(_) => "usage",
            Self::Job(Error::Read { .. }) => "read",
            Self::Job(Error::Write { .. }) | Self::Report(_) | Self::SameName { .. } => "write",
            Self::Job(Error::Input { .. }) | Self::Batch { .. } => "input",
            Self::Job(Error::Resources { .. }) | Self::NoThread(_) => "resources",
            Self::Job(Error::Gpu(_)) | Self::Disagreement => "gpu",
            Self::Job(Error::Interrupted) | Self::Signal => "interrupted",
            Self::Job(_) => "internal",
        };
        let (path, tensor) = match self {
            Self::Job(error) => (error.path(), error.tensor()),
            Self::SameName { output, .. } => (Some(&**output), None),
            _ => (None, None),
        };
        Description {
            kind,
            message: self.to_string(),
            path: path.map(|path| path.display().to_string()),
            tensor: tensor.map(Into::into),
        }
    }

    /// Tells the user, and returns the exit status.
    pub fn report(&self, as_json: bool) -> i32 {
        match self {
            Self::Arguments(error) => _ = error.print(),
            _ => note(format_args!("requant: {self}")),
        }
        if as_json {
            // If that fails too, the line above has said enough.
            let _ = print_json(&json!({ "error": self.describe() }));
        }
        match self {
            Self::Job(Error::Usage(_)) | Self::Arguments(_) => 2,
            // What a shell reports for a program that Ctrl-C killed.
            Self::Job(Error::Interrupted) | Self::Signal => 130,
            _ => 1,
        }
    }
}
