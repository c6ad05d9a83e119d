//! The workers that feed the GPUs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::{Round, Run, report};
use crate::backend::chunk::Chunk;
use crate::backend::gpu::{self, Gpu, Kernel};
use crate::backend::seconds::{Seconds, timed};
use crate::engine::Task;
use crate::engine::devices::{Duty, ManagedGpu, Slots};
use crate::engine::encode::PieceEncoder;
use crate::engine::forecast::Pace;
use crate::engine::kernels::kernels_of;
use crate::engine::queue::Piece;
use crate::engine::tiles::TileReader;
use crate::error::{Error, Result};
use crate::format::RowScale;

/// A thread copies 2 to 5 GB/s into a slot, so this many fill a PCIe 4 link.
const MOST_SLOTS: usize = 8;

/// Per device. Each thread holds one batch in memory, both as read and as encoded.
const MOST_THREADS: usize = 2 * MOST_SLOTS;

/// How often an idle worker polls. It waits on the driver, the forecast and the head of the queue
/// at once, and waking it for each would slow the CPU workers.
const POLL: Duration = Duration::from_millis(2);

/// A device, and the state that its workers keep from one layer of a calibrated run to the next.
pub struct Station<'a> {
    pub device: &'a ManagedGpu,
    pub slots: Slots,
    pub is_used: AtomicBool,
    pace: Pace,
}

/// How many threads feed each device, and how many slots they share. Beside the CPU a GPU gets few,
/// because the cores are busy encoding.
fn threads_and_slots(duty: Duty, threads: usize, devices: usize) -> (usize, usize) {
    let share = if duty == Duty::Alone { threads.div_ceil(devices.max(1)) } else { 0 };
    (share.clamp(gpu::SLOTS, MOST_THREADS), share.clamp(gpu::SLOTS, MOST_SLOTS))
}

impl<'a> Run<'a> {
    /// Returns when the queue is empty, or when no GPU can take any more from it.
    pub(super) fn drive_gpus(&self, round: &Round) -> Result<()> {
        let Some(devices) = self.await_devices(round)? else { return Ok(()) };
        let (threads, slots) =
            threads_and_slots(self.crew.gpus.duty, self.crew.threads, devices.len());
        let station = |device| Station {
            device,
            slots: Slots::new(self.crew.cpu, slots),
            is_used: AtomicBool::new(false),
            pace: Pace::default(),
        };
        let stations = self.stations.get_or_init(|| devices.iter().map(station).collect());
        let kernels = round.forecast.kernels();
        thread::scope(|scope| {
            for station in stations {
                station.device.request(&kernels);
                self.spawn(scope, "gpu", threads, move || self.work_on_gpu(station, round));
            }
        });
        Ok(())
    }

    /// Looks for GPUs once they are worth it. None if the queue is empty before any is found.
    fn await_devices(&self, round: &Round) -> Result<Option<&'a [ManagedGpu]>> {
        let gpus = self.crew.gpus;
        while let (Duty::Auto { start_seconds }, None) = (gpus.duty, gpus.devices()) {
            if round.forecast.seconds_left() > start_seconds {
                gpus.look(self.crew.cpu)?;
            }
            if self.is_over(round) {
                break;
            }
            thread::sleep(POLL);
        }
        Ok(gpus.devices())
    }

    fn is_over(&self, round: &Round) -> bool {
        self.failure.get().is_some() || round.queue.is_empty()
    }

    fn work_on_gpu(&self, station: &Station<'a>, round: &Round) -> Result<()> {
        let (device, is_alone) = (station.device, self.crew.gpus.duty == Duty::Alone);
        let mut encoder = PieceEncoder::new(TileReader::new(self.crew.cpu), round.sink);
        let mut in_hand = None;
        let mut work = || {
            while device.failure().is_none() && !self.is_over(round) {
                let taken = device.gpu().map(|gpu| self.take_for(station, gpu, round));
                let Some((gpu, (piece, batch))) = device.gpu().zip(taken.transpose()?.flatten())
                else {
                    thread::sleep(POLL);
                    continue;
                };
                let piece = in_hand.insert(piece);
                self.encode_on_gpu(
                    station,
                    gpu,
                    &mut encoder,
                    piece,
                    &round.row_scales[piece.index],
                    batch,
                )?;
                report(piece, round.on_piece)?;
                in_hand = None;
            }
            Ok(())
        };
        match work() {
            Err(Error::Gpu(failure)) => device.fail(failure),
            result => result?,
        }
        // The slots have timed their own part.
        self.count(Seconds { kernel: 0.0, ..std::mem::take(&mut encoder.seconds) });

        match (device.failure(), in_hand) {
            (Some(failure), _) if is_alone => return Err(Error::Gpu(failure.clone())),
            (_, Some(piece)) => self.encode_on_cpu(round, &mut encoder, &piece)?,
            (_, None) => {}
        }
        self.count(encoder.seconds);
        Ok(())
    }

    /// The next piece and the size of its batches, unless the device is not ready for that piece.
    fn take_for<'q>(
        &self,
        station: &Station<'a>,
        gpu: &'a Gpu,
        round: &Round<'q>,
    ) -> Result<Option<(Piece<'q>, usize)>> {
        let (slot, mut batch) = (station.slots.lease(gpu)?, 0);
        let is_auto = matches!(self.crew.gpus.duty, Duty::Auto { .. });
        let piece = self.take_shared(round, |task: &Task, left| {
            let kernels = kernels_of(task);
            if !station.device.has_compiled(&kernels) {
                return None;
            }
            batch = slot.batch_weights(&kernels, task.matrix.columns);
            if is_auto && station.pace.seconds_for(&kernels, 1).is_none() {
                // Until its speed is known, a GPU gets no more than a CPU thread would.
                batch =
                    batch.min(self.crew.piece_weights.max(task.row_step() * task.matrix.columns));
            }
            // `Queue::take` divides by the number of searches, but each needs a full batch here.
            let searches = task.search_count().max(1);
            let [weights, cpu_weights] =
                [batch, self.crew.piece_weights / searches].map(|weights| left.min(weights));
            let delays = round.forecast.would_delay(&station.pace, &kernels, weights, cpu_weights);
            (!(is_auto && delays)).then_some(batch * searches)
        });
        Ok(piece.map(|piece| (piece, batch)))
    }

    fn encode_on_gpu(
        &self,
        station: &Station<'a>,
        gpu: &'a Gpu,
        encoder: &mut PieceEncoder,
        piece: &Piece,
        row_scales: &[Arc<[RowScale]>],
        batch: usize,
    ) -> Result<()> {
        let lease = || {
            let mut slot = station.slots.lease(gpu)?;
            Ok(move |chunk: Chunk, output: &mut [u8]| {
                debug_assert!(
                    station.device.has_compiled(&[Kernel::for_chunk(&chunk)]),
                    "`kernels_of` did not foresee a kernel"
                );
                let redone = slot.encode(chunk, output)?;
                station.is_used.store(true, Relaxed);
                Ok(redone.map(|blocks| _ = self.redone_blocks.fetch_add(blocks as u64, Relaxed)))
            })
        };
        let (mut seconds, before) = (0.0, encoder.seconds.kernel);
        timed(&mut seconds, || encoder.encode(piece, row_scales, batch, lease))?;
        // A piece that an earlier run has written says nothing about the pace.
        if encoder.seconds.kernel > before {
            station.pace.record(&kernels_of(piece.task), piece.weights(), seconds);
        }
        Ok(())
    }
}
