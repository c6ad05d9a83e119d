//! Fits x ≈ scale · q + offset, with q from 0 to top and an offset that is not positive.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::cpu::lanes::*;

/// The candidates of a search. Candidate k spreads the range over top + first + step · k levels.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub first: f32,
    pub step: f32,
    pub count: u8,
    /// Judge by absolute error instead of squared error.
    pub absolute_error: bool,
}

/// The sweep of every format when it has an imatrix.
pub const WEIGHTED_SWEEP: Sweep =
    Sweep { first: -0.9, step: 0.05, count: 37, absolute_error: false };

#[derive(Clone, Copy)]
pub struct AffineFit<S: Simd> {
    pub scale: Floats<S>,
    pub offset: Floats<S>,
    /// The winning candidate rounded (x − origin) · multiplier.
    origin: Floats<S>,
    multiplier: Floats<S>,
}

impl<S: Simd> AffineFit<S> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        let zero = splat(simd, 0.0);
        Self { scale: zero, offset: zero, origin: zero, multiplier: zero }
    }

    /// The code that the search gave to `x`.
    #[inline(always)]
    pub fn code(&self, x: Floats<S>, top: f32) -> Floats<S> {
        nearest_level(self.multiplier * (x - self.origin), 0.0, top)
    }
}

/// Rounds by each candidate, solves for the best line through those codes, and keeps the least
/// error. A winner's offset is where the next candidate starts, so the order matters.
#[simd]
pub fn fit_affine<S: Simd, const N: usize>(
    simd: S,
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    top: f32,
    sweep: Sweep,
) -> AffineFit<S> {
    let zero = splat(simd, 0.0);
    let (min, max) = extremes(x);
    let offset = only(min.simd_le(0.0), min);
    let multiplier = ratio(top, max - offset);
    let mut fit = AffineFit { scale: ratio(1.0, multiplier), offset, origin: offset, multiplier };

    let mut q = *x;
    let (mut sum_w, mut sum_x) = (zero, zero);
    for i in 0..N {
        q[i] = fit.code(x[i], top);
        sum_w += w[i];
        sum_x += w[i] * x[i];
    }
    let mut best_error = affine_error(x, w, &q, &fit, sweep);

    for k in 0..sweep.count {
        let levels = sweep.first + sweep.step * f32::from(k) + top;
        let mut trial =
            AffineFit { origin: fit.offset, multiplier: ratio(levels, max - fit.offset), ..fit };
        let (mut sum_q, mut sum_qq, mut sum_xq) = (zero, zero, zero);
        for i in 0..N {
            q[i] = trial.code(x[i], top);
            let wq = w[i] * q[i];
            sum_q += wq;
            sum_qq += wq * q[i];
            sum_xq += wq * x[i];
        }
        let determinant = sum_w * sum_qq - sum_q * sum_q;
        let scale = (sum_w * sum_xq - sum_x * sum_q) / determinant;
        let offset = (sum_qq * sum_x - sum_q * sum_xq) / determinant;
        let through_zero = offset.simd_gt(0.0);
        trial.scale = through_zero.select(sum_xq / sum_qq, scale);
        trial.offset = through_zero.select(zero, offset);

        let error = affine_error(x, w, &q, &trial, sweep);
        let wins = determinant.simd_gt(0.0) & error.simd_lt(best_error);
        best_error = wins.select(error, best_error);
        fit.scale = wins.select(trial.scale, fit.scale);
        fit.offset = wins.select(trial.offset, fit.offset);
        fit.origin = wins.select(trial.origin, fit.origin);
        fit.multiplier = wins.select(trial.multiplier, fit.multiplier);
    }
    fit
}

#[inline(always)]
fn affine_error<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    q: &[Floats<S>; N],
    fit: &AffineFit<S>,
    sweep: Sweep,
) -> Floats<S> {
    let mut error = splat(fit.scale.simd, 0.0);
    for i in 0..N {
        let difference = fit.scale * q[i] + fit.offset - x[i];
        error +=
            w[i] * if sweep.absolute_error { difference.abs() } else { difference * difference };
    }
    error
}
