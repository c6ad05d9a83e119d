// The wide search for the scales and offsets that are stored as codes times a block's factors.
//
// The host defines LOW_CODE and HIGH_CODE, the range of the code of a scale.

const ROUNDS = 2u;

var<private> lines: array<Line, SUB_BLOCKS>;

// The factors, as f16 holds them. Each sub-block's own line is left in `lines`.
fn fit_factors() -> Line {
    var peaks: Line;
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        lines[j] = fit_line(j);
        peaks.scale = choose(abs(lines[j].scale) > abs(peaks.scale), lines[j].scale, peaks.scale);
        peaks.offset = choose(abs(lines[j].offset) > abs(peaks.offset), lines[j].offset, peaks.offset);
    }
    let furthest = select(HIGH_CODE, LOW_CODE, LOW_CODE < 0.0);
    var factors = as_stored(Line(div(peaks.scale, furthest), div(peaks.offset, HIGH_CODE), 0.0));

    for (var turn = 0u; turn < ROUNDS; turn++) {
        // The block is one line in the two factors, whose levels are the products of the codes.
        var total: Sums;
        for (var j = 0u; j < SUB_BLOCKS; j++) {
            let codes = fit_codes(j, factors);
            lines[j] = product(codes, factors);
            let sums = measure(j, lines[j]);
            total.w = add(total.w, mul(sums.w, mul(codes.offset, codes.offset)));
            total.q = add(total.q, mul(sums.q, mul(codes.scale, codes.offset)));
            total.qq = add(total.qq, mul(sums.qq, mul(codes.scale, codes.scale)));
            total.r = add(total.r, mul(sums.r, codes.offset));
            total.rq = add(total.rq, mul(sums.rq, codes.scale));
        }
        factors = as_stored(refit(factors, total).line);
    }
    return factors;
}

// The best codes among the neighbours of those that come nearest to the sub-block's own line.
fn fit_codes(j: u32, factors: Line) -> Line {
    let centre = Line(ratio(lines[j].scale, factors.scale), ratio(lines[j].offset, factors.offset), 0.0);
    var best: Refit;
    for (var k = 0; k < select(3, 9, SHIFT_OFFSET); k++) {
        let scale = nearest_level(add(centre.scale, centre_first(k % 3, 1)), LOW_CODE, HIGH_CODE);
        let offset = nearest_level(add(centre.offset, centre_first(k / 3, 1)), 0.0, HIGH_CODE);
        let codes = Line(scale, offset, 0.0);
        let error = measure(j, product(codes, factors)).rr;
        if k == 0 || error < best.error {
            best = Refit(codes, error);
        }
    }
    return best.line;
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

// A zero gets no sign, since a GPU's arithmetic may lose it.
fn stored_bits(x: f32) -> u32 {
    let bits = select(bitcast<u32>(x), 0u, is_zero(x));
    if STORED_F16 {
        return checked_half(bitcast<f32>(bits));
    }
    return select(bits, to_bfloat(bits), STORED_BF16);
}
