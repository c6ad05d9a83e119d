// Fits each group of a sub-block to a point of a grid, at one of the scales that can be stored.
//
// Plain rounding shortlists the scales, the grid ranks the shortlist, and then it gives the points
// at the best scale. The plain encoder and GPTQ spread these steps over invocations differently.

const GROUPS = SUB_BLOCK_LEN / GROUP_LEN;

// A scale that needs a steeper slope would put the absmax over 16 gaps from zero, and is not tried.
const GREATEST_SLOPE = 0x7fff;

// Every scale's slope is too steep from here on.
const GREATEST_STEP_SLOPE = 0x1p20f;

// Set above a point's 16 bits if its IQ1 shift is negative.
const SHIFTED_DOWN = 1u << 16u;

// How a sub-block's values map to positions among the levels.
struct Scaling {
    step: f32,
    to_full_scale: f32,
    // The slope for scale code 0.
    step_slope: u32,
}

// The keys of the best scale codes by plain rounding, in order. A key has its code in the low bits.
alias Shortlist = vec4<u32>;
const EMPTY_SHORTLIST = Shortlist(0xffffffffu);

// For each trial: its cost so far, and a bit for each group whose IQ1 shift is negative.
struct Ranking {
    totals: vec4<f32>,
    downs: vec4<u32>,
}

// What a sub-block settles before its points are chosen.
struct ScaleFit {
    code: u32,
    downs: u32,
    // Takes a value to its position among the levels.
    multiplier: f32,
}

struct GroupFit {
    // Only of a trial.
    cost: f32,
    // Only at the settled scale.
    point: u32,
}

fn scaling_of(absmax: f32, step: f32) -> Scaling {
    let step_slope = nearest_level(ratio(mul(absmax, 2.0 * PER_LEVEL), step), 0.0, GREATEST_STEP_SLOPE);
    return Scaling(step, ratio(FULL_SCALE, absmax), u32(step_slope));
}

fn slope_of(scaling: Scaling, code: u32) -> i32 {
    return i32(scaling.step_slope / (2u * code + 1u));
}

// A group's part of the cost of plain rounding at one scale. In IQ1 it takes its better shift.
fn screen_group(group: ptr<function, Group>, weights: ptr<function, GroupWeights>, scaling: Scaling, code: u32) -> f32 {
    let slope = min(slope_of(scaling, code), GREATEST_SLOPE);
    var up = trial_positions(group, scaling.to_full_scale, slope, ORIGIN + FIXED_SHIFT);
    var cost = rounding_cost(&up, weights);
    if SHIFTS == 2u {
        var down = trial_positions(group, scaling.to_full_scale, slope, ORIGIN - FIXED_SHIFT);
        cost = min(cost, rounding_cost(&down, weights));
    }
    return mul(f32(cost), weights.total);
}

// A scale that clips too much counts as the top code.
fn with_scale(shortlist: Shortlist, scaling: Scaling, code: u32, total: f32) -> Shortlist {
    // Positive floats order as their bits do.
    var key = (bitcast<u32>(in_steps(total, code)) & ~15u) | code;
    key = select(key, 0xffffffffu, slope_of(scaling, code) > GREATEST_SLOPE);
    return min(shortlist, max(Shortlist(key), Shortlist(0u, shortlist.xyz)));
}

// In IQ1 two trials share a scale, and the odd one shifts down.
fn trial_code(shortlist: Shortlist, trial: u32) -> u32 {
    return shortlist[trial / SHIFTS] & (SCALE_CODES - 1u);
}

fn trial_of(shortlist: Shortlist, trial: u32) -> ScaleFit {
    return ScaleFit(trial_code(shortlist, trial), select(0u, 0xffu, trial % SHIFTS == 1u), 0.0);
}

// Searches the grid for group `g`. Each shader has one call of this, so that the large `least_sum`
// is compiled once.
fn fit_group(g: u32, group: ptr<function, Group>, scaling: Scaling, fit: ScaleFit, is_trial: bool) -> GroupFit {
    var weights = group_weights(group);
    let down = (fit.downs >> g) & 1u;
    let origin = ORIGIN + select(FIXED_SHIFT, -FIXED_SHIFT, down == 1u);
    var positions: GroupInts;
    var cost = 0;
    if is_trial {
        let slope = min(slope_of(scaling, fit.code), GREATEST_SLOPE);
        positions = trial_positions(group, scaling.to_full_scale, slope, origin);
        cost = rounding_cost(&positions, &weights);
    } else {
        positions = final_positions(group, fit.multiplier, origin);
    }
    let found = walk_grid(&positions, &weights, is_trial);
    return GroupFit(mul(f32(cost + trial_excess(found)), weights.total), (found & 0xffffu) | (down * SHIFTED_DOWN));
}

// Adds the cost of group `g` in each trial.
fn with_group(before: Ranking, g: u32, costs: vec4<f32>) -> Ranking {
    var ranking = before;
    for (var trial = 0u; trial < TRIALS; trial++) {
        var cost = costs[trial];
        var is_down = trial % SHIFTS == 1u;
        if SHIFTED_GROUP {
            is_down = costs[trial | 1u] < costs[trial & 2u];
            cost = min(cost, costs[trial ^ 1u]);
        }
        ranking.downs[trial] |= u32(is_down) << g;
        ranking.totals[trial] = add(ranking.totals[trial], cost);
    }
    return ranking;
}

// The first trial with the least cost.
fn best_trial(ranking: Ranking, shortlist: Shortlist, scaling: Scaling) -> ScaleFit {
    var best: ScaleFit;
    var least = 0.0;
    for (var trial = 0u; trial < TRIALS; trial++) {
        let code = trial_code(shortlist, trial);
        let cost = in_steps(ranking.totals[trial], code);
        if trial == 0u || cost < least {
            least = cost;
            best = ScaleFit(code, ranking.downs[trial], 0.0);
        }
    }
    best.multiplier = ratio(PER_LEVEL, mul(scaling.step, odd_multiple(best.code)));
    return best;
}

// A cost that was measured in the gaps of one scale, made comparable with those of the others.
fn in_steps(cost: f32, code: u32) -> f32 {
    return mul(cost, f32((2u * code + 1u) * (2u * code + 1u)));
}

// A scale as a multiple of the step.
fn odd_multiple(code: u32) -> f32 {
    return f32(2u * code + 1u);
}

// The sign bits to store.
fn split_signs(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>) -> u32 {
    var signs = 0u;
    for (var first = 0u; SHIFTS == 1u && first < SUB_BLOCK_LEN; first += 8u) {
        var parity = 0u;
        var cheapest = 0u;
        var least = 0x1.fffffep127f;
        for (var i = first; i < first + 8u; i++) {
            let negative = bitcast<u32>(x[i]) >> 31u;
            signs |= negative << i;
            parity ^= negative;
            // Flipping this sign to make the parity even adds error in proportion to w · |x|.
            let cost = mul(w[i], abs(x[i]));
            cheapest = select(cheapest, i, cost < least);
            least = min(least, cost);
        }
        if EVEN_SIGNS {
            signs ^= parity << cheapest;
        }
    }
    return signs;
}

// The level of weight `i` of a point, with its shift.
fn level_of(point: u32, i: u32) -> f32 {
    var levels = LEVELS;
    let digit = extractBits(point, i * DIGIT_BITS, DIGIT_BITS);
    var level = levels[0];
    for (var other = 1u; other < LEVEL_COUNT; other++) {
        level = select(level, levels[other], digit == other);
    }
    return add(level, select(SHIFT, -SHIFT, point >= SHIFTED_DOWN));
}

// A point's index, by binary search of the sorted grid from side input `first` on.
fn position_of(point: u32, first: u32) -> u32 {
    var position = 0u;
    for (var step = GRID_LEN / 2u; step > 0u; step /= 2u) {
        position += select(0u, step, u32(side_input(first + position + step)) <= (point & 0xffffu));
    }
    return position;
}
