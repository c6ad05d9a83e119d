//! Statistics for [`Effort::Best`](crate::Effort::Best). Each group of modules is fitted to the input
//! that the quantized model, the student, gives it, and then becomes part of the student.

use std::collections::BTreeSet;

use super::source::{LayerOutcome, StatisticsSource};
use crate::backend::gpu::Gpu;
use crate::calibrate::blocks::{EncodedMatrix, is_written};
use crate::calibrate::encoder::StepEncoder;
use crate::calibrate::schedule::{LayerSteps, Scheduled, source_bytes_of};
use crate::calibrate::statistics::{FEW_TOKENS, LayerStatistics, overflow, statistics_of};
use crate::engine::Task;
use crate::error::Result;
use crate::method::{Fit, Subject};
use crate::model::{Group, InputId, Role};
use crate::progress::Stage;
use crate::runtime::{Tandem, Text};

pub struct FromStudent<'a> {
    text: &'a Text,
    tandem: Tandem<'a>,
}

impl StatisticsSource for FromStudent<'_> {
    fn quantize(&mut self, layer: &LayerSteps, encoder: &mut StepEncoder) -> Result<LayerOutcome> {
        let meter = encoder.meter;
        let stage = layer.stage();
        let groups = Group::in_layer(&self.text.model, layer.index);
        let mut unfitted = layer.steps.clone();
        let mut starved = BTreeSet::new();
        let mut statistics = LayerStatistics::new();

        for half in groups.chunk_by(|a, b| a.half == b.half) {
            for &group in half {
                for input in group.inputs() {
                    let is_its_own = |scheduled: &&Scheduled| {
                        scheduled.step.for_gptq().is_some_and(|deferred| deferred.input.id == input)
                    };
                    if !unfitted.iter().any(is_its_own) {
                        continue;
                    }
                    if let Some(expert) = input.member
                        && encoder.pool.install(|| self.tandem.tokens_of_expert(expert))?
                            < FEW_TOKENS
                    {
                        starved.insert(expert);
                        continue;
                    }
                    let steps = unfitted.extract_if(.., |scheduled| is_its_own(scheduled));
                    self.fit(group, input, &tasks_of(steps), encoder, stage)?;
                }
            }
            let on_batch = || meter.advance(stage, 0);
            let observations =
                encoder.pool.install(|| self.tandem.advance(half[0].half, &on_batch))?;
            statistics.extend(statistics_of(half, observations, self.tandem.multiplier())?);
        }

        // The tensors that got no GPTQ get the high-effort search, with an imatrix from the
        // unquantized model.
        encoder.write(&unfitted, &statistics)?;
        meter.advance(stage, source_bytes_of(&unfitted))?;
        Ok(LayerOutcome { starved_experts: starved.len() })
    }
}

impl<'a> FromStudent<'a> {
    pub fn new(text: &'a Text, gpu: Option<&Gpu>) -> Result<Self> {
        Ok(Self { text, tandem: Tandem::new(&text.model, &text.tokens, gpu)? })
    }

    /// Fits and writes the `tasks` that have this `input`, and puts the quantized weights into the
    /// student.
    fn fit(
        &mut self,
        group: Group,
        input: InputId,
        tasks: &[Task],
        encoder: &mut StepEncoder,
        stage: Stage,
    ) -> Result<()> {
        let member = input.member.unwrap_or(0);
        let mut modules: Vec<_> =
            group.modules.iter().map(|module| module.matrix(member)).collect();
        // A checkpoint's tensor may not equal one module: it may order the rows differently, or
        // hold several modules or part of one. In that case the student's modules are encoded
        // separately from the output's tensors.
        let is_module = |task: &&Task| modules.iter().any(|module| module.weights == task.matrix);
        let rearranged = tasks.iter().find(|task| !is_module(task));
        let is_resumed = tasks.iter().all(|task| is_written(encoder.sink, task));
        let fit = if is_resumed && rearranged.is_none() {
            None
        } else {
            Some(self.solve(group, input, tasks, encoder, stage)?)
        };

        for task in tasks {
            let encoded = match &fit {
                Some(fit) if !is_resumed => EncodedMatrix::fitted(subject_of(task), fit, encoder)?,
                _ => EncodedMatrix::read_back(encoder.sink, task)?,
            };
            encoded.write(encoder.sink, task)?;
            let weights = encoded.into_matrix(&task.matrix);
            for module in modules.extract_if(.., |module| module.weights == task.matrix) {
                self.tandem.replace(&module, weights.clone());
            }
            encoder.meter.advance(stage, task.matrix.bytes() as u64)?;
        }
        if let (Some(task), Some(fit)) = (rearranged, &fit) {
            for module in &modules {
                let subject = Subject { matrix: &module.weights, ..subject_of(task) };
                let encoded = EncodedMatrix::fitted(subject, fit, encoder)?;
                self.tandem.replace(module, encoded.into_matrix(&module.weights));
            }
        }
        Ok(())
    }

    fn solve(
        &mut self,
        group: Group,
        input: InputId,
        tasks: &[Task],
        encoder: &StepEncoder,
        stage: Stage,
    ) -> Result<Fit> {
        let meter = encoder.meter;
        let subjects: Vec<_> = tasks.iter().map(subject_of).collect();
        // A tied LM head is also the embedding, so its values must not be shifted to make up for
        // earlier errors.
        let may_blend = group.role() != Role::Embedding;
        encoder.pool.install(|| {
            let drift = self.tandem.drift(group, input, &|| meter.advance(stage, 0))?;
            meter.advance(Stage::Factoring, 0)?;
            Fit::new(drift, &subjects, may_blend, self.tandem.multiplier())?
                .ok_or_else(|| overflow(group.first()))
        })
    }
}

/// Returns the steps' tasks sorted by name, so that the fit does not depend on the order of tensors
/// in a file.
fn tasks_of<'a>(steps: impl Iterator<Item = &'a Scheduled>) -> Vec<Task> {
    let mut tasks = Vec::new();
    for Scheduled { step, first_file } in steps {
        if let Some(deferred) = step.for_gptq() {
            let mut task = deferred.task.clone();
            task.shift_files(*first_file);
            tasks.push(task);
        }
    }
    tasks.sort_by(|a, b| a.name.cmp(&b.name));
    tasks
}

fn subject_of(task: &Task) -> Subject<'_> {
    Subject { name: &task.name, matrix: &task.matrix, to: task.encodings[0].to }
}
