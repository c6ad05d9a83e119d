//! The encoding of one list of tasks, and the CPU's part in it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::tally::Tally;
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::engine::devices::Duty;
use crate::engine::encode::{PieceEncoder, is_written};
use crate::engine::forecast::Forecast;
use crate::engine::kernels::kernels_of;
use crate::engine::queue::{Piece, PieceQueue};
use crate::engine::sink::Sink;
use crate::engine::task::Task;
use crate::engine::tiles::TileReader;
use crate::error::Result;
use crate::format::RowScale;

/// Called with the source bytes of each finished piece. An error stops the run.
pub type OnPiece<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

pub struct Round<'a> {
    pub cpu: Cpu,
    pub piece_weights: usize,
    pub chunk_weights: usize,
    pub duty: Duty,
    /// The tasks that no GPU takes.
    pub cpu_queue: PieceQueue<'a>,
    /// The tasks that both the CPU and a GPU may take.
    pub shared_queue: PieceQueue<'a>,
    pub forecast: Forecast<'a>,
    /// For each encoding of each task.
    pub row_scales: Vec<Vec<Arc<[RowScale]>>>,
    pub sink: &'a dyn Sink,
    pub on_piece: OnPiece<'a>,
    pub tally: &'a Tally,
}

impl<'a> Round<'a> {
    /// The buffers for one worker.
    pub fn new_encoder(&self) -> PieceEncoder<'a> {
        PieceEncoder::new(TileReader::new(self.cpu), self.sink)
    }

    /// Whether nothing is left for a GPU.
    pub fn is_over_for_gpus(&self) -> bool {
        self.tally.has_failed() || self.shared_queue.is_empty()
    }

    /// One CPU worker. It returns when both queues are empty.
    pub fn work_on_cpu(&self) -> Result<()> {
        let mut encoder = self.new_encoder();
        let weights = |_: &Task, _| Some(self.piece_weights);
        while let Some(piece) =
            self.take(&self.cpu_queue, weights).or_else(|| self.take_shared(weights))
        {
            self.encode_on_cpu(&mut encoder, &piece)?;
        }
        self.tally.add_seconds(encoder.seconds);
        Ok(())
    }

    /// See [`PieceQueue::take`] for `weights`.
    pub fn take_shared(
        &self,
        weights: impl FnOnce(&Task, usize) -> Option<usize>,
    ) -> Option<Piece<'a>> {
        let piece = self.take(&self.shared_queue, weights)?;
        self.forecast.note_taken(&kernels_of(piece.task), piece.weights());
        Some(piece)
    }

    /// Takes a piece and starts read-ahead, unless an earlier run has written that piece.
    fn take(
        &self,
        queue: &PieceQueue<'a>,
        weights: impl FnOnce(&Task, usize) -> Option<usize>,
    ) -> Option<Piece<'a>> {
        if self.tally.has_failed() {
            return None;
        }
        let piece = queue.take(weights)?;
        if !piece.task.encodings.iter().all(|encoding| is_written(self.sink, &piece, encoding)) {
            queue.read_ahead_of(&piece);
        }
        Some(piece)
    }

    pub fn encode_on_cpu(&self, encoder: &mut PieceEncoder, piece: &Piece) -> Result<()> {
        self.tally.is_cpu_used.store(true, Relaxed);
        let cpu = self.cpu;
        let on_cpu = || Ok(|chunk: Chunk, output: &mut [u8]| Ok(cpu.encode(chunk, output)));
        let before = encoder.seconds.kernel;
        encoder.encode(piece, &self.row_scales[piece.index], self.chunk_weights, on_cpu)?;
        // A piece that an earlier run has written takes no time, and says nothing about the pace.
        let seconds = encoder.seconds.kernel - before;
        if seconds > 0.0 && piece.task.search_count() > 0 {
            self.tally.cpu_pace.record(&kernels_of(piece.task), piece.weights(), seconds);
        }
        report_piece(piece, self.on_piece)
    }
}

pub fn report_piece(piece: &Piece, on_piece: OnPiece) -> Result<()> {
    // There is no point in encoding the rest of an input that has changed.
    piece.task.matrix.source().check()?;
    on_piece(piece.source_bytes() as u64)
}
