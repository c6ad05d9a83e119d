//! Fits x ≈ scale · q with q from 0 to top, for the scales and minimums of sub-blocks.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::NEGLIGIBLE;
use super::descent::descend;
use crate::backend::cpu::lanes::*;

#[derive(Clone, Copy)]
pub struct PositiveFit<S: Simd, const N: usize> {
    pub scale: Floats<S>,
    pub q: [Floats<S>; N],
}

#[inline(always)]
fn greatest<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let (_, max) = extremes(x);
    only(max.simd_gt(0.0), max)
}

/// Round-to-nearest with scale = max / top, as ggml does without an imatrix.
#[simd]
pub fn round_positive<S: Simd, const N: usize>(
    _: S,
    x: &[Floats<S>; N],
    top: f32,
) -> PositiveFit<S, N> {
    let max = greatest(x);
    let multiplier = ratio(top, max);
    let mut q = *x;
    for i in 0..N {
        q[i] = nearest_level(multiplier * x[i], 0.0, top);
    }
    PositiveFit { scale: max / top, q }
}

/// ggml's `make_qp_quants`: maps the maximum to top − 0.4 … top + 0.4, and refines the best fit.
#[simd]
pub fn fit_positive<S: Simd, const N: usize>(
    simd: S,
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    top: f32,
) -> PositiveFit<S, N> {
    let max = greatest(x);
    let counts = max.simd_ge(NEGLIGIBLE);
    let (mut best_multiplier, mut best_error) = (splat(simd, 0.0), splat(simd, 0.0));
    for step in [0, -4, -3, -2, -1, 1, 2, 3, 4] {
        let multiplier = only(counts, (0.1 * step as f32 + top) / max);
        let scale = 1.0 / multiplier;
        let mut error = splat(simd, 0.0);
        for i in 0..N {
            let difference = x[i] - scale * nearest_level(multiplier * x[i], 0.0, top);
            error += w[i] * difference * difference;
        }
        let wins = Mask::splat(simd, step == 0) | error.simd_lt(best_error);
        best_multiplier = wins.select(multiplier, best_multiplier);
        best_error = wins.select(error, best_error);
    }
    let mut q = *x;
    for i in 0..N {
        q[i] = nearest_level(best_multiplier * x[i], 0.0, top);
    }
    PositiveFit { scale: descend(simd, x, w, &mut q, 0.0, top), q }
}
