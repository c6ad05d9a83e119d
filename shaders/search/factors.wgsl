// The high-effort search for a super-block's factors, `d` and `dmin`, and its sub-blocks' codes.
//
// The host defines LOW_CODE and HIGH_CODE, the range of the code of a scale.

const ROUNDS = 2u;

// How many pairs of a scale's and a minimum's code are tried.
const NEIGHBOURS = select(3u, 9u, SHIFT_OFFSET);

// Fits and stores `d` and `dmin`, and leaves the sub-block's last quantized fit in `line`. It has
// barriers, so an invocation that owns no sub-block has to call it too.
fn fit_factors(surveyed: Survey, line: ptr<function, Line>, is_owner: bool) -> Line {
    let furthest = select(HIGH_CODE, LOW_CODE, LOW_CODE < 0.0);
    var factors = Line(div(block_absmax(line.scale), furthest), 0.0, 0.0);
    if SHIFT_OFFSET {
        factors.offset = div(block_absmax(line.offset), HIGH_CODE);
    }
    factors = as_stored(factors);

    for (var turn = params.zero; turn < ROUNDS; turn++) {
        var codes: Line;
        var sums: Sums;
        if is_owner {
            codes = fit_codes(surveyed, *line, factors);
            *line = product(codes, factors);
            sums = measure(surveyed, *line);
        }
        // x ≈ d · (s · q) − dmin · m is linear in d and dmin, so `refit` solves for both.
        var total: Sums;
        total.qq = block_sum(mul(sums.qq, mul(codes.scale, codes.scale)));
        total.rq = block_sum(mul(sums.rq, codes.scale));
        if SHIFT_OFFSET {
            total.w = block_sum(mul(sums.w, mul(codes.offset, codes.offset)));
            total.q = block_sum(mul(sums.q, mul(codes.scale, codes.offset)));
            total.r = block_sum(mul(sums.r, codes.offset));
        }
        factors = as_stored(refit(factors, total).line);
    }
    put(FACTORS_AT, 0u, stored_bits(factors.scale));
    if SHIFT_OFFSET {
        put(FACTORS_AT + 2u, 0u, stored_bits(neg(factors.offset)));
    }
    return factors;
}

// Quantizes a sub-block's scale and minimum: the best within ±1 of the nearest codes.
fn fit_codes(surveyed: Survey, line: Line, factors: Line) -> Line {
    let centre = in_codes(line, factors);
    var best: Refit;
    for (var k = params.zero; k < NEIGHBOURS; k++) {
        let codes = neighbour(k, centre);
        let error = measure(surveyed, product(codes, factors)).rr;
        if k == 0u || error < best.error {
            best = Refit(codes, error);
        }
    }
    return best.line;
}

fn in_codes(line: Line, factors: Line) -> Line {
    return Line(ratio(line.scale, factors.scale), ratio(line.offset, factors.offset), 0.0);
}

fn neighbour(k: u32, centre: Line) -> Line {
    let scale = nearest_level(add(centre.scale, centre_first(i32(k % 3u), 1)), LOW_CODE, HIGH_CODE);
    let offset = nearest_level(add(centre.offset, centre_first(i32(k / 3u), 1)), 0.0, HIGH_CODE);
    return Line(scale, offset, 0.0);
}

// Stores the codes of sub-block `j`, and returns its line as a decoder will read it.
fn store_codes(j: u32, codes: Line, factors: Line) -> Line {
    put_scales(j, to_code(sub(codes.scale, LOW_CODE)), to_code(codes.offset));
    return product(codes, factors);
}

// Like `store_codes`, for a scale that is stored as a float.
fn store_line(j: u32, fitted: Line) -> Line {
    let line = as_stored(fitted);
    put_scales(j, stored_bits(line.scale), stored_bits(line.offset) | to_code(line.zero_point));
    return line;
}

fn product(codes: Line, factors: Line) -> Line {
    return Line(mul(codes.scale, factors.scale), mul(codes.offset, factors.offset), 0.0);
}

fn as_stored(line: Line) -> Line {
    return Line(in_precision(line.scale), in_precision(line.offset), line.zero_point);
}

fn in_precision(x: f32) -> f32 {
    let bits = stored_bits(x);
    return bitcast<f32>(select(bits << select(0u, 16u, STORED_BF16), widen_half(bits), STORED_F16));
}

// Stores −0 as +0, since a GPU's arithmetic may lose the sign of a zero.
fn stored_bits(x: f32) -> u32 {
    let bits = select(bitcast<u32>(x), 0u, magnitude_bits(x) == 0u);
    if STORED_F16 {
        return checked_half(bitcast<f32>(bits));
    }
    return select(bits, to_bfloat(bits), STORED_BF16);
}
