//! Cuts a piece into chunks for the kernels. A chunk is the mapped file itself if that holds float
//! rows of whole blocks. Otherwise it is one tile, decoded or transposed into a buffer.

use std::ops::Range;

use super::queue::{LINE_LEN, Piece};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::error::Result;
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
        let matrix = &piece.task.matrix;
        let tile = Tile { rows: piece.rows.clone(), columns: piece.columns.clone() };
        let visited = self.reader.lend(matrix, &tile, matrix.format, visit);
        visited.map_err(|bad_weight| piece.blame(bad_weight))?
    }

    /// Calls `visit` with chunks of about `weights` weights, in the first encoding's format but
    /// with no imatrix or row scales. Each holds its tile's rows, padded to whole blocks.
    pub fn for_each(
        &mut self,
        piece: &Piece,
        weights: usize,
        mut visit: impl FnMut(&Tile, Chunk) -> Result<()>,
    ) -> Result<()> {
        let task = piece.task;
        let matrix = &task.matrix;
        let from = matrix.float_format();
        let to = task.encodings[0].to;
        let block_len = task.block_len();
        let [height, width] = tile_shape(piece, weights);
        let mut tiles = steps(piece.rows.clone(), height).flat_map(|rows| {
            steps(piece.columns.clone(), width)
                .map(move |columns| Tile { rows: rows.clone(), columns })
        });

        if task.is_read_in_place()
            && let Some(span) = piece.mapped()
        {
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

/// The rows and columns of a tile of about `weights` weights.
fn tile_shape(piece: &Piece, weights: usize) -> [usize; 2] {
    let task = piece.task;
    match task.matrix.order() {
        Order::RowMajor => {
            let height = (weights / piece.columns.len()).max(1);
            [height.next_multiple_of(task.row_step()), piece.columns.len()]
        }
        Order::ColumnMajor if task.needs_whole_rows() => [LINE_LEN, piece.columns.len()],
        Order::ColumnMajor => {
            let width = (weights / piece.rows.len().min(LINE_LEN)).max(1);
            [LINE_LEN, width.next_multiple_of(task.block_len())]
        }
    }
}

fn steps(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
