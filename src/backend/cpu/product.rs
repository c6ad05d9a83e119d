//! The matrix product for running a model, in 16-bit integers. One x86 instruction multiplies twice
//! as many of those as it does floats.
//!
//! Each strip of 256 values in a row is scaled to an L2 norm just under 2¹⁵ and rounded. By
//! Cauchy–Schwarz, no dot product can then overflow an i32. The rounding error is 0.014% of the
//! strip's RMS, which is less than that of an f16.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use rayon::prelude::*;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;
use super::pairs::{dot, to_pair};
use super::transpose::transpose;
use crate::backend::buffer::Buffer;

/// The rows and columns of a product that are one task for a thread.
const TILE: [usize; 2] = [128, 64];

const STRIP: usize = 256;
const STRIP_LENGTH: f32 = 32_700.0;

/// How many columns fit in one SIMD vector, at two 16-bit values in each lane.
const PAIRED: usize = 2 * LANES;

type Square<S> = [Floats<S>; LANES];

/// A matrix prepared as the A or B of a product A Bᵀ.
pub enum Factor<'a> {
    Rounded(Rounded),
    /// Unrounded values, for rows shorter than a strip and for processors other than x86, where
    /// integers would be no faster.
    Floats(MatRef<'a, f32>),
    OwnFloats(Mat<f32>),
}

/// The product A Bᵀ, where A is `left` from `left_row` on and B is `right` from `right_row` on.
/// Both row numbers must be multiples of [`LANES`].
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub left: &'a Factor<'a>,
    pub left_row: usize,
    pub right: &'a Factor<'a>,
    pub right_row: usize,
}

/// A matrix rounded to 16-bit integers, stored in bands of [`LANES`] rows.
pub struct Rounded {
    depth: usize,
    /// The [`BandStrip`]s, band after band.
    strips: Buffer,
}

/// Up to [`STRIP`] columns of one band, as integers with a scale for each row.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct BandStrip {
    /// Each lane is one row. Within each run of [`PAIRED`] columns, a word packs columns k and k +
    /// [`LANES`].
    pairs: [[u32; LANES]; STRIP / 2],
    units: [f32; LANES],
}

impl<'a> Factor<'a> {
    /// Prepares `matrix` for products. Either its rows or its columns must be contiguous.
    pub fn new(cpu: Cpu, matrix: MatRef<'a, f32>) -> Self {
        if cfg!(target_arch = "x86_64") && matrix.ncols() >= STRIP {
            Self::Rounded(Rounded::new(cpu, matrix))
        } else {
            Self::Floats(matrix)
        }
    }

    pub fn into_owned(self) -> Factor<'static> {
        match self {
            Self::Rounded(rounded) => Factor::Rounded(rounded),
            Self::Floats(matrix) => Factor::OwnFloats(matrix.to_owned()),
            Self::OwnFloats(matrix) => Factor::OwnFloats(matrix),
        }
    }

    fn floats(&self) -> MatRef<'_, f32> {
        match self {
            Self::Floats(matrix) => *matrix,
            Self::OwnFloats(matrix) => matrix.as_ref(),
            Self::Rounded(_) => unreachable!("both factors have rows of one length"),
        }
    }
}

impl<'a> Term<'a> {
    /// The product of all the rows of both factors.
    pub fn new(left: &'a Factor<'a>, right: &'a Factor<'a>) -> Self {
        Self { left, left_row: 0, right, right_row: 0 }
    }

    /// The part of the product from this row and column on.
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { left_row: self.left_row + row, right_row: self.right_row + column, ..self }
    }
}

impl Rounded {
    fn new(cpu: Cpu, matrix: MatRef<f32>) -> Self {
        let (rows, depth) = matrix.shape();
        let across = depth.div_ceil(STRIP);
        let count = rows.div_ceil(LANES) * across;
        let mut strips = Buffer::unfilled(count * size_of::<BandStrip>() / size_of::<f32>());
        let slots = bytemuck::cast_slice_mut(&mut strips).par_iter_mut().with_min_len(16);
        slots.enumerate().for_each(|(index, slot)| {
            let top = index / across * LANES;
            let first = index % across * STRIP;
            let part =
                matrix.submatrix(top, first, LANES.min(rows - top), STRIP.min(depth - first));
            if matrix.col_stride() == 1 {
                dispatch!(cpu, simd => round_rows(simd, part, slot));
            } else {
                dispatch!(cpu, simd => round_columns(simd, part, slot));
            }
        });
        Self { depth, strips }
    }

    /// Returns the band that holds `row`, or the last band if `row` is past the end.
    fn band(&self, row: usize) -> &[BandStrip] {
        let across = self.depth.div_ceil(STRIP);
        let strips: &[BandStrip] = bytemuck::cast_slice(&self.strips);
        &strips[(row / LANES * across).min(strips.len() - across)..][..across]
    }
}

impl Cpu {
    /// Computes Σ A Bᵀ over the `terms` into the row-major `sums`, on all threads. With `is_lower`,
    /// entries above the diagonal may be skipped.
    pub fn multiply_in_tiles(
        self,
        sums: MatMut<f32>,
        accum: Accum,
        terms: &[Term],
        is_lower: bool,
    ) {
        let bands = sums.par_row_chunks_mut(TILE[0]).enumerate().with_max_len(1);
        bands.for_each(|(band, sums)| {
            let top = band * TILE[0];
            let width = if is_lower { top + sums.nrows() } else { sums.ncols() };
            let tiles = sums.subcols_mut(0, width).par_col_chunks_mut(TILE[1]).enumerate();
            tiles.for_each(|(tile, sums)| {
                let terms = terms.iter().map(|term| term.from(top, tile * TILE[1]));
                self.multiply(sums, accum, &Vec::from_iter(terms));
            });
        });
    }

    /// Computes Σ A Bᵀ over the `terms` on the calling thread. There must be at least one term.
    pub fn multiply(self, mut sums: MatMut<f32>, mut accum: Accum, terms: &[Term]) {
        let mut rounded = Vec::new();
        for &Term { left, left_row, right, right_row } in terms {
            if let (Factor::Rounded(left), Factor::Rounded(right)) = (left, right) {
                rounded.push(RoundedTerm { left, left_row, right, right_row });
                continue;
            }
            let left = left.floats().subrows(left_row, sums.nrows());
            let right = right.floats().subrows(right_row, sums.ncols());
            matmul(sums.as_mut(), accum, left, right.transpose(), 1.0, Par::Seq);
            accum = Accum::Add;
        }
        if !rounded.is_empty() {
            dispatch!(self, simd => multiply_rounded(simd, sums, accum, &rounded));
        }
    }
}

struct RoundedTerm<'a> {
    left: &'a Rounded,
    left_row: usize,
    right: &'a Rounded,
    right_row: usize,
}

#[simd]
fn multiply_rounded<S: Simd>(simd: S, sums: MatMut<f32>, accum: Accum, terms: &[RoundedTerm]) {
    let width = sums.ncols();
    let rows = sums.try_as_row_major_mut().expect("the sums are row-major").row_iter_mut();
    let mut rows: Vec<_> = rows.map(|row| row.as_slice_mut()).collect();
    for (top, band) in (0..).step_by(LANES).zip(rows.chunks_mut(LANES)) {
        for start in (0..width).step_by(2 * LANES) {
            let mut squares = [[splat(simd, 0.0); LANES]; 2];
            for term in terms {
                let left = term.left.band(term.left_row + top);
                let right = [0, LANES].map(|band| term.right.band(term.right_row + start + band));
                add_bands(simd, left, right, term.left.depth, &mut squares);
            }
            for (first, square) in (start..width).step_by(LANES).zip(&squares) {
                for (row, found) in band.iter_mut().zip(square) {
                    store(*found, accum, &mut row[first..]);
                }
            }
        }
    }
}

/// Writes or adds `found` to the start of `row`, and drops any lanes past the row's end.
#[inline(always)]
fn store<S: Simd>(found: Floats<S>, accum: Accum, row: &mut [f32]) {
    match (row.first_chunk_mut::<LANES>(), accum) {
        (Some(sums), Accum::Replace) => *sums = *found,
        (Some(sums), Accum::Add) => *sums = *(Floats::from_slice(found.simd, sums) + found),
        (None, Accum::Replace) => row.copy_from_slice(&found.as_slice()[..row.len()]),
        (None, Accum::Add) => row.iter_mut().zip(*found).for_each(|(sum, term)| *sum += term),
    }
}

/// Rounds a `part` whose rows are contiguous. Rounding before the transpose halves the data to
/// transpose.
#[simd]
fn round_rows<S: Simd>(simd: S, part: MatRef<f32>, strip: &mut BandStrip) {
    let part = part.try_as_row_major().expect("rows or columns are contiguous");
    let mut squares = [[Words::splat(simd, 0); LANES]; STRIP / PAIRED];
    strip.units.fill(0.0);
    for (lane, row) in part.row_iter().enumerate() {
        let mut values = [splat(simd, 0.0); STRIP / LANES];
        for (vector, run) in values.iter_mut().zip(row.as_slice().chunks(LANES)) {
            *vector = padded(simd, run);
        }
        let unit = unit_for(splat(simd, sum_of_squares(&values).reduce_sum()));
        let multiplier = ratio(1.0, unit);
        for (square, &[first, second]) in squares.iter_mut().zip(values.as_chunks().0) {
            square[lane] = to_pair(first * multiplier, second * multiplier).bitcast();
        }
        strip.units[lane] = unit[0];
    }
    for (pairs, square) in strip.pairs.chunks_mut(LANES).zip(&squares) {
        let columns = transpose(*square);
        for k in 0..LANES {
            pairs[k] = *columns[k];
        }
    }
}

/// Rounds a `part` whose columns are contiguous.
#[simd]
fn round_columns<S: Simd>(simd: S, part: MatRef<f32>, strip: &mut BandStrip) {
    let part = part.try_as_col_major().expect("rows or columns are contiguous");
    let mut columns = [splat(simd, 0.0); STRIP];
    for (vector, column) in columns.iter_mut().zip(part.col_iter()) {
        *vector = padded(simd, column.as_slice());
    }
    let units = unit_for(sum_of_squares(&columns));
    let multiplier = ratio(1.0, units);
    for (pairs, run) in strip.pairs.chunks_mut(LANES).zip(columns.chunks(PAIRED)) {
        for (k, words) in pairs.iter_mut().enumerate() {
            let pair = to_pair(run[k] * multiplier, run[k + LANES] * multiplier);
            *words = *pair.bitcast::<Words<S>>();
        }
    }
    strip.units = *units;
}

/// Returns a strip's scale. A NaN or an infinity in the strip carries into the scale, and so shows
/// in every product.
#[inline(always)]
fn unit_for<S: Simd>(sum_of_squares: Floats<S>) -> Floats<S> {
    sum_of_squares.sqrt() * (1.0 / STRIP_LENGTH)
}

/// Loads up to [`LANES`] values into a vector, padded with zeros.
#[inline(always)]
fn padded<S: Simd>(simd: S, values: &[f32]) -> Floats<S> {
    if values.len() == LANES {
        return Floats::from_slice(simd, values);
    }
    let mut whole = [0.0; LANES];
    whole[..values.len()].copy_from_slice(values);
    Floats::from_slice(simd, &whole)
}

/// Adds to `squares` the dot product of each row of the `left` band with each row of the two
/// `right` bands.
#[inline(always)]
fn add_bands<S: Simd>(
    simd: S,
    left: &[BandStrip],
    right: [&[BandStrip]; 2],
    depth: usize,
    squares: &mut [Square<S>; 2],
) {
    for index in 0..left.len() {
        let (left, right) = (&left[index], [&right[0][index], &right[1][index]]);
        let len = (depth - index * STRIP).min(STRIP).next_multiple_of(PAIRED) / 2;
        // Take as many rows at a time as fit in the SIMD registers.
        if size_of::<S::f32s>() == size_of::<Floats<S>>() {
            add_strips::<S, 8>(simd, left, right, len, squares);
        } else {
            add_strips::<S, 2>(simd, left, right, len, squares);
        }
    }
}

#[inline(always)]
fn add_strips<S: Simd, const ROWS: usize>(
    simd: S,
    left: &BandStrip,
    right: [&BandStrip; 2],
    len: usize,
    squares: &mut [Square<S>; 2],
) {
    for top in (0..LANES).step_by(ROWS) {
        let mut sums = [[Ints::splat(simd, 0); ROWS]; 2];
        for k in 0..len {
            for row in 0..ROWS {
                let a = Words::splat(simd, left.pairs[k][top + row]).bitcast();
                for i in 0..2 {
                    sums[i][row] += dot(a, Words::from_slice(simd, &right[i].pairs[k]).bitcast());
                }
            }
        }
        for i in 0..2 {
            for row in 0..ROWS {
                let units = Floats::from_slice(simd, &right[i].units) * left.units[top + row];
                squares[i][top + row] += sums[i][row].to_float::<Floats<S>>() * units;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use faer::RowRef;

    use super::*;
    use crate::backend::synthetic;

    /// Checks one entry of A Bᵀ against a plain dot product. faer cannot be the reference, since on
    /// Arm it is the code under test.
    #[track_caller]
    fn assert_is_dot_product(found: f32, left: RowRef<f32>, right: RowRef<f32>) {
        let dot = |x: RowRef<f32>, y: RowRef<f32>| -> f64 {
            x.iter().zip(y.iter()).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum()
        };
        let expected = dot(left, right);
        let bound = 5e-4 * (dot(left, left) * dot(right, right)).sqrt();
        let depth = left.ncols();
        assert!(
            (f64::from(found) - expected).abs() <= bound,
            "{found} for {expected}, {depth} deep"
        );
    }

    /// The shapes cover faer's separate kernels for vectors, tiny matrices and large ones.
    #[test]
    fn tiles_cover_a_product_of_any_shape() {
        for [rows, columns, depth] in
            [[1, 1, 1], [1, 70, 300], [5, 3, 7], [131, 67, 37], [131, 67, 259]]
        {
            let a = synthetic::weights(0, rows * depth);
            let b = synthetic::weights(1, columns * depth);
            let a = MatRef::from_row_major_slice(&a, rows, depth);
            let b = MatRef::from_row_major_slice(&b, columns, depth);
            let cpu = Cpu::detect();
            let [left, right] = [a, b].map(|matrix| Factor::new(cpu, matrix));
            let mut sums = vec![f32::NAN; rows * columns];
            let all = MatMut::from_row_major_slice_mut(&mut sums, rows, columns);
            cpu.multiply_in_tiles(all, Accum::Replace, &[Term::new(&left, &right)], false);
            for (index, &sum) in sums.iter().enumerate() {
                assert_is_dot_product(sum, a.row(index / columns), b.row(index % columns));
            }
        }
    }

    #[test]
    fn a_hessian_adds_up_its_batches_below_the_diagonal() {
        let cpu = Cpu::detect();
        let width = TILE[0] + 5;
        let batches = [STRIP + 3, 20];
        let tokens = batches.iter().sum();
        let inputs = synthetic::weights(0, tokens * width);
        let inputs = MatRef::from_column_major_slice(&inputs, width, tokens);

        let mut sums = vec![0.0; width * width];
        for batch in [inputs.subcols(0, batches[0]), inputs.subcols(batches[0], batches[1])] {
            let factor = Factor::new(cpu, batch);
            let hessian = MatMut::from_row_major_slice_mut(&mut sums, width, width);
            cpu.multiply_in_tiles(hessian, Accum::Add, &[Term::new(&factor, &factor)], true);
        }
        for row in 0..width {
            for column in 0..=row {
                assert_is_dot_product(
                    sums[row * width + column],
                    inputs.row(row),
                    inputs.row(column),
                );
            }
        }
    }

    #[test]
    fn the_product_is_close_and_has_the_same_bits_on_every_instruction_set() {
        let ([rows, columns], depth) = ([37, 50], 601);
        let mut a = synthetic::weights(0, rows * depth);
        // A constant row gives the largest possible integer sum, and the next row has an outlier.
        a[..depth].fill(3.0);
        a[depth] = 1e4;
        let mut b = synthetic::weights(1, columns * depth);
        b.iter_mut().step_by(columns).for_each(|it| *it = -0.5);
        let a = MatRef::from_row_major_slice(&a, rows, depth);
        let b = MatRef::from_column_major_slice(&b, columns, depth);
        let on = |cpu| {
            let mut sums = Mat::zeros(columns, rows);
            let [a, b] = [a, b].map(|it| Factor::new(cpu, it));
            cpu.multiply(sums.as_mut().transpose_mut(), Accum::Add, &[Term::new(&a, &b)]);
            sums
        };
        let found = on(Cpu::detect());
        for (i, j) in (0..rows).flat_map(|i| (0..columns).map(move |j| (i, j))) {
            assert_is_dot_product(found[(j, i)], a.row(i), b.row(j));
        }
        assert!(Cpu::all().all(|cpu| on(cpu) == found));
    }
}
