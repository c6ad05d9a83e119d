// IQ4's non-linear levels, ggml's `kvalues_iq4nl`. The host packs them into IQ4_LEVELS as bytes.

fn uneven_level(code: u32) -> f32 {
    return f32(extractBits(bitcast<i32>(IQ4_LEVELS[code / 4u]), code % 4u * 8u, 8u));
}

// Twice the midpoint of two levels is an integer, so ⌊2x⌋ decides which is nearest. These bounds
// lie beyond the outermost midpoints.
const LEAST_TWICE = -240.0;
const GREATEST_TWICE = 207.0;
const TWICE_COUNT = u32(GREATEST_TWICE - LEAST_TWICE) + 1u;

// wgpu counts this against the memory limit of any kernel that names it, even in dead code.
var<workgroup> nearest_levels: array<f32, select(1u, TWICE_COUNT, FORMAT_IQ4_NL || FORMAT_IQ4_XS)>;

// Has to come before `nearest_uneven_level`. It has a barrier.
fn tabulate_uneven_levels() {
    for (var i = lane; i < TWICE_COUNT; i += WORKGROUP_SIZE) {
        nearest_levels[i] = uneven_level(nearest_code(mul(add(f32(i), LEAST_TWICE), 0.5)));
    }
    workgroupBarrier();
}

fn nearest_uneven_level(x: f32) -> f32 {
    return nearest_levels[i32(floor(clamp(add(x, x), LEAST_TWICE, GREATEST_TWICE))) - i32(LEAST_TWICE)];
}

// ggml's `best_index_int8`: ties go up. Unrolled, or it would use up lavapipe's loop iterations.
fn nearest_code(x: f32) -> u32 {
    let twice = add(x, x);
    return climb(climb(climb(climb(0u, 8u, twice), 4u, twice), 2u, twice), 1u, twice);
}

fn climb(code: u32, step: u32, twice: f32) -> u32 {
    return code + select(0u, step, twice >= add(uneven_level(code + step - 1u), uneven_level(code + step)));
}
