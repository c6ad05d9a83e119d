// The costs of a group's levels, from which `least_sum` finds the best point of an i-quant grid.
//
// The host defines the format's `Lattice` as constants, and writes `least_sum` from its grid as
// straight-line code. That keeps the costs in registers, and spares lavapipe's budget of 65,535
// loop iterations, past which it would silently stop.

const DIGIT_BITS = 16u / GROUP_LEN;

// Within these bounds on an importance, no cost is subnormal or infinite.
const LEAST_IMPORTANCE = 0x1p-100f;
const GREATEST_IMPORTANCE = 0x1p80f;

// A group's integer weights have this mean, so that one of eight fits in an i16 if it has them all.
const MEAN_WEIGHT = 4064.0;

// Added to each, so that the neighbours of a massive activation still get their nearest levels.
const LEAST_WEIGHT = 32;

// Positions stay within 16 gaps of zero.
const GREATEST_POSITION = 16.0 * f32(GAP);

// IQ3's points lie further apart, so its excesses need more range.
const HALVINGS = u32(GROUP_LEN == 4u);

alias GroupFloats = array<f32, GROUP_LEN>;
alias GroupInts = array<i32, GROUP_LEN>;

// The values that the levels should match, and their importance.
struct Group {
    x: GroupFloats,
    w: GroupFloats,
}

struct GroupWeights {
    relative: GroupInts,
    // What makes the integer costs of different groups comparable.
    total: f32,
}

// The cost of each value of a point's four nibbles.
alias Costs = array<array<u32, 16>, 4>;

fn group_weights(group: ptr<function, Group>) -> GroupWeights {
    var weights: GroupWeights;
    var bounded: GroupFloats;
    for (var i = 0u; i < GROUP_LEN; i++) {
        bounded[i] = clamp(group.w[i], LEAST_IMPORTANCE, GREATEST_IMPORTANCE);
        weights.total = add(weights.total, bounded[i]);
    }
    let multiplier = div(MEAN_WEIGHT * f32(GROUP_LEN), weights.total);
    for (var i = 0u; i < GROUP_LEN; i++) {
        weights.relative[i] = i32(round_product(bounded[i], multiplier)) + LEAST_WEIGHT;
    }
    return weights;
}

// For ranking scales: the positions among the levels, by way of 16-bit values as on the CPU.
fn trial_positions(group: ptr<function, Group>, to_full_scale: f32, slope: i32, origin: i32) -> GroupInts {
    var positions: GroupInts;
    for (var i = 0u; i < GROUP_LEN; i++) {
        positions[i] = ((i32(round_product(group.x[i], to_full_scale)) * slope) >> 16u) - origin;
    }
    return positions;
}

fn final_positions(group: ptr<function, Group>, multiplier: f32, origin: i32) -> GroupInts {
    var positions: GroupInts;
    for (var i = 0u; i < GROUP_LEN; i++) {
        positions[i] = i32(scaled_level(multiplier, group.x[i], -GREATEST_POSITION, GREATEST_POSITION)) - origin;
    }
    return positions;
}

// Σw·(x − nearest level)² over a group, where a whole gap at the mean weight costs 2¹².
fn rounding_cost(positions: ptr<function, GroupInts>, weights: ptr<function, GroupWeights>) -> i32 {
    var cost = 0;
    for (var i = 0u; i < GROUP_LEN; i++) {
        let even = (max(positions[i], 0) & -GAP) | (GAP / 2);
        let miss = abs(positions[i] - select(even, TOP, positions[i] > TOP_BOUNDARY));
        cost += ((miss * weights.relative[i]) >> 16u) * miss;
    }
    return cost >> 4u;
}

// The least excess over the grid in the upper 16 bits, and the first point that has it in the lower.
// A trial has the CPU's 8-bit precision, so that both rank the scales alike.
fn walk_grid(positions: ptr<function, GroupInts>, weights: ptr<function, GroupWeights>, is_trial: bool) -> u32 {
    let halvings = select(0u, HALVINGS, is_trial);
    let half = select(1 << 11u, 0, is_trial);
    let dropped_bits = select(12u, 16u, is_trial);
    let bound = select(1 << 20u, 128, is_trial);
    var each: array<array<u32, LEVEL_COUNT>, GROUP_LEN>;
    for (var i = 0u; i < GROUP_LEN; i++) {
        let w = weights.relative[i] >> halvings;
        // What each boundary adds on the way up, which is negative for those below the value.
        var excess = 0;
        var steps: array<i32, LEVEL_COUNT>;
        for (var above = 1u; above < LEVEL_COUNT; above++) {
            let boundary = select(i32(above) * GAP, TOP_BOUNDARY, above + 1u == LEVEL_COUNT);
            let beyond = clamp(((positions[i] - boundary) * w + half) >> dropped_bits, -bound, bound - 1);
            steps[above] = -beyond;
            excess += max(beyond, 0);
        }
        // With its digit below each cost, a sum of costs spells out its point. No sum overflows.
        for (var digit = 0u; digit < LEVEL_COUNT; digit++) {
            excess += steps[digit];
            each[i][digit] = (min(u32(excess), 0xffffu / GROUP_LEN) << 16u) | (digit << (i * DIGIT_BITS));
        }
    }
    var costs: Costs;
    for (var nibble = 0u; nibble < 4u; nibble++) {
        for (var low = 0u; low < LEVEL_COUNT; low++) {
            if GROUP_LEN == 4u {
                costs[nibble][low] = each[nibble][low];
            }
            for (var high = 0u; GROUP_LEN == 8u && high < 3u; high++) {
                costs[nibble][4u * high + low] = each[2u * nibble][low] + each[2u * nibble + 1u][high];
            }
        }
    }
    return least_sum(&costs);
}

// A trial's result from `walk_grid`, in the units of `rounding_cost`.
fn trial_excess(found: u32) -> i32 {
    return i32(min(found >> 16u, 255u) << (7u + HALVINGS));
}
