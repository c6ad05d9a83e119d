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

use super::buffer::Buffer;
use crate::format::Format;
pub use strip::{PANEL, Strip};

/// How many rows the CPU quantizes together: enough for an efficient matmul.
pub const ROW_STEP: usize = 128;

/// 2⁻⁴⁰. Smaller entries of U are dropped, so that no product with one is subnormal.
const LEAST_SHARE: f32 = f32::from_bits((127 - 40) << 23);

pub struct GptqFactors {
    panels: Vec<PanelFactors>,
}

/// The factors for one panel. Each field is padded with zeros to a whole panel.
struct PanelFactors {
    /// The panel's columns of B, as [`Strip`]s.
    carry: Buffer,
    /// U, which spreads a column's error over the later columns of the panel.
    shares: Buffer,
    /// D, the weight of each column's squared rounding error.
    costs: Vec<f32>,
    /// The weights that replace `costs` for a lattice format, which rounds eight columns at once.
    octet_costs: Vec<f32>,
}

impl GptqFactors {
    /// Builds the factors from A and D. Each of the `panels` has a row for each of its columns k,
    /// which stops at the panel's last column. That row holds column k of A above the diagonal, and
    /// then `D[k]`. Returns None unless every `D[k]` is positive.
    pub fn new(panels: Vec<Buffer>, columns: usize) -> Option<Self> {
        let prepare = |(index, rows): (usize, Buffer)| {
            let first = index * PANEL;
            let end = columns.min(first + PANEL);
            PanelFactors::new(MatRef::from_column_major_slice(&rows, end, end - first))
        };
        let panels = panels.into_par_iter().enumerate().map(prepare).collect::<Option<_>>()?;
        Some(Self { panels })
    }

    /// The panel's U, row-major and rounded to 12 significant bits. Rounding column i with error e
    /// subtracts `e · U[i, k]` from each later column k.
    pub fn shares(&self, panel: usize) -> &[f32] {
        &self.panels[panel].shares
    }

    /// The error weight of each of the panel's columns.
    pub fn costs(&self, panel: usize, format: Format) -> &[f32] {
        let panel = &self.panels[panel];
        if format.lattice().is_some() { &panel.octet_costs } else { &panel.costs }
    }

    /// The panel's columns of B. For each earlier panel in turn, there is one strip for each of
    /// this panel's 256 columns.
    pub fn strips(&self, panel: usize) -> &[Strip] {
        bytemuck::cast_slice(&self.panels[panel].carry)
    }
}

impl PanelFactors {
    /// `factors` holds the panel's columns of A, with D on the diagonal of its bottom square block.
    fn new(factors: MatRef<f32>) -> Option<Self> {
        let width = factors.ncols();
        let (above, square) = factors.split_at_row(factors.nrows() - width);
        let mut costs: Vec<_> = square.diagonal().column_vector().iter().copied().collect();
        if !costs.iter().all(|cost| cost.is_normal() && *cost > 0.0) {
            return None;
        }
        // The diagonal of (I + A) D (I + A)ᵀ, taken within each group of eight columns.
        let of_octet = |k: usize| {
            let later = k + 1..width.min(k / 8 * 8 + 8);
            costs[k] + later.map(|j| square[(k, j)].powi(2) * costs[j]).sum::<f32>()
        };
        let mut octet_costs: Vec<_> = (0..width).map(of_octet).collect();
        costs.resize(PANEL, 0.0);
        octet_costs.resize(PANEL, 0.0);

        let mut inverse = Mat::identity(width, width);
        invert_unit_upper_triangular(inverse.as_mut(), square, Par::Seq);
        let mut shares = Buffer::zeros(PANEL * PANEL);
        for (i, k) in (0..width).flat_map(|i| (i + 1..width).map(move |k| (i, k))) {
            let share: f32 = inverse[(i, k)];
            if share.abs() >= LEAST_SHARE {
                shares[i * PANEL + k] = f32::from_bits((share.to_bits() + 0x800) & !0xfff);
            }
        }

        let mut carry = Buffer::unfilled(above.nrows() * size_of::<Strip>() / size_of::<f32>());
        let mut block = Buffer::zeros(PANEL * PANEL);
        let earlier_panels = bytemuck::cast_slice_mut(&mut carry).chunks_mut(PANEL);
        for (earlier, strips) in earlier_panels.enumerate() {
            let product =
                MatMut::from_column_major_slice_mut(&mut block[..PANEL * width], PANEL, width);
            matmul(
                product,
                Accum::Replace,
                above.subrows(earlier * PANEL, PANEL),
                &inverse,
                1.0,
                Par::Seq,
            );
            for (strip, column) in strips.iter_mut().zip(block.chunks_mut(PANEL)) {
                let unit = Strip::round(column);
                *strip = Strip::of_rounded(column, unit);
            }
        }
        Some(Self { carry, shares, costs, octet_costs })
    }
}
