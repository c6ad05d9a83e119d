// The high-effort search for one sub-block. A `Line` is a fit x ≈ scale · q + offset.
//
// The host turns `Levels` into constants, such as LOW_LEVEL, HIGH_LEVEL and SHIFT_OFFSET.
// The kernel defines `terms(j, i)`, which gives values `i` to `i + 3` of sub-block `j`.

const CANDIDATES = 25u;
const POLISHING_ROUNDS = 2u;

// The step between candidates, in levels: for symmetric formats, and for each end of the others.
const SYMMETRIC_SPACING = 0.125;
const SHIFTED_SPACING = 0.4;

// A determinant below this fraction of Σw · Σw·q² is rounding noise.
const SINGULAR = 0x1p-10f;

// Four values and their error weights.
struct Terms {
    x: vec4<f32>,
    w: vec4<f32>,
}

struct Line {
    scale: f32,
    offset: f32,
    // Already subtracted from every `q`.
    zero_point: f32,
}

// Σw, Σw·q, Σw·q², Σw·r, Σw·r·q and Σw·r², where r = x − (scale · q + offset). Sums over x instead
// of r would lose a small error to cancellation.
struct Sums {
    w: f32,
    q: f32,
    qq: f32,
    r: f32,
    rq: f32,
    rr: f32,
}

struct Refit {
    line: Line,
    error: f32,
}

// The nearest level to `x`, where `multiplier` is the inverse of the scale.
fn level(line: Line, x: f32, multiplier: f32) -> f32 {
    let shifted = select(x, sub(x, line.offset), SHIFT_OFFSET);
    if UNEVEN {
        return nearest_uneven_level(mul(shifted, multiplier));
    }
    if SHIFT_ZERO_POINT {
        return scaled_level(multiplier, shifted, sub(LOW_LEVEL, line.zero_point), sub(HIGH_LEVEL, line.zero_point));
    }
    return scaled_level(multiplier, shifted, LOW_LEVEL, HIGH_LEVEL);
}

fn value_of(line: Line, q: f32) -> f32 {
    let product = mul(line.scale, q);
    return select(product, add(product, line.offset), SHIFT_OFFSET);
}

// Counted from the lowest level.
fn code_of(line: Line, q: f32) -> u32 {
    if UNEVEN {
        return nearest_code(q);
    }
    // Adding 2²³ leaves an integer in the low bits.
    return sum_bits(q, add(sub(line.zero_point, LOW_LEVEL), 0x1p23f)) & 0xffu;
}

// The least-squares scale and offset for the same codes, and their error.
fn refit(line: Line, sums: Sums) -> Refit {
    var numerator = sums.rq;
    var denominator = sums.qq;
    var higher = 0.0;
    if SHIFT_OFFSET {
        let determinant = cross_difference(sums.w, sums.qq, sums.q, sums.q);
        if determinant > mul(mul(sums.w, sums.qq), SINGULAR) {
            let rise = div(cross_difference(sums.qq, sums.r, sums.q, sums.rq), determinant);
            if !ANCHORED || add(line.offset, rise) <= 0.0 {
                numerator = cross_difference(sums.w, sums.rq, sums.q, sums.r);
                denominator = determinant;
                higher = rise;
            }
        }
    }
    let steeper = ratio(numerator, denominator);
    let gain = add(mul_checked(steeper, sums.rq), mul_checked(higher, sums.r));
    return Refit(Line(add(line.scale, steeper), add(line.offset, higher), line.zero_point), sub(sums.rr, gain));
}

// Zero. For a long sub-block it is hidden from the compiler, which would otherwise unroll the loop
// and try to hold all of the values in registers.
fn loop_start() -> u32 {
    return select(params.zero, 0u, SUB_BLOCK_LEN <= 32u);
}

// A sub-block, with what every candidate needs to know of it.
struct Survey {
    j: u32,
    range: Extremes,
    sum_w: f32,
}

fn survey(j: u32) -> Survey {
    let first = select(terms(j, 0u).x.x, 0.0, ANCHORED);
    var found = Survey(j, Extremes(first, first), 0.0);
    for (var i = loop_start(); i < SUB_BLOCK_LEN; i += 4u) {
        let quad = terms(j, i);
        for (var k = 0u; k < 4u; k++) {
            // Plain `min` and `max` will do, since this search never stores the sign of a zero.
            found.range = Extremes(min(found.range.min, quad.x[k]), max(found.range.max, quad.x[k]));
            found.sum_w = add(found.sum_w, quad.w[k]);
        }
    }
    return found;
}

fn measure(surveyed: Survey, line: Line) -> Sums {
    var sums: Sums;
    sums.w = surveyed.sum_w;
    var seen = NO_MAGNITUDES;
    let multiplier = ratio(1.0, line.scale);
    for (var i = loop_start(); i < SUB_BLOCK_LEN; i += 4u) {
        let quad = terms(surveyed.j, i);
        var residuals: vec4<f32>;
        for (var k = 0u; k < 4u; k++) {
            let q = level(line, quad.x[k], multiplier);
            let r = sub(quad.x[k], value_of(line, q));
            let wq = mul(quad.w[k], q);
            let wr = mul(quad.w[k], r);
            sums.q = add(sums.q, wq);
            sums.qq = add(sums.qq, mul(wq, q));
            sums.r = add(sums.r, wr);
            sums.rq = add(sums.rq, mul(wr, q));
            sums.rr = add(sums.rr, mul(wr, r));
            residuals[k] = r;
        }
        seen = including(seen, residuals);
    }
    // No cost is under 2⁻¹⁶, so with this no term of `rr` is subnormal.
    need(are_at_least(seen, -54) & (is_zero(sums.rr) | is_ordinary(exponent(sums.rr))));
    return sums;
}

// Rounds with each candidate and refits by least squares, then repeats that on the best one.
fn fit_line(surveyed: Survey) -> Line {
    var best: Refit;
    for (var k = 0u; k < CANDIDATES + POLISHING_ROUNDS; k++) {
        var start = best.line;
        if k < CANDIDATES {
            start = candidate(k, surveyed.range);
        }
        let trial = refit(start, measure(surveyed, start));
        if k == 0u || trial.error < best.error {
            best = trial;
        }
    }
    return best.line;
}

// Candidate `k` maps the minimum and maximum a little inside or outside the outermost levels.
fn candidate(k: u32, range: Extremes) -> Line {
    if !SHIFT_OFFSET && !SHIFT_ZERO_POINT {
        let beyond = mul(sub(mul(f32(k), SYMMETRIC_SPACING), 1.0), LEVEL_STEP);
        let low = sub(LOW_LEVEL, beyond);
        let high = add(HIGH_LEVEL, beyond);
        if MAY_FLIP && k % 2u == 1u {
            return Line(min(div(range.max, low), div(range.min, high)), 0.0, 0.0);
        }
        return Line(max(div(range.min, low), div(range.max, high)), 0.0, 0.0);
    }
    let below = mul(sub(f32(k % 5u), 1.0), SHIFTED_SPACING);
    let above = mul(sub(f32(k / 5u), 1.0), SHIFTED_SPACING);
    let scale = div(sub(range.max, range.min), add(add(HIGH_LEVEL, below), above));
    let offset = add(range.min, mul(scale, below));
    if SHIFT_ZERO_POINT {
        return Line(scale, 0.0, nearest_level(ratio(neg(offset), scale), 0.0, HIGH_LEVEL));
    }
    return Line(scale, select(offset, min(offset, 0.0), ANCHORED), 0.0);
}
