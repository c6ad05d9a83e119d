// Encodes a block with the search of `Effort::Fast`. Each format supplies only its bit layout.

fn encode_fast() {
    load_scaled();
    let fit = fit_fast();
    var line: Line;
    if SCALES_CODED {
        var factors = Line(put_half(FACTORS_AT, unsigned_zero(fit_factor(fit.line.scale, fit.costs.scale))), 0.0);
        if SHIFT_OFFSET {
            factors.offset = neg(put_half(FACTORS_AT + 2u, unsigned_zero(abs(fit_factor(fit.line.offset, fit.costs.offset)))));
        }
        let codes = choose_codes(fit, factors);
        put_scales(sub_block, to_code(sub(codes.scale, LOW_CODE)), to_code(codes.offset));
        line = product(codes, factors);
    } else {
        let scale = checked_half(unsigned_zero(fit.line.scale));
        line = Line(bitcast<f32>(widen_half(scale)), bitcast<f32>(widen_half(checked_half(fit.line.offset))));
        put_scales(0u, scale, to_half(unsigned_zero(line.offset)));
    }

    let ruler = ruler_for(levels_under(line));
    for (var i = 0u; i < SUB_BLOCK_LEN; i += 4u) {
        var codes: vec4<u32>;
        for (var k = 0u; k < 4u; k++) {
            codes[k] = code_at(position(ruler, i + k));
        }
        put_codes(sub_block * SUB_BLOCK_LEN + i, codes);
    }
}

// Stores −0 as +0, since a GPU's arithmetic may lose the sign of a zero.
fn unsigned_zero(x: f32) -> f32 {
    return bitcast<f32>(select(bitcast<u32>(pin(x)), 0u, is_zero(x)));
}

// Fits `d` or `dmin`: maps the absmax of the sub-blocks' values to the outermost code, then moves
// the result by up to 5% by least squares, weighted by the imatrix.
fn fit_factor(value: f32, cost: f32) -> f32 {
    let factor = div(block_absmax(value), select(HIGH_CODE, LOW_CODE, LOW_CODE < 0.0));
    if !WEIGHTED {
        return factor;
    }
    let exact_code = mul(value, ratio(1.0, factor));
    let q = nearest_level(exact_code, LOW_CODE, HIGH_CODE);
    let sum_rq = block_sum(mul(mul(cost, q), sub(exact_code, q)));
    let sum_qq = block_sum(mul(mul(cost, q), q));
    return mul(factor, add(clamp(ratio(sum_rq, sum_qq), -0.05, 0.05), 1.0));
}

// Quantizes a sub-block's scale and minimum: to the nearest codes, unless a neighbour fits better.
fn choose_codes(fit: FastFit, factors: Line) -> Line {
    let per_min = ratio(1.0, factors.offset);
    let scale_code = ratio(fit.line.scale, factors.scale);
    var best = Line(nearest_level(scale_code, LOW_CODE, HIGH_CODE), scaled_level(fit.line.offset, per_min, 0.0, HIGH_CODE));
    if NEIGHBOURS == 1u {
        return best;
    }
    var least_error = GREATEST_ERROR;
    const REACH = f32(NEIGHBOURS - 1u);
    let first_scale = nearest_level(sub(scale_code, REACH / 2.0), LOW_CODE, HIGH_CODE - REACH);
    const MINIMUMS = select(1u, NEIGHBOURS, SHIFT_OFFSET);
    for (var k = params.zero; k < NEIGHBOURS * MINIMUMS; k++) {
        let scale = add(first_scale, f32(k / MINIMUMS));
        // Least squares for the new scale: the offset changes by −Δscale · mean(q).
        let offset = sub(fit.line.offset, mul(sub(mul(scale, factors.scale), fit.line.scale), fit.mean_q));
        let first_min = nearest_level(sub(mul(offset, per_min), REACH / 2.0), 0.0, HIGH_CODE - REACH);
        let codes = Line(scale, add(first_min, f32(k % MINIMUMS)));
        let error = error_under(codes, factors);
        if error < least_error {
            best = codes;
            least_error = error;
        }
    }
    return best;
}
