//! The search for IQ1, IQ2 and IQ3: a grid point for each group, at a scale that can be stored.
//! It is not that of ggml's `quantize_row_iq2_xxs_impl` and its kin, so the bytes differ.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::grid::{Costs, lower_bound, nearest_point};
use crate::backend::cpu::lanes::*;
use crate::format::{Lattice, SHIFT, Signs};

const MOST_GROUPS: usize = 8;
const WIDEST_WINDOW: usize = 8;

/// Set above a point's 16 bits if its IQ1 shift is negative.
pub const SHIFTED_DOWN: u32 = 1 << 16;

pub struct LatticeFit<S: Simd> {
    pub scale_code: Floats<S>,
    pub points: [Words<S>; MOST_GROUPS],
    /// A bit for each negative weight.
    pub signs: Words<S>,
    /// Σw·x·q and Σw·q², with q in units of the step. The least-squares step is their quotient.
    pub sum_xq: Floats<S>,
    pub sum_qq: Floats<S>,
}

/// Tries the odd multiples of `step` around `guess`. Of those with the least cost, the first wins.
#[simd]
pub fn fit_lattice<S: Simd>(
    step: Floats<S>,
    guess: Floats<S>,
    x: &[Floats<S>],
    w: &[f32],
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> LatticeFit<S> {
    let simd = step.simd;
    let (zero, never) = (splat(simd, 0.0), splat(simd, f32::INFINITY));
    let (len, window) = (lattice.grid.group_len, lattice.search.window);
    let mut targets = [zero; 32];
    let signs = split_signs(x, w, lattice.signs, &mut targets);
    let targets = &targets[..x.len()];
    let centre = guess * ratio(0.5, step) - 0.5 * window as f32;
    let first_code = nearest_level(centre, 0.0, (lattice.scale_codes - window) as f32);

    let mut bounds = [never; WIDEST_WINDOW];
    for k in 0..window {
        let scale = step * ((first_code + k as f32) * 2.0 + 1.0);
        bounds[k] = lower_bound(scale, targets, w, lattice, costs);
    }

    let points = [Words::splat(simd, 0); MOST_GROUPS];
    let mut fit = LatticeFit { scale_code: zero, points, signs, sum_xq: zero, sum_qq: zero };
    let mut best_cost = splat(simd, f32::MAX);
    // Branch and bound: each lane tries its scales by rising bound. One is nearly always enough.
    for _ in 0..window {
        let (mut least, mut next) = (never, zero);
        for k in 0..window {
            next = bounds[k].simd_lt(least).select(splat(simd, k as f32), next);
            least = least.min(bounds[k]);
        }
        if least.simd_gt(best_cost).all_true() {
            break;
        }
        for k in 0..window {
            bounds[k] = next.simd_eq(k as f32).select(never, bounds[k]);
        }
        let scale_code = first_code + next;
        let (cost, points) =
            fit_points(step * (scale_code * 2.0 + 1.0), targets, w, lattice, costs);
        let wins = cost.simd_lt(best_cost)
            | (cost.simd_eq(best_cost) & scale_code.simd_lt(fit.scale_code));
        best_cost = wins.select(cost, best_cost);
        fit.scale_code = wins.select(scale_code, fit.scale_code);
        for g in 0..x.len() / len {
            fit.points[g] = wins.select(points[g], fit.points[g]);
        }
    }

    for i in 0..x.len() {
        let q = (fit.scale_code * 2.0 + 1.0) * level_of(fit.points[i / len], i % len, lattice);
        fit.sum_xq += q * w[i] * targets[i];
        fit.sum_qq += q * w[i] * q;
    }
    fit
}

/// The points and signs of eight values, at the scale that `fit` has chosen for their sub-block.
#[inline(always)]
pub fn fit_octet<S: Simd>(
    scale: Floats<S>,
    x: &[Floats<S>],
    w: &[f32],
    fit: &LatticeFit<S>,
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> ([Words<S>; MOST_GROUPS], Words<S>) {
    let mut targets = [scale; 32];
    let signs = split_signs(x, w, lattice.signs, &mut targets);
    if lattice.signs != Signs::ShiftedSubBlock {
        return (fit_points(scale, &targets[..8], w, lattice, costs).1, signs);
    }
    // The sub-block has chosen the shift too.
    let (_, up) = nearest_point(scale, SHIFT, x, w, lattice.grid, costs);
    let (_, down) = nearest_point(scale, -SHIFT, x, w, lattice.grid, costs);
    ([fit.points[0].simd_ge(SHIFTED_DOWN).select(down | SHIFTED_DOWN, up); MOST_GROUPS], signs)
}

/// The best point of each group at one scale, and their cost together.
#[inline(always)]
fn fit_points<S: Simd>(
    scale: Floats<S>,
    targets: &[Floats<S>],
    w: &[f32],
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> (Floats<S>, [Words<S>; MOST_GROUPS]) {
    let (simd, len) = (scale.simd, lattice.grid.group_len);
    let groups = targets.len() / len;
    let mut best = (splat(simd, f32::MAX), [Words::splat(simd, 0); MOST_GROUPS]);
    let (mut points, mut group_costs) = (best.1, [best.0; MOST_GROUPS]);
    for &shift in lattice.signs.shifts() {
        for g in 0..groups {
            let (x, w) = (&targets[g * len..][..len], &w[g * len..]);
            let (cost, point) = nearest_point(scale, shift, x, w, lattice.grid, costs);
            let competes = Mask::splat(simd, shift < 0.0 && lattice.signs == Signs::ShiftedGroup);
            let loses = competes & cost.simd_ge(group_costs[g]);
            points[g] = loses.select(points[g], point | if shift < 0.0 { SHIFTED_DOWN } else { 0 });
            group_costs[g] = loses.select(group_costs[g], cost);
        }
        let cost = sum(&group_costs[..groups]);
        let wins = cost.simd_lt(best.0);
        best.0 = wins.select(cost, best.0);
        for g in 0..groups {
            best.1[g] = wins.select(points[g], best.1[g]);
        }
    }
    best
}

/// Returns the sign bits to store, and fills `targets` with x times those signs.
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
    let mut level = splat(point.simd, 0.0);
    for (&value, index) in lattice.grid.levels.iter().zip(0..) {
        level = digit.simd_eq(index).select(splat(point.simd, value), level);
    }
    let shift = if lattice.signs.are_shifted() { SHIFT } else { 0.0 };
    point.simd_ge(SHIFTED_DOWN).select(level - shift, level + shift)
}
