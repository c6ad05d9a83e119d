// The two levels of Q2_K, Q4_K and Q5_K: an affine fit for each sub-block, whose scales and
// minimums are then quantized in their turn.

struct AffineFormat {
    top: f32,
    // The highest code of a sub-block's scale or minimum.
    scale_top: f32,
    // Where the two f16 factors of those codes go.
    factors_at: u32,
    // The share of the block's mean square in the weights with an imatrix.
    variance_factor: f32,
    // The share of the sub-block's root mean square in the weights without one.
    rms_factor: f32,
    plain_sweep: Sweep,
}

// A fitted block. The factors are as a decoder will read them.
struct AffineBlock {
    scales: PositiveFit,
    mins: PositiveFit,
    fits: array<AffineFit, SUB_BLOCKS>,
    top: f32,
}

// Fits the block and stores its two factors.
fn fit_affine_block(format: AffineFormat) -> AffineBlock {
    let weighted = is_weighted();
    var variance = 0.0;
    var sweep = format.plain_sweep;
    if weighted {
        variance = block_variance(format.variance_factor);
        sweep = WEIGHTED_SWEEP;
    }

    var block: AffineBlock;
    var scales: Scales;
    var mins: Scales;
    var costs: Scales;
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        var x = load_sub_block(j);
        var w: SubBlock;
        if has_importance(j) {
            w = by_importance(&x, j, variance);
        } else {
            let rms = root(div(sum_of_squares(j * SUB_BLOCK_LEN, SUB_BLOCK_LEN), f32(SUB_BLOCK_LEN)));
            w = by_magnitude(&x, mul(rms, format.rms_factor));
        }
        block.fits[j] = fit_affine(&x, &w, format.top, sweep);
        scales[j] = block.fits[j].scale;
        mins[j] = neg(block.fits[j].offset);
        costs[j] = sum(&w);
    }

    if weighted {
        block.scales = fit_positive(&scales, &costs, format.scale_top);
        block.mins = fit_positive(&mins, &costs, format.scale_top);
    } else {
        block.scales = round_positive(&scales, format.scale_top);
        block.mins = round_positive(&mins, format.scale_top);
    }
    block.scales.scale = put_half(format.factors_at, block.scales.scale);
    block.mins.scale = put_half(format.factors_at + 2u, block.mins.scale);
    block.top = format.top;
    return block;
}

// Rounds a value of sub-block `j` against the scale and minimum that were stored. Where that scale
// is zero, every code decodes alike and the search's own stays.
fn affine_block_code(block: ptr<function, AffineBlock>, j: u32, x: f32) -> u32 {
    let scale = mul(block.scales.scale, block.scales.q[j]);
    if is_zero(scale) {
        return to_code(affine_code(block.fits[j], x, block.top));
    }
    let shifted = add(x, mul(block.mins.scale, block.mins.q[j]));
    return to_code(nearest_level_wrapping(div(shifted, scale), 0.0, block.top));
}
