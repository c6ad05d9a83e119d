//! Fits x ≈ scale · q + offset, with q from 0 to top and an offset that is not positive.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::lanes::*;

/// ggml's `rmin`, `rdelta` and `nstep` + 1. Candidate k multiplies x − offset by
/// (top + first + step · k) / (max − offset).
#[derive(Clone, Copy)]
pub struct Sweep {
    pub first: f32,
    pub step: f32,
    pub count: u8,
    /// ggml's `use_mad`: minimize Σw·|error| instead of Σw·error².
    pub absolute_error: bool,
}

/// What ggml passes to `make_qkx3_quants`, in every format with an imatrix.
pub const WEIGHTED_SWEEP: Sweep =
    Sweep { first: -0.9, step: 0.05, count: 37, absolute_error: false };

#[derive(Clone, Copy)]
pub struct AffineFit<S: Simd> {
    pub scale: Floats<S>,
    pub offset: Floats<S>,
    /// The winning candidate's codes are round((x − origin) · multiplier).
    origin: Floats<S>,
    multiplier: Floats<S>,
}

impl<S: Simd> AffineFit<S> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        let zero = splat(simd, 0.0);
        Self { scale: zero, offset: zero, origin: zero, multiplier: zero }
    }

    #[inline(always)]
    pub fn code(&self, x: Floats<S>, top: f32) -> Floats<S> {
        // Non-negative floats order as their bits do, and integer min and max have more ports.
        let bits = self.place(x).round_ties_even().to_bits().cast_signed();
        Floats::from_bits(bits.max(0).min(top.to_bits() as i32).cast_unsigned())
    }

    #[inline(always)]
    fn place(&self, x: Floats<S>) -> Floats<S> {
        self.multiplier * (x - self.origin)
    }
}

/// ggml's `make_qkx2_quants` and `make_qkx3_quants`, on `M` sub-blocks. Each candidate rounds `x`
/// into the scratch `q`, then refits scale and offset by least squares. The least error wins.
///
/// A winner's offset is where the next candidate starts, so each step waits for the divisions of
/// the one before. The sub-blocks take each step together, which overlaps those waits.
#[simd]
pub fn fit_affine<S: Simd, const N: usize, const M: usize>(
    simd: S,
    x: &[[Floats<S>; N]; M],
    w: &[[Floats<S>; N]; M],
    q: &mut [[Floats<S>; N]; M],
    top: f32,
    sweep: Sweep,
) -> [AffineFit<S>; M] {
    let zero = splat(simd, 0.0);
    let mut best = [AffineFit::zero(simd); M];
    let [mut least, mut greatest, mut sum_w, mut sum_x, mut least_error] = [[zero; M]; 5];
    // The first fit maps the extremes to the outermost levels.
    for m in 0..M {
        let (min, max) = extremes(&x[m]);
        let offset = only(min.simd_le(0.0), min);
        let multiplier = ratio(top, max - offset);
        best[m] = AffineFit { scale: ratio(1.0, multiplier), offset, origin: offset, multiplier };
        (least[m], greatest[m]) = (min, max);
    }
    for m in 0..M {
        let (fit, mut total_w, mut total_x) = (best[m], zero, zero);
        for i in 0..N {
            q[m][i] = fit.code(x[m][i], top);
            total_w += w[m][i];
            total_x += w[m][i] * x[m][i];
        }
        (sum_w[m], sum_x[m]) = (total_w, total_x);
        least_error[m] = affine_error(&x[m], &w[m], &q[m], &fit, sweep);
    }

    let (mut trials, mut sums) = (best, [[zero; 3]; M]);
    let [mut determinants, mut errors] = [[zero; M]; 2];
    for k in 0..sweep.count {
        let levels = sweep.first + sweep.step * f32::from(k) + top;
        for m in 0..M {
            trials[m].origin = best[m].offset;
            trials[m].multiplier = ratio(levels, greatest[m] - best[m].offset);
        }
        for m in 0..M {
            // The maximum maps to `levels`. If the minimum rounds to 0, no code needs clamping.
            sums[m] =
                if levels < top + 0.49 && trials[m].place(least[m]).abs().simd_lt(0.5).all_true() {
                    round_and_sum::<S, N, false>(&x[m], &w[m], &mut q[m], trials[m], top)
                } else {
                    round_and_sum::<S, N, true>(&x[m], &w[m], &mut q[m], trials[m], top)
                };
        }
        for m in 0..M {
            let [sum_q, sum_qq, sum_xq] = sums[m];
            determinants[m] = sum_w[m] * sum_qq - sum_q * sum_q;
            let offset = (sum_qq * sum_x[m] - sum_q * sum_xq) / determinants[m];
            let through_zero = offset.simd_gt(0.0);
            trials[m].scale = through_zero.select(sum_xq, sum_w[m] * sum_xq - sum_x[m] * sum_q)
                / through_zero.select(sum_qq, determinants[m]);
            trials[m].offset = through_zero.select(zero, offset);
        }
        for m in 0..M {
            errors[m] = affine_error(&x[m], &w[m], &q[m], &trials[m], sweep);
        }
        for m in 0..M {
            let wins = determinants[m].simd_gt(0.0) & errors[m].simd_lt(least_error[m]);
            least_error[m] = wins.select(errors[m], least_error[m]);
            best[m].scale = wins.select(trials[m].scale, best[m].scale);
            best[m].offset = wins.select(trials[m].offset, best[m].offset);
            best[m].origin = wins.select(trials[m].origin, best[m].origin);
            best[m].multiplier = wins.select(trials[m].multiplier, best[m].multiplier);
        }
    }
    best
}

/// Fills `q`, and returns Σw·q, Σw·q² and Σw·q·x.
#[inline(always)]
fn round_and_sum<S: Simd, const N: usize, const CLAMPS: bool>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    q: &mut [Floats<S>; N],
    trial: AffineFit<S>,
    top: f32,
) -> [Floats<S>; 3] {
    let [mut sum_q, mut sum_qq, mut sum_xq] = [splat(x[0].simd, 0.0); 3];
    // Each code is found a step early, so that fewer operations wait in the scheduler.
    let mut next = trial.code(x[0], top);
    for i in 0..N {
        q[i] = next;
        let wq = w[i] * next;
        sum_q += wq;
        sum_qq += wq * next;
        sum_xq += wq * x[i];
        let value = x[(i + 1) % N];
        next = if CLAMPS { trial.code(value, top) } else { trial.place(value).round_ties_even() };
    }
    [sum_q, sum_qq, sum_xq]
}

#[inline(always)]
fn affine_error<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    q: &[Floats<S>; N],
    &AffineFit { scale, offset, .. }: &AffineFit<S>,
    sweep: Sweep,
) -> Floats<S> {
    let mut error = splat(scale.simd, 0.0);
    if sweep.absolute_error {
        for i in 0..N {
            error += w[i] * (scale * q[i] + offset - x[i]).abs();
        }
    } else {
        for first in (0..N).step_by(4) {
            for i in first..first + 4 {
                let difference = scale * q[i] + offset - x[i];
                error += w[i] * (difference * difference);
            }
        }
    }
    error
}
