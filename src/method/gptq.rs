//! The Hessian of GPTQ (Frantar et al., 2022), damped and factored for the kernels.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::ldlt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::{
    solve_unit_lower_triangular_in_place, solve_unit_upper_triangular_in_place,
};
use faer::{MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::backend::gptq::{GptqFactors, PANEL};

/// GPTQ's `percdamp`.
const DAMPING: f32 = 0.01;

/// A Hessian from few tokens is mostly noise off its diagonal, so the diagonal gets more weight.
const SHRINKAGE: f32 = 0.25;

/// Even a long text differs from the next one. Without this floor, 2-bit formats gain little on other text.
const LEAST_SHRINKAGE: f32 = 0.1;

/// The rows in one job of a solve. It does not depend on the threads, so neither does the rounding.
const SOLVED_ROWS: usize = 192;

/// `hessian` is H = Σ x xᵀ over `tokens` inputs x, of which only the lower triangle is read. The
/// result is none unless H is positive definite once it is damped.
pub fn factor(hessian: Vec<f32>, tokens: usize) -> Option<GptqFactors> {
    Decomposition::new(hessian, tokens, 1.0)?.into_factors()
}

/// scale · H = (I + A) D (I + A)ᵀ, for a damped H.
pub struct Decomposition {
    /// Column-major, with D on the diagonal and A above.
    factors: Vec<f32>,
    scale: f32,
}

impl Decomposition {
    /// A `damping` of 1 is the usual one.
    pub fn new(mut hessian: Vec<f32>, tokens: usize, damping: f32) -> Option<Self> {
        let columns = hessian.len().isqrt();
        let threads = Par::rayon(0);
        let scale = damp(&mut hessian, columns, tokens, damping);

        // Reversing both axes turns faer's LDLᵀ into the UDUᵀ that GPTQ needs.
        hessian.reverse();
        let scratch = cholesky_in_place_scratch::<f32>(columns, threads, Default::default());
        let mut scratch = MemBuffer::new(scratch);
        let matrix = MatMut::from_column_major_slice_mut(&mut hessian, columns, columns);
        let stack = MemStack::new(&mut scratch);
        cholesky_in_place(matrix, Default::default(), threads, stack, Default::default()).ok()?;
        hessian.reverse();
        Some(Self { factors: hessian, scale })
    }

    /// Multiplies each row by H⁻¹.
    pub fn solve(&self, rows: &mut [f32]) {
        let columns = self.factors.len().isqrt();
        let upper = MatRef::from_column_major_slice(&self.factors, columns, columns);
        let inverses: Vec<_> = (0..columns).map(|k| self.scale / upper[(k, k)]).collect();
        rows.par_chunks_mut(SOLVED_ROWS * columns).for_each(|rows| {
            let count = rows.len() / columns;
            solve_unit_upper_triangular_in_place(
                upper,
                MatMut::from_column_major_slice_mut(rows, columns, count),
                Par::Seq,
            );
            for (value, inverse) in rows.iter_mut().zip(inverses.iter().cycle()) {
                *value *= inverse;
            }
            solve_unit_lower_triangular_in_place(
                upper.transpose(),
                MatMut::from_column_major_slice_mut(rows, columns, count),
                Par::Seq,
            );
        });
    }

    pub fn into_factors(self) -> Option<GptqFactors> {
        GptqFactors::new(self.factors)
    }
}

/// A Hessian is factored where it lies. Beside it are the factors of its panels, faer's workspace,
/// and a panel for each thread, which covers that thread's rows of errors later.
pub fn hessian_bytes(columns: usize, threads: usize) -> u64 {
    let beside = (2 + threads.min(columns.div_ceil(PANEL))) * PANEL;
    (4 * columns as u64).saturating_mul((columns + beside) as u64)
}

/// For K columns, `H[k,k] += 0.01 · mean(diag H) + (0.1 + 0.25 · K / tokens) · H[k,k]`, after H has been
/// scaled to a mean diagonal of 1. Both terms are times `damping`. Returns the scale.
fn damp(hessian: &mut [f32], columns: usize, tokens: usize, damping: f32) -> f32 {
    let mean = hessian.iter().step_by(columns + 1).map(|entry| entry / columns as f32).sum::<f32>();
    let scale = if mean.is_normal() { 1.0 / mean.abs() } else { 0.0 };
    hessian.par_iter_mut().with_min_len(1 << 16).for_each(|entry| *entry *= scale);
    let shrinkage = LEAST_SHRINKAGE + SHRINKAGE * columns as f32 / tokens.max(1) as f32;
    for diagonal in hessian.iter_mut().step_by(columns + 1) {
        *diagonal += damping * (*diagonal * shrinkage + DAMPING);
    }
    scale
}

#[cfg(test)]
mod tests {
    use faer::Mat;

    use super::*;
    use crate::backend::chunk::{Chunk, Search};
    use crate::backend::cpu::Cpu;
    use crate::backend::synthetic;
    use crate::backend::testing::encode_on;
    use crate::format::{Code, Format, Precision, Rtn, Rule, Scaling};

    const ROWS: usize = 20;
    const COLUMNS: usize = 320;

    /// GPTQ as its paper states it: after each column, H⁻¹ loses that row and column.
    fn by_definition(mut row: Vec<f64>, mut inverse: Mat<f64>, scale: f64) -> Vec<f64> {
        for i in 0..COLUMNS {
            let rounded = (row[i] / scale).round_ties_even().clamp(-8.0, 7.0) * scale;
            let error = (row[i] - rounded) / inverse[(i, i)];
            (i..COLUMNS).for_each(|k| row[k] -= error * inverse[(i, k)]);
            eliminate(&mut inverse, i, i + 1..COLUMNS);
        }
        row
    }

    fn eliminate(matrix: &mut Mat<f64>, pivot: usize, rows: impl Iterator<Item = usize>) {
        for row in rows {
            let share = matrix[(row, pivot)] / matrix[(pivot, pivot)];
            (pivot..matrix.ncols()).for_each(|k| matrix[(row, k)] -= share * matrix[(pivot, k)]);
        }
    }

    fn invert(matrix: &[f32]) -> Mat<f64> {
        let beside_identity = |i: usize, k: usize| {
            if k < COLUMNS {
                f64::from(matrix[i * COLUMNS + k])
            } else {
                f64::from(k - COLUMNS == i)
            }
        };
        let mut both = Mat::from_fn(COLUMNS, 2 * COLUMNS, beside_identity);
        (0..COLUMNS).for_each(|pivot| {
            eliminate(&mut both, pivot, (0..COLUMNS).filter(|&row| row != pivot))
        });
        Mat::from_fn(COLUMNS, COLUMNS, |i, k| both[(i, COLUMNS + k)] / both[(i, i)])
    }

    #[test]
    fn blocks_and_products_give_what_gptq_gives_column_by_column() {
        // Neighbouring inputs are much alike, and their sizes differ.
        let sizes = synthetic::importance(0, COLUMNS);
        let moment = |i: usize, k: usize| {
            0.9f32.powi(i.abs_diff(k) as i32) * (sizes[i] * sizes[k]).powf(0.25)
        };
        let mut hessian: Vec<_> =
            (0..COLUMNS * COLUMNS).map(|at| moment(at / COLUMNS, at % COLUMNS)).collect();
        let gptq = factor(hessian.clone(), 4096).unwrap();
        damp(&mut hessian, COLUMNS, 4096, 1.0);
        let inverse = invert(&hessian);

        let code = Code::int(4, true, true);
        let to = Format::Rtn(Rtn {
            code,
            scaling: Scaling::Row,
            precision: Precision::F32,
            rule: Rule::LlmCompressor,
        });
        let cpu = Cpu::detect();
        let weights = synthetic::weights(0, ROWS * COLUMNS);
        let chunk = Chunk::new(bytemuck::cast_slice(&weights), Format::F32, to, COLUMNS);
        let chunk = Chunk { search: Search::Gptq, gptq: Some(&gptq), ..chunk };
        let encoded = encode_on(cpu, chunk).unwrap();
        let mut found = weights.clone();
        cpu.decode(to, &encoded, &mut found).unwrap();

        let rows = weights
            .chunks(COLUMNS)
            .zip(found.chunks(COLUMNS))
            .zip(cpu.outer_scales(chunk).unwrap());
        let agreeing = rows.filter(|((row, found), scale)| {
            let expected = by_definition(
                row.iter().map(|&it| it.into()).collect(),
                inverse.clone(),
                scale.scale.into(),
            );
            expected
                .iter()
                .zip(*found)
                .all(|(expected, &found)| (expected - f64::from(found)).abs() < 1e-6)
        });
        // A value on the edge between two levels may go either way, and the rest of its row with it.
        assert!(agreeing.count() >= ROWS - 2);
    }

    #[test]
    fn what_cannot_be_a_hessian_is_refused() {
        assert!(factor(vec![1.0, 3.0, 3.0, 1.0], 4096).is_none());
        assert!(factor(vec![0.0; 4], 4096).is_some());
    }
}
