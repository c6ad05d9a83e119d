//! The Hessian of GPTQ (Frantar et al., 2022), damped and factored for the kernels.

use rayon::prelude::*;

use super::cholesky::Cholesky;
use crate::backend::buffer::Buffer;
use crate::backend::cpu::LANES;
use crate::backend::gptq::{GptqFactors, PANEL, ROW_STEP};
use crate::error::Result;
use crate::runtime::Multiplier;

/// GPTQ's `percdamp`, as a share of the mean of the diagonal.
const DAMPING: f32 = 0.01;

/// The least damping that is added for shrinkage, as a multiple of the median of the diagonal.
/// Unlike the mean, the median is not moved by massive activations. Even a long calibration text
/// differs from other text, so this part never vanishes.
const LEAST_SHRINKAGE: f32 = 0.3;

/// Further damping, which is multiplied by columns / tokens. A Hessian from few tokens is mostly
/// noise, and a column that is small in those tokens may be large in other text.
const SHRINKAGE: f32 = 1.5;

/// Each diagonal entry also grows by this share of itself. That bounds the condition number of the
/// correlation matrix, whose Cholesky factors are multiplied in 16 bits.
const OWN_SHARE: f32 = 0.05;

/// H = Σ x xᵀ
pub struct Hessian {
    /// Only the lower triangle is read.
    pub sums: Buffer,
    /// How many tokens' inputs x are in the sums.
    pub tokens: usize,
}

/// A damped Hessian, with its columns in the order in which GPTQ takes them.
pub struct Decomposition {
    /// The Cholesky factorization of S⁻¹ H S⁻¹, which has a diagonal of 1.
    cholesky: Cholesky,
    /// S: the square roots of the damped diagonal of H, after H is multiplied by `scale`.
    sizes: Vec<f32>,
    /// The factor that gives the undamped H a mean diagonal of 1.
    scale: f32,
}

/// Factors the `hessian` for plain GPTQ, which does not reorder the columns. Returns None if the
/// damped Hessian is not positive definite.
pub fn factor(hessian: &mut Hessian, multiplier: &Multiplier) -> Result<Option<GptqFactors>> {
    let order = Vec::from_iter(0..hessian.sums.len().isqrt());
    let decomposition = Decomposition::new(hessian, &order, multiplier)?;
    Ok(decomposition.and_then(Decomposition::into_factors))
}

impl Decomposition {
    /// Damps and factors the `hessian` with its columns in this `order`, and may overwrite its
    /// upper triangle. Returns None if the damped Hessian is not positive definite.
    pub fn new(
        hessian: &mut Hessian,
        order: &[usize],
        multiplier: &Multiplier,
    ) -> Result<Option<Self>> {
        let columns = order.len();
        if !order.is_sorted() {
            mirror_lower(&mut hessian.sums, columns);
        }
        let (diagonal, scale) = damped_diagonal(hessian);
        let sizes: Vec<_> = order.iter().map(|&column| diagonal[column].sqrt()).collect();
        if !sizes.iter().all(|size| size.is_normal()) {
            return Ok(None);
        }
        let inverses: Vec<_> = sizes.iter().map(|size| size.recip()).collect();
        let fill_row = |k: usize, row: &mut [f32]| {
            let sums = &hessian.sums[order[k] * columns..][..columns];
            for ((entry, &column), inverse) in row[..k].iter_mut().zip(order).zip(&inverses) {
                *entry = sums[column] * scale * (inverse * inverses[k]);
            }
            row[k..].fill(0.0);
            row[k] = 1.0;
        };
        let cholesky = Cholesky::new(columns, fill_row, multiplier)?;
        Ok(cholesky.map(|cholesky| Self { cholesky, sizes, scale }))
    }

    /// Multiplies each row by H⁻¹.
    pub fn solve(&self, rows: &mut [f32]) -> Result<()> {
        let divide = |rows: &mut [f32], factor: f32| {
            rows.par_chunks_mut(self.sizes.len()).for_each(|row| {
                row.iter_mut().zip(&self.sizes).for_each(|(value, size)| *value *= factor / size);
            });
        };
        divide(rows, self.scale);
        self.cholesky.solve(rows)?;
        divide(rows, 1.0);
        Ok(())
    }

    /// Converts the Cholesky factor R to the A and D of [`GptqFactors`]. With T = R S, H = Tᵀ T, so
    /// `D[k]` = `T[k, k]`² and `A[j, k]` = `T[k, j]` / `T[k, k]`.
    pub fn into_factors(self) -> Option<GptqFactors> {
        let sizes = &self.sizes;
        let mut panels = self.cholesky.into_panels();
        for (first, rows) in (0..).step_by(PANEL).zip(&mut panels) {
            let end = sizes.len().min(first + PANEL);
            rows.par_chunks_mut(end).zip(first..end).for_each(|(row, k)| {
                let pivot = row[k] * sizes[k];
                row.iter_mut().zip(sizes).for_each(|(entry, size)| *entry *= size / pivot);
                row[k] = pivot * pivot;
            });
        }
        GptqFactors::new(panels, sizes.len())
    }
}

/// The bytes of a Hessian while it is summed, as a full square of F32.
pub fn hessian_bytes(columns: usize) -> u64 {
    (columns as u64).saturating_pow(2).saturating_mul(size_of::<f32>() as u64)
}

/// The memory that factoring needs beside the Hessian: one triangle as F32 and one in 16 bits. It
/// also counts the rows of weights and errors that each thread holds while it encodes.
pub fn factoring_bytes(columns: usize, threads: usize) -> u64 {
    let by_column = (2 * PANEL + threads * 3 * ROW_STEP / 2) * size_of::<f32>();
    (hessian_bytes(columns) / 4 * 3).saturating_add((columns * by_column) as u64)
}

/// Scales H to a mean diagonal of 1, and returns the damped diagonal and that scale. For K columns,
/// entry k is `1.05 · H[k,k] + 0.01 · mean(diag H) + (0.3 + 1.5 · K / tokens) · median(diag H)`.
fn damped_diagonal(hessian: &Hessian) -> (Vec<f32>, f32) {
    let columns = hessian.sums.len().isqrt();
    let sums = hessian.sums.iter().step_by(columns + 1);
    let mean = sums.clone().map(|sum| sum / columns as f32).sum::<f32>();
    let scale = if mean.is_normal() { 1.0 / mean.abs() } else { 0.0 };
    let diagonal: Vec<_> = sums.map(|sum| sum * scale).collect();

    let median = *diagonal.clone().select_nth_unstable_by(columns / 2, f32::total_cmp).1;
    let shrinkage = LEAST_SHRINKAGE + SHRINKAGE * columns as f32 / hessian.tokens.max(1) as f32;
    let ridge = DAMPING + shrinkage * median;
    (diagonal.iter().map(|entry| entry * (1.0 + OWN_SHARE) + ridge).collect(), scale)
}

/// Copies the lower triangle of a square to the upper, in tiles whose rows are cache lines.
fn mirror_lower(square: &mut [f32], side: usize) {
    let mut lower = Vec::new();
    let mut upper = Vec::new();
    for (k, row) in square.chunks_mut(side).enumerate() {
        let (left, right) = row.split_at_mut(k + 1);
        lower.push(&*left);
        upper.push(right);
    }
    upper.par_chunks_mut(LANES).enumerate().for_each(|(band, rows)| {
        for first in (band * LANES..side).step_by(LANES) {
            let end = side.min(first + LANES);
            for (k, row) in (band * LANES..).zip(&mut *rows) {
                for j in first.max(k + 1)..end {
                    row[j - k - 1] = lower[j][k];
                }
            }
        }
    });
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
        // Neighbouring columns are strongly correlated, and differ in magnitude.
        let sizes = synthetic::importance(0, COLUMNS);
        let moment = |i: usize, k: usize| {
            0.9f32.powi(i.abs_diff(k) as i32) * (sizes[i] * sizes[k]).powf(0.25)
        };
        let mut hessian: Vec<_> =
            (0..COLUMNS * COLUMNS).map(|at| moment(at / COLUMNS, at % COLUMNS)).collect();
        let mut summed = Hessian { sums: hessian.clone().into(), tokens: 4096 };
        let gptq = factor(&mut summed, &Multiplier::HOST).unwrap().unwrap();
        hessian = damped(&summed);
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
        // A value halfway between two levels may round either way, which changes the rest of its
        // row.
        assert!(agreeing.count() >= ROWS - 2);
    }

    /// Returns the Hessian scaled and damped as [`Decomposition`] does it.
    fn damped(hessian: &Hessian) -> Vec<f32> {
        let (diagonal, scale) = damped_diagonal(hessian);
        let mut sums: Vec<_> = hessian.sums.iter().map(|sum| sum * scale).collect();
        for (k, entry) in diagonal.iter().enumerate() {
            sums[k * (diagonal.len() + 1)] = *entry;
        }
        sums
    }

    /// Three panels, of which the last is short. One column has a massive activation in one token.
    #[test]
    fn a_solve_in_any_order_undoes_the_product_with_the_hessian() {
        let columns = 2 * PANEL + 40;
        let tokens = 64;
        let mut inputs = synthetic::weights(0, columns * tokens);
        inputs[300 * tokens] = 500.0;
        let of_column: Vec<_> = inputs.chunks(tokens).collect();
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let sums = of_column.iter().flat_map(|a| of_column.iter().map(|b| dot(a, b)));
        let mut hessian = Hessian { sums: Vec::from_iter(sums).into(), tokens: 4096 };
        let whole = damped(&hessian);
        let (_, scale) = damped_diagonal(&hessian);
        for (k, row) in hessian.sums.chunks_mut(columns).enumerate() {
            row[k + 1..].fill(f32::NAN);
        }

        let mut order = Vec::from_iter(0..columns);
        fastrand::Rng::with_seed(0).shuffle(&mut order);
        let expected = synthetic::weights(1, 3 * columns);
        let mut rows = Vec::new();
        for row in expected.chunks(columns) {
            let entry = |k: usize| {
                row.iter().zip(&order).map(|(x, j)| x * whole[j * columns + k]).sum::<f32>()
            };
            rows.extend(order.iter().map(|&k| entry(k) / scale));
        }
        let decomposition = Decomposition::new(&mut hessian, &order, &Multiplier::HOST);
        decomposition.unwrap().unwrap().solve(&mut rows).unwrap();
        let errors: Vec<_> =
            rows.iter().zip(&expected).map(|(found, expected)| found - expected).collect();
        assert!(dot(&errors, &errors).sqrt() < 0.01 * dot(&expected, &expected).sqrt());
    }

    #[test]
    fn what_cannot_be_a_hessian_is_refused() {
        let is_taken = |sums: Vec<f32>| {
            let mut hessian = Hessian { sums: sums.into(), tokens: 4096 };
            factor(&mut hessian, &Multiplier::HOST).unwrap().is_some()
        };
        assert!(!is_taken(vec![1.0, 3.0, 3.0, 1.0]));
        assert!(!is_taken(vec![1.0, 0.0, f32::NAN, 1.0]));
        assert!(is_taken(vec![0.0; 4]));
    }
}
