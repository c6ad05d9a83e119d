//! Presents a piece to the kernels as chunks: straight from the file where it can, and otherwise
//! transposed and padded, one tile at a time. The CPU gets such a tile as F32 while it is in cache.
//! A GPU gets F16 and BF16 as they are, which halves the upload.

use std::ops::Range;

use bytemuck::Pod;

use super::queue::{LINE_LEN, Piece};
use crate::backend::chunk::{BadWeight, Chunk, pad_row};
use crate::backend::cpu::Cpu;
use crate::error::{Error, Result};
use crate::format::{Format, Order};
use crate::io::Matrix;

/// The part of a matrix that a chunk holds. Its last block may be padded beyond `columns`.
pub struct Tile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// One worker's buffers.
pub struct TileReader {
    pub cpu: Cpu,
    is_for_gpu: bool,
    lines: Vec<f32>,
    decoded: Vec<f32>,
    tile: Vec<f32>,
}

/// The format in which a matrix reaches a GPU. Shaders read only floats.
pub fn gpu_format(matrix: &Matrix) -> Format {
    if matrix.format.is_float() { matrix.format } else { Format::F32 }
}

impl TileReader {
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, is_for_gpu: false, lines: Vec::new(), decoded: Vec::new(), tile: Vec::new() }
    }

    pub fn for_gpu(cpu: Cpu) -> Self {
        Self { is_for_gpu: true, ..Self::new(cpu) }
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
                let from = if self.is_for_gpu { gpu_format(matrix) } else { Format::F32 };
                let bytes = self.stage(piece, &tile, from, padded_width)?;
                visit(&tile, Chunk::new(bytes, from, to, padded_width))
            }),
        }
    }

    /// The rows of a tile as `format`, which is F32 or the source's own.
    fn stage(
        &mut self,
        piece: &Piece,
        tile: &Tile,
        format: Format,
        padded_width: usize,
    ) -> Result<&[u8]> {
        let matrix = &piece.task.matrix;
        let (lines, line, stride) = match matrix.order {
            Order::RowMajor => (&tile.rows, &tile.columns, matrix.columns),
            Order::ColumnMajor => (&tile.columns, &tile.rows, matrix.rows),
        };
        let (count, bytes_for) = (lines.len() * line.len(), |count| matrix.format.bytes_for(count));
        let bytes = sized(&mut self.lines, bytes_for(count));
        let start = matrix.offset + bytes_for(lines.start * stride + line.start);
        matrix.source.read_lines(start, bytes_for(line.len()), bytes_for(stride), bytes)?;
        let values: &[u8] = if matrix.format == format {
            bytes
        } else {
            self.decoded.resize(count, 0.0);
            self.cpu
                .decode(matrix.format, bytes, &mut self.decoded)
                .map_err(|bad| piece.blame(bad))?;
            bytemuck::cast_slice(&self.decoded)
        };

        if matrix.order == Order::RowMajor && tile.columns.len() == padded_width {
            return Ok(values);
        }
        let rows = sized(&mut self.tile, format.bytes_for(tile.rows.len() * padded_width));
        if format == Format::F32 {
            arrange(self.cpu, Cpu::transpose, matrix.order, tile, values, rows);
        } else {
            arrange(self.cpu, Cpu::transpose_halves, matrix.order, tile, values, rows);
        }
        Ok(rows)
    }
}

/// `len` bytes of a buffer, aligned for any float.
fn sized(buffer: &mut Vec<f32>, len: usize) -> &mut [u8] {
    buffer.resize(len.div_ceil(size_of::<f32>()), 0.0);
    &mut bytemuck::cast_slice_mut(buffer)[..len]
}

/// Fills `rows` from the values of a tile, which lie in `order`, and pads them.
fn arrange<T: Pod>(
    cpu: Cpu,
    transpose: fn(Cpu, &[T], usize, &mut [T], usize),
    order: Order,
    tile: &Tile,
    values: &[u8],
    rows: &mut [u8],
) {
    let (values, rows): (&[T], &mut [T]) =
        (bytemuck::cast_slice(values), bytemuck::cast_slice_mut(rows));
    let (width, padded_width) = (tile.columns.len(), rows.len() / tile.rows.len());
    match order {
        Order::ColumnMajor => transpose(cpu, values, tile.rows.len(), rows, padded_width),
        Order::RowMajor => {
            let rows = rows.chunks_mut(padded_width).zip(values.chunks(width));
            rows.for_each(|(padded, row)| padded[..width].copy_from_slice(row));
        }
    }
    rows.chunks_mut(padded_width).for_each(|row| pad_row(row, width));
}

impl Piece<'_> {
    pub fn blame(&self, bad_weight: BadWeight) -> Error {
        bad_weight.in_tensor(&self.task.name, &self.task.matrix.source)
    }
}

fn steps(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
