//! Finds the point of an i-quant grid with the least cost Σw·(x − scale · level)² for one group.
//!
//! ggml's `iq2_find_best_neighbour` tries a list of neighbours. This tries every point, which is
//! cheap because a point's cost is the sum of its two bytes' costs: one `min` for each point. Loads
//! are the bottleneck, so scales are first ranked in 16 bits, two groups at a time.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::lanes::*;
use crate::backend::cpu::pairs::IntPairs;
use crate::format::{Grid, Lattice, Signs};

/// 2⁻¹⁰⁰, added to every cost so that none is subnormal with an index in its low bits.
const LEAST_COST: f32 = f32::from_bits(27 << 23);

/// In 16-bit units, the cost of a sub-block whose values are all one level off. A usual fit costs
/// a quarter of that, which leaves room below 2¹⁵ and loses little in rounding.
const UNITS_FOR_A_LEVEL: f32 = 65_536.0;

/// Scratch: the cost of each value of a point's four nibbles, and of its low byte.
pub struct Costs<S: Simd> {
    nibbles: [[Floats<S>; 16]; 4],
    lows: [Words<S>; 256],
    coarse_nibbles: [[IntPairs<S>; 16]; 4],
    coarse_lows: [IntPairs<S>; 256],
}

impl<S: Simd> Costs<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = Words::splat(simd, 0);
        Self {
            nibbles: [[zero.bitcast(); 16]; 4],
            lows: [zero; 256],
            coarse_nibbles: [[zero.bitcast(); 16]; 4],
            coarse_lows: [zero.bitcast(); 256],
        }
    }
}

/// The least cost over the grid, and the first point that has it.
#[simd]
pub fn nearest_point<S: Simd>(
    scale: Floats<S>,
    shift: f32,
    x: &[Floats<S>],
    w: &[f32],
    grid: &Grid,
    Costs { nibbles, lows, .. }: &mut Costs<S>,
) -> (Floats<S>, Words<S>) {
    let simd = scale.simd;
    fill_nibbles(
        nibbles,
        grid,
        #[inline(always)]
        |i, level| {
            let difference = x[i] - scale * (level + shift);
            difference * w[i] * difference + LEAST_COST
        },
        #[inline(always)]
        |first, second| first + second,
    );
    // Positive floats order as their bits do, so an integer `min` also yields the index byte.
    fill_lows(
        lows,
        nibbles,
        grid,
        #[inline(always)]
        |low, first, second| ((first + second).to_bits() & !0xff) | low,
    );
    let mut best_cost = splat(simd, f32::MAX);
    let (mut best_high, mut best_low) = (Words::splat(simd, 0), Words::splat(simd, 0));
    for_each_high(
        grid,
        lows,
        #[inline(always)]
        |high, low| {
            let cost = nibbles[2][usize::from(high & 15)]
                + nibbles[3][usize::from(high >> 4)]
                + Floats::from_bits(low);
            let wins = cost.simd_lt(best_cost);
            best_cost = best_cost.min(cost);
            best_high = wins.select(Words::splat(simd, u32::from(high)), best_high);
            best_low = wins.select(low, best_low);
        },
    );
    (best_cost, (best_high << 8) | (best_low & 0xff))
}

/// A lower bound, usually within 0.2%, on [`nearest_point`]'s total cost for `x` under any shift.
#[simd]
pub fn lower_bound<S: Simd>(
    scale: Floats<S>,
    x: &[Floats<S>],
    w: &[f32],
    Lattice { grid, signs, .. }: &Lattice,
    costs: &mut Costs<S>,
) -> Floats<S> {
    let (simd, len) = (scale.simd, grid.group_len);
    let gap = scale * (grid.levels[1] - grid.levels[0]);
    let unit = gap * gap * (w[..x.len()].iter().sum::<f32>() / UNITS_FOR_A_LEVEL);
    // Where the unit is too small to trust, every cost counts as zero.
    let per_unit = only(unit.min(gap * gap).simd_gt(LEAST_COST), 1.0 / unit);

    // For each shift, and with the better shift for each group.
    let (mut totals, mut mixed) = ([Ints::splat(simd, 0); 2], Ints::splat(simd, 0));
    for (x, w) in x.chunks_exact(2 * len).zip(w.chunks_exact(2 * len)) {
        let mut better = IntPairs::splat(simd, i16::MAX);
        for (total, &shift) in totals.iter_mut().zip(signs.shifts()) {
            let least = coarse_costs(scale, shift, per_unit, x, w, grid, costs);
            *total += least.pairwise_widening_add();
            better = better.min(least);
        }
        mixed += better.pairwise_widening_add();
    }
    let total = if *signs == Signs::ShiftedSubBlock { totals[0].min(totals[1]) } else { mixed };
    // Each value's cost was rounded up by half a unit at most, and the index byte takes up to 2⁻¹⁵
    // off an exact cost. The rest of the margin covers float rounding.
    let total = (total - x.len() as i32 / 2).max(0).to_float::<Floats<S>>();
    let bound = total * unit * (1.0 - 1.0 / 8192.0);
    only(bound.is_finite(), bound)
}

/// The least costs of two groups in integer units, saturating at 2¹⁵ − 1.
#[inline(always)]
fn coarse_costs<S: Simd>(
    scale: Floats<S>,
    shift: f32,
    per_unit: Floats<S>,
    x: &[Floats<S>],
    w: &[f32],
    grid: &Grid,
    Costs { coarse_nibbles: nibbles, coarse_lows: lows, .. }: &mut Costs<S>,
) -> IntPairs<S> {
    let (len, most) = (grid.group_len, (ROUNDING_BIAS + f32::from(i16::MAX)).to_bits());
    fill_nibbles(
        nibbles,
        grid,
        #[inline(always)]
        |i, level| {
            let level = scale * (level + shift);
            let (first, second) = (x[i] - level, x[len + i] - level);
            let first = (first * first).mul_add(per_unit * w[i], ROUNDING_BIAS).to_bits();
            let second = (second * second).mul_add(per_unit * w[len + i], ROUNDING_BIAS).to_bits();
            ((first.min(most) & 0xffff) | (second.min(most) << 16)).bitcast::<IntPairs<S>>()
        },
        #[inline(always)]
        |first, second| first.saturating_add(second),
    );
    fill_lows(
        lows,
        nibbles,
        grid,
        #[inline(always)]
        |_, first, second| first.saturating_add(second),
    );
    let mut least = IntPairs::splat(scale.simd, i16::MAX);
    for_each_high(
        grid,
        lows,
        #[inline(always)]
        |high, low| {
            let cost = nibbles[2][usize::from(high & 15)].saturating_add(low);
            least = least.min(cost.saturating_add(nibbles[3][usize::from(high >> 4)]));
        },
    );
    least
}

/// A nibble holds the level of one value of four, or the levels of two values of eight.
#[inline(always)]
fn fill_nibbles<T: Copy>(
    nibbles: &mut [[T; 16]; 4],
    grid: &Grid,
    cost: impl Fn(usize, f32) -> T,
    add: impl Fn(T, T) -> T,
) {
    if grid.group_len == 4 {
        for i in 0..4 {
            for (digit, &level) in grid.levels[..8].iter().enumerate() {
                nibbles[i][digit] = cost(i, level);
            }
        }
        return;
    }
    let levels = &grid.levels[..3];
    for (nibble, i) in nibbles.iter_mut().zip([0, 2, 4, 6]) {
        let firsts = [cost(i, levels[0]), cost(i, levels[1]), cost(i, levels[2])];
        for high in 0..3 {
            let second = cost(i + 1, levels[high]);
            for low in 0..3 {
                nibble[4 * high + low] = add(firsts[low], second);
            }
        }
    }
}

/// `cost` gets each low byte, and the costs of its two nibbles.
#[inline(always)]
fn fill_lows<T: Copy, U>(
    lows: &mut [U; 256],
    nibbles: &[[T; 16]; 4],
    grid: &Grid,
    cost: impl Fn(u32, T, T) -> U,
) {
    const OF_ONE: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    const OF_TWO: [usize; 9] = [0, 1, 2, 4, 5, 6, 8, 9, 10];
    if grid.group_len == 4 {
        fill_square(lows, nibbles, OF_ONE, cost);
    } else {
        fill_square(lows, nibbles, OF_TWO, cost);
    }
}

#[inline(always)]
fn fill_square<T: Copy, U, const N: usize>(
    lows: &mut [U; 256],
    [firsts, seconds, ..]: &[[T; 16]; 4],
    values: [usize; N],
    cost: impl Fn(u32, T, T) -> U,
) {
    for j in 0..N {
        let second = values[j] & 15;
        for i in 0..N {
            let low = 16 * second + values[i];
            lows[low] = cost(low as u32, firsts[values[i]], seconds[second]);
        }
    }
}

/// Visits each high byte in ascending order, with the least cost among its low bytes.
#[inline(always)]
fn for_each_high<S: Simd, T: SimdInt<S>>(
    grid: &Grid,
    lows: &mut [T; 256],
    mut visit: impl FnMut(u8, T),
) {
    let walk = grid.walk();
    for (slot, four) in &walk.shared {
        lows[usize::from(*slot)] = least_of(lows, four);
    }
    let mut fours = walk.fours.iter();
    for (high, first, more) in &walk.runs {
        let mut low = least_of(lows, first);
        for four in fours.by_ref().take(usize::from(*more)) {
            low = low.min(least_of(lows, four));
        }
        visit(*high, low);
    }
}

#[inline(always)]
fn least_of<S: Simd, T: SimdInt<S>>(lows: &[T; 256], four: &[u8; 4]) -> T {
    let low = |i: usize| lows[usize::from(four[i])];
    low(0).min(low(1)).min(low(2).min(low(3)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::instruction_set::{Cpu, dispatch};
    use crate::backend::synthetic;
    use crate::format::Format;

    /// The least cost of a group by definition: every point of the grid in turn.
    fn least_cost(x: &[f32], w: &[f32], scale: f32, shift: f32, grid: &Grid) -> f64 {
        let cost = |point: usize| -> f64 {
            let difference = |i: usize| f64::from(x[i] - scale * (grid.level(point, i) + shift));
            (0..x.len()).map(|i| f64::from(w[i]) * difference(i).powi(2)).sum()
        };
        (0..grid.points.len()).map(cost).fold(f64::MAX, f64::min)
    }

    fn check<S: Simd>(simd: S, lattice: &Lattice, seed: u64) {
        let (grid, len) = (lattice.grid, lattice.grid.group_len);
        let (values, w) = (synthetic::weights(seed, 16 * LANES), synthetic::importance(seed, 16));
        let values: Vec<_> =
            values.iter().map(|&x| if lattice.signs.are_shifted() { x } else { x.abs() }).collect();
        let x: Vec<_> =
            (0..16).map(|i| Floats::from_fn(simd, |lane| values[16 * lane + i])).collect();
        // From scales that clip nearly everything to scales that are far too coarse.
        let usual = 0.05 / lattice.search.absmax_level;
        let scale = Floats::from_fn(simd, |lane| usual * 1.5f32.powi(lane as i32 - 8));
        let mut costs = Costs::new(simd);
        let bound = lower_bound(scale, &x, &w, lattice, &mut costs);

        for (lane, values) in values.chunks(16).enumerate() {
            for &shift in lattice.signs.shifts() {
                let mut total = 0.0;
                for first in (0..16).step_by(len) {
                    let (group, w) = (&values[first..][..len], &w[first..]);
                    let expected = least_cost(group, w, scale[lane], shift, grid);
                    let found = nearest_point(scale, shift, &x[first..], w, grid, &mut costs).0;
                    assert!((f64::from(found[lane]) / expected - 1.0).abs() < 1e-4);
                    total += found[lane];
                }
                assert!(bound[lane] <= total, "{} > {total}", bound[lane]);
                if lane == 8 && shift == 0.0 {
                    assert!(bound[lane] > 0.9 * total, "{} is far below {total}", bound[lane]);
                }
            }
        }
    }

    #[test]
    fn the_walk_finds_the_least_cost_and_the_bound_is_below_it() {
        for (seed, lattice) in (0..).zip(Format::targets().filter_map(Format::lattice)) {
            dispatch!(Cpu::detect(), simd => check(simd, &lattice, seed));
        }
    }
}
