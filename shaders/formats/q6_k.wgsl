// Q6_K: `ql: [u8; 128]`, `qh: [u8; 64]`, `scales: [i8; 16]`, `d: f16`.

const QL = 0u;
const QH = 128u;
const SCALES = 192u;

const HALF = 32.0;

fn encode() {
    var x = load_sub_block();
    var w: SubBlock;
    if !load_importance(&w) {
        w = squares(&x);
    }
    let fit = fit_symmetric(&x, &w, HALF);

    let largest = block_absmax(fit.scale);
    if abs(largest) < NEGLIGIBLE {
        return;
    }
    let multiplier = div(-128.0, largest);
    let factor = put_half(FACTORS_AT, div(1.0, multiplier));
    let scale_code = nearest_level(mul(multiplier, fit.scale), -128.0, 127.0);
    put_scales(sub_block, to_code(add(scale_code, 128.0)), 0u);
    var codes = symmetric_codes(fit, &x, HALF);
    recode_symmetric(&x, mul(factor, scale_code), HALF, &codes);
    put_sub_block(&codes);
}

// `code` is the signed scale plus 128.
fn put_scales(j: u32, code: u32, no_shift: u32) {
    put(SCALES + j, 0u, code ^ 0x80u);
}

fn put_codes(i: u32, codes: vec4<u32>) {
    let bytes = joined(codes, 8u);
    put(QL + i / 128u * 64u + i % 64u, i / 64u % 2u * 4u, bytes & 0x0f0f0f0fu);
    put(QH + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, (bytes >> 4u) & 0x03030303u);
}
