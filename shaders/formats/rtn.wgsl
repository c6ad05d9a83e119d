// Round-to-nearest (RTN), as in llmcompressor, msModelSlim, bitsandbytes, MLX and comfy-kitchen.
// `Rtn` has the layout.
//
// The host turns the fields of `Rtn` into constants, such as CODE_FLOAT and SCALING_MX.

// The clamp on x / scale: no code is larger, and it is finite in f16.
const LARGEST_QUOTIENT = 57344.0;
const CODE_BYTES = WEIGHTS_PER_SCALE * BITS / 8u;

fn encode() {
    var outer = Fit(1.0, 0.0);
    if HAS_OUTER_SCALE {
        outer = Fit(row_input(0u), row_input(1u));
    }
    var x = load_sub_block();
    // Only an affine format's range need not include zero.
    let first = select(0.0, x[0], CODE_AFFINE);
    var range = Extremes(first, first);
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        x[i] = inner(x[i], outer.scale);
        range = widened(range, x[i]);
    }
    range = group_extremes(range);
    let absmax = max(abs(range.min), abs(range.max));
    let scale_at = sub_block * SUB_BLOCK_LEN / WEIGHTS_PER_SCALE * (CODE_BYTES + 8u) + CODE_BYTES;
    var fit = outer;
    var line: Affine;
    var multiplier = 0.0;
    if SCALING_MX || SCALING_DUAL_MX {
        // Under an outer scale of zero, msModelSlim stores nothing but zeros.
        let power = select(power_for(absmax), 0u, is_zero(outer.scale));
        // Where the scale underflows, MLX stores the least one, and divides by 1.
        multiplier = select(put_power(scale_at, power), 1.0, MLX && power == 0u);
    } else if SCALING_NVFP4 {
        var code = to_minifloat(mul_checked(narrowed(div(absmax, STEPS)), outer.scale), E4M3, false);
        // llmcompressor replaces a scale of zero by E4M3's epsilon, 0.125.
        code = select(code, 0x20u, code == 0u);
        put(scale_at, 0u, code);
        fit.scale = div(from_minifloat(code, E4M3), outer.scale);
    } else if SCALING_E4M3 {
        let code = to_minifloat(narrowed(div(absmax, STEPS)), E4M3, false);
        put(scale_at, 0u, code);
        fit.scale = from_minifloat(code, E4M3);
    } else if CODE_AFFINE {
        line = fit_affine(range);
        put_scale(scale_at, narrowed(line.scale));
        put_scale(scale_at + 4u, narrowed(line.offset));
    } else if CODE_LEVEL {
        put_scale(scale_at, absmax);
        multiplier = ratio(1.0, absmax);
    } else {
        if SCALING_GROUP {
            fit = fit_range(range);
        }
        put_scale(scale_at, fit.scale);
    }
    if SCALING_DUAL_MX || SCALING_NVFP4 {
        put(scale_at + 4u, 0u, bitcast<u32>(outer.scale));
    } else if HAS_ZERO_POINT {
        put(scale_at + 4u, 0u, to_code(sub(fit.zero_point, ORIGIN)) & 0xffu);
    }

    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        var y = x[i];
        if SCALING_MX || SCALING_DUAL_MX || CODE_LEVEL {
            y = with_sign_of(y, mul(y, multiplier));
        } else if SCALING_NVFP4 {
            y = div(y, fit.scale);
        } else if SCALING_E4M3 {
            y = ratio(y, fit.scale);
        } else if CODE_AFFINE {
            // MLX takes the codes from the scale and the offset before they are rounded.
            y = div(sub(y, line.offset), line.scale);
        } else {
            y = divide(y, fit.scale);
        }
        if HAS_ZERO_POINT {
            y = narrowed(add(y, fit.zero_point));
        }
        x[i] = f32(code_for(y));
    }
    put_sub_block(&x);
}

struct Fit {
    scale: f32,
    zero_point: f32,
}

// The scale and zero point for a range that includes 0: compressed-tensors' `calculate_qparams`.
fn fit_range(range: Extremes) -> Fit {
    let span = select(max(abs(range.min), abs(range.max)), narrowed(sub(range.max, range.min)), HAS_ZERO_POINT);
    var scale = narrowed(div(span, STEPS));
    if HAS_ZERO_POINT && is_zero(scale) {
        // Where the scale is 0, llmcompressor's zero point is +∞, clamped, or NaN, cast to 0.
        return Fit(FALLBACK_SCALE, select(HIGH, 0.0, is_zero(range.min)));
    }
    if is_zero(scale) || (!LLMCOMPRESSOR && scale < FALLBACK_SCALE) {
        scale = FALLBACK_SCALE;
    }
    if !HAS_ZERO_POINT {
        return Fit(scale, 0.0);
    }
    return Fit(scale, nearest_level(narrowed(sub(LOW, narrowed(div(range.min, scale)))), LOW, HIGH));
}

struct Affine {
    scale: f32,
    offset: f32,
}

// The scale and offset of `mx.quantize`. Code 0 is the end of the range that is further from zero,
// and the scale is then stretched until zero is a level too.
fn fit_affine(range: Extremes) -> Affine {
    let step = max(div(sub(range.max, range.min), STEPS), FALLBACK_SCALE);
    let starts_low = abs(range.min) > abs(range.max);
    let edge = choose(starts_low, range.min, range.max);
    let scale = choose(starts_low, step, neg(step));
    let steps_from_zero = round(div(edge, scale));
    if is_zero(steps_from_zero) {
        return Affine(scale, 0.0);
    }
    return Affine(div(edge, steps_from_zero), edge);
}

// The weight divided by its outer scale, in a format with two levels of MX scales.
fn inner(x: f32, outer_scale: f32) -> f32 {
    if SCALING_DUAL_MX {
        return divide(x, select(outer_scale, 1.0, is_zero(outer_scale)));
    }
    return x;
}

// The nearest number of the model's precision.
fn narrowed(x: f32) -> f32 {
    if PRECISION_F16 {
        return bitcast<f32>(widen_half(checked_half(x)));
    }
    return bitcast<f32>(select(bitcast<u32>(x), to_bfloat(bitcast<u32>(x)) << 16u, PRECISION_BF16));
}

// The sign of a zero is stored, and a GPU's arithmetic may lose it.
fn with_sign_of(model: f32, x: f32) -> f32 {
    return bitcast<f32>(magnitude_bits(x) | (bitcast<u32>(model) & SIGN));
}

fn divide(x: f32, scale: f32) -> f32 {
    return narrowed(with_sign_of(x, min(abs(div(x, scale)), LARGEST_QUOTIENT)));
}

fn put_scale(byte: u32, scale: f32) {
    if PRECISION_F16 && !MSMODELSLIM {
        put_half(byte, scale);
    } else {
        put(byte, 0u, bitcast<u32>(scale) >> select(0u, 16u, PRECISION_BF16 && !MSMODELSLIM));
    }
}

// The shared E8M0 exponent of an MX group. For llmcompressor, see `generate_mx_scales`.
fn power_for(absmax: f32) -> u32 {
    if ROUNDS_POWER_UP {
        return power_above(narrowed(div(absmax, STEPS)));
    }
    let greatest = u32(exponent(HIGH));
    let round_up = select(1u << 21u, 1u << 19u, BITS == 6u);
    var power = (magnitude_bits(absmax) + round_up) >> 23u;
    if MSMODELSLIM && BITS == 4u {
        power = logarithm(narrowed(add(narrowed(div(absmax, 0.875)), 9.6e-7)), EPSILON);
    } else if MSMODELSLIM {
        power = logarithm(absmax, EPSILON);
    } else if PRECISION_F16 {
        // For an absmax that is subnormal in f16, llmcompressor uses a scale of 1.
        let half = (checked_half(absmax) + (round_up >> 13u)) >> 10u;
        power = select(half + 112u, 127u + greatest, half == 0u);
    }
    return max(power, greatest) - greatest;
}

// ⌈log₂ x⌉ + 127, and 0 for zero.
fn power_above(x: f32) -> u32 {
    return (magnitude_bits(x) + MANTISSA) >> 23u;
}

// Returns 1 / scale.
fn put_power(byte: u32, power: u32) -> f32 {
    put(byte, 0u, power);
    return bitcast<f32>((254u - power) << 23u);
}

// An integer's code counts from the lowest level.
fn code_for(y: f32) -> u32 {
    var code: u32;
    if CODE_LEVEL {
        var codes = LADDER_CODES;
        var boundaries = LADDER_BOUNDARIES;
        code = codes[0];
        for (var rung = 0u; rung < 15u; rung++) {
            code = select(code, codes[rung + 1u], y > boundaries[rung]);
        }
    } else if CODE_FLOAT {
        // llmcompressor's FP4 takes its sign from a comparison, so −0 becomes +0.
        code = select(to_minifloat(y, FLOAT, MSMODELSLIM), 0u, BITS == 4u && is_zero(y));
    } else {
        code = to_code(sub(nearest_level(y, LOW, HIGH), LOW));
    }
    return code;
}

fn put_scales(j: u32, scale: u32, shift: u32) {
    let byte = j * (CODE_BYTES + 8u) + CODE_BYTES;
    put(byte, 0u, scale);
    if HAS_ZERO_POINT {
        put(byte + 4u, 0u, stored_integer(shift));
    } else if CODE_AFFINE {
        put(byte + 4u, 0u, shift);
    }
}

fn put_codes(i: u32, codes: vec4<u32>) {
    var stored = codes;
    if CODE_LEVEL {
        stored = codes.yxwz;
    } else if !CODE_FLOAT && !CODE_LLOYD_MAX {
        stored = vec4(stored_integer(codes.x), stored_integer(codes.y), stored_integer(codes.z), stored_integer(codes.w));
    }
    let bit = i % WEIGHTS_PER_SCALE * BITS;
    let byte = i / WEIGHTS_PER_SCALE * (CODE_BYTES + 8u) + bit / 8u;
    if 32u % BITS == 0u {
        put(byte, bit % 8u, joined(stored, BITS));
    } else {
        put_across(byte, bit % 8u, joined(stored, BITS));
    }
}

// `code` counts from the lowest level.
fn stored_integer(code: u32) -> u32 {
    return (code + to_code(sub(LOW, ORIGIN))) & 0xffu;
}
