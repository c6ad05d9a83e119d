//! The threads of a run. Each one reads, encodes and writes its own chunks, so the three overlap
//! with no hand-over between threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, Scope};

use super::queue::{Piece, Queue};
use super::staged::StagedFile;
use super::{OnProgress, Outcome, Progress, Task};
use crate::chunk::{BadWeight, Chunk};
use crate::cpu::Cpu;
use crate::error::{Error, Result, catch_panic};
use crate::gpu::{self, Gpu};

/// A thread drives each slot: while one slot computes, others are being filled or written out.
pub const GPU_SLOTS: usize = 4;

pub struct Crew<'a> {
    pub cpu: Cpu,
    pub threads: usize,
    pub chunk_weights: usize,
    pub gpu: GpuRole<'a>,
}

pub enum GpuRole<'a> {
    None,
    /// Takes every chunk, and its failure is the job's.
    Alone(&'a Gpu),
    /// Takes searches beside the CPU threads, which carry on if it fails.
    Helper(&'a Gpu),
    /// A helper, if there is one, whose driver starts while the CPU threads are already at work.
    LateHelper(&'a (dyn Fn() -> Option<Result<Gpu>> + Sync)),
}

/// What the workers share.
struct Run<'a> {
    crew: &'a Crew<'a>,
    files: &'a [StagedFile],
    /// Memory sets the pace of these, so a helping GPU leaves them alone.
    plain: Queue<'a>,
    searches: Queue<'a>,
    on_progress: OnProgress<'a>,
    total_bytes: u64,
    done_bytes: AtomicU64,
    redone_blocks: AtomicU64,
    cpu_used: AtomicBool,
    gpu_used: OnceLock<String>,
    /// Why a helping GPU dropped out.
    gpu_failure: OnceLock<String>,
    /// The first error, which stops every worker.
    failure: OnceLock<Error>,
}

impl Crew<'_> {
    pub fn fill(
        &self,
        files: &[StagedFile],
        tasks: &[Task],
        on_progress: OnProgress,
    ) -> Result<Outcome> {
        let has_helper = matches!(self.gpu, GpuRole::Helper(_) | GpuRole::LateHelper(_));
        let is_shared = |task: &&Task| has_helper && task.searches();
        let run = Run {
            crew: self,
            files,
            plain: Queue::new(tasks.iter().filter(|task| !is_shared(task))),
            searches: Queue::new(tasks.iter().filter(is_shared)),
            on_progress,
            total_bytes: tasks
                .iter()
                .map(|task| task.source_range(&(0..task.rows)).len() as u64)
                .sum(),
            done_bytes: AtomicU64::new(0),
            redone_blocks: AtomicU64::new(0),
            cpu_used: AtomicBool::new(false),
            gpu_used: OnceLock::new(),
            gpu_failure: OnceLock::new(),
            failure: OnceLock::new(),
        };
        thread::scope(|scope| run.start(scope));
        run.finish()
    }
}

impl Run<'_> {
    fn start<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        if !matches!(self.crew.gpu, GpuRole::Alone(_)) {
            (0..self.crew.threads).for_each(|_| self.spawn(scope, || self.work_on_cpu()));
        }
        match self.crew.gpu {
            GpuRole::None => {}
            GpuRole::Alone(gpu) => self.drive(gpu, &self.plain),
            GpuRole::Helper(gpu) => self.drive(gpu, &self.searches),
            GpuRole::LateHelper(start) => match start() {
                Some(Ok(gpu)) => self.drive(&gpu, &self.searches),
                Some(Err(error)) => self.fail_on(self.excuse_gpu(error)),
                None => {}
            },
        }
    }

    fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        work: impl FnOnce() -> Result<()> + Send + 'scope,
    ) {
        let guarded = || self.fail_on(catch_panic(work).map_err(Error::Internal).flatten());
        let spawned = thread::Builder::new().spawn_scoped(scope, guarded).map(drop);
        self.fail_on(
            spawned.map_err(|error| Error::Internal(format!("cannot start a thread: {error}"))),
        );
    }

    fn fail_on(&self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_init(|| error);
        }
    }

    fn take<'q>(&self, queue: &Queue<'q>, weights: usize) -> Option<Piece<'q>> {
        if self.failure.get().is_some() { None } else { queue.take(weights) }
    }

    fn work_on_cpu(&self) -> Result<()> {
        let mut buffer = Vec::new();
        for queue in [&self.plain, &self.searches] {
            while let Some(piece) = self.take(queue, self.crew.chunk_weights) {
                self.process_on_cpu(&piece, &mut buffer)?;
            }
        }
        Ok(())
    }

    fn process_on_cpu(&self, piece: &Piece, buffer: &mut Vec<u8>) -> Result<()> {
        self.cpu_used.store(true, Relaxed);
        self.process(piece, buffer, |chunk, output| Ok(self.crew.cpu.encode(chunk, output)))
    }

    fn drive(&self, gpu: &Gpu, queue: &Queue) {
        thread::scope(|scope| {
            (0..GPU_SLOTS).for_each(|_| self.spawn(scope, || self.work_on_gpu(gpu, queue)))
        });
    }

    fn work_on_gpu(&self, gpu: &Gpu, queue: &Queue) -> Result<()> {
        let mut encoder = match gpu::Encoder::new(gpu, self.crew.cpu) {
            Ok(encoder) => encoder,
            Err(error) => return self.excuse_gpu(error),
        };
        let mut buffer = Vec::new();
        while let Some(piece) = self.take(queue, encoder.batch_weights()) {
            let result = self.process(&piece, &mut buffer, |chunk, output| {
                let redone = encoder.encode(chunk, output)?;
                self.gpu_used.get_or_init(|| gpu.name().into());
                Ok(redone.map(|blocks| _ = self.redone_blocks.fetch_add(blocks as u64, Relaxed)))
            });
            if let Err(error) = result {
                self.excuse_gpu(error)?;
                return self.process_on_cpu(&piece, &mut buffer);
            }
        }
        Ok(())
    }

    /// Swallows the error if it is only a helper's.
    fn excuse_gpu(&self, error: Error) -> Result<()> {
        match error {
            Error::Gpu(failure) if !matches!(self.crew.gpu, GpuRole::Alone(_)) => {
                self.gpu_failure.get_or_init(|| failure);
                Ok(())
            }
            error => Err(error),
        }
    }

    fn process(
        &self,
        Piece { task, rows }: &Piece,
        buffer: &mut Vec<u8>,
        encode: impl FnOnce(Chunk, &mut [u8]) -> Result<Result<(), BadWeight>>,
    ) -> Result<()> {
        let file = &self.files[task.destination.file];
        let offset = task.destination.offset + task.to.bytes_for(rows.start * task.columns) as u64;
        let source_range = task.source_range(rows);
        let source_bytes = source_range.len() as u64;
        task.source.visit(source_range, |bytes| {
            if task.is_copy() {
                return file.write_at(offset, bytes);
            }
            let chunk = task.chunk(bytes);
            buffer.resize(chunk.encoded_bytes(), 0);
            encode(chunk, buffer)?.map_err(|bad_weight| {
                Error::input(task.source.path(), format!("tensor '{}' {bad_weight}", task.name))
            })?;
            file.write_at(offset, buffer)
        })?;

        let done = self.done_bytes.fetch_add(source_bytes, Relaxed) + source_bytes;
        let flow = (self.on_progress)(Progress { done, total: self.total_bytes });
        flow.continue_value().ok_or(Error::Interrupted)
    }

    fn finish(self) -> Result<Outcome> {
        if let Some(error) = self.failure.into_inner() {
            return Err(error);
        }
        let device = self.gpu_used.into_inner();
        let dropped_out = |failure| format!("{failure}; the CPU did its share");
        Ok(Outcome {
            backend: match (self.cpu_used.into_inner(), &device) {
                (true, Some(_)) => "cpu+gpu",
                (false, Some(_)) => "gpu",
                (_, None) => "cpu",
            },
            device,
            redone_on_cpu: self.redone_blocks.into_inner(),
            warnings: self.gpu_failure.into_inner().map(dropped_out).into_iter().collect(),
        })
    }
}
