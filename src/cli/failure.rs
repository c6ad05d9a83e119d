//! The ways in which a command fails.

use std::io;
use std::path::PathBuf;

use requant::{Error, ErrorKind};
use serde::Serialize;

use super::hub_names::as_typed;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Job(#[from] Error),
    #[error("{}", first_paragraph(.0))]
    Arguments(clap::Error),
    #[error("INPUT and TYPE are missing")]
    NoArguments,
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "{} is not from an earlier release, or has been changed since; move it away, or choose another folder",
        .0.display()
    )]
    Occupied(PathBuf),
    #[error("cannot write to standard output: {0}")]
    Report(io::Error),
    #[error("interrupted")]
    Signal,
    #[error("the GPU's results differ from the CPU's; please report this, with the output above")]
    Disagreement,
    #[error(
        "{} is already the output of {}; rename one of the two models",
        output.display(),
        first.display()
    )]
    SameName { output: PathBuf, first: PathBuf },
    #[error("{failed} of {total} models failed")]
    Batch { failed: usize, total: usize },
}

/// A failure in JSON.
#[derive(Serialize)]
pub struct Description {
    kind: ErrorKind,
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

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Job(error) => error.kind(),
            Self::Arguments(_) | Self::NoArguments => ErrorKind::Usage,
            Self::Report(_) | Self::SameName { .. } | Self::File { .. } | Self::Occupied(_) => {
                ErrorKind::Write
            }
            Self::Batch { .. } => ErrorKind::Input,
            Self::Disagreement => ErrorKind::Gpu,
            Self::Signal => ErrorKind::Interrupted,
        }
    }

    pub fn describe(&self) -> Description {
        let (path, tensor) = match self {
            Self::Job(error) => (error.path(), error.tensor()),
            Self::SameName { output: path, .. }
            | Self::File { path, .. }
            | Self::Occupied(path) => (Some(&**path), None),
            _ => (None, None),
        };
        Description {
            kind: self.kind(),
            message: as_typed(&self.to_string()),
            path: path.map(|path| as_typed(&path.display().to_string())),
            tensor: tensor.map(Into::into),
        }
    }
}
