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
        put_codes(2u, 0u, scales[0]);
        return;
    }

    let factor = div(neg(largest), 32.0);
    put_half(0u, factor);
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        let q = nearest_level(mul(ratio(1.0, factor), scales[j]), -32.0, 31.0);
        let code = to_code(add(q, 32.0));
        put(2u, 2u * j, code >> 4u);
        put(4u, 4u * j, code & 15u);
        put_codes(8u + 16u * j, j, mul(factor, q));
    }
}

fn put_codes(start: u32, j: u32, scale: f32) {
    let multiplier = ratio(1.0, scale);
    for (var i = 0u; i < 32u; i++) {
        put(start + i % 16u, i / 16u * 4u, nearest_code(mul(multiplier, load(32u * j + i))));
    }
}
