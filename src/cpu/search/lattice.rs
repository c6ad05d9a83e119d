//! Fits each group of a sub-block to a point of a grid, at one of the scales that can be stored.
//!
//! For a given scale the search is exhaustive, and so exact under any weights. It is still cheap,
//! because a point's cost is the sum of its two halves' costs: each point takes one `min`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::cpu::lanes::*;
use crate::format::{Grid, Lattice, SHIFT, Signs};

const MOST_GROUPS: usize = 8;

/// Added to every cost, so that none is subnormal once a tag is in its low bits: 2⁻¹⁰⁰.
const LEAST_COST: f32 = f32::from_bits(27 << 23);

/// In the bit above its 16, a point notes that it is shifted down.
pub const SHIFTED_DOWN: u32 = 1 << 16;

pub struct LatticeFit<S: Simd> {
    pub scale_code: Floats<S>,
    pub points: [Words<S>; MOST_GROUPS],
    /// A bit for each negative weight.
    pub signs: Words<S>,
    /// The two sums from which the best step follows, with q in units of the step.
    pub sum_xq: Floats<S>,
    pub sum_qq: Floats<S>,
}

/// The costs of the four nibbles of a point, and of its low byte, by their values.
pub struct Costs<S: Simd> {
    nibbles: [[Floats<S>; 16]; 4],
    lows: [Words<S>; 256],
}

impl<S: Simd> Costs<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { nibbles: [[splat(simd, 0.0); 16]; 4], lows: [Words::splat(simd, 0); 256] }
    }
}

/// Tries the odd multiples of `step` around `guess`.
#[simd]
pub fn fit_lattice<S: Simd>(
    step: Floats<S>,
    guess: Floats<S>,
    x: &[Floats<S>],
    w: &[f32],
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> LatticeFit<S> {
    let (zero, no_bits) = (splat(step.simd, 0.0), Words::splat(step.simd, 0));
    let (len, window) = (lattice.grid.group_len, lattice.search.window);
    let groups = x.len() / len;
    let mut targets = [zero; 32];
    let signs = split_signs(x, w, lattice.signs, &mut targets);
    let centre = guess * ratio(0.5, step) - 0.5 * window as f32;
    let first_code = nearest_level(centre, 0.0, (lattice.scale_codes - window) as f32);

    let mut fit = LatticeFit {
        scale_code: zero,
        points: [no_bits; MOST_GROUPS],
        signs,
        sum_xq: zero,
        sum_qq: zero,
    };
    let mut best_cost = splat(step.simd, f32::MAX);
    let shifts: &[f32] = if lattice.signs.are_shifted() { &[SHIFT, -SHIFT] } else { &[0.0] };
    for k in 0..window {
        let scale_code = first_code + k as f32;
        let scale = step * (scale_code * 2.0 + 1.0);
        let (mut points, mut group_costs) = ([no_bits; MOST_GROUPS], [zero; MOST_GROUPS]);
        for &shift in shifts {
            for g in 0..groups {
                fill_costs(
                    scale,
                    shift,
                    &targets[g * len..][..len],
                    &w[g * len..],
                    lattice.grid,
                    costs,
                );
                let (cost, point) = nearest_point(step.simd, lattice.grid, costs);
                let competes =
                    Mask::splat(step.simd, shift < 0.0 && lattice.signs == Signs::ShiftedGroup);
                let loses = competes & cost.simd_ge(group_costs[g]);
                points[g] =
                    loses.select(points[g], point | if shift < 0.0 { SHIFTED_DOWN } else { 0 });
                group_costs[g] = loses.select(group_costs[g], cost);
            }
            let cost = sum(&group_costs[..groups]);
            let wins = cost.simd_lt(best_cost);
            best_cost = wins.select(cost, best_cost);
            fit.scale_code = wins.select(scale_code, fit.scale_code);
            for g in 0..groups {
                fit.points[g] = wins.select(points[g], fit.points[g]);
            }
        }
    }

    for i in 0..x.len() {
        let q = (fit.scale_code * 2.0 + 1.0) * level_of(fit.points[i / len], i % len, lattice);
        fit.sum_xq += q * w[i] * targets[i];
        fit.sum_qq += q * w[i] * q;
    }
    fit
}

/// Fills `targets` with what the levels should match, and returns the signs to be stored apart.
#[inline(always)]
fn split_signs<S: Simd>(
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
            // A wrong sign costs in proportion to this.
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

#[inline(always)]
fn fill_costs<S: Simd>(
    scale: Floats<S>,
    shift: f32,
    x: &[Floats<S>],
    w: &[f32],
    grid: &Grid,
    costs: &mut Costs<S>,
) {
    if grid.group_len == 4 {
        for digit in 0..8 {
            let level = scale * (grid.levels[digit] + shift);
            for i in 0..4 {
                costs.nibbles[i][digit] = cost_of(x[i], w[i], level);
            }
        }
        return;
    }
    let level = |digit: usize| grid.levels[digit] + shift;
    let levels = [scale * level(0), scale * level(1), scale * level(2)];
    for nibble in 0..4 {
        let (first, second) = (2 * nibble, 2 * nibble + 1);
        for high in 0..3 {
            for low in 0..3 {
                costs.nibbles[nibble][4 * high + low] = cost_of(x[first], w[first], levels[low])
                    + cost_of(x[second], w[second], levels[high]);
            }
        }
    }
}

#[inline(always)]
fn cost_of<S: Simd>(x: Floats<S>, w: f32, level: Floats<S>) -> Floats<S> {
    let difference = x - level;
    difference * w * difference + LEAST_COST
}

/// The least cost over the grid, and the first point that has it.
#[simd]
fn nearest_point<S: Simd>(simd: S, grid: &Grid, costs: &mut Costs<S>) -> (Floats<S>, Words<S>) {
    let (halves, Costs { nibbles, lows }) = (grid.halves(), costs);
    // Positive floats order as their bits do, so an integer `min` carries a tag along for free.
    for &low in &halves.lows {
        let cost = nibbles[0][usize::from(low & 15)] + nibbles[1][usize::from(low >> 4)];
        lows[usize::from(low)] = (cost.to_bits() & !0xff) | u32::from(low);
    }
    let mut best_cost = splat(simd, f32::MAX);
    let (mut best_high, mut best_low) = (Words::splat(simd, 0), Words::splat(simd, 0));
    for (high, run) in &halves.runs {
        let mut low = Words::splat(simd, u32::MAX);
        for &byte in run {
            low = low.min(lows[usize::from(byte)]);
        }
        let cost = nibbles[2][usize::from(high & 15)]
            + nibbles[3][usize::from(high >> 4)]
            + Floats::from_bits(low);
        let wins = cost.simd_lt(best_cost);
        best_cost = best_cost.min(cost);
        best_high = wins.select(Words::splat(simd, u32::from(*high)), best_high);
        best_low = wins.select(low, best_low);
    }
    (best_cost, (best_high << 8) | (best_low & 0xff))
}

/// The level of weight `i` of a point, with its shift.
#[inline(always)]
fn level_of<S: Simd>(point: Words<S>, i: usize, lattice: &Lattice) -> Floats<S> {
    let bits = lattice.grid.digit_bits();
    let digit = (point >> (i * bits) as u32) & ((1 << bits) - 1);
    let mut level = splat(point.simd, 0.0);
    for (&value, index) in lattice.grid.levels.iter().zip(0..) {
        level = digit.simd_eq(index).select(splat(point.simd, value), level);
    }
    let shift = if lattice.signs.are_shifted() { SHIFT } else { 0.0 };
    point.simd_ge(SHIFTED_DOWN).select(level - shift, level + shift)
}
