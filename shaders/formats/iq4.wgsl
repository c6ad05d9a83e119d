// IQ4_NL: `d: f16`, `qs: [u8; 16]`.
// IQ4_XS: `d: f16`, `scales_h: u16`, `scales_l: [u8; 4]`, `qs: [u8; 128]`.
//
// Both pick their final codes against the scale as it was before it became an f16.

fn encode() {
    let variance = block_variance(2.0);
    var scales: Scales;
    var largest = 0.0;
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        var x = load_sub_block(j);
        var w: SubBlock;
        if has_importance(j) {
            w = by_importance(&x, j, variance);
        } else {
            w = by_square(&x);
        }
        scales[j] = fit_levels(&x, &w);
        largest = choose(abs(scales[j]) > abs(largest), scales[j], largest);
    }
    if FORMAT_IQ4_NL {
        put_half(0u, scales[0]);
        put_codes(0u, scales[0]);
        return;
    }

    let factor = div(neg(largest), 32.0);
    put_half(0u, factor);
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        let q = nearest_level(mul(ratio(1.0, factor), scales[j]), -32.0, 31.0);
        put_scales(j, to_code(add(q, 32.0)), 0u);
        put_codes(j, mul(factor, q));
    }
}

fn put_codes(j: u32, scale: f32) {
    let multiplier = ratio(1.0, scale);
    for (var i = 32u * j; i < 32u * (j + 1u); i++) {
        put_code(i, nearest_code(mul(multiplier, load(i))));
    }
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

fn put_code(i: u32, code: u32) {
    put(select(8u, 2u, FORMAT_IQ4_NL) + i / 32u * 16u + i % 16u, i / 16u % 2u * 4u, code);
}
