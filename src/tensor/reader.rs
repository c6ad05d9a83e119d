//! Makes the values of a view.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Matrix, Tile, View};
use crate::backend::chunk::{BadWeight, Chunk};
use crate::backend::cpu::Cpu;
use crate::format::{Format, saturated_half};
use crate::io::Span;

/// One thread's buffers, which it keeps from tile to tile.
pub struct Reader {
    cpu: Cpu,
    /// A view of a view needs one for each level. As f32, they are aligned for any format.
    spare: Vec<Vec<f32>>,
}

impl Reader {
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, spare: Vec::new() }
    }

    /// Fills `output` with the rows of a tile as `to`, which is the matrix's format or a float.
    pub fn read(
        &mut self,
        matrix: &Matrix,
        tile: &Tile,
        to: Format,
        output: &mut [u8],
    ) -> Result<(), BadWeight> {
        let (cpu, from) = (self.cpu, matrix.format);
        let (height, width) = (tile.rows.len(), tile.columns.len());
        match &matrix.view {
            _ if output.is_empty() => Ok(()),
            _ if from != to && to == Format::F32 => self.lend(matrix, tile, from, |bytes| {
                cpu.decode(from, bytes, cast_slice_mut(output))
            })?,
            _ if from != to => {
                let floats = matrix.float_format();
                let cast = |bytes: &[u8]| cpu.encode(Chunk::new(bytes, floats, to, 1), output);
                self.lend(matrix, tile, floats, cast)?
            }
            View::Stored(span) => {
                let first = tile.rows.start * matrix.columns + tile.columns.start;
                let [start, len, stride] =
                    [first, width, matrix.columns].map(|it| to.bytes_for(it));
                span.fill_if_hollow();
                span.source.read_lines(span.range.start + start, len, stride, output);
                Ok(())
            }
            View::Coded(coded) => {
                coded.read(tile, cast_slice_mut(output));
                Ok(())
            }
            View::Cast(of) => self.read(of, tile, to, output),
            View::Transposed(of) => self.lend(of, &tile.transposed(), to, |lines| match to {
                Format::F32 => {
                    cpu.transpose(cast_slice(lines), height, cast_slice_mut(output), width)
                }
                _ => cpu.transpose_halves(cast_slice(lines), height, cast_slice_mut(output), width),
            }),
            View::Reordered { of, order } => {
                self.gather(of, &order[tile.rows.clone()], tile, output)
            }
            View::Columns { of, order } => {
                let (whole, len) =
                    (Tile { rows: tile.rows.clone(), columns: 0..of.columns }, to.bytes_for(1));
                self.lend(of, &whole, to, |bytes| {
                    let rows = bytes.chunks(len * of.columns);
                    let values = rows.flat_map(|row| {
                        order[tile.columns.clone()].iter().map(move |at| &row[at * len..][..len])
                    });
                    output
                        .chunks_mut(len)
                        .zip(values)
                        .for_each(|(slot, it)| slot.copy_from_slice(it));
                })
            }
            View::Stacked(members) => {
                let (each, mut row, mut rest) = (members[0].rows, tile.rows.start, output);
                while row < tile.rows.end {
                    let rows = row % each..each.min(row % each + tile.rows.end - row);
                    let part = Tile { rows, columns: tile.columns.clone() };
                    let output =
                        rest.split_off_mut(..to.bytes_for(part.weights())).unwrap_or_default();
                    self.read(&members[row / each], &part, to, output)?;
                    row += part.rows.len();
                }
                Ok(())
            }
            View::PlusLowRank(terms, scale) => {
                self.read(&terms[0], tile, to, output)?;
                add_product(
                    &terms[1],
                    &terms[2],
                    f32::from_bits(*scale),
                    tile,
                    cast_slice_mut(output),
                )
            }
            View::RowNorms(scaled) => {
                self.read(&scaled.of, tile, to, output)?;
                scaled.rescale(tile, cast_slice_mut(output))
            }
            View::Split(of) => {
                let parts = of.columns / matrix.columns;
                let rows = tile.rows.start / parts..tile.rows.end.div_ceil(parts);
                let [start, len, stride] =
                    [tile.columns.start, width, matrix.columns].map(|it| to.bytes_for(it));
                self.lend(of, &Tile { rows, columns: 0..of.columns }, to, |bytes| {
                    let rows = bytes.chunks(stride).skip(tile.rows.start % parts);
                    for (slot, row) in output.chunks_mut(len).zip(rows) {
                        slot.copy_from_slice(&row[start..start + len]);
                    }
                })
            }
            View::SaturatedHalves(values) => {
                values.part(tile.rows.clone(), 4).visit(|bytes| {
                    for (half, &value) in
                        output.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0)
                    {
                        *half = saturated_half(f32::from_le_bytes(value)).to_le_bytes();
                    }
                });
                Ok(())
            }
            View::Mxfp4(parts) => {
                let [codes, scales] = &**parts;
                read_mxfp4(codes, scales, matrix.columns / 32, tile, output);
                Ok(())
            }
        }
    }

    /// Reads a tile into a spare buffer, and lends that to `borrower`.
    pub fn lend<T>(
        &mut self,
        matrix: &Matrix,
        tile: &Tile,
        to: Format,
        borrower: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, BadWeight> {
        let (mut buffer, len) =
            (self.spare.pop().unwrap_or_default(), to.bytes_for(tile.weights()));
        buffer.resize(buffer.len().max(len.div_ceil(size_of::<f32>())), 0.0);
        let bytes = &mut cast_slice_mut(&mut buffer)[..len];
        let result = self.read(matrix, tile, to, bytes).map(|()| borrower(bytes));
        self.spare.push(buffer);
        result
    }

    /// Rows that lie close together in the source are read together, wherever they go.
    fn gather(
        &mut self,
        matrix: &Matrix,
        source_rows: &[usize],
        Tile { columns, .. }: &Tile,
        output: &mut [u8],
    ) -> Result<(), BadWeight> {
        let row_bytes = matrix.format.bytes_for(columns.len());
        let mut rows: Vec<_> =
            source_rows.iter().copied().zip(output.chunks_mut(row_bytes)).collect();
        rows.sort_unstable_by_key(|(source_row, _)| *source_row);
        for run in rows.chunk_by_mut(|a, b| b.0 - a.0 <= 2) {
            let (first, last) = (run[0].0, run[run.len() - 1].0);
            let tile = Tile { rows: first..last + 1, columns: columns.clone() };
            self.lend(matrix, &tile, matrix.format, |bytes| {
                for (row, output) in run {
                    output.copy_from_slice(&bytes[(*row - first) * row_bytes..][..row_bytes]);
                }
            })?;
        }
        Ok(())
    }
}

/// Adds a tile of scale · `left` · `right`. Each sum is taken in the order of the rank, and so has
/// the same bits in any tile.
fn add_product(
    left: &Matrix,
    right: &Matrix,
    scale: f32,
    tile: &Tile,
    values: &mut [f32],
) -> Result<(), BadWeight> {
    let (rank, width) = (left.columns, tile.columns.len());
    let left = left.read(&Tile { rows: tile.rows.clone(), columns: 0..rank })?;
    let right = right.read(&Tile { rows: 0..rank, columns: tile.columns.clone() })?;
    let mut sums = vec![0.0; width];
    for (row, factors) in values.chunks_mut(width).zip(left.chunks(rank)) {
        sums.fill(0.0);
        for (factor, line) in factors.iter().zip(right.chunks(width)) {
            sums.iter_mut().zip(line).for_each(|(sum, it)| *sum += factor * it);
        }
        row.iter_mut().zip(&sums).for_each(|(value, sum)| *value += sum * scale);
    }
    Ok(())
}

/// The source has weights 2i and 2i + 1 in byte i of a block. ggml has the scale, and then weights
/// i and i + 16 in byte i. The low nibble comes first in both.
fn read_mxfp4(codes: &Span, scales: &Span, row_blocks: usize, tile: &Tile, output: &mut [u8]) {
    let (first, width) =
        (tile.rows.start * row_blocks + tile.columns.start / 32, tile.columns.len() / 32);
    let read = |span: &Span, len: usize| {
        let mut bytes = vec![0; tile.rows.len() * width * len];
        span.source.read_lines(
            span.range.start + first * len,
            width * len,
            row_blocks * len,
            &mut bytes,
        );
        bytes
    };
    let (codes, scales) = (read(codes, 16), read(scales, 1));
    let blocks =
        output.as_chunks_mut::<17>().0.iter_mut().zip(codes.as_chunks::<16>().0).zip(scales);
    for ((block, codes), scale) in blocks {
        block[0] = scale;
        for i in 0..8 {
            block[1 + 2 * i] = codes[i] & 0x0f | codes[i + 8] << 4;
            block[2 + 2 * i] = codes[i] >> 4 | codes[i + 8] & 0xf0;
        }
    }
}
