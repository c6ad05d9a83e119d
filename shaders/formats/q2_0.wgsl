// Q2_0: `d: f16`, `qs: [u8; 16]`, where x ≈ d · (q − 1).

fn encode() {
    var x = load_sub_block();
    let scale = abs(block_absmax(absmax(&x)));
    put_half(0u, scale);
    let multiplier = ratio(1.0, scale);
    for (var i = 0u; i < 32u; i++) {
        x[i] = add(round_away(mul(x[i], multiplier)), 1.0);
    }
    put_sub_block(&x);
}

fn put_codes(i: u32, codes: vec4<u32>) {
    put(2u + i / 4u, 0u, joined(codes, 2u));
}
