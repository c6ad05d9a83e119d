// MXFP4, as ggml's `quantize_row_mxfp4_ref`: `e: u8`, an E8M0 scale, then `qs: [u8; 16]`.
// NVFP4, as `quantize_row_nvfp4_ref`: `d: [u8; 4]`, unsigned E4M3 scales, then `qs: [u8; 32]`.
//
// The host defines FP4_LEVELS.

// The code of NVFP4's largest scale, 448, and the value above which a scale is too large for it.
const LARGEST_SCALE = 0x7eu;
const SCALE_LIMIT = 464.0;

fn encode() {
    if FORMAT_MXFP4 {
        encode_mxfp4();
    } else {
        encode_nvfp4();
    }
}

fn encode_mxfp4() {
    var x = load_sub_block();
    let e = max(logarithm(abs(absmax(&x)), 0x1p-23f), 2u) - 2u;
    put(0u, 0u, e);
    round_to_levels(&x, mul(bitcast<f32>((e + 2u) << 23u), 0.125));
    put_sub_block(&x);
}

fn encode_nvfp4() {
    var x = load_sub_block();
    let scale = div(abs(absmax(&x)), 6.0);
    need(scale <= SCALE_LIMIT);
    let subnormal = to_code(min(add(mul(scale, 512.0), 0.5), 7.0));
    var normal = ((bitcast<u32>(scale) + (1u << 19u)) >> 20u) - (120u << 3u);
    // ggml stores 448 for every scale that rounds to 256 or more.
    normal = select(normal, LARGEST_SCALE, normal >= (15u << 3u));
    let code = select(normal, subnormal, scale < 1.0 / 64.0);
    put(sub_block, 0u, code);

    let stored = bitcast<f32>((code + (120u << 3u)) << 20u);
    round_to_levels(&x, mul(select(stored, div(f32(code), 512.0), code < 8u), 0.5));
    put_sub_block(&x);
}

// Replaces each value by the code of the nearest multiple of `unit` among the levels, the smaller
// one on a tie.
fn round_to_levels(x: ptr<function, SubBlock>, unit: f32) {
    var levels = FP4_LEVELS;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        let magnitude = select(0.0, abs(x[i]), unit > 0.0);
        var code = 0u;
        for (var level = 0u; level < 7u; level++) {
            code += u32(magnitude > mul(unit, mul(add(levels[level], levels[level + 1u]), 0.5)));
        }
        let sign = u32(x[i] < 0.0 && code > 0u) << 3u;
        x[i] = f32(code | sign);
    }
}

fn put_codes(i: u32, codes: vec4<u32>) {
    let half_len = SUB_BLOCK_LEN / 2u;
    put(SUB_BLOCKS + i / SUB_BLOCK_LEN * half_len + i % half_len, i / half_len % 2u * 4u, joined(codes, 8u));
}
