// The search of `Effort::Fast` for one sub-block: x ≈ scale · q + offset, in 16-bit integers.
//
// The host turns `FastSearch` and `Levels` into constants. Exact integer sums need no `pin`.

const FULL_SCALE = 32767.0;
const UNIT = f32(1u << FRACTION_BITS);
const GREATEST_INTERCEPT = 16000.0;
const GREATEST_ERROR = 0x1.fffffep127f;

// The values, scaled to an absmax of FULL_SCALE, and the square roots of their error weights.
var<private> scaled: array<i32, SUB_BLOCK_LEN>;
var<private> weights: array<i32, SUB_BLOCK_LEN>;
// What the values were multiplied by. Without offsets, it also makes the absmax negative.
var<private> multiplier: f32;
// The range of the scaled values, widened to include zero.
var<private> ends: Extremes;
// The sub-block's largest importance, to which the error weights are relative.
var<private> greatest_importance: f32;

struct Line {
    scale: f32,
    offset: f32,
}

// The best scale and offset in the original units, and the weighted mean of q.
struct FastFit {
    line: Line,
    mean_q: f32,
    // The weights of an error in the scale and in the offset, comparable across the block.
    costs: Line,
}

// Maps a value to its position among the levels, in fixed point, so that truncation rounds.
struct Ruler {
    slope: i32,
    intercept: i32,
}

// Shows a compiler that the value is short: AMD multiplies 24 bits four times as fast as 32.
fn short(value: i32) -> i32 {
    return extractBits(value, 0u, 16u);
}

fn mul_high(a: i32, b: i32) -> i32 {
    return (a * b) >> 16u;
}

// The nearest float, ties to even. A plain conversion may take either neighbour.
fn to_float(value: i32) -> f32 {
    return add(mul(f32(value >> 16u), 65536.0), f32(value & 0xffff));
}

// For q = scale · x + offset.
fn ruler_for(levels: Line) -> Ruler {
    let slope = clamp(round_product(levels.scale, UNIT * 65536.0), -FULL_SCALE, FULL_SCALE);
    let intercept = add(mul(levels.offset, UNIT), select(UNIT / 2.0, 0.0, UNEVEN));
    return Ruler(short(i32(slope)), i32(nearest_level(intercept, -GREATEST_INTERCEPT, GREATEST_INTERCEPT)));
}

// The position, with 16 more fraction bits than on the CPU.
fn position(ruler: Ruler, i: u32) -> i32 {
    return scaled[i] * ruler.slope + (ruler.intercept << 16u);
}

fn even_level(position: i32) -> i32 {
    return clamp(position >> 22u, i32(LOW_LEVEL), i32(HIGH_LEVEL));
}

// Counted from the lowest level.
fn code_at(position: i32) -> u32 {
    if UNEVEN {
        return code_of_half_steps(position >> 17u);
    }
    return u32(even_level(position) - i32(LOW_LEVEL));
}

fn load_scaled() {
    var x = load_sub_block();
    var importance: SubBlock;
    load_importance(&importance);
    var range = Extremes(0.0, 0.0);
    var greatest = 0u;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        range = Extremes(min(range.min, x[i]), max(range.max, x[i]));
        greatest = max(greatest, magnitude_bits(importance[i]));
    }
    multiplier = ratio(FULL_SCALE, max(range.max, neg(range.min)));
    if !SHIFT_OFFSET && range.max > neg(range.min) {
        multiplier = neg(multiplier);
    }
    let first = mul(range.min, multiplier);
    let last = mul(range.max, multiplier);
    ends = Extremes(min(first, last), max(first, last));
    greatest_importance = bitcast<f32>(greatest);
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        scaled[i] = short(i32(round_product(x[i], multiplier)));
        // About 32,767 · √(importance / greatest): the bits of a float are nearly its logarithm.
        let root = i32(bitcast<f32>(bitcast<u32>(FULL_SCALE) - (greatest - magnitude_bits(importance[i])) / 2u));
        weights[i] = mul_high(mul_high(abs(scaled[i]), WEIGHT_SLOPE) + WEIGHT_BASE, short(root)) + 1;
    }
}

// Rounds with each candidate, refits by least squares, and keeps the fit with the least error.
fn fit_fast() -> FastFit {
    // w · x / 256, so that a sum of its products with w · q fits in 32 bits.
    var wx: array<i32, SUB_BLOCK_LEN>;
    var total_w = 0;
    var total_x = 0;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        wx[i] = short((scaled[i] * weights[i]) >> 8u);
        total_w += weights[i] * weights[i];
        total_x += wx[i] * weights[i];
    }
    let per_weight = div(1.0, f32(total_w));
    let sum_x = to_float(total_x);
    let to = select(0.0, ends.max, SHIFT_OFFSET);
    let span = sub(to, select(-FULL_SCALE, ends.min, SHIFT_OFFSET));
    let per_span = ratio(1.0, span);

    // error = constant − covariance² / variance, so the largest quotient wins.
    var best_covariance = 0.0;
    var best_variance = 1.0;
    var best_mean = 0.0;
    var best_xq = 0.0;
    var best_qq = 0.0;
    // Starting at `params.zero` stops the compiler from unrolling this loop.
    for (var k = params.zero; k < CANDIDATE_COUNT; k++) {
        let candidate = candidate_at(k);
        let slope = mul(per_span, sub(candidate.y, candidate.x));
        let ruler = ruler_for(Line(slope, sub(candidate.y, mul(slope, to))));
        var sums = vec3(0);
        for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
            let at = position(ruler, i);
            let wq = weights[i] * select(even_level(at), uneven_integer(code_at(at)), UNEVEN);
            sums += wq * vec3(select(0, weights[i], SHIFT_OFFSET), wq, wx[i]);
        }
        let sum_q = to_float(sums.x);
        let sum_qq = to_float(sums.y);
        let sum_xq = to_float(sums.z);
        let mean = mul(sum_q, per_weight);
        let covariance = sub(sum_xq, mul(mean, sum_x));
        let variance = max(sub(sum_qq, mul(mean, sum_q)), 1.0);
        if k == 0u || mul(mul(covariance, covariance), best_variance) > mul(mul(best_covariance, best_covariance), variance) {
            best_covariance = covariance;
            best_variance = variance;
            best_mean = mean;
            best_xq = sum_xq;
            best_qq = sum_qq;
        }
    }

    var line = Line(div(best_covariance, best_variance), 0.0);
    if SHIFT_OFFSET {
        // If all codes are equal, the quotient is noise and any scale will do.
        let usual = mul(span, 1.0 / (256.0 * HIGH_LEVEL));
        line.scale = min(max(line.scale, mul(usual, 0.5)), mul(usual, 2.0));
        line.offset = sub(mul(sum_x, per_weight), mul(line.scale, best_mean));
        // K-quants cannot store a positive offset.
        if line.offset > 0.0 {
            line = Line(ratio(best_xq, best_qq), 0.0);
        }
    }
    let unit = ratio(256.0, multiplier);
    let importance = mul(greatest_importance, 0x1p-32f);
    return FastFit(product(line, Line(unit, unit)), best_mean, Line(mul(best_qq, importance), mul(f32(total_w), importance)));
}

fn product(codes: Line, factors: Line) -> Line {
    return Line(mul(codes.scale, factors.scale), mul(codes.offset, factors.offset));
}

// The slope and intercept that map a scaled value to q.
fn levels_under(line: Line) -> Line {
    let slope = ratio(1.0, mul(line.scale, multiplier));
    return Line(slope, mul(neg(mul(line.offset, multiplier)), slope));
}

// The weighted squared error with these scale and minimum codes, comparable only within the
// sub-block. It is the largest f32 if they clip by more than `MOST_CLIPPED`.
fn error_under(codes: Line, factors: Line) -> f32 {
    let levels = levels_under(product(codes, factors));
    let ruler = ruler_for(levels);
    var total = 0;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        let at = position(ruler, i);
        let weighted = weights[i] * ((at >> 16u) - 32 - (even_level(at) << 6u));
        total += weighted * weighted;
    }
    let counts = levels.scale > 0.0
        && add(mul(levels.scale, ends.min), levels.offset) >= LOW_LEVEL - MOST_CLIPPED
        && add(mul(levels.scale, ends.max), levels.offset) <= HIGH_LEVEL + MOST_CLIPPED;
    let error = mul(to_float(i32(bitcast<u32>(total) >> 1u)), mul(codes.scale, codes.scale));
    return select(GREATEST_ERROR, error, counts);
}

// Indexing by `k` would put the table in memory.
fn candidate_at(k: u32) -> vec2<f32> {
    var candidates = CANDIDATES;
    var found = candidates[0];
    for (var other = 1u; other < CANDIDATE_COUNT; other++) {
        found = select(found, candidates[other], other == k);
    }
    return found;
}

fn uneven_integer(code: u32) -> i32 {
    return extractBits(bitcast<i32>(IQ4_LEVELS[code / 4u]), code % 4u * 8u, 8u);
}

// The code of the IQ4 level that is nearest to x, from ⌊2x⌋. Ties go up.
fn code_of_half_steps(twice: i32) -> u32 {
    var code = 0u;
    for (var above = 1u; above < 16u; above++) {
        code += u32(twice >= uneven_integer(above - 1u) + uneven_integer(above));
    }
    return code;
}
