//! The threads of a run. Each one reads, encodes and writes its own pieces, so the three overlap
//! with no hand-over between threads.

mod on_gpu;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, Scope};

use super::devices::{Duty, Gpus};
use super::encode::{PieceEncoder, is_written};
use super::forecast::{Forecast, Pace};
use super::kernels::kernels_of;
use super::measure::{Absmaxes, is_measured};
use super::queue::{Piece, Queue};
use super::tiles::TileReader;
use super::{Meter, OnProgress, Outcome, Stage, Task, Work};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::backend::seconds::Seconds;
use crate::error::{Error, Result, catch_panic};
use crate::format::RowScale;
use crate::io::StagedFile;
use on_gpu::Station;

pub struct Crew<'a> {
    pub cpu: Cpu,
    pub threads: usize,
    /// What a CPU thread takes from the queue, and writes with one call.
    pub piece_weights: usize,
    /// What it hands to a kernel.
    pub chunk_weights: usize,
    pub gpus: &'a Gpus,
}

/// The tasks that both the CPU and a GPU may take.
struct SharedQueue<'a> {
    queue: Queue<'a>,
    forecast: Forecast<'a>,
}

/// What the workers share.
pub struct Run<'a> {
    crew: &'a Crew<'a>,
    files: &'a [StagedFile],
    row_scales: Vec<Vec<Arc<[RowScale]>>>,
    pub meter: Meter<'a>,
    /// The planned tasks are done. Later ones have reported their progress while being measured.
    is_late: bool,
    redone_blocks: AtomicU64,
    seconds: Mutex<Seconds>,
    cpu_used: AtomicBool,
    /// Of one thread, in its kernels.
    cpu_pace: Pace,
    stations: OnceLock<Vec<Station<'a>>>,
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
        let total_bytes = tasks.iter().map(bytes_read).chain(later.as_ref().map(|it| it.bytes()));
        let mut run = Run {
            crew: self,
            files,
            row_scales: Vec::new(),
            meter: Meter::new(on_progress, total_bytes.sum()),
            is_late: false,
            redone_blocks: AtomicU64::new(0),
            seconds: Mutex::default(),
            cpu_used: AtomicBool::new(false),
            cpu_pace: Pace::default(),
            stations: OnceLock::new(),
            failure: OnceLock::new(),
        };
        run.fill(tasks, 0.0)?;
        if let Some(later) = later.as_ref().filter(|_| !files.iter().all(StagedFile::is_finished)) {
            run.is_late = true;
            later.run(&mut run)?;
        }
        Ok(run.finish())
    }
}

impl<'a> Run<'a> {
    /// About `repeats` times as much work of the same kind will follow these tasks.
    pub fn fill(&mut self, tasks: &[Task], repeats: f64) -> Result<()> {
        let absmaxes = self.measure(tasks);
        // Scales from half a pass must not be written, or a resumed run would keep them.
        self.failure.take().map_or(Ok(()), Err)?;
        self.row_scales = absmaxes.into_scales(tasks, self.files)?;
        self.encode(tasks, repeats);
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn threads(&self) -> usize {
        self.crew.threads
    }

    /// The first GPU, if the GPUs are to do all the work.
    pub fn only_gpu(&self) -> Option<&'a Gpu> {
        let gpu = self.crew.gpus.only_gpu()?;
        // Filling the planned tasks has set up the stations.
        self.stations.get()?.first()?.is_used.store(true, Relaxed);
        Some(gpu)
    }

    fn measure(&self, tasks: &[Task]) -> Absmaxes {
        let (absmaxes, queue) = (Absmaxes::new(tasks), Queue::new(tasks, is_measured));
        let work = || {
            let mut reader = TileReader::new(self.crew.cpu);
            while let Some(piece) = self.take(&queue, |_, _| Some(self.crew.piece_weights)) {
                absmaxes.add(self.crew.cpu, &mut reader, &piece, self.crew.chunk_weights)?;
                self.report(&piece)?;
            }
            Ok(())
        };
        let threads = self.crew.threads.min(queue.most_pieces());
        thread::scope(|scope| self.spawn(scope, "cpu", threads, work));
        absmaxes
    }

    fn encode(&self, tasks: &[Task], repeats: f64) {
        // Memory sets the pace of everything but searches, so a helping GPU takes only those.
        let is_alone = self.crew.gpus.duty == Duty::Alone;
        let is_shared = |task: &Task| is_alone || task.search_count() > 0;
        let (for_cpu, queue) =
            (Queue::new(tasks, |task| !is_shared(task)), Queue::new(tasks, is_shared));
        let sizes = queue.tasks().map(|task| (kernels_of(task), task.matrix.weights()));
        let forecast = Forecast::new(&self.cpu_pace, self.crew.threads, repeats, sizes);
        let shared = SharedQueue { queue, forecast };
        thread::scope(|scope| {
            let pieces = for_cpu.most_pieces() + shared.queue.most_pieces();
            let threads = if is_alone { 0 } else { self.crew.threads.min(pieces) };
            self.spawn(scope, "cpu", threads, || self.work_on_cpu(&for_cpu, &shared));
            self.fail_on(self.drive_gpus(&shared));
        });
    }

    fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        count: usize,
        work: impl Fn() -> Result<()> + Copy + Send + 'scope,
    ) {
        let guarded = move || self.fail_on(catch_panic(work).map_err(Error::Internal).flatten());
        let spawn = |_| thread::Builder::new().name(name.into()).spawn_scoped(scope, guarded);
        let spawned = (0..count).map(spawn).try_for_each(|thread| thread.map(drop));
        self.fail_on(spawned.map_err(Error::no_thread));
    }

    fn fail_on(&self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_init(|| error);
        }
    }

    fn take<'q>(
        &self,
        queue: &Queue<'q>,
        weights: impl FnOnce(&Task, usize) -> Option<usize>,
    ) -> Option<Piece<'q>> {
        let piece = if self.failure.get().is_some() { None } else { queue.take(weights) }?;
        if !piece.task.encodings.iter().all(|encoding| is_written(self.files, &piece, encoding)) {
            queue.read_ahead_of(&piece);
        }
        Some(piece)
    }

    fn take_shared<'q>(
        &self,
        shared: &SharedQueue<'q>,
        weights: impl FnOnce(&Task, usize) -> Option<usize>,
    ) -> Option<Piece<'q>> {
        let piece = self.take(&shared.queue, weights)?;
        shared.forecast.note_taken(&kernels_of(piece.task), piece.weights());
        Some(piece)
    }

    fn report(&self, piece: &Piece) -> Result<()> {
        // There is no point in encoding the rest of an input that has changed.
        piece.task.matrix.source().check()?;
        let bytes = if self.is_late { 0 } else { piece.source_bytes() as u64 };
        self.meter.advance(Stage::Encoding, bytes)
    }

    fn work_on_cpu(&self, own: &Queue, shared: &SharedQueue) -> Result<()> {
        let mut encoder = PieceEncoder::new(TileReader::new(self.crew.cpu), self.files);
        let weights = |_: &Task, _| Some(self.crew.piece_weights);
        while let Some(piece) =
            self.take(own, weights).or_else(|| self.take_shared(shared, weights))
        {
            self.encode_on_cpu(&mut encoder, &piece)?;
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
        let before = encoder.seconds.kernel;
        encoder.encode(piece, &self.row_scales[piece.index], chunk_weights, || {
            Ok(|chunk: Chunk, output: &mut [u8]| Ok(cpu.encode(chunk, output)))
        })?;
        // A piece that an earlier run has written takes no time, and says nothing about the pace.
        let seconds = encoder.seconds.kernel - before;
        if seconds > 0.0 && piece.task.search_count() > 0 {
            self.cpu_pace.record(&kernels_of(piece.task), piece.weights(), seconds);
        }
        self.report(piece)
    }

    fn finish(self) -> Outcome {
        let stations = self.stations.get().map_or(&[][..], Vec::as_slice);
        stations.iter().flat_map(|it| it.slots.seconds()).for_each(|seconds| self.count(seconds));
        let used = stations.iter().filter(|station| station.is_used.load(Relaxed));
        let names: Vec<_> = used.filter_map(|it| it.device.gpu()).map(Gpu::name).collect();
        let devices = self.crew.gpus.devices().unwrap_or_default();
        let failures = devices.iter().filter_map(|device| device.failure());
        Outcome {
            backend: match (self.cpu_used.into_inner(), names.is_empty()) {
                (true, false) => "cpu+gpu",
                (false, false) => "gpu",
                (_, true) => "cpu",
            },
            device: (!names.is_empty()).then(|| names.join(" + ")),
            redone_on_cpu: self.redone_blocks.into_inner(),
            warnings: failures.map(|failure| format!("{failure}; the CPU did its share")).collect(),
            resumed_bytes: 0,
            stages: self.seconds.into_inner().unwrap_or_else(PoisonError::into_inner),
        }
    }
}
