// Q4_0 and Q5_0: `d: f16`, codes. Q4_1 and Q5_1: `d: f16`, `m: f16`, codes.
//
// The codes are `qh: [u8; 4]` with the fifth bits, if there are any, then `qs: [u8; 16]`.

const BITS = select(4u, 5u, FORMAT_Q5_0 || FORMAT_Q5_1);
const QH = select(4u, 2u, FORMAT_Q4_0 || FORMAT_Q5_0);
const QS = select(QH, QH + 4u, BITS == 5u);

fn encode() {
    if FORMAT_Q4_0 || FORMAT_Q5_0 {
        encode_symmetric();
    } else {
        encode_affine();
    }
}

fn encode_symmetric() {
    var x = load_sub_block();
    let half = f32(1u << (BITS - 1u));
    var q: SubBlock;
    var w: SubBlock;
    if load_importance(&w) {
        raise_importance(&w, &x, row_input(0u));
        let fit = fit_symmetric(&x, &w, half);
        put_half(0u, fit.scale);
        q = symmetric_codes(fit, &x, half);
    } else {
        let scale = div(absmax(&x), neg(half));
        put_half(0u, scale);
        let multiplier = ratio(1.0, scale);
        for (var i = 0u; i < 32u; i++) {
            q[i] = min(add(mul(x[i], multiplier), add(half, 0.5)), f32((1u << BITS) - 1u));
        }
    }
    put_sub_block(&q);
}

fn encode_affine() {
    var x = load_sub_block();
    let top = f32((1u << BITS) - 1u);
    var q: SubBlock;
    var w: SubBlock;
    if load_importance(&w) {
        raise_importance(&w, &x, row_input(0u));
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
    put_sub_block(&q);
}

fn put_scales(j: u32, scale: u32, minimum: u32) {
    put(0u, 0u, scale | (minimum << 16u));
}

fn put_codes(i: u32, codes: vec4<u32>) {
    put(QS + i % 16u, i / 16u * 4u, joined(codes, 8u) & 0x0f0f0f0fu);
    if BITS == 5u {
        put(QH + i / 8u, i % 8u, joined(codes >> vec4(4u), 1u));
    }
}
