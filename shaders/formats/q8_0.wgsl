// Q8_0: `d: f16`, `qs: [i8; 32]`.

fn encode() {
    var x = load_sub_block(0u);
    let scale = div(abs(peak(&x)), 127.0);
    put_half(0u, scale);
    let multiplier = ratio(1.0, scale);
    for (var i = 0u; i < 32u; i++) {
        put(2u + i, 0u, to_code(round_away(mul(x[i], multiplier))) & 0xffu);
    }
}

fn put_scales(j: u32, scale: u32, no_shift: u32) {
    put(0u, 0u, scale);
}

// `code` counts from −127.
fn put_code(i: u32, code: u32) {
    put(2u + i, 0u, (code + 1u) ^ 0x80u);
}
