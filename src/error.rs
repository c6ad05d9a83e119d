//! Why a job did not finish.

use std::io;
use std::path::{Path, PathBuf};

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

    /// The operating system would not read a file.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read {
        /// The file.
        path: PathBuf,
        /// What the operating system said.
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
    },

    /// There is no usable GPU, or it failed during the job.
    #[error("{0}; --backend cpu writes the same bytes")]
    Gpu(String),

    /// The progress callback asked to stop.
    #[error("interrupted; no output was replaced")]
    Interrupted,

    /// A bug in requant stopped a worker.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn input(path: &Path, problem: impl ToString) -> Self {
        Self::Input { path: path.into(), problem: problem.to_string() }
    }

    pub(crate) fn read(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Read { path: path.into(), cause }
    }

    pub(crate) fn write(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Write { path: path.into(), cause }
    }

    /// Says that `name` is none of the `known` types, and which of them it resembles.
    pub(crate) fn unknown_type(name: &str, known: impl Iterator<Item = String>) -> Self {
        let distance =
            |other: &String| strsim::osa_distance(&name.to_uppercase(), &other.to_uppercase());
        let mut known: Vec<_> = known.collect();
        known.sort_by_cached_key(|other| (distance(other), other.clone()));
        known.dedup();
        known.truncate(3);
        Self::Usage(format!("there is no type '{name}'; the nearest are {}", known.join(", ")))
    }
}

/// Runs `work`, and turns a panic into its message.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().map(|text| text.to_string());
        literal.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default()
    })
}
