//! The steps of a plan, by layer. They are done a layer at a time, so that the statistics of a whole
//! model are never held at once.

use std::collections::BTreeMap;

use super::calibration::Calibration;
use super::input::Demand;
use super::step::Step;
use crate::backend::effort::Effort;
use crate::io::hash_of;
use crate::progress::Stage;
use crate::runtime::{EXPERTS_AT_ONCE, Text};

pub struct Schedule {
    calibration: Option<Calibration>,
    pub(super) effort: Effort,
    layers: Vec<Vec<Scheduled>>,
    /// Where the files of each output that has steps begin, among those of the plan.
    outputs: Vec<usize>,
}

/// For each output that has steps, the index of its first file among the plan's files.
pub struct Scheduled {
    pub step: Step,
    /// The index of the output's first file among the plan's files. The step numbers its files from
    /// there.
    pub first_file: usize,
}

/// The steps of one layer, of all outputs or of one.
pub struct LayerSteps<'a> {
    pub index: usize,
    /// The number of layers, up to the last one that has steps.
    pub count: usize,
    pub steps: Vec<&'a Scheduled>,
}

/// Steps whose statistics are in memory together.
pub struct Turn<'a> {
    /// These steps need the Hessians of [`EXPERTS_AT_ONCE`] experts, starting with this one. None
    /// for the steps that need no expert's Hessian.
    pub first_expert: Option<usize>,
    pub steps: Vec<&'a Scheduled>,
}

impl Schedule {
    pub fn new(calibration: Option<Calibration>, effort: Effort) -> Self {
        Self { calibration, effort, layers: Vec::new(), outputs: Vec::new() }
    }

    pub fn calibration(&self) -> Option<&Calibration> {
        self.calibration.as_ref()
    }

    pub fn text(&self) -> Option<&Text> {
        self.calibration()?.text()
    }

    /// Adds the `steps` of one output.
    pub fn add(&mut self, steps: Vec<Step>, first_file: usize) {
        if !steps.is_empty() {
            self.outputs.push(first_file);
        }
        for (index, step) in steps.into_iter().enumerate() {
            // A step that reads no statistics belongs to no layer, so it is treated as a layer by
            // itself.
            let layer = step.demands().first().map_or(index, |demand| demand.input.id.layer);
            if self.layers.len() <= layer {
                self.layers.resize_with(layer + 1, Vec::new);
            }
            self.layers[layer].push(Scheduled { step, first_file });
        }
    }

    pub fn reads_statistics(&self) -> bool {
        self.steps().any(|step| !step.demands().is_empty())
    }

    pub fn is_all_gptq(&self) -> bool {
        self.steps().all(|step| step.for_gptq().is_some())
    }

    /// The bytes of the source that all the steps cover, which is the total for their progress.
    pub fn source_bytes(&self) -> u64 {
        self.steps().map(Step::source_bytes).sum()
    }

    /// A hash of everything that the schedule's results depend on. None if it has no steps.
    pub fn fingerprint(&self, arithmetic: &str) -> Option<u64> {
        let steps: Vec<_> = self.steps().map(Step::fingerprint).collect();
        (!steps.is_empty()).then(|| hash_of((&self.calibration, self.effort, steps, arithmetic)))
    }

    /// Groups the outputs that are calibrated in one pass over the model, each given by its first
    /// file. All share one pass, except at the best effort, where each output runs its own
    /// quantized model.
    pub(super) fn rounds(&self) -> impl Iterator<Item = &[usize]> {
        let together = if self.effort == Effort::Best { 1 } else { usize::MAX };
        self.outputs.chunks(together)
    }

    pub(super) fn layers(&self, outputs: &[usize]) -> impl Iterator<Item = LayerSteps<'_>> {
        self.layers.iter().enumerate().map(|(index, steps)| LayerSteps {
            index,
            count: self.layers.len(),
            steps: steps.iter().filter(|step| outputs.contains(&step.first_file)).collect(),
        })
    }

    pub(super) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.layers.iter().flatten().map(|scheduled| &scheduled.step)
    }
}

impl<'a> LayerSteps<'a> {
    pub fn stage(&self) -> Stage {
        Stage::Calibrating { layer: self.index + 1, layers: self.count }
    }

    /// Splits the layer's steps into batches, because the Hessians of all its experts would not fit
    /// in memory at once.
    pub fn turns(&self) -> impl Iterator<Item = Turn<'a>> {
        let mut turns = BTreeMap::<_, Vec<_>>::new();
        for &scheduled in &self.steps {
            let expert = scheduled.step.for_gptq().and_then(|deferred| deferred.input.id.member);
            let first_expert = expert.map(|expert| expert - expert % EXPERTS_AT_ONCE);
            turns.entry(first_expert).or_default().push(scheduled);
        }
        turns.into_iter().map(|(first_expert, steps)| Turn { first_expert, steps })
    }
}

pub fn demands_of<'a>(steps: &[&'a Scheduled]) -> impl Iterator<Item = Demand<'a>> {
    steps.iter().flat_map(|scheduled| scheduled.step.demands())
}

pub fn source_bytes_of(steps: &[&Scheduled]) -> u64 {
    steps.iter().map(|scheduled| scheduled.step.source_bytes()).sum()
}
