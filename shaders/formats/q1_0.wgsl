// Q1_0: `d: f16`, `qs: [u8; 16]` with a bit for each weight that is not negative.

fn encode() {
    var x = load_sub_block();
    var signs = 0u;
    for (var i = 0u; i < 32u; i++) {
        signs |= u32(x[i] >= 0.0) << i;
        x[i] = abs(x[i]);
    }
    put(2u + 4u * sub_block, 0u, signs);
    put_half(0u, div(sum_in_turn(&x), 128.0));
}
