//! The high-effort search for one sub-block. A `Line` is a fit x ≈ scale · q + offset.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::lanes::*;
use crate::format::{IQ4_LEVELS, Levels, Shift};

const CANDIDATES: usize = 25;
const POLISHING_ROUNDS: usize = 2;

/// The step between candidates, in levels: for symmetric formats, and for each end of the others.
const SYMMETRIC_SPACING: f32 = 0.125;
const SHIFTED_SPACING: f32 = 0.4;

/// A determinant below this fraction of Σw · Σw·q² is rounding noise.
const SINGULAR: f32 = 1.0 / 1024.0;

#[derive(Clone, Copy)]
pub struct Line<S: Simd> {
    pub scale: Floats<S>,
    pub offset: Floats<S>,
    /// Already subtracted from every `q`.
    pub zero_point: Floats<S>,
}

/// Σw, Σw·q, Σw·q², Σw·r, Σw·r·q and Σw·r², where r = x − (scale · q + offset). Sums over x instead
/// of r would lose a small error to cancellation.
#[derive(Clone, Copy)]
pub struct LineSums<S: Simd> {
    pub w: Floats<S>,
    pub q: Floats<S>,
    pub qq: Floats<S>,
    pub r: Floats<S>,
    pub rq: Floats<S>,
    pub rr: Floats<S>,
}

impl<S: Simd> LineSums<S> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        let zero = splat(simd, 0.0);
        Self { w: zero, q: zero, qq: zero, r: zero, rq: zero, rr: zero }
    }
}

impl<S: Simd> Line<S> {
    #[inline(always)]
    pub fn new(scale: Floats<S>, offset: Floats<S>) -> Self {
        Self { scale, offset, zero_point: splat(scale.simd, 0.0) }
    }

    /// The nearest level to `x`, where `multiplier` is the inverse of the scale.
    #[inline(always)]
    pub fn level(&self, x: Floats<S>, multiplier: Floats<S>, levels: Levels) -> Floats<S> {
        let y = (x - self.offset) * multiplier;
        if !levels.are_uneven {
            return y
                .round_ties_even()
                .max(levels.low - self.zero_point)
                .min(levels.high - self.zero_point);
        }
        let mut level = splat(x.simd, levels.low);
        for rung in 1..16 {
            let (below, above) = (f32::from(IQ4_LEVELS[rung - 1]), f32::from(IQ4_LEVELS[rung]));
            level = y.simd_ge((below + above) / 2.0).select(splat(x.simd, above), level);
        }
        level
    }

    #[inline(always)]
    pub fn residual(&self, x: Floats<S>, q: Floats<S>) -> Floats<S> {
        x - (self.scale * q + self.offset)
    }

    #[inline(always)]
    pub fn replace_where(&mut self, wins: Mask<S>, other: Self) {
        self.scale = wins.select(other.scale, self.scale);
        self.offset = wins.select(other.offset, self.offset);
        self.zero_point = wins.select(other.zero_point, self.zero_point);
    }

    /// The least-squares scale and offset for the same codes, and their error.
    #[inline(always)]
    pub fn refit(&self, sums: LineSums<S>, levels: Levels) -> (Self, Floats<S>) {
        let LineSums { w, q, qq, r, rq, rr } = sums;
        let (mut steeper, mut higher) = (quotient(rq, qq), splat(w.simd, 0.0));
        if levels.shift == Shift::Offset {
            let determinant = w * qq - q * q;
            let rise = quotient(qq * r - q * rq, determinant);
            let is_allowed =
                (self.offset + rise).simd_le(0.0) | Mask::splat(w.simd, !levels.are_anchored());
            let is_solved = determinant.simd_gt(w * qq * SINGULAR) & is_allowed;
            steeper = is_solved.select(quotient(w * rq - q * r, determinant), steeper);
            higher = only(is_solved, rise);
        }
        let line = Self { scale: self.scale + steeper, offset: self.offset + higher, ..*self };
        (line, rr - (steeper * rq + higher * r))
    }
}

#[simd]
pub fn measure<S: Simd>(
    simd: S,
    x: &[Floats<S>],
    w: &[Floats<S>],
    line: &Line<S>,
    levels: Levels,
) -> LineSums<S> {
    let (mut sums, multiplier) = (LineSums::zero(simd), ratio(1.0, line.scale));
    for (&x, &w) in x.iter().zip(w) {
        let q = line.level(x, multiplier, levels);
        let r = line.residual(x, q);
        let (wq, wr) = (w * q, w * r);
        sums.w += w;
        sums.q += wq;
        sums.qq += wq * q;
        sums.r += wr;
        sums.rq += wr * q;
        sums.rr += wr * r;
    }
    sums
}

/// Rounds with each candidate and refits by least squares, then repeats that on the best one.
#[inline(always)]
pub fn fit_line<S: Simd>(simd: S, x: &[Floats<S>], w: &[Floats<S>], levels: Levels) -> Line<S> {
    search(simd, x, w, levels, CANDIDATES, POLISHING_ROUNDS)
}

/// [`fit_line`] for values that GPTQ has updated, when the scale will be quantized anyway. That is
/// too coarse to gain from polishing or the last candidate, and 24 fill a GPU's waves evenly.
#[inline(always)]
pub fn fit_line_again<S: Simd>(
    simd: S,
    x: &[Floats<S>],
    w: &[Floats<S>],
    levels: Levels,
) -> Line<S> {
    search(simd, x, w, levels, CANDIDATES - 1, 0)
}

#[simd]
fn search<S: Simd>(
    simd: S,
    x: &[Floats<S>],
    w: &[Floats<S>],
    levels: Levels,
    candidates: usize,
    polishing_rounds: usize,
) -> Line<S> {
    let (mut min, mut max) = extremes(x);
    if levels.are_anchored() {
        (min, max) = (min.min(0.0), max.max(0.0));
    }
    let (mut best, mut least_error) = (Line::new(min, min), min);
    for k in 0..candidates + polishing_rounds {
        let start = if k < candidates { candidate(k, min, max, levels) } else { best };
        let (line, error) = start.refit(measure(simd, x, w, &start, levels), levels);
        let wins = Mask::splat(simd, k == 0) | error.simd_lt(least_error);
        best.replace_where(wins, line);
        least_error = wins.select(error, least_error);
    }
    best
}

/// Candidate `k` maps the minimum and maximum a little inside or outside the outermost levels.
#[inline(always)]
fn candidate<S: Simd>(k: usize, min: Floats<S>, max: Floats<S>, levels: Levels) -> Line<S> {
    let zero = splat(min.simd, 0.0);
    if levels.shift == Shift::None {
        let beyond = (k as f32 * SYMMETRIC_SPACING - 1.0) * levels.step();
        let (low, high) = (levels.low - beyond, levels.high + beyond);
        let flips = levels.may_flip && k % 2 == 1;
        return Line::new(
            if flips { (max / low).min(min / high) } else { (min / low).max(max / high) },
            zero,
        );
    }
    let (below, above) =
        (((k % 5) as f32 - 1.0) * SHIFTED_SPACING, ((k / 5) as f32 - 1.0) * SHIFTED_SPACING);
    let scale = (max - min) / (levels.high + below + above);
    let offset = min + scale * below;
    if levels.shift == Shift::ZeroPoint {
        let zero_point = nearest_level(quotient(-offset, scale), 0.0, levels.high);
        return Line { scale, offset: zero, zero_point };
    }
    Line::new(scale, if levels.are_anchored() { offset.min(0.0) } else { offset })
}
