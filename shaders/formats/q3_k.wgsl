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

// Rows of `board`. Codes later overwrite the scales, and `d` the first flag.
const SCALE_SHELF = 0u;
const COST_SHELF = 1u;
const FLAG_SHELF = 2u;

fn encode() {
    var x = load_sub_block();
    let variance = block_variance(&x, 2.0);
    var w: SubBlock;
    let has_importance = load_importance(&w);
    let weighted = is_weighted(has_importance);
    if has_importance {
        raise_importance(&w, &x, variance);
    } else {
        w = squares(&x);
    }
    var fit: Fit;
    if weighted {
        fit = search(&x, &w, HALF);
    } else {
        fit = round_and_descend(&x, &w);
    }

    post(SCALE_SHELF, sub_block, fit.scale);
    post(COST_SHELF, sub_block, sum(&w));
    post(FLAG_SHELF, sub_block, f32(weighted));
    workgroupBarrier();
    // This search is serial. The first invocations do it for all blocks, so other waves skip it.
    if lane < WORKGROUP_BLOCKS {
        work_for(lane);
        quantize_scales();
        work_for(lane / SUB_BLOCKS);
    }
    workgroupBarrier();

    let scale_code = board[place(SCALE_SHELF, sub_block)];
    put_scales(sub_block, to_code(scale_code), 0u);
    var codes = fit.codes;
    recode_symmetric(&x, mul(board[place(FLAG_SHELF, 0u)], sub(scale_code, SCALE_HALF)), HALF, &codes);
    put_sub_block(&codes);
}

fn quantize_scales() {
    var scales = posted(SCALE_SHELF);
    var fit: Fit;
    if WEIGHTED && board[place(FLAG_SHELF, 0u)] > 0.0 {
        var costs = posted(COST_SHELF);
        fit = search(&scales, &costs, SCALE_HALF);
    } else {
        let multiplier = ratio(-SCALE_HALF, absmax(&scales));
        let rounded = SymmetricFit(ratio(1.0, multiplier), multiplier);
        fit = Fit(rounded.scale, symmetric_codes(rounded, &scales, SCALE_HALF));
    }
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        post(SCALE_SHELF, j, fit.codes[j]);
    }
    post(FLAG_SHELF, 0u, put_half(FACTORS_AT, fit.scale));
}

fn put_scales(j: u32, code: u32, no_shift: u32) {
    put(SCALES + j % 8u, j / 8u * 4u, code & 15u);
    put(SCALES + 8u + j % 4u, j / 4u * 2u, code >> 4u);
}

fn put_codes(i: u32, codes: vec4<u32>) {
    let bytes = joined(codes, 8u);
    put(QS + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, bytes & 0x03030303u);
    put(HMASK + i % 32u, i / 32u, (bytes >> 2u) & 0x01010101u);
}

fn search(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>, half: f32) -> Fit {
    let fit = fit_symmetric(x, w, half);
    return Fit(fit.scale, symmetric_codes(fit, x, half));
}

fn round_and_descend(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>) -> Fit {
    let largest = absmax(x);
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
