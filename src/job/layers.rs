//! The loop over the layers of a model: observe a layer's inputs, quantize it, and go on.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::schedule::Schedule;
use crate::engine::{Meter, Run, Sink, Stage, Work, cores};
use crate::error::{Error, Result};
use crate::export::{Step, layer_key};
use crate::method::{Calibration, Statistics, statistics_of};
use crate::model::Role;
use crate::runtime::{Pass, Text};

/// The steps of one layer, each with the number of files that come before its own.
type Steps = [(Step, usize)];

struct Loop<'a, 'crew> {
    schedule: &'a Schedule,
    run: &'a mut Run<'crew>,
    sink: &'a dyn Sink,
    meter: &'a Meter<'a>,
    /// For the model and the methods. The engine has threads of its own.
    pool: ThreadPool,
    /// Of the steps that are still to do.
    bytes_left: u64,
}

impl Schedule {
    pub fn run(&self, run: &mut Run, sink: &dyn Sink, meter: &Meter) -> Result<()> {
        if self.steps.is_empty() {
            return Ok(());
        }
        let (pool, bytes_left) = (thread_pool(run.threads())?, self.bytes());
        let mut layers = Loop { schedule: self, run, sink, meter, pool, bytes_left };
        match &self.calibration {
            Some(Calibration::Text(text)) => layers.over_text(text),
            _ => layers.over_records(),
        }
    }
}

/// Idle threads of a pool spin, so more of them than cores would take time from the rest.
pub fn thread_pool(threads: usize) -> Result<ThreadPool> {
    ThreadPoolBuilder::new().num_threads(threads.min(cores())).build().map_err(Error::no_thread)
}

impl Loop<'_, '_> {
    fn over_text(&mut self, text: &Text) -> Result<()> {
        let (schedule, meter, tokens) = (self.schedule, self.meter, text.tokens.ids.len());
        let members = text
            .model
            .layers
            .iter()
            .map(|it| &it[Role::AttentionOutput])
            .chain([text.model.head()]);
        let steps_of = |name| schedule.steps.get(layer_key(name)).map_or(&[][..], Vec::as_slice);
        let layers: Vec<_> = members.map(|module| steps_of(&module.name)).collect();
        if layers.iter().map(|steps| steps.len()).sum::<usize>() != schedule.all_steps().count() {
            return Err(Error::Internal(
                "a calibrated tensor is in none of the model's layers".into(),
            ));
        }
        let count = layers.iter().rposition(|steps| !steps.is_empty()).map_or(0, |last| last + 1);

        let gpu = self.run.only_gpu();
        let mut pass = self.pool.install(|| Pass::new(text, gpu, count))?;
        for (index, steps) in layers[..count].iter().enumerate() {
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
            let statistics =
                self.pool.install(|| statistics_of(pass.next(&wants_hessian, &on_batch)?))?;
            self.quantize(steps, &statistics)?;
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
            self.quantize(steps, &statistics)?;
            self.meter.advance(Stage::Encoding, bytes_of(steps))
        })
    }

    fn quantize(&mut self, steps: &Steps, statistics: &Statistics) -> Result<()> {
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
        self.bytes_left -= bytes_of(steps);
        let repeats = self.bytes_left as f64 / bytes_of(steps).max(1) as f64;
        // The progress of a layer is counted apart from its encoding.
        self.run.fill(&layer.tasks, self.sink, &|_| self.meter.advance(Stage::Encoding, 0), repeats)
    }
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
