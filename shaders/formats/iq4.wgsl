// IQ4_NL: `d: f16`, `qs: [u8; 16]`.
// IQ4_XS: `d: f16`, `scales_h: u16`, `scales_l: [u8; 4]`, `qs: [u8; 128]`.
//
// Both follow ggml's `quantize_row_iq4_nl_impl`, which picks codes before `d` is rounded to f16.

fn encode() {
    tabulate_uneven_levels();
    var x = load_sub_block();
    let variance = block_variance(&x, 2.0);
    var w: SubBlock;
    if load_importance(&w) {
        raise_importance(&w, &x, variance);
    } else {
        w = squares(&x);
    }
    var scale = fit_levels(&x, &w);
    if FORMAT_IQ4_NL {
        put_half(0u, scale);
    } else {
        let factor = div(neg(block_absmax(scale)), 32.0);
        put_half(0u, factor);
        let q = nearest_level(mul(ratio(1.0, factor), scale), -32.0, 31.0);
        put_scales(sub_block, to_code(add(q, 32.0)), 0u);
        scale = mul(factor, q);
    }

    let multiplier = ratio(1.0, scale);
    for (var i = 0u; i < 32u; i++) {
        x[i] = f32(nearest_code(mul(multiplier, x[i])));
    }
    put_sub_block(&x);
}

// An f16 in IQ4_NL, and a code in IQ4_XS.
fn put_scales(j: u32, scale: u32, no_shift: u32) {
    if FORMAT_IQ4_NL {
        put(0u, 0u, scale);
    } else {
        put(2u, 2u * j, scale >> 4u);
        put(4u, 4u * j, scale & 15u);
    }
}

fn put_codes(i: u32, codes: vec4<u32>) {
    put(select(8u, 2u, FORMAT_IQ4_NL) + i / 32u * 16u + i % 16u, i / 16u % 2u * 4u, joined(codes, 8u));
}
