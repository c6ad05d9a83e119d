// Q2_K: `scales: [u8; 16]`, `qs: [u8; 64]`, `d: f16`, `dmin: f16`.

const SCALES = 0u;
const QS = 16u;

fn encode() {
    var format: AffineFormat;
    format.top = 3.0;
    format.scale_top = 15.0;
    format.variance_factor = 1.0;
    format.rms_factor = 0.0;
    format.plain_sweep = Sweep(-0.5, 0.1, 16u, true);
    encode_affine_block(format);
}

fn put_scales(j: u32, scale: u32, minimum: u32) {
    put(SCALES + j, 0u, scale | (minimum << 4u));
}

fn put_codes(i: u32, codes: vec4<u32>) {
    put(QS + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, joined(codes, 8u));
}
