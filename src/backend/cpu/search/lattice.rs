//! The search for IQ1, IQ2 and IQ3: a grid point for each group, at a scale that can be stored.
//! It is not that of ggml's `quantize_row_iq2_xxs_impl` and its kin, so the bytes differ.
//!
//! Plain rounding shortlists a sub-block's scales, in 16 bits. One walk of the grid for each group
//! ranks the shortlist, in 8 bits. A second finds the points at the best scale, in 32 bits.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::grid::{Costs, GroupWeights, Ruler, least_excesses, nearest_point, rounding_cost};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::pairs::*;
use crate::format::{FULL_SCALE, Lattice, Signs, TRIALS};

const MOST_GROUPS: usize = 8;

/// A scale that needs a steeper slope would put the absmax over 16 gaps from zero, and is not tried.
const GREATEST_SLOPE: i32 = i16::MAX as i32;

/// Every scale's slope is too steep from here on, and the slopes are still exact as floats.
const GREATEST_STEP_SLOPE: f32 = (1 << 20) as f32;

/// Set above a point's 16 bits if its IQ1 shift is negative.
pub const SHIFTED_DOWN: u32 = 1 << 16;

/// What a sub-block settles before its points are chosen.
pub struct ScaleFit<S: Simd> {
    pub code: Floats<S>,
    /// A bit for each group whose IQ1 shift is negative.
    downs: Words<S>,
    /// Takes a value to its position among the levels.
    multiplier: Floats<S>,
    weights: [GroupWeights; MOST_GROUPS],
}

/// A sub-block, multiplied so that its absmax is [`FULL_SCALE`].
struct SubBlock<'a, S: Simd> {
    x: &'a [IntPairs<S>],
    weights: &'a [GroupWeights],
    /// The slope of a [`Ruler`] for scale code 0.
    step_slope: Floats<S>,
}

/// The odd multiple of `step` that suits `targets`, which are from [`split_signs`].
#[inline(always)]
pub fn fit_scale<S: Simd>(
    step: Floats<S>,
    targets: &[Floats<S>],
    w: &[f32],
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> ScaleFit<S> {
    if lattice.grid.group_len == 4 {
        fit_groups_of::<S, 4>(step, targets, w, lattice, costs)
    } else {
        fit_groups_of::<S, 8>(step, targets, w, lattice, costs)
    }
}

#[simd]
fn fit_groups_of<S: Simd, const LEN: usize>(
    step: Floats<S>,
    targets: &[Floats<S>],
    w: &[f32],
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> ScaleFit<S> {
    let simd = step.simd;
    let groups = targets.len() / LEN;
    let mut weights = [GroupWeights::default(); MOST_GROUPS];
    for g in 0..groups {
        weights[g] = GroupWeights::new::<LEN>(&w[g * LEN..][..LEN]);
    }
    let absmax = largest(targets);
    let to_full_scale = ratio(FULL_SCALE, absmax);
    let mut x = [IntPairs::splat(simd, 0); 16];
    for (pair, &[first, second]) in x.iter_mut().zip(targets.as_chunks().0) {
        *pair = to_pair(first * to_full_scale, second * to_full_scale);
    }
    let step_slope = quotient(absmax * (2.0 * lattice.fixed.per_level), step);
    let sub_block = SubBlock {
        x: &x[..targets.len() / 2],
        weights: &weights[..groups],
        step_slope: nearest_level(step_slope, 0.0, GREATEST_STEP_SLOPE),
    };

    let mut codes = sub_block.shortlist::<LEN>(lattice);
    if lattice.signs.are_shifted() {
        codes = [codes[0], codes[0], codes[1], codes[1]];
    }
    let (code, downs) = sub_block.best_trial::<LEN>(&codes, lattice, costs);
    let multiplier = ratio(lattice.fixed.per_level, step * odd_multiple(code));
    ScaleFit { code, downs, multiplier, weights }
}

impl<S: Simd> SubBlock<'_, S> {
    #[inline(always)]
    fn slope(&self, code: Floats<S>) -> Ints<S> {
        (self.step_slope / odd_multiple(code)).to_int()
    }

    /// The scale codes with the least rounding cost, best first. Those that clip too much count as
    /// the top code. Here each group of IQ1 takes its better shift, even in IQ1_S.
    #[inline(always)]
    fn shortlist<const LEN: usize>(&self, lattice: &Lattice) -> [Floats<S>; TRIALS] {
        let simd = self.step_slope.simd;
        let last = Words::splat(simd, u32::MAX);
        let up = IntPairs::splat(simd, lattice.fixed.origin + lattice.fixed.shift);
        let down = IntPairs::splat(simd, lattice.fixed.origin - lattice.fixed.shift);
        let mut keys = [last; TRIALS];
        for index in 0..lattice.scale_codes {
            let code = splat(simd, index as f32);
            let slope = self.slope(code);
            let clips = slope.simd_gt(GREATEST_SLOPE);
            if clips.all_true() {
                continue;
            }
            let ruler = Ruler { slope: pair_of(slope, slope), origin: up };
            let lowered = Ruler { origin: down, ..ruler };
            let groups = self.x.chunks_exact(LEN / 2).zip(self.weights);
            let mut total = splat(simd, 0.0);
            // With the test inside one loop, AVX2 runs out of registers.
            if lattice.signs.are_shifted() {
                for (x, weights) in groups {
                    let cost = rounding_cost::<S, LEN>(x, weights, &ruler, lattice)
                        .min(rounding_cost::<S, LEN>(x, weights, &lowered, lattice));
                    total += cost.to_float::<Floats<S>>() * weights.total;
                }
            } else {
                for (x, weights) in groups {
                    let cost = rounding_cost::<S, LEN>(x, weights, &ruler, lattice);
                    total += cost.to_float::<Floats<S>>() * weights.total;
                }
            }
            // Positive floats order as their bits do, so the code can ride in the lowest.
            let mut key = (in_steps(total, code).to_bits() & !15) | index as u32;
            key = clips.select(last, key);
            for kept in &mut keys {
                (*kept, key) = (key.min(*kept), key.max(*kept));
            }
        }
        let mut codes = [self.step_slope; TRIALS];
        for trial in 0..TRIALS {
            codes[trial] =
                (keys[trial] & (lattice.scale_codes as u32 - 1)).cast_signed().to_float();
        }
        codes
    }

    /// The first of `codes` with the least cost on the grid, and its [`ScaleFit::downs`]. In IQ1
    /// the odd trials shift down.
    #[inline(always)]
    fn best_trial<const LEN: usize>(
        &self,
        codes: &[Floats<S>; TRIALS],
        lattice: &Lattice,
        costs: &mut Costs<S>,
    ) -> (Floats<S>, Words<S>) {
        let simd = self.step_slope.simd;
        let up = Ints::splat(simd, (lattice.fixed.origin + lattice.fixed.shift).into());
        let down = Ints::splat(simd, (lattice.fixed.origin - lattice.fixed.shift).into());
        let mut slopes = [up; TRIALS];
        for trial in 0..TRIALS {
            slopes[trial] = self.slope(codes[trial]).min(GREATEST_SLOPE);
        }
        let paired = [
            Ruler { slope: pair_of(slopes[0], slopes[1]), origin: pair_of(up, down) },
            Ruler { slope: pair_of(slopes[2], slopes[3]), origin: pair_of(up, down) },
        ];

        let mut totals = [splat(simd, 0.0); TRIALS];
        let mut downs = [Words::splat(simd, 0); TRIALS];
        for (g, (x, weights)) in self.x.chunks_exact(LEN / 2).zip(self.weights).enumerate() {
            let excesses = least_excesses::<S, LEN>(simd, x, weights, &paired, lattice, costs);
            let mut found = totals;
            for trial in 0..TRIALS {
                let origin = if trial % 2 == 0 { up } else { down };
                let slope = pair_of(slopes[trial], slopes[trial]);
                let ruler = Ruler { slope, origin: pair_of(origin, origin) };
                let cost = rounding_cost::<S, LEN>(x, weights, &ruler, lattice) + excesses[trial];
                found[trial] = cost.to_float::<Floats<S>>() * weights.total;
            }
            for trial in 0..TRIALS {
                let mut cost = found[trial];
                if lattice.signs == Signs::ShiftedGroup {
                    downs[trial] |= one_if(found[trial | 1].simd_lt(found[trial & 2])) << g as u32;
                    cost = cost.min(found[trial ^ 1]);
                } else if lattice.signs == Signs::ShiftedSubBlock {
                    downs[trial] |= (trial as u32 % 2) << g;
                }
                totals[trial] += cost;
            }
        }

        let mut least = in_steps(totals[0], codes[0]);
        let mut best_code = codes[0];
        let mut best_downs = downs[0];
        for trial in 1..TRIALS {
            let cost = in_steps(totals[trial], codes[trial]);
            let wins = cost.simd_lt(least);
            least = wins.select(cost, least);
            best_code = wins.select(codes[trial], best_code);
            best_downs = wins.select(downs[trial], best_downs);
        }
        (best_code, best_downs)
    }
}

impl<S: Simd> ScaleFit<S> {
    /// The best point for group `g`. Under GPTQ its `targets` have moved since the scale was fitted.
    #[inline(always)]
    pub fn point(
        &self,
        g: usize,
        targets: &[Floats<S>],
        lattice: &Lattice,
        costs: &mut Costs<S>,
    ) -> Words<S> {
        let down = (self.downs >> g as u32) & 1;
        let shift = i32::from(lattice.fixed.shift);
        let origin = down.cast_signed() * (-2 * shift) + (i32::from(lattice.fixed.origin) + shift);
        let weights = &self.weights[g];
        let point = if lattice.grid.group_len == 4 {
            nearest_point::<S, 4>(self.multiplier, origin, targets, weights, lattice, costs)
        } else {
            nearest_point::<S, 8>(self.multiplier, origin, targets, weights, lattice, costs)
        };
        point | (down * SHIFTED_DOWN)
    }
}

/// A scale as a multiple of the step.
#[inline(always)]
pub fn odd_multiple<S: Simd>(code: Floats<S>) -> Floats<S> {
    code * 2.0 + 1.0
}

/// A cost that was measured in the gaps of one scale, made comparable with those of the others.
#[inline(always)]
fn in_steps<S: Simd>(cost: Floats<S>, code: Floats<S>) -> Floats<S> {
    cost * (odd_multiple(code) * odd_multiple(code))
}

/// Returns the sign bits to store, and fills `targets` with x times those signs.
#[inline(always)]
pub fn split_signs<S: Simd>(
    x: &[Floats<S>],
    w: &[f32],
    rule: Signs,
    targets: &mut [Floats<S>; 32],
) -> Words<S> {
    let no_bits = Words::splat(x[0].simd, 0);
    if rule.are_shifted() {
        targets[..x.len()].copy_from_slice(x);
        return no_bits;
    }
    let mut signs = no_bits;
    for first in (0..x.len()).step_by(8) {
        let (mut parity, mut cheapest, mut least) = (no_bits, no_bits, splat(x[0].simd, f32::MAX));
        for i in first..first + 8 {
            let negative = x[i].to_bits() >> 31;
            signs |= negative << i as u32;
            parity ^= negative;
            // Flipping this sign to make the parity even adds error in proportion to w · |x|.
            let cost = x[i].abs() * w[i];
            cheapest = cost.simd_lt(least).select(no_bits + i as u32, cheapest);
            least = least.min(cost);
        }
        if rule == Signs::Even {
            signs ^= parity << cheapest;
        }
    }
    for i in 0..x.len() {
        targets[i] = Floats::from_bits(x[i].to_bits() ^ ((signs >> i as u32) << 31));
    }
    signs
}

/// The level of weight `i` of a point, with its shift.
#[inline(always)]
pub fn level_of<S: Simd>(point: Words<S>, i: usize, lattice: &Lattice) -> Floats<S> {
    let bits = lattice.grid.digit_bits();
    let digit = (point >> (i * bits) as u32) & ((1 << bits) - 1);
    // All but the top one are evenly spaced.
    let levels = lattice.grid.levels;
    let top = levels.len() - 1;
    let even = digit.cast_signed().to_float::<Floats<S>>() * (levels[1] - levels[0]) + levels[0];
    let level = digit.simd_eq(top as u32).select(splat(point.simd, levels[top]), even);
    let shift = lattice.signs.shift();
    point.simd_ge(SHIFTED_DOWN).select(level - shift, level + shift)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::instruction_set::{Cpu, dispatch};
    use crate::backend::synthetic;
    use crate::format::{Format, Grid};

    const SUB_BLOCK_LEN: usize = 16;

    /// The least cost of a group by definition: every point of the grid in turn.
    fn least_cost(x: &[f32], w: &[f32], scale: f32, shift: f32, grid: &Grid) -> f32 {
        let cost = |point: usize| -> f32 {
            let error = |i: usize| x[i] - scale * (grid.level(point, i) + shift);
            (0..x.len()).map(|i| w[i] * error(i).powi(2)).sum()
        };
        (0..grid.points.len()).map(cost).fold(f32::MAX, f32::min)
    }

    /// The least cost of a sub-block at one scale, under the shifts that the format allows.
    fn least_at_scale(x: &[f32], w: &[f32], scale: f32, lattice: &Lattice) -> f32 {
        let len = lattice.grid.group_len;
        let (mut all_up, mut all_down, mut mixed) = (0.0, 0.0, 0.0);
        for (x, w) in x.chunks(len).zip(w.chunks(len)) {
            let up = least_cost(x, w, scale, lattice.signs.shift(), lattice.grid);
            let down = least_cost(x, w, scale, -lattice.signs.shift(), lattice.grid);
            all_up += up;
            all_down += down;
            mixed += up.min(down);
        }
        if lattice.signs == Signs::ShiftedGroup { mixed } else { all_up.min(all_down) }
    }

    fn compare_with_trying_everything<S: Simd>(simd: S, format: Format, lattice: &Lattice) {
        let len = lattice.grid.group_len;
        let w = synthetic::importance(0, SUB_BLOCK_LEN);
        let mut values = synthetic::weights(0, SUB_BLOCK_LEN * LANES);
        if !lattice.signs.are_shifted() {
            values.iter_mut().for_each(|value| *value = value.abs());
        }
        let column = |i| Floats::from_fn(simd, |lane| values[SUB_BLOCK_LEN * lane + i]);
        let x: Vec<_> = (0..SUB_BLOCK_LEN).map(column).collect();
        let step = largest(&x) * (1.3 * lattice.step_per_absmax());

        let mut costs = Costs::new(simd);
        let fit = fit_scale(step, &x, &w, lattice, &mut costs);
        let scale = step * odd_multiple(fit.code);
        let mut errors = splat(simd, 0.0);
        for i in 0..SUB_BLOCK_LEN {
            let point = fit.point(i / len, &x[i / len * len..], lattice, &mut costs);
            let error = x[i] - scale * level_of(point, i % len, lattice);
            errors += error * error * w[i];
        }

        let (mut found, mut at_that_scale, mut at_any_scale) = (0.0, 0.0, 0.0);
        for (lane, values) in values.chunks(SUB_BLOCK_LEN).enumerate() {
            let at_code = |code: usize| {
                least_at_scale(values, &w, step[lane] * (2 * code + 1) as f32, lattice)
            };
            found += errors[lane];
            at_that_scale += at_code(fit.code[lane] as usize);
            at_any_scale += (0..lattice.scale_codes).map(at_code).fold(f32::MAX, f32::min);
        }
        assert!(found < 1.02 * at_that_scale, "{format}: {found} against {at_that_scale}");
        // The shortlist misses the best scale now and then, which 16 sub-blocks do not average out.
        assert!(found < 1.1 * at_any_scale, "{format}: {found} against {at_any_scale}");
    }

    #[test]
    fn the_search_is_nearly_as_good_as_trying_every_scale_and_point() {
        for format in Format::GGUF_TARGETS {
            let Some(lattice) = format.lattice() else { continue };
            dispatch!(Cpu::detect(), simd => compare_with_trying_everything(simd, format, &lattice));
        }
    }

    fn find_each_point<S: Simd>(simd: S, lattice: &Lattice) {
        let grid = lattice.grid;
        let weights = match grid.group_len {
            4 => GroupWeights::new::<4>(&[1.0; 4]),
            _ => GroupWeights::new::<8>(&[1.0; 8]),
        };
        let fit = ScaleFit {
            code: splat(simd, 0.0),
            downs: Words::splat(simd, 0),
            multiplier: splat(simd, lattice.fixed.per_level),
            weights: [weights; MOST_GROUPS],
        };
        let mut costs = Costs::new(simd);
        for first in (0..grid.points.len()).step_by(LANES) {
            let column = |i| Floats::from_fn(simd, |lane| grid.level(first + lane, i));
            let x: Vec<_> = (0..grid.group_len).map(column).collect();
            let found = fit.point(0, &x, lattice, &mut costs);
            for lane in 0..LANES {
                assert_eq!(found[lane], u32::from(grid.points[first + lane]));
            }
        }
    }

    #[test]
    fn the_walk_reaches_every_point() {
        for lattice in Format::targets().filter_map(Format::lattice) {
            dispatch!(Cpu::detect(), simd => find_each_point(simd, &lattice));
        }
    }
}
