//! The search of `Effort::Fast` for one sub-block: x ≈ scale · q + offset, in 16-bit integers.
//!
//! ggml tries up to 38 scales in two passes each. This tries nine at most, in one pass each, since
//! the error of a least-squares fit follows from the sums that give the fit. Integers double the
//! lanes, and their sums are exact in any order and on any device.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::NEGLIGIBLE;
use super::factors::product;
use super::levels::{codes_of_pairs, levels_of_pairs};
use super::line::Line;
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::pairs::*;
use crate::format::{FULL_SCALE, FastSearch, MOST_CLIPPED, Shift};

/// No position overflows while the slope is an i16 and the intercept stays within this.
const GREATEST_INTERCEPT: f32 = 16_000.0;

/// A sub-block of `2 · N` values, multiplied so that its absmax is [`FULL_SCALE`].
#[derive(Clone, Copy)]
pub struct SubBlock<S: Simd, const N: usize> {
    x: [IntPairs<S>; N],
    /// The square root of each error weight, from 1 to 127.
    w: [IntPairs<S>; N],
    /// What the values were multiplied by. Without offsets, it also makes the absmax negative.
    multiplier: Floats<S>,
    /// The range of the scaled values, widened to include zero.
    min: Floats<S>,
    max: Floats<S>,
    /// The sub-block's largest importance, to which the error weights are relative.
    importance: f32,
}

/// The best scale and offset in the original units, and the weighted mean of q.
#[derive(Clone, Copy)]
pub struct FastFit<S: Simd> {
    pub line: Line<S>,
    pub mean_q: Floats<S>,
    /// The weights of an error in the scale and in the offset, comparable across the block. They
    /// are zero without an imatrix.
    pub costs: Line<S>,
}

/// Maps a value to its position among the levels, in fixed point, so that truncation rounds.
#[derive(Clone, Copy)]
pub struct Ruler<S: Simd> {
    slope: IntPairs<S>,
    intercept: IntPairs<S>,
}

impl<S: Simd> Ruler<S> {
    /// For q = slope · x + intercept.
    #[inline(always)]
    fn new(slope: Floats<S>, intercept: Floats<S>, search: &FastSearch) -> Self {
        let unit = (1 << search.fraction_bits) as f32;
        let slope = (slope * (unit * 65_536.0)).max(-FULL_SCALE).min(FULL_SCALE);
        let half = if search.levels.are_uneven { 0.0 } else { unit / 2.0 };
        let intercept = (intercept * unit + half).max(-GREATEST_INTERCEPT).min(GREATEST_INTERCEPT);
        Self { slope: to_pair(slope, slope), intercept: to_pair(intercept, intercept) }
    }

    #[inline(always)]
    fn position(&self, x: IntPairs<S>) -> IntPairs<S> {
        mul_high(x, self.slope) + self.intercept
    }
}

/// The nearest of the evenly spaced levels, whose positions have six bits of fraction.
#[inline(always)]
fn even_level<S: Simd>(position: IntPairs<S>, search: &FastSearch) -> IntPairs<S> {
    (position >> 6).max(search.levels.low as i16).min(search.levels.high as i16)
}

impl<S: Simd, const N: usize> SubBlock<S, N> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        let (zero, zeros) = (splat(simd, 0.0), [IntPairs::splat(simd, 0); N]);
        Self { x: zeros, w: zeros, multiplier: zero, min: zero, max: zero, importance: 0.0 }
    }

    #[inline(always)]
    pub fn load(&mut self, x: &[Floats<S>], importance: Option<&[f32]>, search: &FastSearch) {
        let simd = x[0].simd;
        let x = &x.as_chunks::<2>().0[..N];
        let (mut min, mut max) = (splat(simd, 0.0), splat(simd, 0.0));
        for &[first, second] in x {
            (min, max) = (min.min(first.min(second)), max.max(first.max(second)));
        }
        let absmax = max.max(-min);
        let multiplier = only(absmax.simd_ge(NEGLIGIBLE), FULL_SCALE / absmax);
        let flips = max.simd_gt(-min) & Mask::splat(simd, search.levels.shift == Shift::None);
        self.multiplier = flips.select(-multiplier, multiplier);
        let (first, last) = (min * self.multiplier, max * self.multiplier);
        (self.min, self.max) = (first.min(last), first.max(last));

        let roots;
        (self.importance, roots) = importance.map_or((0.0, [[i16::MAX; 2]; N]), relative_roots);
        for i in 0..N {
            self.x[i] = to_pair(x[i][0] * self.multiplier, x[i][1] * self.multiplier);
            let by_size = mul_high(self.x[i].abs(), IntPairs::splat(simd, search.weight_slope));
            let root = Words::splat(simd, bytemuck::cast(roots[i])).bitcast();
            self.w[i] = mul_high(by_size + search.weight_base, root) + 1;
        }
    }

    /// Rounds with each candidate, refits by least squares, and keeps the fit with the least error.
    #[simd]
    pub fn fit(&self, simd: S, search: &FastSearch) -> FastFit<S> {
        let (zero, no_sum) = (splat(simd, 0.0), Ints::splat(simd, 0));
        let has_offset = search.levels.shift == Shift::Offset;
        // w · x / 256, so that a sum of its products with w · q fits in 32 bits.
        let mut wx = self.x;
        let (mut sum_w, mut sum_x) = (no_sum, no_sum);
        for i in 0..N {
            wx[i] = mul_high(self.x[i], self.w[i] << 8);
            sum_w += dot(self.w[i], self.w[i]);
            sum_x += dot(wx[i], self.w[i]);
        }
        let (sum_w, sum_x): (Floats<S>, Floats<S>) = (sum_w.to_float(), sum_x.to_float());
        let per_weight = 1.0 / sum_w;
        let (from, to) =
            if has_offset { (self.min, self.max) } else { (splat(simd, -FULL_SCALE), zero) };
        let per_span = ratio(1.0, to - from);

        // error = constant − covariance² / variance, so the largest quotient wins.
        let (mut best_covariance, mut best_variance) = (zero, splat(simd, 1.0));
        let (mut best_mean, mut best_xq, mut best_qq) = (zero, zero, zero);
        for (k, &[from_level, to_level]) in search.candidates.iter().enumerate() {
            let slope = per_span * (to_level - from_level);
            let ruler = Ruler::new(slope, to_level - slope * to, search);
            let [sum_q, sum_qq, sum_xq] = match (has_offset, search.levels.are_uneven) {
                (true, _) => self.sums::<true, false>(&wx, ruler, search),
                (false, false) => self.sums::<false, false>(&wx, ruler, search),
                (false, true) => self.sums::<false, true>(&wx, ruler, search),
            };
            let mean = sum_q * per_weight;
            let covariance = sum_xq - mean * sum_x;
            let variance = (sum_qq - mean * sum_q).max(1.0);
            let wins = Mask::splat(simd, k == 0)
                | (covariance * covariance * best_variance)
                    .simd_gt(best_covariance * best_covariance * variance);
            best_covariance = wins.select(covariance, best_covariance);
            best_variance = wins.select(variance, best_variance);
            best_mean = wins.select(mean, best_mean);
            best_xq = wins.select(sum_xq, best_xq);
            best_qq = wins.select(sum_qq, best_qq);
        }

        let (mut scale, mut offset) = (best_covariance / best_variance, zero);
        if has_offset {
            // If all codes are equal, the quotient is noise and any scale will do.
            let usual = (to - from) * (1.0 / (256.0 * search.levels.high));
            scale = scale.max(usual * 0.5).min(usual * 2.0);
            offset = sum_x * per_weight - scale * best_mean;
            // K-quants cannot store a positive offset.
            let through_zero = offset.simd_gt(0.0);
            scale = through_zero.select(quotient(best_xq, best_qq), scale);
            offset = through_zero.select(zero, offset);
        }
        let unit = ratio(256.0, self.multiplier);
        // Dividing by 2³² keeps sums of the costs finite under any imatrix.
        let importance = self.importance / 4_294_967_296.0;
        FastFit {
            line: Line::new(scale * unit, offset * unit),
            mean_q: best_mean,
            costs: Line::new(best_qq * importance, sum_w * importance),
        }
    }

    /// Σw²·q, which only an offset needs, Σw²·q² and Σw²·q·x / 256.
    #[inline(always)]
    fn sums<const HAS_OFFSET: bool, const UNEVEN: bool>(
        &self,
        wx: &[IntPairs<S>; N],
        ruler: Ruler<S>,
        search: &FastSearch,
    ) -> [Floats<S>; 3] {
        let [mut sum_q, mut sum_qq, mut sum_xq] = [Ints::splat(self.min.simd, 0); 3];
        for i in 0..N {
            let position = ruler.position(self.x[i]);
            let q = if UNEVEN {
                levels_of_pairs(codes_of_pairs(position >> 1))
            } else {
                even_level(position, search)
            };
            let wq = self.w[i] * q;
            if HAS_OFFSET {
                sum_q += dot(wq, self.w[i]);
            }
            sum_qq += dot(wq, wq);
            sum_xq += dot(wq, wx[i]);
        }
        [sum_q.to_float(), sum_qq.to_float(), sum_xq.to_float()]
    }

    /// The weighted squared error with these scale and minimum codes, comparable only within the
    /// sub-block. It is the largest f32 if they clip by more than `MOST_CLIPPED`.
    #[inline(always)]
    pub fn error(&self, codes: &Line<S>, factors: &Line<S>, search: &FastSearch) -> Floats<S> {
        let simd = self.min.simd;
        let (slope, intercept) = self.levels_under(&product(codes, factors));
        let ruler = Ruler::new(slope, intercept, search);
        let mut sum = Ints::splat(simd, 0);
        for i in 0..N {
            let position = ruler.position(self.x[i]);
            let weighted = self.w[i] * (position - 32 - (even_level(position, search) << 6));
            sum += dot(weighted, weighted);
        }
        let sum: Floats<S> = (sum.cast_unsigned() >> 1).cast_signed().to_float();
        let counts = slope.simd_gt(0.0)
            & (slope * self.min + intercept).simd_ge(search.levels.low - MOST_CLIPPED)
            & (slope * self.max + intercept).simd_le(search.levels.high + MOST_CLIPPED);
        counts.select(sum * (codes.scale * codes.scale), splat(simd, f32::MAX))
    }

    /// The slope and intercept that map a scaled value to q.
    #[inline(always)]
    fn levels_under(&self, line: &Line<S>) -> (Floats<S>, Floats<S>) {
        let slope = ratio(1.0, line.scale * self.multiplier);
        (slope, -(line.offset * self.multiplier) * slope)
    }

    #[inline(always)]
    pub fn ruler(&self, line: &Line<S>, search: &FastSearch) -> Ruler<S> {
        let (slope, intercept) = self.levels_under(line);
        Ruler::new(slope, intercept, search)
    }

    /// The codes of value `i` and the three after it, counted from the lowest level.
    #[inline(always)]
    pub fn codes(&self, i: usize, ruler: &Ruler<S>, search: &FastSearch) -> Words<S> {
        let (first, second) = (ruler.position(self.x[i / 2]), ruler.position(self.x[i / 2 + 1]));
        if search.levels.are_uneven {
            return to_bytes(codes_of_pairs(first >> 1), codes_of_pairs(second >> 1));
        }
        let low = search.levels.low as i16;
        to_bytes(even_level(first, search) - low, even_level(second, search) - low)
    }
}

/// The largest importance, and about 32,767 · √(importance / largest). A float's bits are nearly
/// its logarithm, so halving their difference gives the root to within 7%, which is enough here.
#[inline(always)]
fn relative_roots<const N: usize>(importance: &[f32]) -> (f32, [[i16; 2]; N]) {
    let importance = &importance[..2 * N];
    let bits = |i: usize| importance[i].abs().to_bits();
    let greatest = (0..2 * N).fold(0, |greatest, i| bits(i).max(greatest));
    let mut roots = [[0; 2]; N];
    for (i, root) in roots.as_flattened_mut().iter_mut().enumerate() {
        let float = FULL_SCALE.to_bits() - (greatest - bits(i)) / 2;
        // The integer part of that float.
        *root = ((float & 0x7f_ffff | 0x80_0000) >> (150 - (float >> 23)).min(31)) as i16;
    }
    (f32::from_bits(greatest), roots)
}
