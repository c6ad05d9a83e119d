// Conversion between F32, F16 and BF16. It is all integer work, so every finite value is exact.

fn encode() {
    for (var i = 0u; i < BLOCK_LEN; i += 4u) {
        let bits = source_bits(block_index * BLOCK_LEN + i);
        for (var k = 0u; k < 4u; k++) {
            put_float(i + k, bits[k]);
        }
    }
}

fn put_float(i: u32, bits: u32) {
    need(is_finite(bits));
    if FORMAT_F16 {
        put_half(2u * i, bitcast<f32>(bits));
    } else if FORMAT_BF16 {
        need(is_finite(to_bfloat(bits) << 16u));
        put(2u * i, 0u, to_bfloat(bits));
    } else {
        put(4u * i, 0u, bits);
    }
}

fn is_finite(bits: u32) -> bool {
    return (bits & ~SIGN) < 0x7f800000u;
}
