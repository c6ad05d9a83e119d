//! How far a job has come.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result};

/// Called from any thread. `Break` cancels the job.
pub type OnProgress<'a> = &'a (dyn Fn(Progress) -> ControlFlow<()> + Sync);

/// How far a job has come, in bytes of the source.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes that are dealt with.
    pub done: u64,
    /// Bytes in the whole run, plan or comparison.
    pub total: u64,
    /// What it is doing now.
    pub stage: Stage,
}

/// What a job is busy with. It displays as a few words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Planning a size target, by trying each format on a sample of each tensor.
    TryingFormats,
    /// Running the calibration text through a block of the model. The head counts as the last.
    #[non_exhaustive]
    Calibrating {
        /// Counted from 1.
        block: usize,
        /// How many will run.
        blocks: usize,
    },
    /// Factoring the Hessians of a block, for error feedback.
    Factoring,
    /// Encoding and writing.
    Encoding,
    /// Measuring a model against its source.
    Comparing,
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TryingFormats => "trying formats".fmt(formatter),
            Self::Calibrating { block, blocks } => {
                write!(formatter, "calibrating block {block} of {blocks}")
            }
            Self::Factoring => "factoring Hessians".fmt(formatter),
            Self::Encoding => "encoding".fmt(formatter),
            Self::Comparing => "comparing".fmt(formatter),
        }
    }
}

/// Adds up the progress of many threads.
pub struct Meter<'a> {
    on_progress: OnProgress<'a>,
    done: AtomicU64,
    total: u64,
}

impl<'a> Meter<'a> {
    pub fn new(on_progress: OnProgress<'a>, total: u64) -> Self {
        Self { on_progress, done: AtomicU64::new(0), total }
    }

    /// Reports this much more progress, and fails if the answer is to stop.
    pub fn advance(&self, stage: Stage, bytes: u64) -> Result<()> {
        let done = self.done.fetch_add(bytes, Relaxed) + bytes;
        let flow = (self.on_progress)(Progress { done, total: self.total, stage });
        flow.continue_value().ok_or(Error::Interrupted)
    }
}
