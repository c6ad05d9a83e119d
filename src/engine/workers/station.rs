//! The workers that feed one GPU.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::round::{Round, report_piece};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::{self, Gpu, Kernel};
use crate::backend::seconds::{Seconds, timed};
use crate::engine::devices::{Duty, ManagedGpu, Slots};
use crate::engine::encode::PieceEncoder;
use crate::engine::forecast::Pace;
use crate::engine::kernels::kernels_of;
use crate::engine::queue::Piece;
use crate::engine::task::Task;
use crate::error::{Error, Result};

/// A thread copies 2 to 5 GB/s into a slot, so this many fill a PCIe 4 link.
const MOST_SLOTS: usize = 8;

/// Per device. Each thread holds one batch in memory, both as read and as encoded.
const MOST_THREADS: usize = 2 * MOST_SLOTS;

/// How often an idle worker polls. It waits on the driver, the forecast and the head of the queue
/// at once, and waking it for each would slow the CPU workers.
pub const POLL: Duration = Duration::from_millis(2);

/// A device, and the state that its workers keep from one layer of a calibrated run to the next.
pub struct Station<'a> {
    pub device: &'a ManagedGpu,
    /// How many workers feed it.
    pub threads: usize,
    pub slots: Slots,
    pub is_used: AtomicBool,
    pace: Pace,
}

/// A piece that a GPU has taken.
struct GpuPiece<'a> {
    piece: Piece<'a>,
    /// How many weights go into each dispatch.
    batch_weights: usize,
}

impl<'a> Station<'a> {
    /// `idle_threads` is this device's share of the threads that have no encoding to do.
    pub fn new(device: &'a ManagedGpu, cpu: Cpu, idle_threads: usize) -> Self {
        Self {
            device,
            threads: idle_threads.clamp(gpu::SLOTS, MOST_THREADS),
            slots: Slots::new(cpu, idle_threads.clamp(gpu::SLOTS, MOST_SLOTS)),
            is_used: AtomicBool::new(false),
            pace: Pace::default(),
        }
    }

    /// One worker. If the device fails and is only a helper, the CPU redoes the piece in hand.
    pub fn work(&self, round: &Round) -> Result<()> {
        let mut encoder = round.new_encoder();
        let mut unfinished = None;
        match self.encode_pieces(round, &mut encoder, &mut unfinished) {
            Err(Error::Gpu(failure)) => self.device.fail(failure),
            result => result?,
        }
        // The slots have timed their own part.
        let seconds = std::mem::take(&mut encoder.seconds);
        round.tally.add_seconds(Seconds { kernel: 0.0, ..seconds });

        if round.duty == Duty::Alone
            && let Some(failure) = self.device.failure()
        {
            return Err(Error::Gpu(failure.clone()));
        }
        if let Some(piece) = unfinished {
            round.encode_on_cpu(&mut encoder, &piece)?;
        }
        round.tally.add_seconds(encoder.seconds);
        Ok(())
    }

    /// On an error, `unfinished` has the piece that was being encoded.
    fn encode_pieces<'q>(
        &self,
        round: &Round<'q>,
        encoder: &mut PieceEncoder,
        unfinished: &mut Option<Piece<'q>>,
    ) -> Result<()> {
        while self.device.failure().is_none() && !round.is_over_for_gpus() {
            if let Some(gpu) = self.device.gpu()
                && let Some(taken) = self.take(gpu, round)?
            {
                let piece = unfinished.insert(taken.piece);
                self.encode(gpu, round, encoder, piece, taken.batch_weights)?;
                report_piece(piece, round.on_piece)?;
                *unfinished = None;
            } else {
                thread::sleep(POLL);
            }
        }
        Ok(())
    }

    /// None if the next piece's kernels are not compiled yet, or if the CPU would finish it sooner.
    fn take<'q>(&self, gpu: &Gpu, round: &Round<'q>) -> Result<Option<GpuPiece<'q>>> {
        let slot = self.slots.lease(gpu)?;
        let is_auto = matches!(round.duty, Duty::Auto { .. });
        let mut batch_weights = 0;
        let piece = round.take_shared(|task: &Task, weights_left| {
            let kernels = kernels_of(task);
            if !self.device.has_compiled(&kernels) {
                return None;
            }
            batch_weights = slot.batch_weights(&kernels, task.matrix.columns);
            if is_auto && self.pace.seconds_for(&kernels, 1).is_none() {
                // Until its speed is known, a GPU gets no more than a CPU thread would.
                let least = task.row_step() * task.matrix.columns;
                batch_weights = batch_weights.min(round.piece_weights.max(least));
            }
            let searches = task.search_count().max(1);
            let on_gpu = weights_left.min(batch_weights);
            let on_cpu = weights_left.min(round.piece_weights / searches);
            if is_auto && round.forecast.would_delay(&self.pace, &kernels, on_gpu, on_cpu) {
                return None;
            }
            // The queue divides by the number of searches, but here each needs a full batch.
            Some(batch_weights * searches)
        });
        Ok(piece.map(|piece| GpuPiece { piece, batch_weights }))
    }

    fn encode(
        &self,
        gpu: &Gpu,
        round: &Round,
        encoder: &mut PieceEncoder,
        piece: &Piece,
        batch_weights: usize,
    ) -> Result<()> {
        let lease = || {
            let mut slot = self.slots.lease(gpu)?;
            Ok(move |chunk: Chunk, output: &mut [u8]| {
                debug_assert!(
                    self.device.has_compiled(&[Kernel::for_chunk(&chunk)]),
                    "`kernels_of` did not foresee a kernel"
                );
                let redone = slot.encode(chunk, output)?;
                self.is_used.store(true, Relaxed);
                Ok(redone.map(|blocks| {
                    round.tally.redone_blocks.fetch_add(blocks as u64, Relaxed);
                }))
            })
        };
        let row_scales = &round.row_scales[piece.index];
        let before = encoder.seconds.kernel;
        let mut seconds = 0.0;
        timed(&mut seconds, || encoder.encode(piece, row_scales, batch_weights, lease))?;
        // A piece that an earlier run has written says nothing about the pace.
        if encoder.seconds.kernel > before {
            self.pace.record(&kernels_of(piece.task), piece.weights(), seconds);
        }
        Ok(())
    }
}
