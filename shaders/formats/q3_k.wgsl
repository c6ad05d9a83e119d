// Q3_K: `hmask: [u8; 32]`, `qs: [u8; 64]`, `scales: [u8; 12]`, `d: f16`.

const HMASK = 0u;
const QS = 32u;
const SCALES = 96u;

const HALF = 4.0;
const SCALE_HALF = 32.0;

// A scale, and sixteen codes counted from the lowest level.
struct Fit {
    scale: f32,
    codes: SubBlock,
}

fn encode() {
    let weighted = is_weighted();
    var variance = 0.0;
    if weighted {
        variance = block_variance(2.0);
    }
    var scales: Scales;
    var costs: Scales;
    // Four bits for each code, to spare the registers.
    var searched: array<u32, 32>;
    for (var j = 0u; j < 16u; j++) {
        var x = load_sub_block(j);
        var w: SubBlock;
        if has_importance(j) {
            w = by_importance(&x, j, variance);
        } else {
            w = by_square(&x);
        }
        costs[j] = sum(&w);
        var fit: Fit;
        if weighted {
            fit = search(&x, &w, HALF);
        } else {
            fit = round_and_descend(&x, &w);
        }
        scales[j] = fit.scale;
        for (var i = 0u; i < 16u; i++) {
            searched[2u * j + i / 8u] |= to_code(fit.codes[i]) << (i % 8u * 4u);
        }
    }

    var scale_fit: Fit;
    if weighted {
        scale_fit = search(&scales, &costs, SCALE_HALF);
    } else {
        scale_fit = round_scales(&scales);
    }
    let factor = put_half(FACTORS_AT, scale_fit.scale);
    for (var j = 0u; j < 16u; j++) {
        put_scales(j, to_code(scale_fit.codes[j]), 0u);
        let scale = mul(factor, sub(scale_fit.codes[j], SCALE_HALF));
        for (var i = 16u * j; i < 16u * (j + 1u); i++) {
            let searched_code = f32(extractBits(searched[i / 8u], i % 8u * 4u, 4u));
            put_code(i, recode_symmetric(load(i), scale, HALF, searched_code));
        }
    }
}

fn put_scales(j: u32, code: u32, no_shift: u32) {
    put(SCALES + j % 8u, j / 8u * 4u, code & 15u);
    put(SCALES + 8u + j % 4u, j / 4u * 2u, code >> 4u);
}

fn put_code(i: u32, code: u32) {
    put(QS + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, code & 3u);
    put(HMASK + i % 32u, i / 32u, code >> 2u);
}

fn search(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>, half: f32) -> Fit {
    let fit = fit_symmetric(x, w, half);
    var codes: SubBlock;
    for (var i = 0u; i < 16u; i++) {
        codes[i] = symmetric_code(fit, x[i], half);
    }
    return Fit(fit.scale, codes);
}

fn round_and_descend(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>) -> Fit {
    let largest = peak(x);
    if abs(largest) < NEGLIGIBLE {
        return Fit();
    }
    let multiplier = div(-HALF, largest);
    var q: SubBlock;
    for (var i = 0u; i < 16u; i++) {
        q[i] = nearest_level(mul(multiplier, x[i]), -HALF, HALF - 1.0);
    }
    let scale = descend(x, w, &q, -HALF, HALF - 1.0);
    for (var i = 0u; i < 16u; i++) {
        q[i] = add(q[i], HALF);
    }
    return Fit(scale, q);
}

fn round_scales(scales: ptr<function, Scales>) -> Fit {
    let multiplier = ratio(-SCALE_HALF, peak(scales));
    let fit = SymmetricFit(ratio(1.0, multiplier), multiplier);
    var codes: SubBlock;
    for (var j = 0u; j < 16u; j++) {
        codes[j] = symmetric_code(fit, scales[j], SCALE_HALF);
    }
    return Fit(fit.scale, codes);
}
