// What an error in each value costs.

// With an imatrix: the column's importance, raised for values that stand out from `variance`.
fn by_importance(x: ptr<function, SubBlock>, j: u32, variance: f32) -> SubBlock {
    var w: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = mul(root(add(variance, mul(x[i], x[i]))), importance(j * SUB_BLOCK_LEN + i));
    }
    return w;
}

fn by_importance_alone(j: u32) -> SubBlock {
    var w: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = importance(j * SUB_BLOCK_LEN + i);
    }
    return w;
}

fn by_square(x: ptr<function, SubBlock>) -> SubBlock {
    var w: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = mul(x[i], x[i]);
    }
    return w;
}

fn by_magnitude(x: ptr<function, SubBlock>, least: f32) -> SubBlock {
    var w: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = add(least, abs(x[i]));
    }
    return w;
}

// The block's mean square, times `factor`.
fn block_variance(factor: f32) -> f32 {
    return div(mul(sum_of_squares(0u, BLOCK_LEN), factor), f32(BLOCK_LEN));
}
