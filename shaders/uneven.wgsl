// The sixteen uneven levels of IQ4. The host defines IQ4_LEVELS, which holds them as signed bytes.

fn uneven_level(code: u32) -> f32 {
    return f32(extractBits(bitcast<i32>(IQ4_LEVELS[code / 4u]), code % 4u * 8u, 8u));
}

// The code of the level nearest to `x`. Ties go up. As a loop, this would use up lavapipe's limit.
fn nearest_code(x: f32) -> u32 {
    let twice = add(x, x);
    return climb(climb(climb(climb(0u, 8u, twice), 4u, twice), 2u, twice), 1u, twice);
}

fn climb(code: u32, step: u32, twice: f32) -> u32 {
    return code + select(0u, step, twice >= add(uneven_level(code + step - 1u), uneven_level(code + step)));
}
