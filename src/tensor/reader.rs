//! Makes the values of a view.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Matrix, Tile, View};
use crate::backend::chunk::{BadWeight, Chunk};
use crate::backend::cpu::Cpu;
use crate::format::Format;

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

    /// Rows that are neighbours in the source are read together, wherever they go.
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
        for run in rows.chunk_by_mut(|a, b| a.0 + 1 == b.0) {
            let tile = Tile { rows: run[0].0..run[0].0 + run.len(), columns: columns.clone() };
            self.lend(matrix, &tile, matrix.format, |bytes| {
                let pairs = run.iter_mut().zip(bytes.chunks(row_bytes));
                pairs.for_each(|((_, output), row)| output.copy_from_slice(row));
            })?;
        }
        Ok(())
    }
}
