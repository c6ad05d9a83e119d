// Conversion between F32, F16 and BF16. It is all integer work, so every finite value is exact.

fn encode() {
    for (var i = 0u; i < BLOCK_LEN; i++) {
        let bits = load_bits(i);
        need(is_within(bits, -127, 128));
        if FORMAT_F16 {
            put_half(2u * i, bitcast<f32>(bits));
        } else if FORMAT_BF16 {
            let bfloat = to_bfloat(bits);
            need(is_within(bfloat << 16u, -127, 128));
            put(2u * i, 0u, bfloat);
        } else {
            put(4u * i, 0u, bits);
        }
    }
}
