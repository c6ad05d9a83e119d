// Q8_0, as ggml's `quantize_row_q8_0_ref`: `d: f16` = absmax / 127, `qs: [i8; 32]`.

fn encode() {
    var x = load_sub_block();
    let scale = div(abs(absmax(&x)), 127.0);
    put_half(0u, scale);
    let multiplier = ratio(1.0, scale);
    for (var i = 0u; i < 32u; i++) {
        x[i] = add(round_away(mul(x[i], multiplier)), 127.0);
    }
    put_sub_block(&x);
}

fn put_scales(j: u32, scale: u32, no_shift: u32) {
    put(0u, 0u, scale);
}

// Each code is the signed value plus 127.
fn put_codes(i: u32, codes: vec4<u32>) {
    put(2u + i, 0u, (joined(codes, 8u) + 0x01010101u) ^ 0x80808080u);
}
