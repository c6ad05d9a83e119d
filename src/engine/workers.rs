//! The threads of a run. Each one reads, encodes and writes its own pieces, so the three overlap
//! with no hand-over between threads.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, Scope};

use super::encode::{PieceEncoder, is_written};
use super::measure::{Peaks, is_measured};
use super::queue::{Piece, Queue};
use super::staged::StagedFile;
use super::tiles::TileReader;
use super::{OnProgress, Outcome, Progress, Task, Work};
use crate::cpu::Cpu;
use crate::error::{Error, Result, catch_panic};
use crate::format::RowScale;
use crate::gpu::{self, Gpu};
use crate::seconds::Seconds;

/// A thread drives each slot: while one slot computes, others are being filled or written out.
pub const GPU_SLOTS: usize = 4;

/// Feedback sends a GPU one block of each row at a time, so it takes many rows to fill one.
const GPU_FEEDBACK_WEIGHTS: usize = 1 << 23;

pub struct Crew<'a> {
    pub cpu: Cpu,
    pub threads: usize,
    /// What a CPU thread takes from the queue, and writes with one call.
    pub piece_weights: usize,
    /// What it hands to a kernel.
    pub chunk_weights: usize,
    pub gpu: GpuRole<'a>,
}

pub enum GpuRole<'a> {
    None,
    /// Takes every piece, and its failure is the job's.
    Alone(&'a Gpu),
    /// Takes searches beside the CPU threads, which carry on if it fails.
    Helper(&'a Gpu),
    /// A helper, if there is one, whose driver starts while the CPU threads are already at work.
    LateHelper(&'a (dyn Fn() -> Option<Result<Gpu>> + Sync)),
}

/// What the workers share.
pub struct Run<'a> {
    crew: &'a Crew<'a>,
    files: &'a [StagedFile],
    row_scales: Vec<Vec<Arc<[RowScale]>>>,
    on_progress: OnProgress<'a>,
    total_bytes: u64,
    done_bytes: AtomicU64,
    /// The planned tasks are done. Later ones have reported their progress while being measured.
    is_late: bool,
    redone_blocks: AtomicU64,
    seconds: Mutex<Seconds>,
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
        Work { tasks, later, .. }: &Work,
        on_progress: OnProgress,
    ) -> Result<Outcome> {
        let bytes_read = |task: &Task| {
            let passes = if is_measured(task) { 2 } else { 1 };
            passes * task.matrix.format.bytes_for(task.matrix.weights()) as u64
        };
        let mut run = Run {
            crew: self,
            files,
            row_scales: Vec::new(),
            on_progress,
            total_bytes: tasks
                .iter()
                .map(bytes_read)
                .chain(later.as_ref().map(|it| it.bytes()))
                .sum(),
            done_bytes: AtomicU64::new(0),
            is_late: false,
            redone_blocks: AtomicU64::new(0),
            seconds: Mutex::default(),
            cpu_used: AtomicBool::new(false),
            gpu_used: OnceLock::new(),
            gpu_failure: OnceLock::new(),
            failure: OnceLock::new(),
        };
        run.fill(tasks)?;
        if let Some(later) = later.as_ref().filter(|_| !files.iter().all(StagedFile::is_finished)) {
            run.is_late = true;
            later.run(&mut run)?;
        }
        Ok(run.finish())
    }
}

impl<'a> Run<'a> {
    pub fn fill(&mut self, tasks: &[Task]) -> Result<()> {
        let peaks = self.measure(tasks);
        // Scales from half a pass must not be written, or a resumed run would keep them.
        self.failure.take().map_or(Ok(()), Err)?;
        self.row_scales = peaks.into_scales(tasks, self.files)?;
        self.encode(tasks);
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn threads(&self) -> usize {
        self.crew.threads
    }

    /// The GPU, if it is to do all the work.
    pub fn only_gpu(&self) -> Option<&'a Gpu> {
        let GpuRole::Alone(gpu) = self.crew.gpu else { return None };
        self.gpu_used.get_or_init(|| gpu.name().into());
        Some(gpu)
    }

    /// Reports this much more progress, and fails if the answer is to stop.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        let done = self.done_bytes.fetch_add(bytes, Relaxed) + bytes;
        let flow = (self.on_progress)(Progress { done, total: self.total_bytes });
        flow.continue_value().ok_or(Error::Interrupted)
    }

    fn measure(&self, tasks: &[Task]) -> Peaks {
        let (peaks, queue) = (Peaks::new(tasks), Queue::new(tasks, is_measured));
        let work = || {
            let mut reader = TileReader::new(self.crew.cpu);
            while let Some(piece) = self.take(&queue, |_| self.crew.piece_weights) {
                peaks.add(self.crew.cpu, &mut reader, &piece, self.crew.chunk_weights)?;
                self.report(&piece)?;
            }
            Ok(())
        };
        thread::scope(|scope| self.spawn(scope, self.crew.threads, &work));
        peaks
    }

    fn encode(&self, tasks: &[Task]) {
        // Memory sets the pace of everything but searches, so a helping GPU takes only those.
        let is_alone = matches!(self.crew.gpu, GpuRole::Alone(_));
        let for_cpu = Queue::new(tasks, |task| !is_alone && task.search_count() == 0);
        let for_any = Queue::new(tasks, |task| is_alone || task.search_count() > 0);
        let on_cpu = || self.work_on_cpu([&for_cpu, &for_any]);
        let drive = |gpu: &Gpu| {
            let on_gpu = || self.work_on_gpu(gpu, &for_any);
            thread::scope(|scope| self.spawn(scope, GPU_SLOTS, &on_gpu));
        };
        thread::scope(|scope| {
            self.spawn(scope, if is_alone { 0 } else { self.crew.threads }, &on_cpu);
            match self.crew.gpu {
                GpuRole::None => {}
                GpuRole::LateHelper(_) if self.is_late => {}
                GpuRole::Alone(gpu) | GpuRole::Helper(gpu) => drive(gpu),
                GpuRole::LateHelper(start) => {
                    match catch_panic(start).unwrap_or_else(|panic| Some(Err(Error::Gpu(panic)))) {
                        Some(Ok(gpu)) => drive(&gpu),
                        Some(Err(error)) => self.fail_on(self.excuse_gpu(error)),
                        None => {}
                    }
                }
            }
        });
    }

    fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        count: usize,
        work: &'scope (dyn Fn() -> Result<()> + Sync),
    ) {
        let guarded = move || self.fail_on(catch_panic(work).map_err(Error::Internal).flatten());
        let spawned = (0..count)
            .try_for_each(|_| thread::Builder::new().spawn_scoped(scope, guarded).map(drop));
        self.fail_on(
            spawned.map_err(|error| Error::Internal(format!("cannot start a thread: {error}"))),
        );
    }

    fn fail_on(&self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_init(|| error);
        }
    }

    fn take<'q>(&self, queue: &Queue<'q>, weights: impl Fn(&Task) -> usize) -> Option<Piece<'q>> {
        let piece = if self.failure.get().is_some() { None } else { queue.take(weights) }?;
        if !piece.task.encodings.iter().all(|encoding| is_written(self.files, &piece, encoding)) {
            queue.read_ahead_of(&piece);
        }
        Some(piece)
    }

    fn report(&self, piece: &Piece) -> Result<()> {
        self.advance(if self.is_late { 0 } else { piece.source_bytes() as u64 })
    }

    fn work_on_cpu(&self, queues: [&Queue; 2]) -> Result<()> {
        let mut encoder = PieceEncoder::new(self.crew.cpu, self.files);
        for queue in queues {
            while let Some(piece) = self.take(queue, |_| self.crew.piece_weights) {
                self.encode_on_cpu(&mut encoder, &piece)?;
            }
        }
        self.count(encoder.seconds);
        Ok(())
    }

    fn count(&self, seconds: Seconds) {
        *self.seconds.lock().unwrap_or_else(PoisonError::into_inner) += seconds;
    }

    fn encode_on_cpu(&self, encoder: &mut PieceEncoder, piece: &Piece) -> Result<()> {
        let Crew { cpu, chunk_weights, .. } = *self.crew;
        self.cpu_used.store(true, Relaxed);
        encoder.encode(piece, &self.row_scales[piece.index], chunk_weights, |chunk, output| {
            Ok(cpu.encode(chunk, output))
        })?;
        self.report(piece)
    }

    fn work_on_gpu(&self, gpu: &Gpu, queue: &Queue) -> Result<()> {
        let mut slot = match gpu::Encoder::new(gpu, self.crew.cpu) {
            Ok(slot) => slot,
            Err(error) => return self.excuse_gpu(error),
        };
        let mut encoder = PieceEncoder::new(self.crew.cpu, self.files);
        let batch = |task: &Task, slot: &gpu::Encoder| {
            if task.has_feedback() { GPU_FEEDBACK_WEIGHTS } else { slot.batch_weights() }
        };
        while let Some(piece) = self.take(queue, |task| batch(task, &slot)) {
            let result = encoder.encode(
                &piece,
                &self.row_scales[piece.index],
                batch(piece.task, &slot),
                |chunk, output| {
                    let redone = slot.encode(chunk, output)?;
                    self.gpu_used.get_or_init(|| gpu.name().into());
                    Ok(redone
                        .map(|blocks| _ = self.redone_blocks.fetch_add(blocks as u64, Relaxed)))
                },
            );
            if let Err(error) = result {
                self.excuse_gpu(error)?;
                return self.encode_on_cpu(&mut encoder, &piece);
            }
            self.report(&piece)?;
        }
        self.count(Seconds {
            read: encoder.seconds.read,
            write: encoder.seconds.write,
            ..slot.seconds()
        });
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

    fn finish(self) -> Outcome {
        let device = self.gpu_used.into_inner();
        let dropped_out = |failure| format!("{failure}; the CPU did its share");
        Outcome {
            backend: match (self.cpu_used.into_inner(), &device) {
                (true, Some(_)) => "cpu+gpu",
                (false, Some(_)) => "gpu",
                (_, None) => "cpu",
            },
            device,
            redone_on_cpu: self.redone_blocks.into_inner(),
            warnings: self.gpu_failure.into_inner().map(dropped_out).into_iter().collect(),
            resumed_bytes: 0,
            stages: self.seconds.into_inner().unwrap_or_else(PoisonError::into_inner),
        }
    }
}
