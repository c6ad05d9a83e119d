//! The factored Hessian for GPTQ (Frantar et al., 2022), in the form that the kernels take.
//!
//! Factor the Hessian of a layer's inputs as H = (I + A) D (I + A)ᵀ, with A strictly upper
//! triangular. GPTQ quantizes column k from `W[k] + Σ E[j] · A[j, k]`, where E = W − Q is the error
//! of the earlier columns. The squared rounding error of column k then has the weight `D[k]`.
//!
//! Columns go in panels of 256. Within a panel, a kernel propagates each error by the panel's own
//! U = (I + A)⁻¹, so that it fits its scales to values that are already updated. A panel therefore
//! starts from W + E B, with B = A U over the columns before it.
//!
//! E and B are both rounded to [`Strip`]s, which makes the product with each earlier panel exact.
//! So any matmul kernel gives the same bits, and all backends the same bytes.

mod strip;

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_inverse::invert_unit_upper_triangular;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::format::Format;
pub use strip::{PANEL, Strip};

/// How many rows the CPU quantizes together: enough for an efficient matmul.
pub const ROW_STEP: usize = 128;

/// 2⁻⁴⁰. Smaller entries of U are dropped, so that no product with one is subnormal.
const LEAST_SHARE: f32 = f32::from_bits((127 - 40) << 23);

pub struct GptqFactors {
    columns: usize,
    /// Row k starts with column k of B, rounded as strips.
    carry: Vec<f32>,
    /// The units of those strips, for each panel: column by column, one for each earlier panel.
    units: Vec<Vec<f32>>,
    /// U for each panel.
    shares: Vec<f32>,
    /// D, padded to whole panels.
    costs: Vec<f32>,
    /// The same for a format that rounds eight columns at once.
    octet_costs: Vec<f32>,
}

impl GptqFactors {
    /// `factors` is square and column-major, with D on the diagonal and A above. D must be
    /// positive, or the result is `None`.
    pub fn new(mut factors: Vec<f32>) -> Option<Self> {
        let columns = factors.len().isqrt();
        let mut costs: Vec<_> = factors.iter().step_by(columns + 1).copied().collect();
        if !costs.iter().all(|cost| cost.is_normal() && *cost > 0.0) {
            return None;
        }
        // The diagonal of (I + A) D (I + A)ᵀ within each octet.
        let of_octet = |k: usize| {
            let later = k + 1..columns.min(k / 8 * 8 + 8);
            costs[k] + later.map(|j| factors[j * columns + k].powi(2) * costs[j]).sum::<f32>()
        };
        let mut octet_costs: Vec<_> = (0..columns).map(of_octet).collect();
        costs.resize(columns.next_multiple_of(PANEL), 0.0);
        octet_costs.resize(costs.len(), 0.0);
        let mut shares = vec![0.0; costs.len() * PANEL];
        let panels = factors.par_chunks_mut(PANEL * columns.max(1));
        let units = panels
            .zip(shares.par_chunks_mut(PANEL * PANEL))
            .enumerate()
            .map(|(panel, (factor, shares))| prepare_panel(panel * PANEL, columns, factor, shares))
            .collect();
        Some(Self { columns, carry: factors, units, shares, costs, octet_costs })
    }

    /// The panel's U, row-major and rounded to 12 significant bits. Rounding column i with error e
    /// subtracts `e · U[i, k]` from each later column k.
    pub fn shares(&self, panel: usize) -> &[f32] {
        &self.shares[panel * PANEL * PANEL..][..PANEL * PANEL]
    }

    /// The error weight of each of the panel's columns.
    pub fn costs(&self, panel: usize, format: Format) -> &[f32] {
        let all = if format.lattice().is_some() { &self.octet_costs } else { &self.costs };
        &all[panel * PANEL..][..PANEL]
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

    /// Fills `values` with W + E B for the panel from column `first` on.
    pub fn correct(&self, values: &mut [f32], errors: &[f32], rows: usize, first: usize) {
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
