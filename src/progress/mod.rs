//! How a download, a plan, a run or a comparison reports its progress, and is cancelled.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Mutex;

use crate::error::{Error, Result, lock};

/// Called from any thread. `Break` cancels the job.
pub type OnProgress<'a> = &'a (dyn Fn(Progress) -> ControlFlow<()> + Sync);

/// How far a job has come, in bytes of the source. If it runs the model, each part of its work counts
/// for a share of those bytes that follows its time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes processed so far.
    pub done: u64,
    /// Bytes in the whole run, plan or comparison.
    pub total: u64,
    /// What it is doing now.
    pub stage: Stage,
    /// About how many seconds all of `total` takes. Only a long job that runs the model says.
    pub expected_seconds: Option<f64>,
    /// While such a job is [probing](Stage::Probing): about how many seconds its run will take.
    pub later_seconds: Option<f64>,
}

impl Progress {
    pub(crate) fn new(stage: Stage, done: u64, total: u64) -> Self {
        Self { done, total, stage, expected_seconds: None, later_seconds: None }
    }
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
    total: u64,
    /// The sum of the weights of its parts.
    total_weight: f64,
    part: Mutex<Part>,
}

/// A stretch of a job in which progress is even.
struct Part {
    /// The weights of the parts before it.
    start: f64,
    weight: f64,
    steps: u64,
    done: u64,
}

impl<'a> Meter<'a> {
    /// For a job of one part, which has `total` steps.
    pub fn new(on_progress: OnProgress<'a>, total: u64) -> Self {
        let meter = Self::in_parts(on_progress, total, 1.0);
        meter.begin_part(1.0, total);
        meter
    }

    /// For a job that [begins](Self::begin_part) several parts, whose weights add up to `total_weight`.
    pub fn in_parts(on_progress: OnProgress<'a>, total: u64, total_weight: f64) -> Self {
        let part = Part { start: 0.0, weight: 0.0, steps: 0, done: 0 };
        Self { on_progress, total, total_weight, part: part.into() }
    }

    /// Ends the present part, and begins one that will advance by so many `steps`.
    pub fn begin_part(&self, weight: f64, steps: u64) {
        let mut part = lock(&self.part);
        *part = Part { start: part.start + part.weight, weight, steps, done: 0 };
    }

    /// Adds `steps` and calls the callback. Fails with [`Error::Interrupted`] if that cancels.
    pub fn advance(&self, stage: Stage, steps: u64) -> Result<()> {
        let mut part = lock(&self.part);
        // Work is done twice if a GPU fails.
        part.done = part.steps.min(part.done + steps);
        let weight = part.start + part.weight * part.done as f64 / part.steps.max(1) as f64;
        drop(part);
        let done = self.total.min((self.total as f64 * weight / self.total_weight).round() as u64);
        self.report(stage, done)
    }

    /// Reports that all is done, also if some part has turned out to be needless.
    pub fn finish(&self, stage: Stage) -> Result<()> {
        self.report(stage, self.total)
    }

    fn report(&self, stage: Stage, done: u64) -> Result<()> {
        let flow = (self.on_progress)(Progress::new(stage, done, self.total));
        flow.continue_value().ok_or(Error::Interrupted)
    }
}
