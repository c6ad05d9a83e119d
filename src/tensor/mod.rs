//! Lazy views of matrices. A view says where its values come from, and holds none of them: a
//! [`Reader`] makes them a tile at a time, unless the mapped bytes of a file will do as they are.

mod coded;
mod mxfp4;
mod rounded;
mod row_norms;
mod strided;
#[cfg(test)]
mod tests;
mod tile;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::backend::buffer::Buffer;
use crate::backend::chunk::{BadWeight, Chunk};
use crate::backend::cpu::Cpu;
use crate::error::{Error, Result};
use crate::format::{Format, Order, saturated_half};
use crate::io::{Source, Span};
pub use coded::{Coded, CodedField, DecodeStep, Element};
use row_norms::{NormCache, norm};
pub use strided::{Axis, Strided};
pub use tile::Tile;

/// Equal matrices are the same view of the same open file. The hash also holds between runs.
#[derive(Clone, PartialEq, Hash)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub format: Format,
    view: View,
}

#[derive(Clone, PartialEq, Hash)]
enum View {
    /// Floats or interleaved blocks, row after row.
    Stored(Span),
    /// Floats that a file holds in any other order.
    Strided(Arc<Strided>),
    /// Codes, scales and zero points in tensors of their own.
    Coded(Arc<Coded>),
    /// The values of another matrix, rounded to a float format.
    Cast(Arc<Matrix>),
    Transposed(Arc<Matrix>),
    /// Row r is row `order[r]` of another matrix.
    Reordered {
        of: Arc<Matrix>,
        order: Arc<[usize]>,
    },
    /// The same for the columns.
    Columns {
        of: Arc<Matrix>,
        order: Arc<[usize]>,
    },
    /// The rows of several matrices of one shape, such as experts. The last may have fewer rows.
    Stacked(Arc<[Matrix]>),
    /// W + scale · B A, for W, B and A. The scale is the bits of an f32.
    PlusLowRank(Arc<[Matrix; 3]>, u32),
    RowNorms(Arc<RowNorms>),
    /// Each row of a matrix over its entry in the one row of another.
    RowsDivided {
        of: Arc<Matrix>,
        divisors: Arc<Matrix>,
    },
    /// Each column of a matrix times its entry in the one row of another.
    ColumnsMultiplied {
        of: Arc<Matrix>,
        factors: Arc<Matrix>,
    },
    /// The values of another matrix, once they have been quantized and decoded.
    Rounded {
        of: Arc<Matrix>,
        to: Format,
    },
    /// Another matrix, with each run of `group_len` columns [rotated](Cpu::rotate).
    Rotated {
        of: Arc<Matrix>,
        group_len: usize,
    },
    /// Each row of another matrix, cut into several.
    Split(Arc<Matrix>),
    /// The bits of F32 values as F16, where infinity and NaN are values like any other.
    SaturatedHalves(Span),
    /// MXFP4 as gpt-oss stores it: 16 bytes of codes for each block, and their scales apart.
    Mxfp4(Arc<[Span; 2]>),
}

/// A matrix whose rows are scaled to given L2 norms, which is how DoRA's weights are merged.
#[derive(PartialEq, Hash)]
struct RowNorms {
    of: Matrix,
    /// One row, with the norm that each row of `of` is to have.
    wanted: Matrix,
    measured: NormCache,
}

impl Matrix {
    /// `span` holds just these rows.
    pub fn stored(span: Span, format: Format, rows: usize, columns: usize) -> Self {
        Self { rows, columns, format, view: View::Stored(span) }
    }

    /// As plain a view as the strides allow. `format` is a float format.
    pub fn strided(mut values: Strided, format: Format) -> Self {
        let rows = values.rows();
        let columns = values.columns().len;
        match values.axes[..] {
            _ if values.is_contiguous() => Self::stored(values.bytes, format, rows, columns),
            [Axis { stride: 1, .. }, inner] if inner.stride > 1 => {
                values.axes.reverse();
                Self::strided(values, format).transposed()
            }
            _ => Self { rows, columns, format, view: View::Strided(values.into()) },
        }
    }

    /// Bytes, whatever they mean.
    pub fn of_bytes(span: Span) -> Self {
        let len = span.range.len();
        Self::stored(span, Format::U8, len, 1)
    }

    /// None if one of its tensors is too short for the shape that the model claims.
    pub fn coded(coded: Coded) -> Option<Self> {
        let [rows, columns] = coded.size;
        let view = coded.is_whole().then(|| View::Coded(coded.into()))?;
        Some(Self { rows, columns, format: Format::F32, view })
    }

    /// `members` are at least one, and have one shape.
    pub fn stacked(mut members: Vec<Self>) -> Self {
        if members.iter().any(|member| member.format != members[0].format) {
            members = members.into_iter().map(|member| member.cast(Format::F32)).collect();
        }
        let Self { rows, columns, format, .. } = members[0];
        Self { rows: rows * members.len(), columns, format, view: View::Stacked(members.into()) }
    }

    /// Cuts each of two matrices of one width into this many `runs` of rows, and takes a run of each
    /// in turn, as F32.
    pub fn interleaved(first: Self, second: Self, runs: usize) -> Self {
        let columns = first.columns;
        let lengths = [first.rows / runs, second.rows / runs];
        // The shorter member of a stack has to be its last.
        let (starts, members) = if first.rows >= second.rows {
            ([0, first.rows], [first, second])
        } else {
            ([second.rows, 0], [second, first])
        };
        let mut order = Vec::new();
        for run in 0..runs {
            for (start, len) in starts.into_iter().zip(lengths) {
                order.extend(start + run * len..start + (run + 1) * len);
            }
        }
        let rows = members[0].rows + members[1].rows;
        let view = View::Stacked(members.map(|member| member.cast(Format::F32)).into());
        Self { rows, columns, format: Format::F32, view }.reordered(order.into())
    }

    /// `codes` has 16 bytes for each byte of `scales`, and `rows` divides those.
    pub fn mxfp4(codes: Span, scales: Span, rows: usize) -> Self {
        let columns = mxfp4::BLOCK_LEN * scales.range.len() / rows;
        Self { rows, columns, format: Format::MXFP4, view: View::Mxfp4([codes, scales].into()) }
    }

    /// A graph's constants may be masks or epsilons, so a finite value stays finite, and only zero
    /// becomes zero.
    pub fn saturated_halves(values: Span) -> Self {
        Self {
            rows: values.range.len() / 4,
            columns: 1,
            format: Format::I16,
            view: View::SaturatedHalves(values),
        }
    }

    /// Adds scale · `left` · `right`, and rounds the sum to its own float format.
    pub fn plus_product(self, left: Self, right: Self, scale: f32) -> Self {
        let Self { rows, columns, format, .. } = self;
        let view = View::PlusLowRank(Arc::new([self, left, right]), scale.to_bits());
        Self { rows, columns, format: Format::F32, view }.cast(format)
    }

    /// Scales each row to the L2 norm that the one row of `norms` has for it.
    pub fn with_row_norms(self, norms: Self) -> Self {
        let Self { rows, columns, .. } = self;
        let scaled = RowNorms { of: self, wanted: norms, measured: NormCache::new(rows, columns) };
        let view = View::RowNorms(scaled.into());
        Self { rows, columns, format: Format::F32, view }
    }

    /// diag(`divisors`)⁻¹ · W, as F32.
    pub fn with_rows_divided(self, divisors: &[f32]) -> Self {
        let Self { rows, columns, .. } = self;
        let divisors = self.vector_beside(divisors).into();
        Self {
            rows,
            columns,
            format: Format::F32,
            view: View::RowsDivided { of: self.into(), divisors },
        }
    }

    /// W · diag(`factors`), as F32.
    pub fn with_columns_multiplied(self, factors: &[f32]) -> Self {
        let Self { rows, columns, .. } = self;
        let factors = self.vector_beside(factors).into();
        let view = View::ColumnsMultiplied { of: self.into(), factors };
        Self { rows, columns, format: Format::F32, view }
    }

    /// As F32, what the default search for `to` makes of it. No scale of `to` spans several rows.
    pub fn rounded(self, to: Format) -> Self {
        let Self { rows, columns, .. } = self;
        Self { rows, columns, format: Format::F32, view: View::Rounded { of: self.into(), to } }
    }

    /// W · H as F32, for ConvRot's block-diagonal H, which is its own inverse. `group_len` is 16, 64
    /// or 256, and divides the columns.
    pub fn rotated(self, group_len: usize) -> Self {
        let Self { rows, columns, .. } = self;
        Self {
            rows,
            columns,
            format: Format::F32,
            view: View::Rotated { of: self.into(), group_len },
        }
    }

    fn vector_beside(&self, values: &[f32]) -> Self {
        Self { rows: 1, columns: values.len(), ..self.with_values(values) }
    }

    /// Row `indices[i]` becomes row i of `rows`, which may also add rows at the end. None if that
    /// leaves a gap, or if `rows` has another width or is the larger matrix.
    pub fn with_rows_replaced(self, indices: &[usize], rows: Self) -> Option<Self> {
        let Self { rows: old_len, columns, format, .. } = self;
        let len = old_len.max(indices.iter().max()?.saturating_add(1));
        if rows.columns != columns || rows.rows > old_len || len > old_len + rows.rows {
            return None;
        }
        let mut order = Vec::from_iter((0..len).map(|row| (row < old_len).then_some(row)));
        for (new_row, &index) in indices.iter().enumerate() {
            order[index] = Some(old_len + new_row);
        }
        let both = Self {
            rows: old_len + rows.rows,
            columns,
            format,
            view: View::Stacked([self, rows.cast(format)].into()),
        };
        Some(both.reordered(order.into_iter().collect::<Option<_>>()?))
    }

    /// The same values in rows of `len`, which divides their number. None if the view cannot be read
    /// that way.
    pub fn with_row_len(self, len: usize) -> Option<Self> {
        let Self { columns, format, .. } = self;
        match &self.view {
            _ if len == columns => Some(self),
            View::Stored(_) => Some(self.recut(len)),
            View::Cast(of) => Some(Self::clone(of).with_row_len(len)?.cast(format)),
            View::Split(of) => Self::clone(of).with_row_len(len),
            _ if columns.is_multiple_of(len) => {
                let rows = self.weights() / len;
                Some(Self { rows, columns: len, format, view: View::Split(self.into()) })
            }
            _ => None,
        }
    }

    /// Reads both up to their first difference. A NaN counts as one.
    pub fn has_values_of(&self, other: &Self) -> bool {
        const BAND: usize = 256;
        let Self { rows, columns, .. } = *self;
        let is_same_band = |first: usize| {
            let band = Tile { rows: first..rows.min(first + BAND), columns: 0..columns };
            self.read(&band).is_ok_and(|values| other.read(&band) == Ok(values))
        };
        self == other
            || ([rows, columns] == [other.rows, other.columns]
                && (0..rows).step_by(BAND).all(is_same_band))
    }

    /// Floats in memory that take this matrix's place, also in messages.
    pub fn with_values(&self, values: &[f32]) -> Self {
        self.with_buffer(values.to_vec().into())
    }

    /// The same with no copy.
    pub fn with_buffer(&self, values: Buffer) -> Self {
        let source = Source::owned(self.source().path(), values);
        Self::stored(Span::whole(source), Format::F32, self.rows, self.columns)
    }

    /// `to` is a float format.
    pub fn cast(self, to: Format) -> Self {
        if to == self.format {
            return self;
        }
        Self { rows: self.rows, columns: self.columns, format: to, view: View::Cast(self.into()) }
    }

    /// The values from before a [cast](Self::cast).
    pub fn uncast(&self) -> &Self {
        if let View::Cast(source) = &self.view { source } else { self }
    }

    /// Column c of the result is column `order[c]` of this matrix.
    pub fn with_columns(self, order: Arc<[usize]>) -> Self {
        let format = self.float_format();
        Self {
            rows: self.rows,
            columns: order.len(),
            format,
            view: View::Columns { of: self.cast(format).into(), order },
        }
    }

    pub fn transposed(self) -> Self {
        let format = self.float_format();
        Self {
            rows: self.columns,
            columns: self.rows,
            format,
            view: View::Transposed(self.cast(format).into()),
        }
    }

    /// Row r of the result is row `order[r]` of this matrix.
    pub fn reordered(self, order: Arc<[usize]>) -> Self {
        let Self { columns, format, .. } = self;
        // An order that undoes another leaves the matrix to be read in place again.
        if let View::Reordered { of, order: earlier } = &self.view
            && order.iter().map(|&row| earlier[row]).eq(0..of.rows)
        {
            return Self::clone(of);
        }
        Self {
            rows: order.len(),
            columns,
            format,
            view: View::Reordered { of: self.into(), order },
        }
    }

    /// As plain a view as these rows allow, so that a member of a stack is read in place again.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        match (&self.view, self.mapped(rows.clone())) {
            _ if rows.len() == self.rows => self.clone(),
            (_, Some(span)) => Self::stored(span, self.format, rows.len(), self.columns),
            (View::Cast(of), _) => of.slice(rows).cast(self.format),
            (View::Stacked(members), _)
                if rows.start / members[0].rows == (rows.end - 1) / members[0].rows =>
            {
                let index = rows.start / members[0].rows;
                let first = rows.start % members[0].rows;
                members[index].slice(first..first + rows.len())
            }
            (View::Mxfp4(parts), _) => {
                let part = |span: &Span| span.part(rows.clone(), span.range.len() / self.rows);
                Self::mxfp4(part(&parts[0]), part(&parts[1]), rows.len())
            }
            _ => self.clone().reordered(rows.collect()),
        }
    }

    /// The same values in rows of another length, for a task to which rows mean nothing. Only a
    /// stored matrix can be cut anew; any other keeps its rows.
    pub fn recut(self, columns: usize) -> Self {
        match self.view {
            View::Stored(_) => Self { rows: self.weights() / columns, columns, ..self },
            _ => self,
        }
    }

    pub fn weights(&self) -> usize {
        self.rows * self.columns
    }

    pub fn bytes(&self) -> usize {
        self.format.bytes_for(self.weights())
    }

    pub fn is_coded(&self) -> bool {
        match &self.view {
            View::Rotated { of, .. } => of.is_coded(),
            view => matches!(view, View::Coded(_)),
        }
    }

    /// The format in which a kernel gets its values. Kernels read only floats.
    pub fn float_format(&self) -> Format {
        if self.format.is_float() { self.format } else { Format::F32 }
    }

    /// Whether its rows or its columns are contiguous in the file.
    pub fn order(&self) -> Order {
        match &self.view {
            View::Stored(_) | View::Coded(_) | View::Mxfp4(_) | View::SaturatedHalves(_) => {
                Order::RowMajor
            }
            View::Cast(of) | View::Reordered { of, .. } | View::Columns { of, .. } => of.order(),
            View::Rounded { .. } | View::Rotated { .. } | View::Strided(_) => Order::RowMajor,
            View::Stacked(members) => members[0].order(),
            View::PlusLowRank(terms, _) => terms[0].order(),
            View::RowNorms(scaled) => scaled.of.order(),
            View::Split(of) | View::RowsDivided { of, .. } | View::ColumnsMultiplied { of, .. } => {
                of.order()
            }
            View::Transposed(of) if of.order() == Order::RowMajor => Order::ColumnMajor,
            View::Transposed(_) => Order::RowMajor,
        }
    }

    /// The bytes of these rows, if a file holds them as they are.
    pub fn mapped(&self, rows: Range<usize>) -> Option<Span> {
        let View::Stored(span) = &self.view else { return None };
        Some(span.part(rows, self.format.bytes_for(self.columns)))
    }

    /// The stretch of a file that its values, or its codes, are read from.
    pub fn origin(&self) -> &Span {
        match &self.view {
            View::Stored(span) | View::SaturatedHalves(span) => span,
            View::Strided(values) => &values.bytes,
            View::Mxfp4(parts) => &parts[0],
            View::Stacked(members) => members[0].origin(),
            View::PlusLowRank(terms, _) => terms[0].origin(),
            View::RowNorms(scaled) => scaled.of.origin(),
            View::Coded(coded) => &coded.codes.bytes,
            View::Cast(of)
            | View::Split(of)
            | View::RowsDivided { of, .. }
            | View::ColumnsMultiplied { of, .. }
            | View::Rounded { of, .. }
            | View::Rotated { of, .. }
            | View::Transposed(of)
            | View::Reordered { of, .. }
            | View::Columns { of, .. } => of.origin(),
        }
    }

    pub fn source(&self) -> &Source {
        &self.origin().source
    }

    /// The error for a bad weight in this matrix, which is called `name`.
    pub fn blame(&self, name: &str, bad_weight: BadWeight) -> Error {
        Error::input(self.source().path(), format!("tensor '{name}' {bad_weight}")).in_tensor(name)
    }

    /// Decodes a tile, row by row.
    pub fn read(&self, tile: &Tile) -> Result<Vec<f32>, BadWeight> {
        let mut values = vec![0f32; tile.weights()];
        Reader::new(Cpu::detect()).read_finite(self, tile, &mut values)?;
        Ok(values)
    }

    /// Decodes whole rows of the matrix, which is called `name`.
    pub fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let values = self.read(&Tile { rows, columns: 0..self.columns });
        values.map_err(|bad_weight| self.blame(name, bad_weight))
    }

    pub fn read_all(&self, name: &str) -> Result<Vec<f32>> {
        self.read_rows(name, 0..self.rows)
    }
}

/// Makes the values of views. Each thread has one, and keeps its buffers from tile to tile.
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
        let cpu = self.cpu;
        let from = matrix.format;
        let height = tile.rows.len();
        let width = tile.columns.len();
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
                    [first, width, matrix.columns].map(|count| to.bytes_for(count));
                span.fill_if_hollow();
                span.source.read_lines(span.range.start + start, len, stride, output);
                Ok(())
            }
            View::Strided(values) => {
                values.read(tile, output);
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
                let whole = Tile { rows: tile.rows.clone(), columns: 0..of.columns };
                let len = to.bytes_for(1);
                self.lend(of, &whole, to, |bytes| {
                    let rows = bytes.chunks(len * of.columns);
                    let values = rows.flat_map(|row| {
                        order[tile.columns.clone()].iter().map(move |at| &row[at * len..][..len])
                    });
                    for (slot, value) in output.chunks_mut(len).zip(values) {
                        slot.copy_from_slice(value);
                    }
                })
            }
            View::Stacked(members) => {
                let each = members[0].rows;
                let mut row = tile.rows.start;
                let mut rest = output;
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
                let [base, left, right] = &**terms;
                self.read(base, tile, to, output)?;
                add_product(left, right, f32::from_bits(*scale), tile, cast_slice_mut(output))
            }
            View::RowNorms(scaled) => {
                self.read(&scaled.of, tile, to, output)?;
                scaled.rescale(tile, cast_slice_mut(output))
            }
            View::RowsDivided { of, divisors } => {
                self.read(of, tile, to, output)?;
                let divisors = divisors.read(&Tile { rows: 0..1, columns: tile.rows.clone() })?;
                for (row, divisor) in
                    cast_slice_mut::<_, f32>(output).chunks_mut(width).zip(divisors)
                {
                    row.iter_mut().for_each(|value| *value /= divisor);
                }
                Ok(())
            }
            View::ColumnsMultiplied { of, factors } => {
                self.read(of, tile, to, output)?;
                let factors = factors.read(&Tile { rows: 0..1, columns: tile.columns.clone() })?;
                for row in cast_slice_mut::<_, f32>(output).chunks_mut(width) {
                    row.iter_mut().zip(&factors).for_each(|(value, factor)| *value *= factor);
                }
                Ok(())
            }
            View::Rounded { of, to: format } => {
                let mut values =
                    of.read(&Tile { rows: tile.rows.clone(), columns: 0..of.columns })?;
                rounded::round(cpu, *format, of.columns, &mut values)?;
                let rows = cast_slice_mut::<_, f32>(output).chunks_mut(width);
                for (row, whole) in rows.zip(values.chunks(of.columns)) {
                    row.copy_from_slice(&whole[tile.columns.clone()]);
                }
                Ok(())
            }
            View::Rotated { of, group_len } => {
                let Range { start, end } = tile.columns;
                let groups = start / group_len * group_len..end.next_multiple_of(*group_len);
                if groups == tile.columns {
                    self.read(of, tile, to, output)?;
                    cpu.rotate(*group_len, cast_slice_mut(output));
                    return Ok(());
                }
                let wider = Tile { rows: tile.rows.clone(), columns: groups.clone() };
                self.lend(matrix, &wider, to, |bytes| {
                    let rows = cast_slice::<_, f32>(bytes).chunks(groups.len());
                    for (slot, row) in cast_slice_mut::<_, f32>(output).chunks_mut(width).zip(rows)
                    {
                        slot.copy_from_slice(&row[start - groups.start..][..width]);
                    }
                })
            }
            View::Split(of) => {
                let parts = of.columns / matrix.columns;
                let rows = tile.rows.start / parts..tile.rows.end.div_ceil(parts);
                let [start, len, stride] =
                    [tile.columns.start, width, matrix.columns].map(|count| to.bytes_for(count));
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
                mxfp4::read(codes, scales, matrix.columns, tile, output);
                Ok(())
            }
        }
    }

    /// The same as F32, where NaN and infinity are errors.
    pub fn read_finite(
        &mut self,
        matrix: &Matrix,
        tile: &Tile,
        values: &mut [f32],
    ) -> Result<(), BadWeight> {
        self.read(matrix, tile, Format::F32, cast_slice_mut(values))?;
        let is_finite = values.iter().fold(true, |so_far, value| so_far & value.is_finite());
        if is_finite { Ok(()) } else { Err(BadWeight::NotFinite) }
    }

    /// Reads a tile into a spare buffer, and lends that to `borrower`.
    pub fn lend<T>(
        &mut self,
        matrix: &Matrix,
        tile: &Tile,
        to: Format,
        borrower: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, BadWeight> {
        let mut buffer = self.spare.pop().unwrap_or_default();
        let len = to.bytes_for(tile.weights());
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
            let first = run[0].0;
            let last = run[run.len() - 1].0;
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

impl RowNorms {
    /// `values` is that tile of `of`.
    fn rescale(&self, tile: &Tile, values: &mut [f32]) -> Result<(), BadWeight> {
        let columns = self.of.columns;
        let wanted = self.wanted.read(&Tile { rows: 0..1, columns: tile.rows.clone() })?;
        let read_rows = |rows| self.of.read(&Tile { rows, columns: 0..columns });
        let rows = values.chunks_mut(tile.columns.len()).zip(tile.rows.clone());
        for ((row, index), wanted) in rows.zip(wanted) {
            let is_whole = row.len() == columns;
            let found =
                if is_whole { norm(row) } else { self.measured.norm_of(index, read_rows)? };
            let factor = wanted / found;
            row.iter_mut().for_each(|value| *value *= factor);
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
    let rank = left.columns;
    let width = tile.columns.len();
    let left = left.read(&Tile { rows: tile.rows.clone(), columns: 0..rank })?;
    let right = right.read(&Tile { rows: 0..rank, columns: tile.columns.clone() })?;
    let mut sums = vec![0.0; width];
    for (row, factors) in values.chunks_mut(width).zip(left.chunks(rank)) {
        sums.fill(0.0);
        for (factor, line) in factors.iter().zip(right.chunks(width)) {
            sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += factor * value);
        }
        row.iter_mut().zip(&sums).for_each(|(value, sum)| *value += sum * scale);
    }
    Ok(())
}
