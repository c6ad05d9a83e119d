// Dequantizes the blocks in `side`, one weight for each invocation. x has an i-quant's grid.
// The twin of src/backend/cpu/decode.

struct Arguments { weights: u32 }

// The first byte of the invocation's block.
var<private> block: u32;

// The `width` bits from bit `shift` of a byte on, which must end in that byte.
fn bits(byte: u32, shift: u32, width: u32) -> u32 {
    return extractBits(side((block + byte) / 4u), (block + byte) % 4u * 8u + shift, width);
}

// Like `bits`, for a field that may reach into the next byte.
fn wide_bits(byte: u32, shift: u32, width: u32) -> u32 {
    let first = byte + shift / 8u;
    return extractBits(bits(first, 0u, 8u) | (bits(first + 1u, 0u, 8u) << 8u), shift % 8u, width);
}

fn nibble(start: u32, len: u32, i: u32) -> u32 { return bits(start + i % len, i / len * 4u, 4u); }
fn two_bits(start: u32, i: u32) -> u32 { return bits(start + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, 2u); }
fn five_bits(start: u32, i: u32) -> f32 { return f32(nibble(start + 4u, 16u, i) | (bits(start + i / 8u, i % 8u, 1u) << 4u)); }
fn signed_byte(byte: u32) -> f32 { return f32(extractBits(i32(bits(byte, 0u, 8u)), 0u, 8u)); }
fn half(byte: u32) -> f32 { return widen(wide_bits(byte, 0u, 16u)); }
fn uneven(code: u32) -> f32 { return f32(extractBits(bitcast<i32>(IQ4_LEVELS[code / 4u]), code % 4u * 8u, 8u)); }
fn fp4(code: u32) -> f32 { return select(1.0, -1.0, code >= 8u) * FP4_LEVELS[code % 8u]; }

// A driver may flush the subnormals of an f16, and small scales are just those.
fn widen(half: u32) -> f32 {
    let magnitude = select(unpack2x16float(half & 0x7fffu).x, f32(half & 0x3ffu) * 0x1p-24f, (half & 0x7c00u) == 0u);
    return select(magnitude, -magnitude, half >= 0x8000u);
}

fn e4m3(code: u32) -> f32 {
    return select(bitcast<f32>((code + (120u << 3u)) << 20u), f32(code) / 512.0, code < 8u);
}

fn six_bits(j: u32, first: u32, nibble: u32) -> f32 {
    if j < 4u {
        return f32(bits(first + j, 0u, 6u));
    }
    return f32(bits(8u + j, 4u * nibble, 4u) | (bits(first + j - 4u, 6u, 2u) << 4u));
}

fn affine(j: u32, code: u32) -> f32 {
    return half(0u) * six_bits(j, 4u, 0u) * f32(code) - half(2u) * six_bits(j, 8u, 1u);
}

fn q3_k(i: u32) -> f32 {
    let j = i / 16u;
    let scale = nibble(96u, 8u, j) | (bits(104u + j % 4u, j / 4u * 2u, 2u) << 4u);
    let code = two_bits(32u, i) | (bits(i % 32u, i / 32u, 1u) << 2u);
    return half(108u) * (f32(scale) - 32.0) * (f32(code) - 4.0);
}

fn q6_k(i: u32) -> f32 {
    let code = nibble(i / 128u * 64u, 64u, i % 128u) | two_bits(128u, i) << 4u;
    return half(208u) * signed_byte(192u + i / 16u) * (f32(code) - 32.0);
}

fn iq4_xs(i: u32) -> f32 {
    let j = i / 32u;
    let scale = bits(4u + j / 2u, j % 2u * 4u, 4u) | (bits(2u + j / 4u, j % 4u * 2u, 2u) << 4u);
    return half(0u) * (f32(scale) - 32.0) * uneven(nibble(8u + 16u * j, 16u, i % 32u));
}

fn tq1_0(i: u32) -> f32 {
    let run = select(select(vec2(48u, 4u), vec2(32u, 16u), i < 240u), vec2(0u, 32u), i < 160u);
    let power = array(1u, 3u, 9u, 27u, 81u)[(i - 5u * run.x) / run.y];
    return (f32((bits(run.x + i % run.y, 0u, 8u) * power % 256u * 3u) >> 8u) - 1.0) * half(52u);
}

fn made_even(seven: u32) -> u32 { return seven | ((countOneBits(seven) & 1u) << 7u); }

// For group g, sub-block j and octet o: the grid position, the scale code and the sign bits.
fn lattice_codes(g: u32, j: u32, o: u32) -> vec3<u32> {
    let low = bits(2u + g, 0u, 8u);
    if FORMAT_IQ1_S {
        return vec3(low | (wide_bits(34u + 2u * j, g % 4u * 3u, 3u) << 8u), bits(35u + 2u * j, 4u, 3u), 255u * bits(35u + 2u * j, 7u, 1u));
    } else if FORMAT_IQ1_M {
        let high = bits(32u + j, g % 2u * 4u, 4u);
        return vec3(bits(g, 0u, 8u) | ((high % 8u) << 8u), wide_bits(48u + j / 4u * 2u, j % 4u * 3u, 3u), high / 8u * 255u);
    } else if FORMAT_IQ2_XXS {
        return vec3(bits(2u + 8u * j + g % 4u, 0u, 8u), bits(9u + 8u * j, 4u, 4u), made_even(wide_bits(6u + 8u * j, o % 4u * 7u, 7u)));
    } else if FORMAT_IQ2_XS {
        return vec3(wide_bits(2u + 2u * g, 0u, 9u), bits(66u + j / 2u, j % 2u * 4u, 4u), made_even(bits(3u + 2u * o, 1u, 7u)));
    } else if FORMAT_IQ2_S {
        return vec3(low | (bits(66u + g / 4u, g % 4u * 2u, 2u) << 8u), bits(74u + j / 2u, j % 2u * 4u, 4u), bits(34u + o, 0u, 8u));
    } else if FORMAT_IQ3_XXS {
        return vec3(low, bits(69u + 4u * j, 4u, 4u), made_even(wide_bits(66u + 4u * j, o % 4u * 7u, 7u)));
    }
    return vec3(low | (bits(66u + j, g % 8u, 1u) << 8u), bits(106u + j / 2u, j % 2u * 4u, 4u), bits(74u + o, 0u, 8u));
}

fn lattice(i: u32) -> f32 {
    let codes = lattice_codes(i / GROUP_LEN, i / WEIGHTS_PER_SCALE, i / 8u);
    var d = half(0u);
    if FORMAT_IQ1_M {
        d = widen(bits(49u, 4u, 4u) | (bits(51u, 4u, 4u) << 4u) | (bits(53u, 4u, 4u) << 8u) | (bits(55u, 4u, 4u) << 12u));
    }
    let level = LEVELS[extractBits(u32(x(codes.x)), i % GROUP_LEN * 16u / GROUP_LEN, 16u / GROUP_LEN)];
    let sign = 1.0 - 2.0 * f32(extractBits(codes.z, i % 8u, 1u));
    return d * UNIT * f32(2u * codes.y + 1u) * select(sign * level, level + sign * SHIFT, SHIFT > 0.0);
}

fn weight(i: u32) -> f32 {
    if FORMAT_F32 { return side_float(block / 4u); }
    if FORMAT_F16 { return half(0u); }
    if FORMAT_BF16 { return bitcast<f32>(wide_bits(0u, 0u, 16u) << 16u); }
    if FORMAT_Q1_0 { return (2.0 * f32(bits(2u + i / 8u, i % 8u, 1u)) - 1.0) * half(0u); }
    if FORMAT_Q2_0 { return (f32(bits(2u + i / 4u, i % 4u * 2u, 2u)) - 1.0) * half(0u); }
    if FORMAT_Q4_0 { return (f32(nibble(2u, 16u, i)) - 8.0) * half(0u); }
    if FORMAT_Q4_1 { return f32(nibble(4u, 16u, i)) * half(0u) + half(2u); }
    if FORMAT_Q5_0 { return (five_bits(2u, i) - 16.0) * half(0u); }
    if FORMAT_Q5_1 { return five_bits(4u, i) * half(0u) + half(2u); }
    if FORMAT_Q8_0 { return signed_byte(2u + i) * half(0u); }
    if FORMAT_Q2_K { return half(80u) * f32(bits(i / 16u, 0u, 4u) * two_bits(16u, i)) - half(82u) * f32(bits(i / 16u, 4u, 4u)); }
    if FORMAT_Q3_K { return q3_k(i); }
    if FORMAT_Q4_K { return affine(i / 32u, nibble(16u + i / 64u * 32u, 32u, i % 64u)); }
    if FORMAT_Q5_K { return affine(i / 32u, nibble(48u + i / 64u * 32u, 32u, i % 64u) | (bits(16u + i % 32u, i / 32u, 1u) << 4u)); }
    if FORMAT_Q6_K { return q6_k(i); }
    if FORMAT_IQ4_NL { return half(0u) * uneven(nibble(2u, 16u, i)); }
    if FORMAT_IQ4_XS { return iq4_xs(i); }
    if FORMAT_TQ1_0 { return tq1_0(i); }
    if FORMAT_TQ2_0 { return (f32(two_bits(0u, i)) - 1.0) * half(64u); }
    if FORMAT_MXFP4 { return fp4(nibble(1u, 16u, i)) * bitcast<f32>((max(bits(0u, 0u, 8u), 1u) - 1u) << 23u); }
    if FORMAT_NVFP4 { return fp4(nibble(4u + i / 16u * 8u, 8u, i % 16u)) * e4m3(bits(i / 16u, 0u, 7u) % 0x7fu) * 0.5; }
    return lattice(i);
}

fn run(group: u32, lane: u32) {
    let i = group * LANES + lane;
    if i < args.weights {
        block = i / BLOCK_LEN * BLOCK_BYTES;
        set_y(i, weight(i % BLOCK_LEN));
    }
}
