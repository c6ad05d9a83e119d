//! Hands the tasks of calibration to the engine.

use rayon::ThreadPool;

use super::schedule::{Schedule, Scheduled, source_bytes_of};
use super::statistics::LayerStatistics;
use crate::backend::effort::Effort;
use crate::engine::{Run, Sink, Task, Work, apply_effort, thread_pool};
use crate::error::Result;
use crate::progress::{Meter, Stage};

pub struct StepEncoder<'a, 'crew> {
    run: &'a mut Run<'crew>,
    /// Writes to the files of the plan.
    pub sink: &'a dyn Sink,
    pub meter: &'a Meter<'a>,
    /// The threads that run the model and the methods. The engine that encodes has threads of its
    /// own.
    pub pool: ThreadPool,
    effort: Effort,
    /// How many bytes of the source belong to the steps that are still to do.
    bytes_left: u64,
}

impl<'a, 'crew> StepEncoder<'a, 'crew> {
    pub fn new(
        schedule: &Schedule,
        run: &'a mut Run<'crew>,
        sink: &'a dyn Sink,
        meter: &'a Meter<'a>,
    ) -> Result<Self> {
        let pool = thread_pool(run.threads())?;
        Ok(Self {
            run,
            sink,
            meter,
            pool,
            effort: schedule.effort,
            bytes_left: schedule.source_bytes(),
        })
    }

    /// Completes the `steps` with their `statistics`, and writes them to the files.
    pub fn write(&mut self, steps: &[&Scheduled], statistics: &LayerStatistics) -> Result<()> {
        let mut work = Work::default();
        for of_output in steps.chunk_by(|a, b| a.first_file == b.first_file) {
            let mut tasks = Vec::new();
            for scheduled in of_output {
                tasks.extend(self.pool.install(|| scheduled.step.tasks(statistics))?);
            }
            for task in &mut tasks {
                task.shift_files(of_output[0].first_file);
            }
            apply_effort(self.effort, &mut tasks);
            // This merges the tasks that several outputs have for one tensor, so that the tensor is
            // read once.
            work.absorb(Work { tasks, ..Work::default() });
        }
        self.fill(&work.tasks, self.sink, source_bytes_of(steps))
    }

    /// Encodes `tasks`, which cover `source_bytes` of the source. The caller reports the progress.
    pub fn fill(&mut self, tasks: &[Task], sink: &dyn Sink, source_bytes: u64) -> Result<()> {
        self.bytes_left = self.bytes_left.saturating_sub(source_bytes);
        // The engine starts a GPU only if enough work is to come, so it is told how many more
        // batches like this one there are.
        let repeats = self.bytes_left as f64 / source_bytes.max(1) as f64;
        self.run.fill(tasks, sink, &|_| self.meter.advance(Stage::Encoding, 0), repeats)
    }
}
