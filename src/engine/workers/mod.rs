//! The threads of a run. Each one reads, encodes and writes its own pieces, so the three overlap
//! with no hand-over between threads.

mod on_gpu;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, Scope};

use super::devices::{Duty, Gpus};
use super::encode::{PieceEncoder, is_written};
use super::forecast::{Forecast, Pace};
use super::kernels::kernels_of;
use super::measure::{Absmaxes, is_measured};
use super::queue::{Piece, PieceQueue};
use super::settings::Hardware;
use super::sink::Sink;
use super::tiles::TileReader;
use super::{CHUNK_WEIGHTS, Outcome, PIECE_WEIGHTS, Task};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::backend::seconds::Seconds;
use crate::error::{Error, Result, catch_panic};
use crate::format::RowScale;
use on_gpu::Station;

/// The hardware of a job.
pub struct Crew<'a> {
    pub(super) cpu: Cpu,
    pub(super) threads: usize,
    /// How many weights a CPU thread takes from the queue, and writes with one call.
    pub(super) piece_weights: usize,
    /// How many it hands to a kernel at once.
    pub(super) chunk_weights: usize,
    pub(super) gpus: &'a Gpus,
}

/// What the workers share while they encode one list of tasks.
struct Round<'a> {
    /// The tasks that both the CPU and a GPU may take.
    queue: PieceQueue<'a>,
    forecast: Forecast<'a>,
    /// For each encoding of each task.
    row_scales: Vec<Vec<Arc<[RowScale]>>>,
    sink: &'a dyn Sink,
    on_piece: OnPiece<'a>,
}

/// Called with the source bytes of each finished piece. An error stops the run.
pub type OnPiece<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

/// The state of a run. Its GPUs stay open from one list of tasks to the next.
pub struct Run<'a> {
    crew: &'a Crew<'a>,
    redone_blocks: AtomicU64,
    seconds: Mutex<Seconds>,
    cpu_used: AtomicBool,
    /// The speed of one CPU thread, counting only its time in kernels.
    cpu_pace: Pace,
    stations: OnceLock<Vec<Station<'a>>>,
    /// The first error, which stops every worker.
    failure: OnceLock<Error>,
}

impl<'a> Crew<'a> {
    pub fn new(hardware: &Hardware, gpus: &'a Gpus) -> Self {
        let (cpu, threads) = (Cpu::detect(), hardware.thread_count());
        Self { cpu, threads, piece_weights: PIECE_WEIGHTS, chunk_weights: CHUNK_WEIGHTS, gpus }
    }

    pub fn start(&self) -> Run<'_> {
        Run {
            crew: self,
            redone_blocks: AtomicU64::new(0),
            seconds: Mutex::default(),
            cpu_used: AtomicBool::new(false),
            cpu_pace: Pace::default(),
            stations: OnceLock::new(),
            failure: OnceLock::new(),
        }
    }
}

impl<'a> Run<'a> {
    /// Encodes `tasks` into `sink`. About `repeats` times as much work will follow in later calls.
    pub fn fill(
        &mut self,
        tasks: &[Task],
        sink: &dyn Sink,
        on_piece: OnPiece,
        repeats: f64,
    ) -> Result<()> {
        let absmaxes = self.measure(tasks, on_piece);
        // Scales from an unfinished pass must not be written, or a resumed run would keep them.
        self.failure.take().map_or(Ok(()), Err)?;
        let row_scales = absmaxes.into_scales(tasks, sink)?;

        // Without a scale search, encoding is memory-bound, so a helping GPU takes only searches.
        let is_alone = self.crew.gpus.duty == Duty::Alone;
        let is_shared = |task: &Task| is_alone || task.search_count() > 0;
        let (for_cpu, queue) =
            (PieceQueue::new(tasks, |task| !is_shared(task)), PieceQueue::new(tasks, is_shared));
        let sizes = queue.tasks().map(|task| (kernels_of(task), task.matrix.weights()));
        let forecast = Forecast::new(&self.cpu_pace, self.crew.threads, repeats, sizes);
        let round = Round { queue, forecast, row_scales, sink, on_piece };
        thread::scope(|scope| {
            let pieces = for_cpu.most_pieces() + round.queue.most_pieces();
            let threads = if is_alone { 0 } else { self.crew.threads.min(pieces) };
            self.spawn(scope, "cpu", threads, || self.work_on_cpu(&for_cpu, &round));
            self.fail_on(self.drive_gpus(&round));
        });
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn threads(&self) -> usize {
        self.crew.threads
    }

    /// Notes for the outcome that this GPU has run the model.
    pub fn credit(&self, gpu: &Gpu) {
        // The stations exist, since `fill` runs the planned tasks before any calibration.
        let own = |it: &&Station| it.device.gpu().is_some_and(|it| std::ptr::eq(it, gpu));
        self.stations
            .get()
            .into_iter()
            .flatten()
            .filter(own)
            .for_each(|it| it.is_used.store(true, Relaxed));
    }

    fn measure(&self, tasks: &[Task], on_piece: OnPiece) -> Absmaxes {
        let (absmaxes, queue) = (Absmaxes::new(tasks), PieceQueue::new(tasks, is_measured));
        let work = || {
            let mut reader = TileReader::new(self.crew.cpu);
            while let Some(piece) = self.take(&queue, None, |_, _| Some(self.crew.piece_weights)) {
                absmaxes.add(self.crew.cpu, &mut reader, &piece, self.crew.chunk_weights)?;
                report(&piece, on_piece)?;
            }
            Ok(())
        };
        let threads = self.crew.threads.min(queue.most_pieces());
        thread::scope(|scope| self.spawn(scope, "cpu", threads, work));
        absmaxes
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

    /// Takes a piece and starts read-ahead, unless `sink` has that piece from an earlier run.
    fn take<'q>(
        &self,
        queue: &PieceQueue<'q>,
        sink: Option<&dyn Sink>,
        weights: impl FnOnce(&Task, usize) -> Option<usize>,
    ) -> Option<Piece<'q>> {
        let piece = if self.failure.get().is_some() { None } else { queue.take(weights) }?;
        let is_done = |sink| piece.task.encodings.iter().all(|it| is_written(sink, &piece, it));
        if !sink.is_some_and(is_done) {
            queue.read_ahead_of(&piece);
        }
        Some(piece)
    }

    fn take_shared<'q>(
        &self,
        round: &Round<'q>,
        weights: impl FnOnce(&Task, usize) -> Option<usize>,
    ) -> Option<Piece<'q>> {
        let piece = self.take(&round.queue, Some(round.sink), weights)?;
        round.forecast.note_taken(&kernels_of(piece.task), piece.weights());
        Some(piece)
    }

    fn work_on_cpu(&self, own: &PieceQueue, round: &Round) -> Result<()> {
        let mut encoder = PieceEncoder::new(TileReader::new(self.crew.cpu), round.sink);
        let weights = |_: &Task, _| Some(self.crew.piece_weights);
        while let Some(piece) =
            self.take(own, Some(round.sink), weights).or_else(|| self.take_shared(round, weights))
        {
            self.encode_on_cpu(round, &mut encoder, &piece)?;
        }
        self.count(encoder.seconds);
        Ok(())
    }

    fn count(&self, seconds: Seconds) {
        *self.seconds.lock().unwrap_or_else(PoisonError::into_inner) += seconds;
    }

    fn encode_on_cpu(
        &self,
        round: &Round,
        encoder: &mut PieceEncoder,
        piece: &Piece,
    ) -> Result<()> {
        let Crew { cpu, chunk_weights, .. } = *self.crew;
        self.cpu_used.store(true, Relaxed);
        let before = encoder.seconds.kernel;
        encoder.encode(piece, &round.row_scales[piece.index], chunk_weights, || {
            Ok(|chunk: Chunk, output: &mut [u8]| Ok(cpu.encode(chunk, output)))
        })?;
        // A piece that an earlier run has written takes no time, and says nothing about the pace.
        let seconds = encoder.seconds.kernel - before;
        if seconds > 0.0 && piece.task.search_count() > 0 {
            self.cpu_pace.record(&kernels_of(piece.task), piece.weights(), seconds);
        }
        report(piece, round.on_piece)
    }

    pub fn finish(self) -> Outcome {
        let stations = self.stations.get().map_or(&[][..], Vec::as_slice);
        stations.iter().flat_map(|it| it.slots.seconds()).for_each(|seconds| self.count(seconds));
        let used = stations.iter().filter(|station| station.is_used.load(Relaxed));
        let names: Vec<_> = used.filter_map(|it| it.device.gpu()).map(Gpu::name).collect();
        Outcome {
            backend: match (self.cpu_used.into_inner(), names.is_empty()) {
                (true, false) => "cpu+gpu",
                (false, false) => "gpu",
                (_, true) => "cpu",
            },
            device: (!names.is_empty()).then(|| names.join(" + ")),
            redone_on_cpu: self.redone_blocks.into_inner(),
            warnings: self.crew.gpus.warnings().into_iter().chain(Cpu::warning()).collect(),
            resumed_bytes: 0,
            held_out: Vec::new(),
            stages: self.seconds.into_inner().unwrap_or_else(PoisonError::into_inner),
        }
    }
}

fn report(piece: &Piece, on_piece: OnPiece) -> Result<()> {
    // There is no point in encoding the rest of an input that has changed.
    piece.task.matrix.source().check()?;
    on_piece(piece.source_bytes() as u64)
}
