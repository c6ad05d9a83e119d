//! The threads of a run. Each one reads, encodes and writes its own pieces, so the three overlap
//! with no hand-over between threads.

mod round;
mod station;
mod tally;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::devices::{Duty, Gpus, ManagedGpu};
use super::forecast::Forecast;
use super::kernels::kernels_of;
use super::measure::Absmaxes;
use super::queue::{CHUNK_WEIGHTS, PIECE_WEIGHTS, PieceQueue};
use super::report::RunReport;
use super::settings::Hardware;
use super::sink::Sink;
use super::task::Task;
use super::tiles::TileReader;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::error::{Result, lock};
use round::{OnPiece, Round, report_piece};
use station::{POLL, Station};
use tally::Tally;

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

/// The state of a run. Its GPUs stay open from one list of tasks to the next.
pub struct Run<'a> {
    crew: &'a Crew<'a>,
    tally: Tally,
    /// One for each GPU, once they have been found.
    stations: OnceLock<Vec<Station<'a>>>,
}

impl<'a> Crew<'a> {
    pub fn new(hardware: &Hardware, gpus: &'a Gpus) -> Self {
        Self {
            cpu: Cpu::detect(),
            threads: hardware.thread_count(),
            piece_weights: PIECE_WEIGHTS,
            chunk_weights: CHUNK_WEIGHTS,
            gpus,
        }
    }

    pub fn start(&self) -> Run<'_> {
        Run { crew: self, tally: Tally::default(), stations: OnceLock::new() }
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
        self.tally.take_failure()?;
        let row_scales = absmaxes.into_scales(tasks, sink)?;

        let Crew { cpu, threads, piece_weights, chunk_weights, gpus } = *self.crew;
        let has_only_gpus = gpus.duty == Duty::Alone;
        // Without a scale search, encoding is memory-bound, so a helping GPU takes only searches.
        let is_shared = |task: &Task| has_only_gpus || task.search_count() > 0;
        let cpu_queue = PieceQueue::new(tasks, |task| !is_shared(task));
        let shared_queue = PieceQueue::new(tasks, is_shared);
        let pieces = cpu_queue.most_pieces() + shared_queue.most_pieces();
        let cpu_threads = if has_only_gpus { 0 } else { threads.min(pieces) };

        let sizes = shared_queue.tasks().map(|task| (kernels_of(task), task.matrix.weights()));
        let tally = &self.tally;
        let forecast = Forecast::new(&tally.cpu_pace, threads, repeats, sizes);
        let round = Round {
            cpu,
            piece_weights,
            chunk_weights,
            duty: gpus.duty,
            cpu_queue,
            shared_queue,
            forecast,
            row_scales,
            sink,
            on_piece,
            tally,
        };
        thread::scope(|scope| {
            tally.spawn(scope, "cpu", cpu_threads, || round.work_on_cpu());
            tally.fail_on(self.drive_gpus(&round));
        });
        self.tally.take_failure()
    }

    pub fn threads(&self) -> usize {
        self.crew.threads
    }

    /// Notes for the report that this GPU has run the model.
    pub fn credit(&self, gpu: &Gpu) {
        // The stations exist, since `fill` runs the planned tasks before any calibration.
        for station in self.stations() {
            if station.device.gpu().is_some_and(|own| std::ptr::eq(own, gpu)) {
                station.is_used.store(true, Relaxed);
            }
        }
    }

    pub fn finish(self) -> RunReport {
        let mut used_gpus = Vec::new();
        for station in self.stations() {
            for seconds in station.slots.seconds() {
                self.tally.add_seconds(seconds);
            }
            if station.is_used.load(Relaxed)
                && let Some(gpu) = station.device.gpu()
            {
                used_gpus.push(gpu.name());
            }
        }
        let backend = if used_gpus.is_empty() {
            "cpu"
        } else if self.tally.is_cpu_used.load(Relaxed) {
            "cpu+gpu"
        } else {
            "gpu"
        };
        let mut warnings = self.crew.gpus.warnings();
        warnings.extend(Cpu::warning());
        let stages = *lock(&self.tally.seconds);
        RunReport {
            backend,
            device: (!used_gpus.is_empty()).then(|| used_gpus.join(" + ")),
            redone_on_cpu: self.tally.redone_blocks.load(Relaxed),
            resumed_bytes: 0,
            stages,
            warnings,
        }
    }

    fn stations(&self) -> &[Station<'a>] {
        self.stations.get().map_or(&[], Vec::as_slice)
    }

    /// The pass for scales that cover a whole row or tensor.
    fn measure(&self, tasks: &[Task], on_piece: OnPiece) -> Absmaxes {
        let Crew { cpu, threads, piece_weights, chunk_weights, .. } = *self.crew;
        let absmaxes = Absmaxes::new(tasks);
        let queue = PieceQueue::new(tasks, Task::measures_scales);
        let work = || {
            let mut reader = TileReader::new(cpu);
            while !self.tally.has_failed()
                && let Some(piece) = queue.take(|_, _| Some(piece_weights))
            {
                queue.read_ahead_of(&piece);
                absmaxes.add(cpu, &mut reader, &piece, chunk_weights)?;
                report_piece(&piece, on_piece)?;
            }
            Ok(())
        };
        let threads = threads.min(queue.most_pieces());
        thread::scope(|scope| self.tally.spawn(scope, "cpu", threads, work));
        absmaxes
    }

    /// Returns when the queue is empty, or when no GPU can take any more from it.
    fn drive_gpus(&self, round: &Round) -> Result<()> {
        let Some(devices) = self.await_devices(round)? else { return Ok(()) };
        // Beside the CPU a GPU gets few threads, because the cores are busy encoding.
        let idle_threads = match round.duty {
            Duty::Alone => self.crew.threads.div_ceil(devices.len().max(1)),
            _ => 0,
        };
        let new_station = |device| Station::new(device, self.crew.cpu, idle_threads);
        let stations = self.stations.get_or_init(|| devices.iter().map(new_station).collect());
        let kernels = round.forecast.kernels();
        thread::scope(|scope| {
            for station in stations {
                station.device.request(&kernels);
                self.tally.spawn(scope, "gpu", station.threads, move || station.work(round));
            }
        });
        Ok(())
    }

    /// Looks for GPUs once they are worth it. None if the queue is empty before any is found.
    fn await_devices(&self, round: &Round) -> Result<Option<&'a [ManagedGpu]>> {
        let gpus = self.crew.gpus;
        while let Duty::Auto { start_seconds } = gpus.duty
            && gpus.devices().is_none()
        {
            if round.forecast.seconds_left() > start_seconds {
                gpus.look(self.crew.cpu)?;
            }
            if round.is_over_for_gpus() {
                break;
            }
            thread::sleep(POLL);
        }
        Ok(gpus.devices())
    }
}
