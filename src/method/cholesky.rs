//! The blocked Cholesky factorization of a Hessian, and solves with it. Nearly all of its work is
//! products of panels, so it runs at the speed of the model's own products, on either backend.
//!
//! GPTQ needs H = Rᵀ R with R lower triangular, which is factored from the last panel to the first.
//! H has a diagonal of 1 here, so that rounding a panel to 16 bits costs every column the same.

use std::ops::Range;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::backend::buffer::Buffer;
use crate::backend::gptq::PANEL;
use crate::error::Result;
use crate::runtime::{Multiplier, Operand};

pub struct Cholesky {
    multiplier: Multiplier,
    columns: usize,
    panels: Vec<Panel>,
}

/// Up to 256 rows of R.
struct Panel {
    first: usize,
    end: usize,
    /// The rows in row-major order, each with columns `0..end`.
    rows: Buffer,
    /// The transpose of the part of `rows` left of the diagonal block. The first panel has no such
    /// part.
    transposed: Option<Operand>,
    /// The inverse of the diagonal block.
    inverse: Mat<f32>,
}

impl Cholesky {
    /// Factors H, or returns None if it is not positive definite. `fill_row(k, row)` must write row
    /// k of H, at least up to the diagonal.
    pub fn new(
        columns: usize,
        fill_row: impl Fn(usize, &mut [f32]) + Sync,
        multiplier: &Multiplier,
    ) -> Result<Option<Self>> {
        let multiplier = multiplier.for_operands_of(PANEL.min(columns) * columns);
        let mut panels = Vec::new();
        for first in (0..columns).step_by(PANEL).rev() {
            let end = columns.min(first + PANEL);
            let mut rows = Buffer::unfilled((end - first) * end);
            // The rows are negated, because the multiplier can add a product but cannot subtract
            // one.
            rows.par_chunks_mut(end).zip(first..end).for_each(|(row, k)| {
                fill_row(k, row);
                row.iter_mut().for_each(|value| *value = -*value);
            });
            match Panel::new(first..end, rows, &panels, &multiplier)? {
                Some(panel) => panels.push(panel),
                None => return Ok(None),
            }
        }
        panels.reverse();
        Ok(Some(Self { multiplier, columns, panels }))
    }

    /// Multiplies each of the `rows` by H⁻¹ = R⁻¹ R⁻ᵀ.
    pub fn solve(&self, rows: &mut [f32]) -> Result<()> {
        let Self { multiplier, columns, .. } = self;
        for rows in rows.chunks_mut(multiplier.rows_at_once(*columns) * columns) {
            let count = rows.len() / columns;
            let mut rows = MatMut::from_row_major_slice_mut(rows, count, *columns);
            self.solve_from_last(rows.as_mut())?;
            self.solve_from_first(rows)?;
        }
        Ok(())
    }

    /// Replaces `rows`, C, with Y = −C R⁻¹. Panel p of Y is −(C_p + Σ Y_q R_qp) R_pp⁻¹, summed over
    /// q > p.
    fn solve_from_last(&self, mut rows: MatMut<f32>) -> Result<()> {
        let multiplier = &self.multiplier;
        let mut solved: Vec<(Operand, &Operand)> = Vec::new();
        for panel in self.panels.iter().rev() {
            let mut part = rows.as_mut().subcols_mut(panel.first, panel.end - panel.first);
            let pairs: Vec<_> =
                solved.iter().map(|(y, r)| [y.from(0), r.from(panel.first)]).collect();
            if !pairs.is_empty() {
                multiplier.multiply(part.as_mut(), Accum::Add, &pairs)?;
            }
            times_negated(part.as_mut(), panel.inverse.as_ref(), multiplier)?;
            if let Some(transposed) = &panel.transposed {
                solved.push((multiplier.operand(part.as_ref()), transposed));
            }
        }
        Ok(())
    }

    /// Replaces `rows`, Y, with X = −Y R⁻ᵀ. Panel p of X is −(Y_p + Σ X_q R_pqᵀ) R_pp⁻ᵀ, summed
    /// over q < p.
    fn solve_from_first(&self, mut rows: MatMut<f32>) -> Result<()> {
        let multiplier = &self.multiplier;
        let mut solved = Vec::new();
        for panel in &self.panels {
            let mut part = rows.as_mut().subcols_mut(panel.first, panel.end - panel.first);
            let square =
                |earlier: usize| multiplier.operand(panel.matrix().subcols(earlier * PANEL, PANEL));
            let squares: Vec<_> = (0..solved.len()).map(square).collect();
            let pairs: Vec<_> = solved
                .iter()
                .zip(&squares)
                .map(|(x, r): (&Operand, _)| [x.from(0), r.from(0)])
                .collect();
            if !pairs.is_empty() {
                multiplier.multiply(part.as_mut(), Accum::Add, &pairs)?;
            }
            times_negated(part.as_mut(), panel.inverse.transpose(), multiplier)?;
            solved.push(multiplier.operand(part.as_ref()));
        }
        Ok(())
    }

    /// Returns the rows of R, panel by panel. Each row stops at the last column of its panel.
    pub fn into_panels(self) -> Vec<Buffer> {
        self.panels.into_iter().map(|panel| panel.rows).collect()
    }
}

impl Panel {
    /// Factors one panel, given its `rows` of −H and the `later` panels, which are already
    /// factored.
    fn new(
        range: Range<usize>,
        mut rows: Buffer,
        later: &[Self],
        multiplier: &Multiplier,
    ) -> Result<Option<Self>> {
        let Range { start: first, end } = range;
        let width = end - first;
        let mut matrix = MatMut::from_row_major_slice_mut(&mut rows, width, end);
        // −S = −H_p + Σ R_qpᵀ R_q, the Schur complement.
        let later = later.iter().flat_map(|panel| &panel.transposed);
        let pairs: Vec<_> = later.map(|rows| [rows.from(first), rows.from(0)]).collect();
        if !pairs.is_empty() {
            multiplier.multiply(matrix.as_mut(), Accum::Add, &pairs)?;
        }

        let (mut left, mut square) = matrix.split_at_col_mut(first);
        let Some(factor) = factor_square(-square.as_ref()) else { return Ok(None) };
        square.copy_from(&factor);
        let mut inverse = Mat::zeros(width, width);
        invert_lower_triangular(inverse.as_mut(), factor.as_ref(), Par::Seq);

        let mut transposed = None;
        if first > 0 {
            // The rest of the panel is R_pp⁻ᵀ S.
            let [a, b] = [(-&inverse).transpose(), left.as_ref().transpose()]
                .map(|it| multiplier.operand(it));
            multiplier.multiply(left.as_mut(), Accum::Replace, &[[a.from(0), b.from(0)]])?;
            transposed = Some(multiplier.operand(left.as_ref().transpose()));
        }
        Ok(Some(Self { first, end, rows, transposed, inverse }))
    }

    fn matrix(&self) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(&self.rows, self.end - self.first, self.end)
    }
}

/// The lower triangular R with Rᵀ R = `square`, of which only the lower triangle is read.
fn factor_square(square: Mat<f32>) -> Option<Mat<f32>> {
    // faer finds L Lᵀ. With both axes reversed, that is Rᵀ R.
    let mut reversed = square.transpose().reverse_rows_and_cols().to_owned();
    let scratch = cholesky_in_place_scratch::<f32>(square.nrows(), Par::Seq, Default::default());
    let mut scratch = MemBuffer::new(scratch);
    let stack = MemStack::new(&mut scratch);
    cholesky_in_place(reversed.as_mut(), Default::default(), Par::Seq, stack, Default::default())
        .ok()?;
    let mut factor = Mat::zeros(square.nrows(), square.ncols());
    factor.copy_from_triangular_lower(reversed.transpose().reverse_rows_and_cols());
    Some(factor)
}

/// `rows` become −`rows` · `square`.
fn times_negated(rows: MatMut<f32>, square: MatRef<f32>, multiplier: &Multiplier) -> Result<()> {
    let [a, b] = [rows.as_ref(), (-square).transpose()].map(|matrix| multiplier.operand(matrix));
    multiplier.multiply(rows, Accum::Replace, &[[a.from(0), b.from(0)]])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::Gpu;
    use crate::backend::synthetic;
    use crate::backend::testing::adapter;

    /// An entry of a Hessian whose neighbouring columns are strongly correlated.
    fn entry(i: usize, k: usize) -> f32 {
        0.8f32.powi(i.abs_diff(k).min(100) as i32)
    }

    #[test]
    fn a_solve_undoes_the_product_on_either_backend() {
        let columns = 2 * PANEL + 24;
        let mut multipliers = vec![Multiplier::HOST];
        if let Some(adapter) = adapter() {
            let stream = Gpu::open(&adapter).unwrap().stream().unwrap();
            multipliers.push(Multiplier::on(stream, PANEL * columns));
        }
        let expected = synthetic::weights(0, 3 * columns);
        let mut products = Vec::new();
        for row in expected.chunks(columns) {
            let product = |k: usize| (0..columns).map(|i| row[i] * entry(i, k)).sum::<f32>();
            products.extend((0..columns).map(product));
        }
        let fill_row = |k: usize, row: &mut [f32]| {
            row.iter_mut().enumerate().for_each(|(i, value)| *value = entry(i, k));
        };
        for multiplier in &multipliers {
            let cholesky = Cholesky::new(columns, fill_row, multiplier).unwrap().unwrap();
            let mut found = products.clone();
            cholesky.solve(&mut found).unwrap();
            let error: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let size: f32 = expected.iter().map(|value| value * value).sum();
            assert!(error < 1e-4 * size, "{error} of {size}");
        }
    }
}
