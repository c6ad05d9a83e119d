// Fits each group of a sub-block to a point of a grid, at one of the scales that can be stored.
//
// The host defines the format's `Lattice` as constants, and writes `nearest_point` from its grid
// as straight-line code. That keeps the costs in registers, and spares lavapipe's budget of 65,535
// loop iterations, past which it would silently stop.

const GROUPS = SUB_BLOCK_LEN / GROUP_LEN;
const DIGIT_BITS = 16u / GROUP_LEN;

// 2⁻¹⁰⁰, added to every cost so that none is subnormal with an index in its low bits.
const LEAST_COST = 0x1p-100f;
const GREATEST_COST = 0x1.fffffep127f;

// Set above a point's 16 bits if its IQ1 shift is negative.
const SHIFTED_DOWN = 1u << 16u;

struct LatticeFit {
    scale_code: f32,
    // Σw·x·q and Σw·q², with q in units of the step. The least-squares step is their quotient.
    sum_xq: f32,
    sum_qq: f32,
}

// The cost of each value of a point's four nibbles.
alias Costs = array<array<f32, 16>, 4>;

struct Nearest {
    cost: f32,
    point: u32,
}

// The best point so far: the bits of its cost, and its two bytes.
struct Walk {
    cost: u32,
    high: u32,
    tagged_low: u32,
}

// What `load_group` needs to turn weights into the values that the levels should match.
struct Targets {
    // A bit for each weight whose sign is stored apart as negative.
    signs: u32,
    has_importance: bool,
}

// Those values for one group, and their error weights.
struct Group {
    x: array<f32, GROUP_LEN>,
    w: array<f32, GROUP_LEN>,
}

// The costs of a grid's low bytes fill the registers. So results that outlast a trial are kept in
// workgroup memory, and each trial loads its group again.
var<workgroup> points: array<u32, GROUPS * WORKGROUP_SIZE>;
var<workgroup> best_points: array<u32, GROUPS * WORKGROUP_SIZE>;
var<workgroup> group_costs: array<f32, select(1u, GROUPS * WORKGROUP_SIZE, SHIFTED_GROUP)>;

fn of_group(g: u32) -> u32 {
    return g * WORKGROUP_SIZE + lane;
}

fn load_group(g: u32, targets: Targets) -> Group {
    var group: Group;
    let signs = targets.signs >> (g * GROUP_LEN);
    for (var i = 0u; i < GROUP_LEN; i += 4u) {
        let x = bitcast<vec4<u32>>(load_quad(g * GROUP_LEN + i));
        var w = vec4(1.0);
        if WEIGHTED {
            w = select(w, importance_quad(g * GROUP_LEN + i), targets.has_importance);
        }
        for (var k = 0u; k < 4u; k++) {
            group.x[i + k] = bitcast<f32>(x[k] ^ ((signs >> (i + k)) << 31u));
            group.w[i + k] = w[k];
        }
    }
    return group;
}

// Tries the odd multiples of `step` around `guess`. The winner's points go to `best_points`.
fn fit_lattice(step: f32, guess: f32, targets: Targets) -> LatticeFit {
    var fit: LatticeFit;
    let centre = sub(mul(guess, ratio(0.5, step)), 0.5 * f32(WINDOW));
    let first_code = nearest_level(centre, 0.0, f32(SCALE_CODES - WINDOW));

    var best_cost = GREATEST_COST;
    var cost = 0.0;
    // One flat loop, so that a compiler does not copy the large `nearest_point` by unrolling.
    for (var trial = 0u; trial < WINDOW * SHIFTS * GROUPS + params.zero; trial++) {
        let g = trial % GROUPS;
        let down = trial / GROUPS % SHIFTS == 1u;
        let scale_code = add(first_code, f32(trial / GROUPS / SHIFTS));
        var group = load_group(g, targets);
        var costs = costs_at(mul(step, odd_multiple(scale_code)), select(SHIFT, -SHIFT, down), &group);
        var nearest = nearest_point(&costs);
        if SHIFTED_GROUP && down && nearest.cost >= group_costs[of_group(g)] {
            nearest.cost = group_costs[of_group(g)];
        } else {
            points[of_group(g)] = (nearest.point & 0xffffu) | select(0u, SHIFTED_DOWN, down);
        }
        if SHIFTED_GROUP {
            group_costs[of_group(g)] = nearest.cost;
        }
        cost = add(select(cost, 0.0, g == 0u), nearest.cost);
        if g == GROUPS - 1u && cost < best_cost {
            best_cost = cost;
            fit.scale_code = scale_code;
            for (var each = 0u; each < GROUPS; each++) {
                best_points[of_group(each)] = points[of_group(each)];
            }
        }
    }

    for (var g = params.zero; g < GROUPS; g++) {
        var group = load_group(g, targets);
        let point = best_points[of_group(g)];
        for (var i = 0u; i < GROUP_LEN; i++) {
            let q = mul(odd_multiple(fit.scale_code), level_of(point, i));
            fit.sum_xq = add(fit.sum_xq, mul(mul(group.w[i], q), group.x[i]));
            fit.sum_qq = add(fit.sum_qq, mul(mul(group.w[i], q), q));
        }
    }
    return fit;
}

fn odd_multiple(scale_code: f32) -> f32 {
    return add(mul(scale_code, 2.0), 1.0);
}

// The sign bits to store.
fn split_signs(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>) -> u32 {
    var signs = 0u;
    for (var first = 0u; SHIFTS == 1u && first < SUB_BLOCK_LEN; first += 8u) {
        var parity = 0u;
        var cheapest = 0u;
        var least = GREATEST_COST;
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

fn costs_at(scale: f32, shift: f32, group: ptr<function, Group>) -> Costs {
    var levels = LEVELS;
    var each: array<array<f32, LEVEL_COUNT>, GROUP_LEN>;
    for (var i = 0u; i < GROUP_LEN; i++) {
        let value = group.x[i];
        let weight = group.w[i];
        for (var digit = 0u; digit < LEVEL_COUNT; digit++) {
            let difference = sub(value, mul(scale, add(levels[digit], shift)));
            each[i][digit] = add(mul(mul(weight, difference), difference), LEAST_COST);
        }
    }
    var costs: Costs;
    for (var nibble = 0u; nibble < 4u; nibble++) {
        for (var low = 0u; low < LEVEL_COUNT; low++) {
            if GROUP_LEN == 4u {
                costs[nibble][low] = each[nibble][low];
            }
            for (var high = 0u; GROUP_LEN == 8u && high < 3u; high++) {
                costs[nibble][4u * high + low] = add(each[2u * nibble][low], each[2u * nibble + 1u][high]);
            }
        }
    }
    return costs;
}

// Positive floats order as their bits do, so an integer `min` also yields the index byte.
fn tagged(first_cost: f32, second_cost: f32, low: u32) -> u32 {
    return (sum_bits(first_cost, second_cost) & ~0xffu) | low;
}

// The best point with this high byte, given the least of its tagged low bytes.
fn with_high(first_cost: f32, second_cost: f32, high: u32, tagged_low: u32) -> Walk {
    return Walk(sum_bits(add(first_cost, second_cost), bitcast<f32>(tagged_low)), high, tagged_low);
}

// The best of three, in one `min3`. The last of equals wins, so a grid is walked backwards.
fn best_of(best: Walk, a: Walk, b: Walk) -> Walk {
    let cost = min(min(best.cost, a.cost), b.cost);
    return Walk(
        cost,
        select(select(best.high, a.high, a.cost == cost), b.high, b.cost == cost),
        select(select(best.tagged_low, a.tagged_low, a.cost == cost), b.tagged_low, b.cost == cost),
    );
}

fn end_of(walk: Walk) -> Nearest {
    return Nearest(bitcast<f32>(walk.cost), (walk.high << 8u) | (walk.tagged_low & 0xffu));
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
