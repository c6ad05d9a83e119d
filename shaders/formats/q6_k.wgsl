// Q6_K: `ql: [u8; 128]`, `qh: [u8; 64]`, `scales: [i8; 16]`, `d: f16`.

const QL = 0u;
const QH = 128u;
const SCALES = 192u;

const HALF = 32.0;

fn encode() {
    var fits: array<SymmetricFit, 16>;
    var scales: Scales;
    for (var j = 0u; j < 16u; j++) {
        var x = load_sub_block(j);
        var w: SubBlock;
        if has_importance(j) {
            w = by_importance_alone(j);
        } else {
            w = by_square(&x);
        }
        fits[j] = fit_symmetric(&x, &w, HALF);
        scales[j] = fits[j].scale;
    }

    let largest = peak(&scales);
    if abs(largest) < NEGLIGIBLE {
        return;
    }
    let multiplier = div(-128.0, largest);
    let factor = put_half(FACTORS_AT, div(1.0, multiplier));
    for (var j = 0u; j < 16u; j++) {
        let scale_code = nearest_level(mul(multiplier, scales[j]), -128.0, 127.0);
        put_scales(j, to_code(add(scale_code, 128.0)), 0u);
        for (var i = 16u * j; i < 16u * (j + 1u); i++) {
            let x = load(i);
            let code = recode_symmetric(x, mul(factor, scale_code), HALF, symmetric_code(fits[j], x, HALF));
            put_code(i, code);
        }
    }
}

// `code` counts from −128.
fn put_scales(j: u32, code: u32, no_shift: u32) {
    put(SCALES + j, 0u, code ^ 0x80u);
}

fn put_code(i: u32, code: u32) {
    put(QL + i / 128u * 64u + i % 64u, i / 64u % 2u * 4u, code & 15u);
    put(QH + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, code >> 4u);
}
