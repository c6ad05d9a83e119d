//! Why a job did not finish.

mod panics;
pub mod terms;

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;

pub use panics::{catch_panic, lock};
use terms::{BACKEND, THREADS};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Every error displays as one sentence. It may quote names from a model file as they are, so
/// escape it for wherever it is shown.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request makes no sense whatever the files hold, such as a misspelt type.
    #[error("{0}")]
    Usage(String),

    /// The operating system would not read a file, or a download failed.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read {
        /// The file, or `hf:` and the repository.
        path: PathBuf,
        /// What the operating system or the server said.
        cause: io::Error,
    },

    /// An output could not be written. What was at its path before is still there.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// The output.
        path: PathBuf,
        /// What the operating system said, or why the path will not do.
        cause: io::Error,
    },

    /// A file is damaged, or is not something that this job can use.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Input {
        /// The file.
        path: PathBuf,
        /// What is wrong with it, and the way out if there is one.
        problem: String,
        /// The tensor that the problem lies with, if it lies with one.
        tensor: Option<String>,
    },

    /// The machine lacks the memory or the threads that the job needs.
    #[error("{problem}")]
    #[non_exhaustive]
    Resources {
        /// What is lacking, and how to do with less.
        problem: String,
        /// The tensor that needs the most, if one does.
        tensor: Option<String>,
    },

    /// There is no usable GPU, or it failed during the job.
    #[error("{0}; {BACKEND} cpu needs no GPU")]
    Gpu(String),

    /// The progress callback asked to stop.
    #[error("interrupted; no output was replaced")]
    Interrupted,

    /// A bug in requant stopped a worker.
    #[error("internal error: {0}")]
    Internal(String),
}

/// What a program can branch on. It serializes as the `kind` of the command line's JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ErrorKind {
    /// See [`Error::Usage`].
    Usage,
    /// See [`Error::Read`].
    Read,
    /// See [`Error::Write`].
    Write,
    /// See [`Error::Input`].
    Input,
    /// See [`Error::Resources`].
    Resources,
    /// See [`Error::Gpu`].
    Gpu,
    /// See [`Error::Interrupted`].
    Interrupted,
    /// See [`Error::Internal`].
    Internal,
}

impl Error {
    /// Its variant, as a value that can be copied, compared and stored.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Usage(_) => ErrorKind::Usage,
            Self::Read { .. } => ErrorKind::Read,
            Self::Write { .. } => ErrorKind::Write,
            Self::Input { .. } => ErrorKind::Input,
            Self::Resources { .. } => ErrorKind::Resources,
            Self::Gpu(_) => ErrorKind::Gpu,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::Internal(_) => ErrorKind::Internal,
        }
    }

    /// The file that is at fault, if one is.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Read { path, .. } | Self::Write { path, .. } | Self::Input { path, .. } => {
                Some(path)
            }
            _ => None,
        }
    }

    /// The name of the tensor that is at fault, if one is.
    pub fn tensor(&self) -> Option<&str> {
        match self {
            Self::Input { tensor, .. } | Self::Resources { tensor, .. } => tensor.as_deref(),
            _ => None,
        }
    }

    pub(crate) fn input(path: &Path, problem: impl ToString) -> Self {
        Self::Input { path: path.into(), problem: problem.to_string(), tensor: None }
    }

    /// Lays an input's problem at this tensor.
    pub(crate) fn in_tensor(mut self, name: &str) -> Self {
        if let Self::Input { tensor, .. } = &mut self {
            *tensor = Some(name.into());
        }
        self
    }

    pub(crate) fn no_thread(cause: impl std::fmt::Display) -> Self {
        let problem = format!("cannot start a thread: {cause}; pass fewer {THREADS}");
        Self::Resources { problem, tensor: None }
    }

    pub(crate) fn read(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Read { path: path.into(), cause }
    }

    pub(crate) fn write(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Write { path: path.into(), cause }
    }

    /// Says that `name` is none of the `known` types, and which of them it resembles.
    pub(crate) fn unknown_type(name: &str, known: impl Iterator<Item = String>) -> Self {
        let mut known: Vec<_> = known.collect();
        known.sort_by_cached_key(|other| (Likeness::of(name, other), other.clone()));
        known.dedup();
        let is_respelt = |other: &String| Likeness::of(name, other) == Likeness::Same;
        let advice = match known.first().filter(|first| is_respelt(first)) {
            Some(meant) => format!("did you mean {meant}?"),
            None => format!("the nearest are {}", known[..known.len().min(3)].join(", ")),
        };
        Self::Usage(format!("there is no type '{name}'; {advice}"))
    }
}

/// How a known name resembles what a user typed, punctuation and letter case aside. Nearer is less.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Likeness {
    Same,
    /// What was typed is a part of it, as GPTQ is of W4A16_GPTQ.
    Contains,
    Edits(usize),
}

impl Likeness {
    pub fn of(typed: &str, known: &str) -> Self {
        let bare = |name: &str| name.replace(|it: char| !it.is_alphanumeric(), "").to_uppercase();
        let typed = bare(typed);
        let known = bare(known);
        match strsim::osa_distance(&typed, &known) {
            0 => Self::Same,
            _ if typed.len() > 2 && known.contains(&typed) => Self::Contains,
            edits => Self::Edits(edits),
        }
    }
}

/// Names a few of many things: "a, b, c and 4 more".
pub(crate) fn some_of(names: &[String]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}
