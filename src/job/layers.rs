//! The loop over the layers of a model: observe a layer's inputs, quantize it, and go on.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use rayon::ThreadPool;

use super::schedule::Schedule;
use crate::backend::gpu::Gpu;
use crate::engine::{Run, Sink, Task, Work, thread_pool};
use crate::error::Result;
use crate::export::Step;
use crate::method::{Calibration, Statistics, pool_experts, statistics_of};
use crate::model::Role;
use crate::progress::{Meter, Stage};
use crate::recipe::Effort;
use crate::runtime::{EXPERTS_AT_ONCE, Observed, Pass, Text};

/// The steps of one layer, each with the number of files that come before its own.
pub type Steps = [(Step, usize)];

pub struct Loop<'a, 'crew> {
    pub schedule: &'a Schedule,
    run: &'a mut Run<'crew>,
    pub sink: &'a dyn Sink,
    pub meter: &'a Meter<'a>,
    /// For the model and the methods. The engine has threads of its own.
    pub pool: ThreadPool,
    /// Of the steps that are still to do.
    bytes_left: u64,
    /// How many experts have leaned on their layer.
    pub pooled: usize,
}

impl Schedule {
    /// Returns a warning, if it has one.
    pub fn run(
        &self,
        run: &mut Run,
        gpu: Option<&Gpu>,
        sink: &dyn Sink,
        meter: &Meter,
    ) -> Result<Option<String>> {
        if self.steps.is_empty() {
            return Ok(None);
        }
        let (pool, bytes_left) = (thread_pool(run.threads())?, self.bytes());
        let mut layers = Loop { schedule: self, run, sink, meter, pool, bytes_left, pooled: 0 };
        match &self.calibration {
            Some(Calibration::Text(text)) if self.effort == Effort::Best => {
                layers.in_sequence(text, gpu)
            }
            Some(Calibration::Text(text)) => layers.over_text(text, gpu),
            _ => layers.over_records(),
        }?;
        let pooled = layers.pooled;
        if let Some(gpu) = gpu {
            run.credit(gpu);
        }
        Ok((pooled > 0).then(|| format!("{pooled} experts saw too few tokens, and lean on the statistics of their layer; a longer or more varied text would reach more")))
    }
}

impl Loop<'_, '_> {
    fn over_text(&mut self, text: &Text, gpu: Option<&Gpu>) -> Result<()> {
        let (schedule, meter, tokens) = (self.schedule, self.meter, text.tokens.ids.len());
        let layers = schedule.by_layer(&text.model)?;
        let count = layers.len();
        let mut pass = self.pool.install(|| Pass::new(&text.model, &text.tokens, gpu))?;
        for (index, steps) in layers.iter().enumerate() {
            let with_hessian: HashSet<_> = hessians_of(steps).collect();
            let calibrating = Stage::Calibrating { layer: index + 1, layers: count };
            let share = |layers: usize| schedule.bytes() * layers as u64 / count as u64;
            let bytes = share(index + 1) - share(index);
            let on_batch = |batch: Range<usize>| {
                let [before, after] =
                    [batch.start, batch.end].map(|it| bytes * it as u64 / tokens as u64);
                let is_factoring = !with_hessian.is_empty() && batch.end == tokens;
                let stage = if is_factoring { Stage::Factoring } else { calibrating };
                meter.advance(stage, after - before)
            };
            meter.advance(calibrating, 0)?;
            let wants_hessian = |name: &str| with_hessian.contains(name);
            let mut observed =
                self.pool.install(|| pass.observe_next(&wants_hessian, &on_batch))?;
            self.pooled += pool(&mut observed);

            // The steps that need the Hessian of an expert go by its number, and the rest come first.
            let mut turns = BTreeMap::<_, Vec<_>>::new();
            for step in steps.iter() {
                let expert = hessians_of(slice::from_ref(step))
                    .find_map(|it| schedule.calibration()?.expert_of(it));
                turns.entry(expert.map(|it| it - it % EXPERTS_AT_ONCE)).or_default().push(step);
            }
            let experts = text.model.find(Role::Router).map_or(0, |it| it.weights.rows);
            for (first, steps) in turns {
                let statistics = self.pool.install(|| match first {
                    None => statistics_of(std::mem::take(&mut observed)),
                    Some(first) => {
                        let mut observed = pass.observe_experts(
                            first..experts.min(first + EXPERTS_AT_ONCE),
                            &wants_hessian,
                        )?;
                        pool(&mut observed);
                        statistics_of(observed)
                    }
                })?;
                self.quantize(&steps, &statistics)?;
            }
        }
        Ok(())
    }

    /// For statistics from a file, and for methods that need none.
    fn over_records(&mut self) -> Result<()> {
        let schedule = self.schedule;
        schedule.steps.values().try_for_each(|steps| {
            if hessians_of(steps).next().is_some() {
                self.meter.advance(Stage::Factoring, 0)?;
            }
            let statistics =
                self.pool.install(|| read_statistics(schedule.calibration(), steps))?;
            self.quantize(&Vec::from_iter(steps), &statistics)?;
            self.meter.advance(Stage::Encoding, bytes_of(steps))
        })
    }

    fn quantize(&mut self, steps: &[&(Step, usize)], statistics: &Statistics) -> Result<()> {
        let mut layer = Work::default();
        // What several outputs make of one tensor is merged, as it is for planned tasks.
        for output in steps.chunk_by(|a, b| a.1 == b.1) {
            let mut tasks = Vec::new();
            for (step, _) in output {
                tasks.extend(self.pool.install(|| (step.tasks)(statistics))?);
            }
            tasks.iter_mut().for_each(|task| task.shift_files(output[0].1));
            self.schedule.effort.apply_to(&mut tasks);
            layer.absorb(Work { tasks, ..Work::default() });
        }
        self.fill(&layer.tasks, self.sink, steps.iter().map(|(step, _)| step.bytes).sum())
    }

    /// Encodes tasks that stand for so many `bytes` of the steps.
    pub fn fill(&mut self, tasks: &[Task], sink: &dyn Sink, bytes: u64) -> Result<()> {
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
        let repeats = self.bytes_left as f64 / bytes.max(1) as f64;
        // The progress of a layer is counted apart from its encoding.
        self.run.fill(tasks, sink, &|_| self.meter.advance(Stage::Encoding, 0), repeats)
    }
}

/// Returns how many experts lacked tokens.
pub fn pool(observed: &mut [Observed]) -> usize {
    let experts = observed.iter_mut().filter(|it| it.group[0].is_experts());
    experts.map(|it| pool_experts(&mut it.members)).max().unwrap_or(0)
}

fn bytes_of(steps: &Steps) -> u64 {
    steps.iter().map(|(step, _)| step.bytes).sum()
}

/// The weights whose Hessians these steps read.
pub fn hessians_of(steps: &Steps) -> impl Iterator<Item = &str> {
    steps.iter().flat_map(|(step, _)| &step.reads).filter(|it| it.1).map(|it| it.0.as_str())
}

fn read_statistics(calibration: Option<&Calibration>, steps: &Steps) -> Result<Statistics> {
    let Some(Calibration::Recorded(recorded)) = calibration else { return Ok(Statistics::new()) };
    let mut wanted = BTreeMap::<_, bool>::new();
    for (name, needs_hessian) in steps.iter().flat_map(|(step, _)| &step.reads) {
        *wanted.entry(name).or_default() |= needs_hessian;
    }
    let read =
        |(name, hessian): (&String, _)| Ok((name.clone(), Arc::new(recorded.read(name, hessian)?)));
    wanted.into_iter().map(read).collect()
}
