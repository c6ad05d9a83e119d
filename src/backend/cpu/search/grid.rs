//! Finds the point of an i-quant grid with the least cost Σw·(x − scale · level)² for one group.
//!
//! ggml's `iq2_find_best_neighbour` tries a list of neighbours. This tries every point, which is
//! cheap because a point's cost is the sum of its two bytes' costs: one `min` for each point.
//!
//! A cost has two parts. The rounding cost is that of each value's nearest level. The excess is what
//! the grid adds, as it lacks most combinations of levels. To move a value across the boundary
//! between two levels adds 2·w·gap times its distance from that boundary. So the excess needs no
//! squares, and stays small however far an outlier is clipped: a byte is enough to rank scales.

use fearless_simd::{prelude::*, u8x64};
use fearless_simd_macros::simd;

use crate::backend::cpu::lanes::*;
use crate::backend::cpu::pairs::*;
use crate::format::{GAP, Grid, Lattice, TRIALS};

/// Within these bounds on an importance, no cost is subnormal or infinite.
const LEAST_IMPORTANCE: f32 = f32::from_bits((127 - 100) << 23);
const GREATEST_IMPORTANCE: f32 = f32::from_bits((127 + 80) << 23);

/// A group's integer weights have this mean, so that one of eight fits in an i16 if it has them all.
const MEAN_WEIGHT: f32 = 4064.0;

/// Added to each, so that the neighbours of a massive activation still get their nearest levels.
const LEAST_WEIGHT: i16 = 32;

/// Positions stay within 16 gaps of zero.
const GREATEST_POSITION: f32 = 16.0 * GAP as f32;

/// A byte for each trial in each lane.
type Quads<S> = u8x64<S>;

/// The error weights of a group's columns, which are the same in every lane.
#[derive(Clone, Copy, Default)]
pub struct GroupWeights {
    relative: [i16; 8],
    /// What makes the integer costs of different groups comparable.
    pub total: f32,
}

impl GroupWeights {
    #[inline(always)]
    pub fn new<const LEN: usize>(importance: &[f32]) -> Self {
        let mut bounded = [0.0; LEN];
        let mut total = 0.0;
        for i in 0..LEN {
            bounded[i] = importance[i].clamp(LEAST_IMPORTANCE, GREATEST_IMPORTANCE);
            total += bounded[i];
        }
        let multiplier = MEAN_WEIGHT * LEN as f32 / total;
        let mut relative = [0; 8];
        for i in 0..LEN {
            let rounded = (bounded[i] * multiplier + ROUNDING_BIAS).to_bits() as i16;
            relative[i] = rounded.wrapping_add(LEAST_WEIGHT);
        }
        Self { relative, total }
    }
}

/// Maps a 16-bit value to its position among the levels: ⌊x · slope / 2¹⁶⌋ − origin.
#[derive(Clone, Copy)]
pub struct Ruler<S: Simd> {
    pub slope: IntPairs<S>,
    pub origin: IntPairs<S>,
}

impl<S: Simd> Ruler<S> {
    #[inline(always)]
    fn position(&self, x: IntPairs<S>) -> IntPairs<S> {
        mul_high(x, self.slope) - self.origin
    }
}

/// Scratch for a walk of the grid, as bytes that hold either kind of [`Cost`].
pub struct Costs<S: Simd> {
    /// The cost of each value of a point's four nibbles.
    nibbles: [[Quads<S>; 16]; 4],
    /// The slots of [`Grid::walk`].
    lows: [Quads<S>; 256],
}

impl<S: Simd> Costs<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = Quads::splat(simd, 0);
        Self { nibbles: [[zero; 16]; 4], lows: [zero; 256] }
    }
}

/// Σw·(x − nearest level)² over a group, where a whole gap at the mean weight costs 2¹².
#[inline(always)]
pub fn rounding_cost<S: Simd, const LEN: usize>(
    x: &[IntPairs<S>],
    weights: &GroupWeights,
    ruler: &Ruler<S>,
    lattice: &Lattice,
) -> Ints<S> {
    let simd = ruler.slope.simd;
    let levels = &lattice.fixed;
    let mut cost = Ints::splat(simd, 0);
    for i in 0..LEN / 2 {
        let position = ruler.position(x[i]);
        let even = (position.max(0) & -GAP) | (GAP / 2);
        let top = IntPairs::splat(simd, levels.top);
        let miss = (position - position.simd_gt(levels.top_boundary).select(top, even)).abs();
        let w = Words::splat(simd, bytemuck::cast(weights.relative.as_chunks::<2>().0[i]));
        cost += dot(mul_high(miss, w.bitcast()), miss);
    }
    cost >> 4
}

/// The least excess over the grid in each trial, in the units of [`rounding_cost`]. Each of
/// `rulers` serves two trials, one in each half of a pair.
#[simd]
pub fn least_excesses<S: Simd, const LEN: usize>(
    simd: S,
    x: &[IntPairs<S>],
    weights: &GroupWeights,
    rulers: &[Ruler<S>; 2],
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> [Ints<S>; TRIALS] {
    // IQ3's points lie further apart, so its excesses need more range.
    let halvings = u32::from(LEN == 4);
    for i in 0..LEN {
        let pair: Words<S> = x[i / 2].bitcast();
        let value = if i % 2 == 0 { pair & 0xffff } else { pair >> 16 };
        let twice: IntPairs<S> = (value | (value << 16)).bitcast();
        let first = rulers[0].position(twice);
        let second = rulers[1].position(twice);
        let w = IntPairs::splat(simd, weights.relative[i] >> halvings);
        let excesses = excesses_of::<S, _, LEN>(
            Quads::splat(simd, 0),
            lattice,
            #[inline(always)]
            |boundary| {
                let beyond = mul_high(first - boundary, w);
                let beyond = beyond.saturating_narrow(mul_high(second - boundary, w));
                let above = beyond.max(0);
                Crossing { down: above.bitcast(), up: (above - beyond).bitcast() }
            },
        );
        fill_nibble::<S, _, LEN>(i, &excesses, costs);
    }
    let (first, second) = least_cost::<S, Quads<S>, LEN>(lattice.grid, costs).widen();
    let first: Ints<S> = first.bitcast();
    let second: Ints<S> = second.bitcast();
    let bits = 7 + halvings;
    [
        (first & 0xffff) << bits,
        (first >> 16) << bits,
        (second & 0xffff) << bits,
        (second >> 16) << bits,
    ]
}

/// The first point with the least excess, where x · `multiplier` − `origin` is a position.
#[simd]
pub fn nearest_point<S: Simd, const LEN: usize>(
    multiplier: Floats<S>,
    origin: Ints<S>,
    x: &[Floats<S>],
    weights: &GroupWeights,
    lattice: &Lattice,
    costs: &mut Costs<S>,
) -> Words<S> {
    let zero = Words::splat(origin.simd, 0);
    for i in 0..LEN {
        let scaled = nearest_level(x[i] * multiplier, -GREATEST_POSITION, GREATEST_POSITION);
        let w = i32::from(weights.relative[i]);
        let weighted = (scaled.to_int::<Ints<S>>() - origin) * w;
        let mut excesses = excesses_of::<S, _, LEN>(
            zero,
            lattice,
            #[inline(always)]
            |boundary| {
                let beyond = (weighted - (i32::from(boundary) * w - (1 << 11))) >> 12;
                let above = beyond.max(0);
                Crossing { down: above.cast_unsigned(), up: (above - beyond).cast_unsigned() }
            },
        );
        // With its digit below each cost, a sum of costs spells out its point. No sum overflows.
        for digit in 0..level_count(LEN) {
            let excess = excesses[digit].min(0xffff / LEN as u32);
            excesses[digit] = (excess << 16) | (digit << (i * 16 / LEN)) as u32;
        }
        fill_nibble::<S, _, LEN>(i, &excesses, costs);
    }
    least_cost::<S, Words<S>, LEN>(lattice.grid, costs) & 0xffff
}

const fn level_count(group_len: usize) -> usize {
    if group_len == 4 { 8 } else { 3 }
}

/// A vector of costs.
trait Cost<S: Simd>: Copy + Bytes<Bytes = Quads<S>> {
    fn plus(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
}

impl<S: Simd> Cost<S> for Quads<S> {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.saturating_add(other)
    }

    #[inline(always)]
    fn least(self, other: Self) -> Self {
        self.min(other)
    }
}

impl<S: Simd> Cost<S> for Words<S> {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self + other
    }

    #[inline(always)]
    fn least(self, other: Self) -> Self {
        self.min(other)
    }
}

/// What it costs to move a value across a boundary. One of the two is zero, as it is on that side.
struct Crossing<T> {
    down: T,
    up: T,
}

/// The excess of each level for one value.
#[inline(always)]
fn excesses_of<S: Simd, T: Cost<S>, const LEN: usize>(
    zero: T,
    lattice: &Lattice,
    crossing: impl Fn(i16) -> Crossing<T>,
) -> [T; 8] {
    let top = level_count(LEN) - 1;
    let mut excesses = [zero; 8];
    let mut downs = [zero; 8];
    let mut up_to_here = zero;
    for below in 0..top {
        let is_last = below + 1 == top;
        let boundary = if is_last { lattice.fixed.top_boundary } else { (below as i16 + 1) * GAP };
        let Crossing { down, up } = crossing(boundary);
        up_to_here = up_to_here.plus(up);
        excesses[below + 1] = up_to_here;
        downs[below] = down;
    }
    let mut down_to_here = zero;
    for digit in (0..top).rev() {
        down_to_here = down_to_here.plus(downs[digit]);
        excesses[digit] = excesses[digit].plus(down_to_here);
    }
    excesses
}

/// Takes the cost of each level for value `i`. A nibble holds the level of one value of four, or the
/// levels of two values of eight, which have to come in order.
#[inline(always)]
fn fill_nibble<S: Simd, T: Cost<S>, const LEN: usize>(
    i: usize,
    each: &[T; 8],
    costs: &mut Costs<S>,
) {
    let nibble = &mut costs.nibbles[i * 4 / LEN];
    if LEN == 4 || i.is_multiple_of(2) {
        for digit in 0..level_count(LEN) {
            nibble[digit] = each[digit].to_bytes();
        }
        return;
    }
    for low in 0..3 {
        let first = T::from_bytes(nibble[low]);
        for high in 0..3 {
            nibble[4 * high + low] = first.plus(each[high]).to_bytes();
        }
    }
}

/// The least sum over the grid of the costs of a point's nibbles.
#[inline(always)]
fn least_cost<S: Simd, T: Cost<S>, const LEN: usize>(grid: &Grid, costs: &mut Costs<S>) -> T {
    let Costs { nibbles, lows } = costs;
    let values: &[usize] =
        if LEN == 4 { &[0, 1, 2, 3, 4, 5, 6, 7] } else { &[0, 1, 2, 4, 5, 6, 8, 9, 10] };
    for &second in values {
        let cost = T::from_bytes(nibbles[1][second]);
        for &first in values {
            lows[16 * second + first] = cost.plus(T::from_bytes(nibbles[0][first])).to_bytes();
        }
    }
    let walk = grid.walk();
    for (slot, four) in &walk.shared {
        lows[usize::from(*slot)] = least_of::<S, T>(lows, four).to_bytes();
    }

    let greatest = T::from_bytes(Quads::splat(lows[0].simd, u8::MAX));
    let mut least = greatest;
    for &last in values {
        let runs = &walk.runs[16 * last..][..16];
        let mut rest = greatest;
        // Unrolled, the third nibble's costs stay in registers.
        macro_rules! for_each_third {
            ($($k:literal)+) => {$(
                if let Some(&third) = values.get($k) && !runs[third].is_empty() {
                    let low: T = least_of(lows, &runs[third]);
                    rest = rest.least(low.plus(T::from_bytes(nibbles[2][third])));
                }
            )+};
        }
        for_each_third!(0 1 2 3 4 5 6 7 8);
        least = least.least(rest.plus(T::from_bytes(nibbles[3][last])));
    }
    least
}

#[inline(always)]
fn least_of<S: Simd, T: Cost<S>>(lows: &[Quads<S>; 256], slots: &[u8]) -> T {
    let mut least = T::from_bytes(lows[usize::from(slots[0])]);
    for &slot in &slots[1..] {
        least = least.least(T::from_bytes(lows[usize::from(slot)]));
    }
    least
}
