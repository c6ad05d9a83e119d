// Q4_K: `d: f16`, `dmin: f16`, `scales: [u8; 12]`, `qs: [u8; 128]`.
// Q5_K has its fifth bits, `qh: [u8; 32]`, before `qs`.

const SCALES = 4u;
const QH = 16u;
const QS = select(QH, QH + 32u, FORMAT_Q5_K);

fn encode() {
    var format: AffineFormat;
    format.top = 15.0;
    format.scale_top = 63.0;
    format.variance_factor = 2.0;
    format.rms_factor = 1.0;
    format.plain_sweep = Sweep(-1.0, 0.1, 21u, false);
    if FORMAT_Q5_K {
        format.top = 31.0;
        format.plain_sweep = Sweep(-0.5, 0.1, 16u, false);
    }
    encode_affine_block(format);
}

fn put_codes(i: u32, codes: vec4<u32>) {
    let bytes = joined(codes, 8u);
    put(QS + i / 64u * 32u + i % 32u, i / 32u % 2u * 4u, bytes & 0x0f0f0f0fu);
    if FORMAT_Q5_K {
        put(QH + i % 32u, i / 32u, (bytes >> 4u) & 0x01010101u);
    }
}

// Packs a six-bit scale and minimum where ggml's `get_scale_min_k4` reads them.
fn put_scales(j: u32, scale: u32, minimum: u32) {
    if j < 4u {
        put(SCALES + j, 0u, scale);
        put(SCALES + j + 4u, 0u, minimum);
    } else {
        put(SCALES + j + 4u, 0u, (scale & 15u) | ((minimum & 15u) << 4u));
        put(SCALES + j - 4u, 6u, scale >> 4u);
        put(SCALES + j, 6u, minimum >> 4u);
    }
}
