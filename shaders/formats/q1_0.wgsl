// Q1_0, as ggml's `quantize_row_q1_0_ref`: `d: f16` = mean |x|, `qs: [u8; 16]` = bits of x ≥ 0.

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
