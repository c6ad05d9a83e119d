// The formats of four bits whose scale is one byte: MXFP4, NVFP4 and ComfyUI's W4A8. Such a scale
// has so few values that those near the usual one can all be tried.
//
// The host defines FIRST_STEP and LAST_STEP, and passes each column's error weight in place of the
// imatrix.

// How often W4A8 rounds a group and refits its scale by least squares.
const REFITS = 2u;

// The codes of the least and the greatest positive scale.
const LEAST_CODE = 1i;
const GREATEST_CODE = select(126i, 254i, SCALING_MX);

// A weight's code, and what that decodes to.
struct Rounded {
    code: u32,
    value: f32,
}

// The values that a group can have under one scale. E2M1 needs no `levels`.
struct ScaledLevels {
    scale: f32,
    multiplier: f32,
    levels: array<f32, 16>,
}

// Gives the group the scale with the least weighted error, among the usual one moved by each step.
fn encode_scale_search() {
    var outer = 1.0;
    if HAS_OUTER_SCALE {
        outer = row_input(0u);
    }
    var x = load_sub_block();
    var w: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i += 4u) {
        var costs = vec4(1.0);
        if WEIGHTED {
            costs = importance_quad(i);
        }
        set_quad(&w, i, costs);
    }
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        if SCALING_NVFP4 {
            x[i] = mul_checked(x[i], outer);
        } else if CODE_LLOYD_MAX {
            x[i] = div(x[i], outer);
        }
    }

    let usual = i32(usual_code(&x));
    var best = u32(max(usual, LEAST_CODE));
    var least_error = 0.0;
    for (var step = FIRST_STEP; step <= LAST_STEP && FIRST_STEP != LAST_STEP; step++) {
        let code = u32(clamp(usual + step, LEAST_CODE, GREATEST_CODE));
        var grid = scaled_levels(code);
        var error = 0.0;
        for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
            let residual = sub(x[i], rounded(&grid, x[i]).value);
            error = add(error, mul_checked(mul_checked(w[i], residual), residual));
        }
        if step == FIRST_STEP || error < least_error {
            best = code;
            least_error = error;
        }
    }

    var grid = scaled_levels(best);
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        x[i] = f32(rounded(&grid, x[i]).code);
    }
    put_sub_block(&x);
    let scale_at = sub_block * (CODE_BYTES + 8u) + CODE_BYTES;
    put(scale_at, 0u, best);
    if HAS_OUTER_SCALE {
        put(scale_at + 4u, 0u, bitcast<u32>(outer));
    }
}

fn usual_code(x: ptr<function, SubBlock>) -> u32 {
    var scale = abs(absmax(x));
    if SCALING_MX {
        return power_above(div(scale, STEPS));
    }
    if !CODE_LLOYD_MAX {
        return to_minifloat(div(scale, STEPS), E4M3, false);
    }
    // scale = Σ x · l / Σ l², for the nearest levels l.
    var unit = ScaledLevels(1.0, 1.0, LLOYD_MAX_LEVELS);
    for (var refit = 0u; refit < REFITS; refit++) {
        let multiplier = ratio(1.0, scale);
        var sum_xl = 0.0;
        var sum_ll = 0.0;
        for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
            let level = rounded(&unit, mul_checked(x[i], multiplier)).value;
            sum_xl = add(sum_xl, mul_checked(x[i], level));
            sum_ll = add(sum_ll, mul(level, level));
        }
        scale = div(sum_xl, sum_ll);
    }
    return to_minifloat(abs(scale), E4M3, false);
}

fn scaled_levels(code: u32) -> ScaledLevels {
    var grid: ScaledLevels;
    if SCALING_MX {
        grid.scale = bitcast<f32>(code << 23u);
        // A group of zeros has the scale 2⁻¹²⁶, which is outside the range of `ratio`.
        grid.multiplier = bitcast<f32>((254u - code) << 23u);
    } else {
        grid.scale = from_minifloat(code, E4M3);
        grid.multiplier = ratio(1.0, grid.scale);
    }
    var levels = LLOYD_MAX_LEVELS;
    for (var k = 0u; CODE_LLOYD_MAX && k < 16u; k++) {
        grid.levels[k] = scaled_level(grid.scale, levels[k], -127.0, 127.0);
    }
    return grid;
}

fn rounded(grid: ptr<function, ScaledLevels>, x: f32) -> Rounded {
    if !CODE_LLOYD_MAX {
        let size = to_minifloat(mul(abs(x), grid.multiplier), FLOAT, false);
        let value = mul(from_minifloat(size, FLOAT), grid.scale);
        return Rounded(select(size, size | 8u, x < 0.0), select(value, neg(value), x < 0.0));
    }
    var found = Rounded(0u, grid.levels[0]);
    for (var k = 1u; k < 16u; k++) {
        let is_above = x > mul(add(grid.levels[k - 1u], grid.levels[k]), 0.5);
        found = Rounded(select(found.code, k, is_above), select(found.value, grid.levels[k], is_above));
    }
    return found;
}
