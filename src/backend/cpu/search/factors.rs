//! The high-effort search for a super-block's factors, `d` and `dmin`, and its sub-blocks' codes.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::line::{Line, LineSums, fit_line, measure};
use crate::backend::cpu::block::MAX_SUB_BLOCKS;
use crate::backend::cpu::lanes::*;
use crate::format::{Levels, Precision, Shift};

const ROUNDS: usize = 2;

/// The least and the greatest code of a scale.
pub type Codes = (f32, f32);

/// Returns `d` and −`dmin`, rounded to f16. `lines` gets each sub-block's last quantized fit.
#[simd]
pub fn fit_factors<S: Simd>(
    simd: S,
    x: &[Floats<S>],
    w: &[Floats<S>],
    levels: Levels,
    (low, high): Codes,
    lines: &mut [Line<S>],
) -> Line<S> {
    let len = x.len() / lines.len();
    let (mut scales, mut offsets) =
        ([splat(simd, 0.0); MAX_SUB_BLOCKS], [splat(simd, 0.0); MAX_SUB_BLOCKS]);
    for j in 0..lines.len() {
        lines[j] = fit_line(simd, &x[j * len..][..len], &w[j * len..][..len], levels);
        (scales[j], offsets[j]) = (lines[j].scale, lines[j].offset);
    }
    let furthest = if low < 0.0 { low } else { high };
    let mut factors = in_halves(Line::new(absmax(&scales) / furthest, absmax(&offsets) / high));

    for _ in 0..ROUNDS {
        // x ≈ d · (s · q) − dmin · m is linear in d and dmin, so `refit` solves for both.
        let mut total = LineSums::zero(simd);
        for j in 0..lines.len() {
            let (x, w) = (&x[j * len..][..len], &w[j * len..][..len]);
            let codes = fit_codes(simd, x, w, levels, (low, high), &lines[j], &factors);
            lines[j] = product(&codes, &factors);
            let (sums, s, m) = (measure(simd, x, w, &lines[j], levels), codes.scale, codes.offset);
            total.w += sums.w * (m * m);
            total.q += sums.q * (s * m);
            total.qq += sums.qq * (s * s);
            total.r += sums.r * m;
            total.rq += sums.rq * s;
        }
        factors = in_halves(factors.refit(total, levels).0);
    }
    factors
}

/// Quantizes a sub-block's scale and minimum: the best within ±1 of the nearest codes.
#[simd]
pub fn fit_codes<S: Simd>(
    simd: S,
    x: &[Floats<S>],
    w: &[Floats<S>],
    levels: Levels,
    (low, high): Codes,
    line: &Line<S>,
    factors: &Line<S>,
) -> Line<S> {
    let centre =
        Line::new(quotient(line.scale, factors.scale), quotient(line.offset, factors.offset));
    let (mut best, mut least_error) = (centre, centre.scale);
    for k in 0..if levels.shift == Shift::Offset { 9 } else { 3 } {
        let [across, up] = [k % 3, k / 3].map(|step| [0.0, -1.0, 1.0][step]);
        let codes = Line::new(
            nearest_level(centre.scale + across, low, high),
            nearest_level(centre.offset + up, 0.0, high),
        );
        let error = measure(simd, x, w, &product(&codes, factors), levels).rr;
        let wins = Mask::splat(simd, k == 0) | error.simd_lt(least_error);
        best.replace_where(wins, codes);
        least_error = wins.select(error, least_error);
    }
    best
}

#[inline(always)]
pub fn product<S: Simd>(codes: &Line<S>, factors: &Line<S>) -> Line<S> {
    Line::new(codes.scale * factors.scale, codes.offset * factors.offset)
}

#[inline(always)]
fn in_halves<S: Simd>(line: Line<S>) -> Line<S> {
    Line::new(narrowed(line.scale, Precision::F16), narrowed(line.offset, Precision::F16))
}
