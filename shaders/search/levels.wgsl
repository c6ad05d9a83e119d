// Fits x ≈ scale · q over IQ4's non-linear levels, as ggml's `quantize_row_iq4_nl_impl` does.

// Maps the signed absmax to 127, then to −134 … −120, and returns the best least-squares scale.
fn fit_levels(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>) -> f32 {
    let largest = absmax(x);
    if abs(largest) < NEGLIGIBLE {
        return 0.0;
    }
    var scale = 0.0;
    var best = 0.0;
    for (var k = 0; k < 16; k++) {
        let multiplier = select(div(f32(k - 135), largest), div(1.0, div(largest, 127.0)), k == 0);
        var sum_xq = 0.0;
        var sum_qq = 0.0;
        for (var i = 0u; i < 32u; i++) {
            let q = nearest_uneven_level(mul(multiplier, x[i]));
            let wq = mul(w[i], q);
            sum_xq = add(sum_xq, mul(wq, x[i]));
            sum_qq = add(sum_qq, mul(wq, q));
        }
        if k == 0 || (sum_qq > 0.0 && mul_checked(sum_xq, sum_xq) > mul_checked(best, sum_qq)) {
            scale = ratio(sum_xq, sum_qq);
            best = mul_checked(scale, sum_xq);
        }
    }
    return scale;
}
