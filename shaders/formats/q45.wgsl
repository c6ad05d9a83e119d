// Q4_0 and Q5_0: `d: f16`, codes. Q4_1 and Q5_1: `d: f16`, `m: f16`, codes.
//
// The codes are `qh: [u8; 4]` with the fifth bits, if there are any, then `qs: [u8; 16]`.

const BITS = select(4u, 5u, FORMAT_Q5_0 || FORMAT_Q5_1);

fn encode() {
    if FORMAT_Q4_0 || FORMAT_Q5_0 {
        encode_symmetric();
    } else {
        encode_affine();
    }
}

fn encode_symmetric() {
    var x = load_sub_block(0u);
    let half = f32(1u << (BITS - 1u));
    var q: SubBlock;
    if has_importance(0u) {
        var w = by_importance(&x, 0u, row_input(0u));
        let fit = fit_symmetric(&x, &w, half);
        put_half(0u, fit.scale);
        for (var i = 0u; i < 32u; i++) {
            q[i] = symmetric_code(fit, x[i], half);
        }
    } else {
        let scale = div(peak(&x), neg(half));
        put_half(0u, scale);
        let multiplier = ratio(1.0, scale);
        for (var i = 0u; i < 32u; i++) {
            q[i] = min(add(mul(x[i], multiplier), add(half, 0.5)), f32((1u << BITS) - 1u));
        }
    }
    put_codes(2u, &q);
}

fn encode_affine() {
    var x = load_sub_block(0u);
    let top = f32((1u << BITS) - 1u);
    var q: SubBlock;
    if has_importance(0u) {
        var w = by_importance(&x, 0u, row_input(0u));
        let fit = fit_affine(&x, &w, top, WEIGHTED_SWEEP);
        put_half(0u, fit.scale);
        put_half(2u, fit.offset);
        for (var i = 0u; i < 32u; i++) {
            q[i] = affine_code(fit, x[i], top);
        }
    } else {
        let range = extremes(&x);
        let scale = div(sub(range.max, range.min), top);
        put_half(0u, scale);
        put_half(2u, range.min);
        let multiplier = ratio(1.0, scale);
        for (var i = 0u; i < 32u; i++) {
            q[i] = add(mul(sub(x[i], range.min), multiplier), 0.5);
        }
    }
    put_codes(4u, &q);
}

// Stores the integer part of each `q`, from byte `start` on.
fn put_codes(start: u32, q: ptr<function, SubBlock>) {
    let qs = select(start, start + 4u, BITS == 5u);
    for (var i = 0u; i < 16u; i++) {
        let first = to_code(q[i]);
        let second = to_code(q[i + 16u]);
        put(qs + i, 0u, (first & 15u) | ((second & 15u) << 4u));
        if BITS == 5u {
            put(start, i, first >> 4u);
            put(start + 2u, i, second >> 4u);
        }
    }
}
