//! The matrix product that runs a model, in 16-bit integers: x86 multiplies twice as many of those
//! in an instruction as it does floats.
//!
//! Each strip of 256 values in a row is scaled to a length just under 2¹⁵ and rounded. By
//! Cauchy–Schwarz no sum of products then leaves an i32. The rounding error is 0.014% of the strip's
//! root mean square, which is less than that of an f16.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use rayon::prelude::*;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;
use super::pairs::{dot, to_pair};
use super::transpose;

/// The rows and columns of a product that are one task for a thread.
const TILE: [usize; 2] = [128, 64];

const STRIP: usize = 256;
const STRIP_LENGTH: f32 = 32_700.0;

type Square<S> = [Floats<S>; LANES];

pub enum Factor<'a> {
    Rounded(Rounded),
    /// Where rounding would not pay: rows shorter than a strip, and processors other than x86.
    Floats(MatRef<'a, f32>),
}

/// A matrix in bands of [`LANES`] rows.
pub struct Rounded {
    depth: usize,
    /// The strips, from the first cache line on. Aligned allocations would fragment glibc's heap.
    words: Vec<u32>,
    range: Range<usize>,
}

/// One strip of each row of a band.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct BandStrip {
    /// Two columns in each word.
    pairs: [[u32; LANES]; STRIP / 2],
    units: [f32; LANES],
}

impl<'a> Factor<'a> {
    /// Either the rows or the columns of `matrix` are contiguous.
    pub fn new(cpu: Cpu, matrix: MatRef<'a, f32>) -> Self {
        match cfg!(target_arch = "x86_64") && matrix.ncols() >= STRIP {
            true => Self::Rounded(Rounded::new(cpu, matrix)),
            false => Self::Floats(matrix),
        }
    }
}

impl Rounded {
    fn new(cpu: Cpu, matrix: MatRef<f32>) -> Self {
        let (depth, across) = (matrix.ncols(), matrix.ncols().div_ceil(STRIP));
        let count = matrix.nrows().div_ceil(LANES) * across;
        let strip = |index: usize| {
            let (top, first) = (index / across * LANES, index % across * STRIP);
            let (height, width) = (LANES.min(matrix.nrows() - top), STRIP.min(depth - first));
            dispatch!(cpu, simd => round(simd, matrix.submatrix(top, first, height, width)))
        };
        let len = count * size_of::<BandStrip>() / 4;
        let mut words = vec![0; len + LANES];
        let start = words.as_ptr().align_offset(64) % LANES;
        let strips = bytemuck::cast_slice_mut(&mut words[start..start + len]).par_iter_mut();
        strips.with_min_len(16).enumerate().for_each(|(index, slot)| *slot = strip(index));
        Self { depth, words, range: start..start + len }
    }

    /// The band of this row, or the last.
    fn band(&self, row: usize) -> &[BandStrip] {
        let across = self.depth.div_ceil(STRIP);
        let strips: &[BandStrip] = bytemuck::cast_slice(&self.words[self.range.clone()]);
        &strips[(row / LANES * across).min(strips.len() - across)..][..across]
    }
}

impl Cpu {
    /// A Bᵀ, row by row, on all threads.
    pub fn product(self, a: MatRef<f32>, b: MatRef<f32>) -> Vec<f32> {
        let mut sums = vec![0.0; a.nrows() * b.nrows()];
        let all = MatMut::from_row_major_slice_mut(&mut sums, a.nrows(), b.nrows());
        self.add_in_tiles(all, [&Factor::new(self, a), &Factor::new(self, b)], false);
        sums
    }

    /// Adds A Bᵀ to `sums` on all threads, and may leave out what is above the diagonal.
    pub fn add_in_tiles(self, sums: MatMut<f32>, factors: [&Factor; 2], is_lower: bool) {
        let bands = sums.par_row_chunks_mut(TILE[0]).enumerate().with_max_len(1);
        bands.for_each(|(band, sums)| {
            let top = band * TILE[0];
            let width = if is_lower { top + sums.nrows() } else { sums.ncols() };
            let tiles = sums.subcols_mut(0, width).par_col_chunks_mut(TILE[1]).enumerate();
            tiles.for_each(|(tile, sums)| self.add_product(sums, factors, [top, tile * TILE[1]]));
        });
    }

    /// Adds a part of A Bᵀ to the row-major `sums`: that from `corner` on, which is at whole bands.
    pub fn add_product(self, sums: MatMut<f32>, factors: [&Factor; 2], corner: [usize; 2]) {
        match factors {
            [Factor::Rounded(a), Factor::Rounded(b)] => {
                dispatch!(self, simd => add_product(simd, sums, [a, b], corner))
            }
            [Factor::Floats(a), Factor::Floats(b)] => {
                let (a, b) =
                    (a.subrows(corner[0], sums.nrows()), b.subrows(corner[1], sums.ncols()));
                matmul(sums, Accum::Add, a, b.transpose(), 1.0, Par::Seq);
            }
            _ => unreachable!("both have rows of one length"),
        }
    }
}

#[simd]
fn add_product<S: Simd>(simd: S, sums: MatMut<f32>, factors: [&Rounded; 2], corner: [usize; 2]) {
    let ([a, b], width) = (factors, sums.ncols());
    let rows = sums.try_as_row_major_mut().expect("the sums are row-major").row_iter_mut();
    let mut rows: Vec<_> = rows.map(|row| row.as_slice_mut()).collect();
    for (top, band) in (corner[0]..).step_by(LANES).zip(rows.chunks_mut(LANES)) {
        for start in (0..width).step_by(2 * LANES) {
            let right = [0, LANES].map(|it| b.band(corner[1] + start + it));
            let squares = multiply(simd, a.band(top), right, a.depth);
            for (first, square) in (start..width).step_by(LANES).zip(&squares) {
                for (row, found) in band.iter_mut().zip(square) {
                    match row[first..].first_chunk_mut::<LANES>() {
                        Some(sums) => *sums = *(Floats::from_slice(simd, sums) + *found),
                        None => {
                            row[first..].iter_mut().zip(**found).for_each(|(sum, it)| *sum += it)
                        }
                    }
                }
            }
        }
    }
}

#[simd]
fn round<S: Simd>(simd: S, part: MatRef<f32>) -> BandStrip {
    let mut columns = [[0.0; LANES]; STRIP];
    if let Some(part) = part.try_as_row_major() {
        let mut rows = [[0.0; STRIP]; LANES];
        for (to, from) in rows.iter_mut().zip(part.row_iter()) {
            to[..part.ncols()].copy_from_slice(from.as_slice());
        }
        transpose::matrix(simd, rows.as_flattened(), STRIP, columns.as_flattened_mut(), LANES);
    } else {
        let part = part.try_as_col_major().expect("rows or columns are contiguous");
        for (to, from) in columns.iter_mut().zip(part.col_iter()) {
            match from.as_slice().try_into() {
                Ok(whole) => *to = whole,
                Err(_) => to[..part.nrows()].copy_from_slice(from.as_slice()),
            }
        }
    }
    let mut squares = [splat(simd, 0.0); 2];
    for pair in columns.as_chunks::<2>().0 {
        for i in 0..2 {
            let x = Floats::from_slice(simd, &pair[i]);
            squares[i] += x * x;
        }
    }
    // A NaN or an infinity stays in the unit, and so spoils every product.
    let units = (squares[0] + squares[1]).sqrt() * (1.0 / STRIP_LENGTH);
    let (multiplier, mut pairs) = (ratio(1.0, units), [[0; LANES]; STRIP / 2]);
    for (words, [first, second]) in pairs.iter_mut().zip(columns.as_chunks().0) {
        let (first, second) = (Floats::from_slice(simd, first), Floats::from_slice(simd, second));
        *words = *to_pair(first * multiplier, second * multiplier).bitcast::<Words<S>>();
    }
    BandStrip { pairs, units: *units }
}

/// Every row of one band by every row of two others.
#[inline(always)]
fn multiply<S: Simd>(
    simd: S,
    left: &[BandStrip],
    right: [&[BandStrip]; 2],
    depth: usize,
) -> [Square<S>; 2] {
    let mut squares = [[splat(simd, 0.0); LANES]; 2];
    for index in 0..left.len() {
        let (left, right) = (&left[index], [&right[0][index], &right[1][index]]);
        let len = (depth - index * STRIP).min(STRIP).div_ceil(2);
        // As many rows at a time as the registers hold.
        if size_of::<S::f32s>() == size_of::<Floats<S>>() {
            add_strips::<S, 8>(simd, left, right, len, &mut squares);
        } else {
            add_strips::<S, 2>(simd, left, right, len, &mut squares);
        }
    }
    squares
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
    use faer::{Mat, RowRef};

    use super::*;
    use crate::backend::synthetic;

    /// Holds one entry of A Bᵀ against its definition. faer is no judge, as on Arm it is the product.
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

    /// faer has a kernel each for vectors, tiny matrices and large ones.
    #[test]
    fn tiles_cover_a_product_of_any_shape() {
        for [rows, columns, depth] in
            [[1, 1, 1], [1, 70, 300], [5, 3, 7], [131, 67, 37], [131, 67, 259]]
        {
            let a = synthetic::weights(0, rows * depth);
            let b = synthetic::weights(1, columns * depth);
            let a = MatRef::from_row_major_slice(&a, rows, depth);
            let b = MatRef::from_row_major_slice(&b, columns, depth);
            let sums = Cpu::detect().product(a, b);
            assert_eq!(sums.len(), rows * columns);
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
            cpu.add_in_tiles(hessian, [&factor, &factor], true);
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
        // The largest sum that there can be, and an outlier.
        a[..depth].fill(3.0);
        a[depth] = 1e4;
        let mut b = synthetic::weights(1, columns * depth);
        b.iter_mut().step_by(columns).for_each(|it| *it = -0.5);
        let a = MatRef::from_row_major_slice(&a, rows, depth);
        let b = MatRef::from_column_major_slice(&b, columns, depth);
        let on = |cpu| {
            let mut sums = Mat::zeros(columns, rows);
            let [a, b] = [a, b].map(|it| Factor::new(cpu, it));
            cpu.add_product(sums.as_mut().transpose_mut(), [&a, &b], [0, 0]);
            sums
        };
        let found = on(Cpu::detect());
        for (i, j) in (0..rows).flat_map(|i| (0..columns).map(move |j| (i, j))) {
            assert_is_dot_product(found[(j, i)], a.row(i), b.row(j));
        }
        assert!(Cpu::all().all(|cpu| on(cpu) == found));
    }
}
