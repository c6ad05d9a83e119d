//! Error feedback, as in GPTQ (Frantar et al., 2022): later columns make up for the rounding of
//! earlier ones.
//!
//! With the Hessian of a layer's inputs factored as H = (I + A) D (I + A)ᵀ, where A is strictly
//! upper triangular, the error of the layer's output is least if column k is rounded from
//! W[k] + Σ E[j] A[j, k], over the errors E = W − Q of the columns before it. What is then still
//! lost in column k costs D[k].
//!
//! Columns go in panels of 256. Within a panel, a kernel passes each error on by the panel's own
//! U = (I + A)⁻¹, so that it can fit its scales to values that are already corrected. A panel
//! therefore starts from W + E B, with B = A U over the columns before it.
//!
//! Both factors of E B are rounded as a [`Strip`], which makes the product with each earlier panel
//! exact. So any matrix kernel gives the same bits, and the backends the same bytes.

mod strip;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::ldlt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_inverse::invert_unit_upper_triangular;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::chunk::{BadWeight, Chunk};
use crate::cpu::Cpu;
use crate::format::Format;
pub use strip::Strip;

/// The rows that the CPU takes through a matrix together: enough for a fast product.
pub const ROW_STEP: usize = 128;

/// The columns between two matrix products. Every block length divides this.
pub const PANEL: usize = 256;

/// Smaller shares are dropped, so that no product with one is subnormal: 2⁻⁴⁰.
const LEAST_SHARE: f32 = f32::from_bits((127 - 40) << 23);

/// What is added to the diagonal: this share of its mean, and of each entry this share for as many
/// columns as there are tokens.
const DAMPING: f32 = 0.01;
const DOUBT: f32 = 0.25;

pub struct Feedback {
    columns: usize,
    /// Row k starts with column k of B, rounded as strips.
    carry: Vec<f32>,
    /// The units of those strips, for each panel: column by column, one for each earlier panel.
    units: Vec<Vec<f32>>,
    /// U for each panel.
    shares: Vec<f32>,
    /// D, padded to whole panels.
    costs: Vec<f32>,
}

impl Feedback {
    /// `moments` is square, and only its lower triangle is read. The result is none unless that
    /// is positive definite once it is damped.
    pub fn new(mut moments: Vec<f32>, tokens: usize) -> Option<Self> {
        let columns = moments.len().isqrt();
        damp(&mut moments, columns, tokens);

        // Backwards and column by column, the usual factorization is the one that is wanted.
        moments.reverse();
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(
            columns,
            Par::rayon(0),
            Default::default(),
        ));
        let matrix = MatMut::from_column_major_slice_mut(&mut moments, columns, columns);
        let stack = MemStack::new(&mut scratch);
        cholesky_in_place(matrix, Default::default(), Par::rayon(0), stack, Default::default())
            .ok()?;
        moments.reverse();

        let mut costs: Vec<_> = moments.iter().step_by(columns + 1).copied().collect();
        if !costs.iter().all(|cost| cost.is_normal() && *cost > 0.0) {
            return None;
        }
        costs.resize(columns.next_multiple_of(PANEL), 0.0);
        let mut shares = vec![0.0; costs.len() * PANEL];
        let panels = moments.par_chunks_mut(PANEL * columns.max(1));
        let units = panels
            .zip(shares.par_chunks_mut(PANEL * PANEL))
            .enumerate()
            .map(|(panel, (factor, shares))| prepare_panel(panel * PANEL, columns, factor, shares))
            .collect();
        Some(Self { columns, carry: moments, units, shares, costs })
    }

    /// Row i says how much of the error in column i of the panel is taken from each later column.
    /// Each share has 12 significant bits.
    pub fn shares(&self, panel: usize) -> &[f32] {
        &self.shares[panel * PANEL * PANEL..][..PANEL * PANEL]
    }

    /// What an error costs in each column of the panel.
    pub fn costs(&self, panel: usize) -> &[f32] {
        &self.costs[panel * PANEL..][..PANEL]
    }

    /// The panel's columns of B: for each earlier panel, a strip for each of the 256.
    pub fn strips(&self, panel: usize) -> impl Iterator<Item = Strip> {
        let strip = move |earlier: usize, k: usize| match self.units[panel].get(k * panel + earlier)
        {
            Some(&unit) => {
                let start = (panel * PANEL + k) * self.columns + earlier * PANEL;
                Strip::of_rounded(&self.carry[start..][..PANEL], unit)
            }
            None => Strip::of_rounded(&[], 1.0),
        };
        (0..panel).flat_map(move |earlier| (0..PANEL).map(move |k| strip(earlier, k)))
    }

    /// What [`Cpu::encode`] does with a chunk that has feedback, once that has its outer scales.
    pub fn encode(&self, cpu: Cpu, chunk: Chunk, output: &mut [u8]) -> Result<(), BadWeight> {
        let outputs = output.chunks_mut(ROW_STEP * chunk.encoded_row_bytes());
        chunk
            .split(ROW_STEP)
            .zip(outputs)
            .try_for_each(|(rows, it)| self.encode_rows(cpu, rows, it))
    }

    fn encode_rows(&self, cpu: Cpu, chunk: Chunk, output: &mut [u8]) -> Result<(), BadWeight> {
        let (Chunk { to, columns, .. }, rows) = (chunk, chunk.rows());
        // Each weight, until its error takes its place.
        let mut errors = vec![0.0; rows * columns];
        cpu.decode(chunk.from, chunk.bytes, &mut errors)?;

        let (mut values, mut blocks) = (Vec::new(), Vec::new());
        for (panel, first) in (0..columns).step_by(PANEL).enumerate() {
            let width = PANEL.min(columns - first);
            values.resize(rows * width, 0.0);
            blocks.resize(to.bytes_for(values.len()), 0);
            self.correct(&mut values, &errors, rows, first);
            let corrected = Chunk {
                importance: Some(&self.costs(panel)[..width]),
                row_scales: chunk.row_scales,
                search: chunk.search,
                shares: Some(self.shares(panel)),
                ..Chunk::new(bytemuck::cast_slice(&values), Format::F32, to, width)
            };
            cpu.encode(corrected, &mut blocks)?;
            copy_panel(&blocks, to.bytes_for(width), output, chunk, first);
            if first + width == columns {
                break;
            }
            cpu.decode(to, &blocks, &mut values)?;
            for (row, stored) in errors.chunks_mut(columns).zip(values.chunks(PANEL)) {
                let strip = &mut row[first..][..PANEL];
                strip.iter_mut().zip(stored).for_each(|(weight, stored)| *weight -= stored);
                Strip::round(strip);
            }
        }
        Ok(())
    }

    /// Fills `values` with W + E B for the panel from column `first` on.
    fn correct(&self, values: &mut [f32], errors: &[f32], rows: usize, first: usize) {
        let (width, columns) = (values.len() / rows, errors.len() / rows);
        // A row may be padded to a whole block, and no error is carried to the padding.
        let carried = width.min(self.columns - first);
        let matrix = MatRef::from_row_major_slice(errors, rows, columns);
        let carry = MatRef::from_column_major_slice(&self.carry, self.columns, self.columns);
        let mut product = vec![0.0; values.len()];
        values.fill(0.0);
        for earlier in (0..first).step_by(PANEL) {
            // Each product is exact, but their sum is not: it has to be taken here, in this order.
            let all = MatMut::from_row_major_slice_mut(&mut product, rows, width);
            let (errors, carry) =
                (matrix.subcols(earlier, PANEL), carry.submatrix(earlier, first, PANEL, carried));
            matmul(all.subcols_mut(0, carried), Accum::Replace, errors, carry, 1.0, Par::Seq);
            values.iter_mut().zip(&product).for_each(|(owed, part)| *owed += part);
        }
        for (values, weights) in values.chunks_mut(width).zip(errors.chunks(columns)) {
            values.iter_mut().zip(&weights[first..]).for_each(|(owed, weight)| *owed += weight);
        }
    }
}

/// Copies the panel from column `first` on into the encoding of `chunk`. Its rows are `stride` bytes
/// apart in `blocks`.
pub fn copy_panel(blocks: &[u8], stride: usize, output: &mut [u8], chunk: Chunk, first: usize) {
    let [start, len] = [first, PANEL.min(chunk.columns - first)].map(|it| chunk.to.bytes_for(it));
    for (row, blocks) in output.chunks_mut(chunk.encoded_row_bytes()).zip(blocks.chunks(stride)) {
        row[start..][..len].copy_from_slice(&blocks[..len]);
    }
}

/// `factor` is the columns of A from `first` on. Fills `shares` with the panel's U, replaces what
/// lies above the panel by B, and returns the units of its strips.
fn prepare_panel(first: usize, columns: usize, factor: &mut [f32], shares: &mut [f32]) -> Vec<f32> {
    let width = factor.len() / columns;
    let mut matrix = MatMut::from_column_major_slice_mut(factor, columns, width);
    let mut inverse = Mat::identity(width, width);
    invert_unit_upper_triangular(inverse.as_mut(), matrix.as_ref().subrows(first, width), Par::Seq);
    let above = matrix.as_ref().subrows(0, first).to_owned();
    matmul(matrix.as_mut().subrows_mut(0, first), Accum::Replace, &above, &inverse, 1.0, Par::Seq);

    for (i, k) in (0..width).flat_map(|i| (i + 1..width).map(move |k| (i, k))) {
        let share: f32 = inverse[(i, k)];
        if share.abs() >= LEAST_SHARE {
            shares[i * PANEL + k] = f32::from_bits((share.to_bits() + 0x800) & !0xfff);
        }
    }
    let strips = factor.chunks_mut(columns).flat_map(|column| column[..first].chunks_mut(PANEL));
    strips.map(Strip::round).collect()
}

/// Moments from few tokens are mostly noise off their diagonal, so that is trusted the less, the
/// fewer tokens there are for each column. They also get a mean diagonal of 1.
fn damp(moments: &mut [f32], columns: usize, tokens: usize) {
    let mean = moments.iter().step_by(columns + 1).map(|it| it / columns as f32).sum::<f32>();
    let scale = if mean.is_normal() { 1.0 / mean.abs() } else { 0.0 };
    moments.par_iter_mut().with_min_len(1 << 16).for_each(|moment| *moment *= scale);
    let doubt = DOUBT * columns as f32 / tokens.max(1) as f32;
    moments.iter_mut().step_by(columns + 1).for_each(|it| *it += *it * doubt + DAMPING);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chunk::Search;
    use crate::format::{Code, Precision, Rounded, Scaling};
    use crate::synthetic;
    use crate::testing::encode_on;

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
        let mut moments: Vec<_> =
            (0..COLUMNS * COLUMNS).map(|at| moment(at / COLUMNS, at % COLUMNS)).collect();
        let feedback = Feedback::new(moments.clone(), 4096).unwrap();
        damp(&mut moments, COLUMNS, 4096);
        let inverse = invert(&moments);

        let code = Code::int(4, true, true);
        let to = Format::Rounded(Rounded {
            code,
            scaling: Scaling::Row,
            precision: Precision::F32,
            ascend: false,
        });
        let (cpu, weights) = (Cpu::detect(), synthetic::weights(0, ROWS * COLUMNS));
        let chunk = Chunk::new(bytemuck::cast_slice(&weights), Format::F32, to, COLUMNS);
        let chunk = Chunk { search: Search::Feedback, feedback: Some(&feedback), ..chunk };
        let (encoded, mut found) = (encode_on(cpu, chunk).unwrap(), weights.clone());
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
    fn what_cannot_be_moments_is_refused() {
        assert!(Feedback::new(vec![1.0, 3.0, 3.0, 1.0], 4096).is_none());
        assert!(Feedback::new(vec![0.0; 4], 4096).is_some());
    }
}
