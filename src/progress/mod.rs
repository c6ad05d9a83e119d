//! How a download, a plan, a run or a comparison reports its progress, and is cancelled.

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
    /// Bytes processed so far.
    pub done: u64,
    /// Bytes in the whole run, plan or comparison.
    pub total: u64,
    /// What it is doing now.
    pub stage: Stage,
}

/// What a job is doing. `Display` gives a few words for a progress bar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Planning a size target, by trying each format on a sample of each tensor.
    TryingFormats,
    /// Planning a size target, by running the model to see what its weights' errors would cost.
    Probing,
    /// Running the calibration text through one layer. The output head counts as the last layer.
    #[non_exhaustive]
    Calibrating {
        /// The layer, counted from 1.
        layer: usize,
        /// How many layers will run.
        layers: usize,
    },
    /// Factoring the Hessians of a layer, for GPTQ.
    Factoring,
    /// Encoding and writing.
    Encoding,
    /// Measuring a model against its source.
    Comparing,
    /// Fetching a model from the Hugging Face hub.
    Downloading,
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TryingFormats => "trying formats".fmt(formatter),
            Self::Probing => "measuring sensitivity".fmt(formatter),
            Self::Calibrating { layer, layers } => {
                write!(formatter, "calibrating layer {layer} of {layers}")
            }
            Self::Factoring => "factoring Hessians".fmt(formatter),
            Self::Encoding => "encoding".fmt(formatter),
            Self::Comparing => "comparing".fmt(formatter),
            Self::Downloading => "downloading".fmt(formatter),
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

    /// Adds `bytes` and calls the callback. Fails with [`Error::Interrupted`] if that cancels.
    pub fn advance(&self, stage: Stage, bytes: u64) -> Result<()> {
        // Work is done twice if a GPU fails.
        let done = self.total.min(self.done.fetch_add(bytes, Relaxed) + bytes);
        let flow = (self.on_progress)(Progress { done, total: self.total, stage });
        flow.continue_value().ok_or(Error::Interrupted)
    }
}
