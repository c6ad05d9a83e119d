//! How long the parts of a job that runs the model will take.

use crate::backend::effort::Effort;
use crate::backend::gpu::Gpu;
use crate::calibrate::{Cost, Rates};
use crate::error::Result;
use crate::runtime::Text;

/// A job of at least this many seconds reports its estimate at the start, and saves its progress
/// without being asked to.
const LONG_SECONDS: f64 = 60.0;

/// A job estimated at fewer seconds than this, at the default rates, is short on any hardware, so
/// the real rates are not measured.
const BRIEF_SECONDS: f64 = 2.0;

/// The work of a run, part by part.
pub struct Workload {
    /// The work for the tensors that need no calibration.
    pub immediate: Cost,
    pub layers: Vec<Cost>,
    pub judging: Cost,
}

/// The expected seconds for each part of a [`Workload`].
#[derive(Default)]
pub struct Timetable {
    pub immediate: f64,
    pub layers: Vec<f64>,
    pub judging: f64,
}

/// The expected seconds for a size target's probes, and for the calibration run after them.
pub struct ProbedJob {
    pub probes: f64,
    pub run: f64,
}

impl Workload {
    pub fn total(&self) -> Cost {
        let mut total = Cost::default();
        for part in self.layers.iter().chain([&self.immediate, &self.judging]) {
            total.add(part);
        }
        total
    }

    pub fn at(&self, rates: &Rates) -> Timetable {
        Timetable {
            immediate: rates.seconds(&self.immediate),
            layers: self.layers.iter().map(|layer| rates.seconds(layer)).collect(),
            judging: rates.seconds(&self.judging),
        }
    }
}

impl Timetable {
    pub fn total(&self) -> f64 {
        self.immediate + self.layers.iter().sum::<f64>() + self.judging
    }
}

impl ProbedJob {
    /// Estimates the times from rates measured on rayon's current threads and the `gpu`. Returns
    /// None unless the job is long.
    pub fn estimate(text: &Text, effort: Effort, gpu: Option<&Gpu>) -> Result<Option<Self>> {
        let mut probes = Cost::of_finding_errors(text);
        probes.add(&Cost::of_probes(text));
        let run = Cost::of_unplanned_run(text, effort);
        let mut total = Cost::default();
        total.add(&probes);
        total.add(&run);
        if is_brief(&total) {
            return Ok(None);
        }
        let rates = Rates::measure(&total, gpu)?;
        let job = Self { probes: rates.seconds(&probes), run: rates.seconds(&run) };
        Ok(is_long(rates.seconds(&total)).then_some(job))
    }
}

pub fn is_brief(cost: &Cost) -> bool {
    Rates::usual().seconds(cost) < BRIEF_SECONDS
}

pub fn is_long(seconds: f64) -> bool {
    seconds >= LONG_SECONDS
}
