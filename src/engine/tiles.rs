//! Cuts a piece into chunks for the kernels. A chunk is the mapped file itself if that holds float
//! rows of whole blocks. Otherwise it is one tile, decoded or transposed into a buffer.

use std::ops::Range;

use super::queue::{LINE_LEN, Piece};
use crate::backend::chunk::{BadWeight, Chunk};
use crate::backend::cpu::Cpu;
use crate::error::{Error, Result};
use crate::format::Order;
use crate::tensor::{Reader, Tile};

/// One worker's buffers.
pub struct TileReader {
    reader: Reader,
    padded: Vec<u8>,
}

impl TileReader {
    pub fn new(cpu: Cpu) -> Self {
        Self { reader: Reader::new(cpu), padded: Vec::new() }
    }

    /// Lends a whole piece to `visit`, in its own format.
    pub fn visit_bytes(
        &mut self,
        piece: &Piece,
        visit: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if let Some(span) = piece.mapped() {
            return span.visit(visit);
        }
        let (matrix, tile) =
            (&piece.task.matrix, Tile { rows: piece.rows.clone(), columns: piece.columns.clone() });
        self.reader.lend(matrix, &tile, matrix.format, visit).map_err(|it| piece.blame(it))?
    }

    /// Calls `visit` with chunks of about `weights` weights, in the first encoding's format but
    /// with no imatrix or row scales. Each holds its tile's rows, padded to whole blocks.
    pub fn for_each(
        &mut self,
        piece: &Piece,
        weights: usize,
        mut visit: impl FnMut(&Tile, Chunk) -> Result<()>,
    ) -> Result<()> {
        let (matrix, to) = (&piece.task.matrix, piece.task.encodings[0].to);
        let (from, block_len) = (matrix.float_format(), piece.task.block_len());
        let (height, width) = match matrix.order() {
            Order::RowMajor => (
                (weights / piece.columns.len()).max(1).next_multiple_of(piece.task.row_step()),
                piece.columns.len(),
            ),
            Order::ColumnMajor if piece.task.needs_whole_rows() => (LINE_LEN, piece.columns.len()),
            Order::ColumnMajor => (
                LINE_LEN,
                (weights / piece.rows.len().min(LINE_LEN)).max(1).next_multiple_of(block_len),
            ),
        };
        let mut tiles = steps(piece.rows.clone(), height).flat_map(|rows| {
            steps(piece.columns.clone(), width)
                .map(move |columns| Tile { rows: rows.clone(), columns })
        });

        if let Some(span) = piece.mapped().filter(|_| piece.task.is_read_in_place()) {
            return span.visit(|bytes| {
                let mut chunks = bytes.chunks(from.bytes_for(height * width)).zip(tiles);
                chunks
                    .try_for_each(|(bytes, tile)| visit(&tile, Chunk::new(bytes, from, to, width)))
            });
        }
        tiles.try_for_each(|tile| {
            let width = tile.columns.len().next_multiple_of(block_len);
            let visited = self.reader.lend(matrix, &tile, from, |bytes| {
                let chunk = Chunk::new(bytes, from, to, tile.columns.len());
                visit(&tile, chunk.padded(width, &mut self.padded))
            });
            visited.map_err(|bad_weight| piece.blame(bad_weight))?
        })
    }
}

impl Piece<'_> {
    pub fn blame(&self, bad_weight: BadWeight) -> Error {
        self.task.matrix.blame(&self.task.name, bad_weight)
    }
}

fn steps(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
