//! Fits x ≈ scale · q, with q from −half to half − 1.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::NEGLIGIBLE;
use crate::backend::cpu::lanes::*;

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

/// Each candidate maps the signed absmax to −(half + step / 10).
const STEPS: [i8; 19] = [0, -9, -8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9];

/// ggml's `make_qx_quants`: the least-squares scale of the candidate with the least weighted error.
#[simd]
pub fn fit_symmetric<S: Simd, const N: usize>(
    simd: S,
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    half: f32,
) -> SymmetricFit<S> {
    // A negligible group gets multipliers of zero.
    let absmax = absmax(x);
    let absmax = absmax.abs().simd_ge(NEGLIGIBLE).select(absmax, splat(simd, f32::INFINITY));
    let mut wx = *x;
    for i in 0..N {
        wx[i] = w[i] * x[i];
    }

    let mut fit = SymmetricFit::zero(simd);
    // error = Σw·x² − best, where best = (Σw·x·q)² / Σw·q².
    let mut best = fit.scale;
    // The division is one candidate ahead and the comparison one behind, so that no sum waits for
    // them. A candidate whose Σw·q² is zero has no Σw·x·q either, and never wins.
    let mut next = -half / absmax;
    let mut last = (fit.scale, fit.scale, fit.scale);
    for k in 0..=STEPS.len() {
        let multiplier = next;
        next = -(half + 0.1 * f32::from(STEPS[(k + 1) % 19])) / absmax;
        let (its_multiplier, sum_xq, sum_qq) = last;
        if k == 1 {
            fit = SymmetricFit {
                scale: only(sum_qq.simd_gt(0.0), sum_xq / sum_qq),
                multiplier: its_multiplier,
            };
            best = fit.scale * sum_xq;
        } else {
            let (scale, wins) = (sum_xq / sum_qq, (sum_xq * sum_xq).simd_gt(best * sum_qq));
            fit.multiplier = wins.select(its_multiplier, fit.multiplier);
            fit.scale = wins.select(scale, fit.scale);
            best = wins.select(scale * sum_xq, best);
        }
        // No value lands further from zero than the absmax does, which saves most clamping.
        let (sum_xq, sum_qq) = match STEPS.get(k) {
            Some(..-5) => sums_for::<S, N, false, false>(x, w, &wx, multiplier, half),
            Some(-5..5) => sums_for::<S, N, false, true>(x, w, &wx, multiplier, half),
            Some(5..) => sums_for::<S, N, true, true>(x, w, &wx, multiplier, half),
            None => break,
        };
        last = (multiplier, sum_xq, sum_qq);
    }
    fit
}

/// Σw·x·q and Σw·q². `LOW` and `HIGH` say at which ends q is clamped.
#[inline(always)]
fn sums_for<S: Simd, const N: usize, const LOW: bool, const HIGH: bool>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    wx: &[Floats<S>; N],
    multiplier: Floats<S>,
    half: f32,
) -> (Floats<S>, Floats<S>) {
    let zero = splat(multiplier.simd, 0.0);
    let (mut sum_xq, mut sum_qq) = (zero, zero);
    for i in 0..N {
        let q = (multiplier * x[i]).round_ties_even();
        let q = if LOW { q.max(-half) } else { q };
        let q = if HIGH { q.min(half - 1.0) } else { q };
        sum_xq += wx[i] * q;
        sum_qq += w[i] * q * q;
    }
    (sum_xq, sum_qq)
}

/// Requantizes four values with the stored scale, to a byte each. Where that scale is zero, value
/// `i` keeps the code `searched(i)`, as in ggml.
#[inline(always)]
pub fn recode_symmetric<S: Simd>(
    x: &[Floats<S>; 4],
    stored_scale: Floats<S>,
    half: f32,
    searched: impl Fn(usize) -> Floats<S>,
) -> Words<S> {
    let (mut q, half) = (*x, half as i32);
    for i in 0..4 {
        q[i] = x[i] / stored_scale;
    }
    let (codes, is_zero) = (nearest_bytes_wrapping(q, -half, half - 1), stored_scale.simd_eq(0.0));
    if is_zero.all_false() {
        return codes;
    }
    for i in 0..4 {
        q[i] = searched(i);
    }
    is_zero.select(nearest_bytes_wrapping(q, 0, 2 * half - 1), codes)
}
