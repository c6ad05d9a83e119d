// Blockwise RTN, as ONNX Runtime's `MlasQuantizeBlockwise` and `MlasQDQQuantizeBlockwise`.
//
// The host defines BITS, SYMMETRIC, STANDARD, SCALE_F16 and SCALE_BF16.

const TOP = f32((1u << BITS) - 1u);
const MIDDLE = 1u << (BITS - 1u);
const FLIP = select(0u, MIDDLE, STANDARD && SYMMETRIC);
const CODE_BYTES = WEIGHTS_PER_SCALE * BITS / 8u;

fn encode() {
    var x = load_sub_block();
    var range = group_extremes(extremes(&x));
    let start = sub_block * SUB_BLOCK_LEN / WEIGHTS_PER_SCALE * (CODE_BYTES + 8u);
    var scale: f32;
    var zero_point = f32(MIDDLE);
    if SYMMETRIC {
        scale = div(neg(choose(abs(range.max) > abs(range.min), range.max, range.min)), f32(MIDDLE));
    } else {
        range = widened(range, 0.0);
        scale = div(sub(range.max, range.min), TOP);
        zero_point = clamp(round_away(ratio(neg(range.min), scale)), 0.0, TOP);
    }
    let multiplier = ratio(1.0, put_scale(start + CODE_BYTES, scale));
    put(start + CODE_BYTES + 4u, 0u, to_code(zero_point));

    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        let scaled = mul(x[i], multiplier);
        let q = select(round_away(add(scaled, zero_point)), add(round_away(scaled), zero_point), STANDARD);
        x[i] = clamp(q, 0.0, TOP);
    }
    put_sub_block(&x);
}

// Returns the scale to quantize with. ONNX Runtime rounds it to f16 first, but to bf16 only after.
fn put_scale(byte: u32, scale: f32) -> f32 {
    if SCALE_F16 {
        return put_half(byte, scale);
    }
    put(byte, 0u, select(bitcast<u32>(scale), to_bfloat(bitcast<u32>(scale)), SCALE_BF16));
    return scale;
}

fn put_scales(j: u32, scale: u32, zero_point: u32) {
    let byte = j * (CODE_BYTES + 8u) + CODE_BYTES;
    put(byte, 0u, scale);
    put(byte + 4u, 0u, select(zero_point, MIDDLE, SYMMETRIC));
}

fn put_codes(i: u32, codes: vec4<u32>) {
    let byte = i / WEIGHTS_PER_SCALE * (CODE_BYTES + 8u) + i % WEIGHTS_PER_SCALE * BITS / 8u;
    put(byte, 0u, joined(codes, BITS) ^ joined(vec4(FLIP), BITS));
}
