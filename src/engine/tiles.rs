//! Presents a piece to the kernels as chunks: straight from the file where it can, and otherwise
//! decoded, transposed and padded, one tile at a time while that is in cache.

use std::ops::Range;

use super::queue::{LINE_LEN, Piece};
use crate::chunk::{BadWeight, Chunk};
use crate::cpu::Cpu;
use crate::error::{Error, Result};
use crate::format::{Format, Order};

/// The part of a matrix that a chunk holds. Its last block may be padded beyond `columns`.
pub struct Tile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// One worker's buffers.
pub struct TileReader {
    cpu: Cpu,
    lines: Vec<f32>,
    decoded: Vec<f32>,
    tile: Vec<f32>,
}

impl TileReader {
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, lines: Vec::new(), decoded: Vec::new(), tile: Vec::new() }
    }

    /// Calls `visit` with chunks of about `weights` weights, set up for the first encoding
    /// but with no side inputs.
    pub fn for_each(
        &mut self,
        piece: &Piece,
        weights: usize,
        mut visit: impl FnMut(&Tile, Chunk) -> Result<()>,
    ) -> Result<()> {
        let (matrix, to) = (&piece.task.matrix, piece.task.encodings[0].to);
        let block_len = piece.task.block_len();
        let (height, width) = match matrix.order {
            Order::RowMajor => (
                (weights / piece.columns.len()).max(1).next_multiple_of(piece.task.row_step()),
                piece.columns.len(),
            ),
            Order::ColumnMajor => (
                LINE_LEN,
                (weights / piece.rows.len().min(LINE_LEN)).max(1).next_multiple_of(block_len),
            ),
        };
        let mut tiles = steps(piece.rows.clone(), height).flat_map(|rows| {
            steps(piece.columns.clone(), width)
                .map(move |columns| Tile { rows: rows.clone(), columns })
        });

        match piece.contiguous_range() {
            Some(range) if matrix.format.is_float() && matrix.columns.is_multiple_of(block_len) => {
                matrix.source.visit(range, |bytes| {
                    let mut chunks =
                        bytes.chunks(matrix.format.bytes_for(height * width)).zip(tiles);
                    chunks.try_for_each(|(bytes, tile)| {
                        visit(&tile, Chunk::new(bytes, matrix.format, to, width))
                    })
                })
            }
            _ => tiles.try_for_each(|tile| {
                let padded_width = tile.columns.len().next_multiple_of(block_len);
                let values = self.stage(piece, &tile, padded_width)?;
                visit(
                    &tile,
                    Chunk::new(bytemuck::cast_slice(values), Format::F32, to, padded_width),
                )
            }),
        }
    }

    /// Pads each row with its last value, which moves neither its minimum nor its maximum.
    fn stage(&mut self, piece: &Piece, tile: &Tile, padded_width: usize) -> Result<&[f32]> {
        let matrix = &piece.task.matrix;
        let (lines, line, stride) = match matrix.order {
            Order::RowMajor => (&tile.rows, &tile.columns, matrix.columns),
            Order::ColumnMajor => (&tile.columns, &tile.rows, matrix.rows),
        };
        let (count, bytes_for) = (lines.len() * line.len(), |count| matrix.format.bytes_for(count));
        self.lines.resize(count, 0.0);
        let bytes = &mut bytemuck::cast_slice_mut(&mut self.lines)[..bytes_for(count)];
        let start = matrix.offset + bytes_for(lines.start * stride + line.start);
        matrix.source.read_lines(start, bytes_for(line.len()), bytes_for(stride), bytes)?;
        let values = if matrix.format == Format::F32 {
            &self.lines
        } else {
            self.decoded.resize(count, 0.0);
            self.cpu
                .decode(matrix.format, bytes, &mut self.decoded)
                .map_err(|bad| piece.blame(bad))?;
            &self.decoded
        };

        let width = tile.columns.len();
        if matrix.order == Order::RowMajor && width == padded_width {
            return Ok(values);
        }
        self.tile.resize(tile.rows.len() * padded_width, 0.0);
        match matrix.order {
            Order::ColumnMajor => {
                self.cpu.transpose(values, line.len(), &mut self.tile, padded_width)
            }
            Order::RowMajor => {
                let rows = self.tile.chunks_mut(padded_width).zip(values.chunks(width));
                rows.for_each(|(padded, row)| padded[..width].copy_from_slice(row));
            }
        }
        for row in self.tile.chunks_mut(padded_width) {
            let last = row[width - 1];
            row[width..].fill(last);
        }
        Ok(&self.tile)
    }
}

impl Piece<'_> {
    pub fn blame(&self, bad_weight: BadWeight) -> Error {
        bad_weight.in_tensor(&self.task.name, &self.task.matrix.source)
    }
}

fn steps(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
