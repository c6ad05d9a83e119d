// The super-block of Q2_K, Q4_K and Q5_K: x ≈ d · scale · q − dmin · min. Each sub-block gets an
// affine fit, and then the scales and minimums are quantized.

struct AffineFormat {
    top: f32,
    // The highest code of a sub-block's scale or minimum.
    scale_top: f32,
    // With an imatrix, ggml's `sigma2` is this times the super-block's mean square.
    variance_factor: f32,
    // Without one, w = |x| + this times the sub-block's root mean square.
    rms_factor: f32,
    plain_sweep: Sweep,
}

// Rows of `board`. Codes later overwrite the scales and minimums, and `d` and `dmin` the flags.
const SCALE_SHELF = 0u;
const MIN_SHELF = 1u;
const COST_SHELF = 2u;
const FLAG_SHELF = 3u;

fn encode_affine_block(format: AffineFormat) {
    var x = load_sub_block();
    let variance = block_variance(&x, format.variance_factor);
    var w: SubBlock;
    let has_importance = load_importance(&w);
    let weighted = is_weighted(has_importance);
    if has_importance {
        raise_importance(&w, &x, variance);
    } else {
        w = by_magnitude(&x, format.rms_factor);
    }
    var sweep = format.plain_sweep;
    if weighted {
        sweep = WEIGHTED_SWEEP;
    }
    let fit = fit_affine(&x, &w, format.top, sweep);

    post(SCALE_SHELF, sub_block, fit.scale);
    post(MIN_SHELF, sub_block, neg(fit.offset));
    post(COST_SHELF, sub_block, sum(&w));
    post(FLAG_SHELF, sub_block, f32(weighted));
    workgroupBarrier();
    // This search is serial. The first invocations do it for all blocks, so other waves skip it.
    if lane < 2u * WORKGROUP_BLOCKS {
        work_for(lane / 2u);
        quantize_shelf(lane % 2u, format.scale_top);
        work_for(lane / SUB_BLOCKS);
    }
    workgroupBarrier();

    let scale_code = board[place(SCALE_SHELF, sub_block)];
    let min_code = board[place(MIN_SHELF, sub_block)];
    put_scales(sub_block, to_code(scale_code), to_code(min_code));
    let scale = mul(board[place(FLAG_SHELF, SCALE_SHELF)], scale_code);
    let minimum = mul(board[place(FLAG_SHELF, MIN_SHELF)], min_code);
    // Where the stored scale is zero, the codes from the search are kept, as in ggml.
    if is_zero(scale) {
        for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
            x[i] = affine_code(fit, x[i], format.top);
        }
    } else {
        for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
            x[i] = nearest_level_wrapping(div(add(x[i], minimum), scale), 0.0, format.top);
        }
    }
    put_sub_block(&x);
}

// Quantizes the scales or the minimums of a block, and stores their factor: `d` or `dmin`.
fn quantize_shelf(shelf: u32, top: f32) {
    var values = posted(shelf);
    var fit: PositiveFit;
    if WEIGHTED && board[place(FLAG_SHELF, shelf)] > 0.0 {
        var costs = posted(COST_SHELF);
        fit = fit_positive(&values, &costs, top);
    } else {
        fit = round_positive(&values, top);
    }
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        post(shelf, j, fit.q[j]);
    }
    post(FLAG_SHELF, shelf, put_half(FACTORS_AT + 2u * shelf, fit.scale));
}
