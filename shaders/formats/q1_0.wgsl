// Q1_0: `d: f16`, `qs: [u8; 16]` with a bit for each weight that is not negative.

fn encode() {
    var total = 0.0;
    for (var i = 0u; i < 128u; i++) {
        let x = load(i);
        total = add(total, abs(x));
        put(2u + i / 8u, i % 8u, u32(x >= 0.0));
    }
    put_half(0u, div(total, 128.0));
}
