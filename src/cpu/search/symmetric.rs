//! Fits x ≈ scale · q, with q from −half to half − 1.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::NEGLIGIBLE;
use crate::cpu::lanes::*;

#[derive(Clone, Copy)]
pub struct SymmetricFit<S: Simd> {
    pub scale: Floats<S>,
    /// What the winning candidate multiplied the values by; zero for a negligible group.
    multiplier: Floats<S>,
}

impl<S: Simd> SymmetricFit<S> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self { scale: splat(simd, 0.0), multiplier: splat(simd, 0.0) }
    }

    /// The code that the search gave to `x`, counted from the lowest level.
    #[inline(always)]
    pub fn code(&self, x: Floats<S>, half: f32) -> Floats<S> {
        let q = nearest_level(self.multiplier * x, -half, half - 1.0);
        only(self.multiplier.simd_ne(0.0), q + half)
    }
}

/// Maps the peak to 19 points around the lowest level, and keeps the least weighted squared error.
#[simd]
pub fn fit_symmetric<S: Simd, const N: usize>(
    simd: S,
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    half: f32,
) -> SymmetricFit<S> {
    let peak = peak(x);
    let counts = peak.abs().simd_ge(NEGLIGIBLE);
    let mut wx = *x;
    for i in 0..N {
        wx[i] = w[i] * x[i];
    }

    let mut fit = SymmetricFit::zero(simd);
    // The error is Σw·x² less this, so the greatest wins.
    let mut best = splat(simd, 0.0);
    for step in [0, -9, -8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9] {
        let multiplier = only(counts, -(half + 0.1 * step as f32) / peak);
        let (mut sum_xq, mut sum_qq) = (splat(simd, 0.0), splat(simd, 0.0));
        for i in 0..N {
            let q = nearest_level(multiplier * x[i], -half, half - 1.0);
            sum_xq += wx[i] * q;
            sum_qq += w[i] * q * q;
        }
        let solvable = sum_qq.simd_gt(0.0);
        let wins =
            Mask::splat(simd, step == 0) | (solvable & (sum_xq * sum_xq).simd_gt(best * sum_qq));
        fit.multiplier = wins.select(multiplier, fit.multiplier);
        fit.scale = wins.select(only(solvable, sum_xq / sum_qq), fit.scale);
        best = wins.select(fit.scale * sum_xq, best);
    }
    fit
}

/// Rounds `x` again, now against the scale that was stored. Where that is zero, every code
/// decodes alike and the search's own stays.
#[inline(always)]
pub fn recode_symmetric<S: Simd>(
    x: Floats<S>,
    stored_scale: Floats<S>,
    half: f32,
    searched: Floats<S>,
) -> Words<S> {
    let q = nearest_level_wrapping(x / stored_scale, -half, half - 1.0);
    to_code(stored_scale.simd_ne(0.0).select(q + half, searched))
}
