// Fits x ≈ scale · q, with q from −half to half − 1.

struct SymmetricFit {
    scale: f32,
    // What the winning candidate multiplied the values by; zero for a negligible group.
    multiplier: f32,
}

// The codes that the search gave to `x`, counted from the lowest level.
fn symmetric_codes(fit: SymmetricFit, x: ptr<function, SubBlock>, half: f32) -> SubBlock {
    var codes: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        let q = scaled_level(fit.multiplier, x[i], neg(half), sub(half, 1.0));
        codes[i] = select(add(q, half), 0.0, is_zero(fit.multiplier));
    }
    return codes;
}

// ggml's `make_qx_quants`: maps the signed absmax to −half ± 0.9 in 19 steps, and keeps the best.
fn fit_symmetric(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>, half: f32) -> SymmetricFit {
    var fit = SymmetricFit(0.0, 0.0);
    let largest = absmax(x);
    if abs(largest) < NEGLIGIBLE {
        return fit;
    }
    let low = neg(half);
    let high = sub(half, 1.0);
    var wx: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        wx[i] = mul(w[i], x[i]);
    }

    // error = Σw·x² − best, where best = (Σw·x·q)² / Σw·q².
    var best = 0.0;
    for (var k = 0; k < 19; k++) {
        let multiplier = div(neg(add(half, mul(0.1, centre_first(k, 9)))), largest);
        var sum_xq = 0.0;
        var sum_qq = 0.0;
        for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
            let q = scaled_level(multiplier, x[i], low, high);
            sum_xq = add(sum_xq, mul(wx[i], q));
            sum_qq = add(sum_qq, mul(mul(w[i], q), q));
        }
        if k == 0 || (sum_qq > 0.0 && mul_checked(sum_xq, sum_xq) > mul_checked(best, sum_qq)) {
            fit = SymmetricFit(ratio(sum_xq, sum_qq), multiplier);
            best = mul_checked(fit.scale, sum_xq);
        }
    }
    return fit;
}

// Requantizes `x` with the stored scale. If that is zero, `codes` stays as it is, as in ggml.
fn recode_symmetric(x: ptr<function, SubBlock>, stored_scale: f32, half: f32, codes: ptr<function, SubBlock>) {
    if is_zero(stored_scale) {
        return;
    }
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        codes[i] = add(nearest_level_wrapping(div(x[i], stored_scale), neg(half), sub(half, 1.0)), half);
    }
}
