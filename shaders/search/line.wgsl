// The wide search for one sub-block: x ≈ scale · q + offset, for any format that has `Levels`.
//
// The host defines what those hold: LOW_LEVEL, HIGH_LEVEL, flags such as SHIFT_OFFSET, and the rest.

const CANDIDATES = 25u;
const POLISHING_ROUNDS = 2u;

// How far apart the candidates put the extremes, in levels: both at once, or each by itself.
const SYMMETRIC_SPACING = 0.125;
const SHIFTED_SPACING = 0.4;

// Below this share of its terms, a determinant is rounding noise.
const SINGULAR = 0x1p-10f;

// The block, as feedback has corrected it so far, and what an error in each value costs.
var<private> values: array<f32, BLOCK_LEN>;
var<private> costs: array<f32, BLOCK_LEN>;

struct Line {
    scale: f32,
    offset: f32,
    // It is already taken off every `q`.
    zero_point: f32,
}

// Weighted sums over the levels `q` and what is left over, `r`. Sums over `x` itself would lose a
// small error in their rounding.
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
    let y = mul(sub(x, line.offset), multiplier);
    if UNEVEN {
        return uneven_level(nearest_code(y));
    }
    return nearest_level(y, sub(LOW_LEVEL, line.zero_point), sub(HIGH_LEVEL, line.zero_point));
}

fn residual(line: Line, x: f32, q: f32) -> f32 {
    return sub(x, add(mul(line.scale, q), line.offset));
}

// The least-squares line through the same levels, and its error.
fn refit(line: Line, sums: Sums) -> Refit {
    var steeper = ratio(sums.rq, sums.qq);
    var higher = 0.0;
    let determinant = cross_difference(sums.w, sums.qq, sums.q, sums.q);
    if SHIFT_OFFSET && determinant > mul(mul(sums.w, sums.qq), SINGULAR) {
        let rise = div(cross_difference(sums.qq, sums.r, sums.q, sums.rq), determinant);
        if !ANCHORED || add(line.offset, rise) <= 0.0 {
            steeper = div(cross_difference(sums.w, sums.rq, sums.q, sums.r), determinant);
            higher = rise;
        }
    }
    let gain = add(mul_checked(steeper, sums.rq), mul_checked(higher, sums.r));
    return Refit(Line(add(line.scale, steeper), add(line.offset, higher), line.zero_point), sub(sums.rr, gain));
}

fn measure(j: u32, line: Line) -> Sums {
    var sums: Sums;
    let multiplier = ratio(1.0, line.scale);
    for (var i = j * SUB_BLOCK_LEN; i < (j + 1u) * SUB_BLOCK_LEN; i++) {
        let q = level(line, values[i], multiplier);
        let r = residual(line, values[i], q);
        let wq = mul(costs[i], q);
        let wr = mul(costs[i], r);
        sums.w = add(sums.w, costs[i]);
        sums.q = add(sums.q, wq);
        sums.qq = add(sums.qq, mul(wq, q));
        sums.r = add(sums.r, wr);
        sums.rq = add(sums.rq, mul(wr, q));
        sums.rr = add(sums.rr, mul_checked(wr, r));
    }
    return sums;
}

// Refits each candidate to the levels that it picks, and then the best one again.
fn fit_line(j: u32) -> Line {
    let first = select(values[j * SUB_BLOCK_LEN], 0.0, ANCHORED);
    var range = Extremes(first, first);
    for (var i = j * SUB_BLOCK_LEN; i < (j + 1u) * SUB_BLOCK_LEN; i++) {
        range = widened(range, values[i]);
    }
    var best: Refit;
    for (var k = 0u; k < CANDIDATES + POLISHING_ROUNDS; k++) {
        var start = best.line;
        if k < CANDIDATES {
            start = candidate(k, range);
        }
        let trial = refit(start, measure(j, start));
        if k == 0u || trial.error < best.error {
            best = trial;
        }
    }
    return best.line;
}

// Lets the extremes fall a little short of the outermost levels, or beyond them.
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
