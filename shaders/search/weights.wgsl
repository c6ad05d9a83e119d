// The weights `w` in the error Σw·(x − x̂)², as ggml chooses them.

// With an imatrix: w = importance · √(variance + x²). `variance` is ggml's `sigma2`.
fn raise_importance(w: ptr<function, SubBlock>, x: ptr<function, SubBlock>, variance: f32) {
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = mul(root(add(variance, mul(x[i], x[i]))), w[i]);
    }
}

// |x|, plus `rms_factor` times the root mean square of the sub-block.
fn by_magnitude(x: ptr<function, SubBlock>, rms_factor: f32) -> SubBlock {
    var w = squares(x);
    let least = mul(root(div(sum(&w), f32(SUB_BLOCK_LEN))), rms_factor);
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = add(least, abs(x[i]));
    }
    return w;
}

// The block's mean square, times `factor`. Only an imatrix needs it. It has barriers.
fn block_variance(x: ptr<function, SubBlock>, factor: f32) -> f32 {
    if !WEIGHTED {
        return 0.0;
    }
    var terms = squares(x);
    return div(mul(sum_in_turn(&terms), factor), f32(BLOCK_LEN));
}
