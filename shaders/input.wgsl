// What a kernel reads. Loads are 16 bytes wide, and coalesced across invocations.
//
// The host defines the format of the source by a flag: SOURCE_F32, SOURCE_F16 or SOURCE_BF16.

// The f32 bits of four values of the source, from `first` on, which is a multiple of four.
fn source_bits(first: u32) -> vec4<u32> {
    if SOURCE_F32 {
        return source[first / 4u];
    }
    let eight = source[first / 8u];
    let pairs = select(eight.xy, eight.zw, (first & 4u) != 0u);
    if SOURCE_F16 {
        return vec4(widen_half(pairs.x), widen_half(pairs.x >> 16u), widen_half(pairs.y), widen_half(pairs.y >> 16u));
    }
    return vec4(pairs.x << 16u, pairs.x & 0xffff0000u, pairs.y << 16u, pairs.y & 0xffff0000u);
}

// The range of the non-zero magnitudes seen, as bits shifted left by one. `least` is stored minus
// one, so that a zero wraps round and never wins.
struct Magnitudes {
    least: u32,
    greatest: u32,
}

const NO_MAGNITUDES = Magnitudes(0xffffffffu, 0u);

fn including(seen: Magnitudes, values: vec4<f32>) -> Magnitudes {
    let high = bitcast<vec4<u32>>(values) << vec4(1u);
    let low = high - 1u;
    return Magnitudes(
        min(min(min(min(seen.least, low.x), low.y), low.z), low.w),
        max(max(max(max(seen.greatest, high.x), high.y), high.z), high.w),
    );
}

fn are_at_least(seen: Magnitudes, power: i32) -> bool {
    return seen.least >= (u32(power + 127) << 24u) - 1u;
}

// Whether all are from 2^low to just under 2^high.
fn are_within(seen: Magnitudes, low: i32, high: i32) -> bool {
    return are_at_least(seen, low) & (seen.greatest < (u32(high + 127) << 24u));
}

// Within these two ranges, no term of a search's sums is subnormal: the smallest are a value
// cubed, and an importance times two values.
fn check_values(seen: Magnitudes) {
    need(are_within(seen, -40, 16));
}

fn check_importance(seen: Magnitudes) {
    need(are_within(seen, -36, 30));
}

fn side_quad(quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(side_inputs[quad]);
}

fn side_input(index: u32) -> f32 {
    let quad = side_quad(index / 4u);
    let pair = select(quad.xy, quad.zw, (index & 2u) != 0u);
    return select(pair.x, pair.y, (index & 1u) != 0u);
}

fn checked_row_input(index: u32) -> f32 {
    let value = side_input(index);
    need(are_within(including(NO_MAGNITUDES, vec4(value)), -90, 32));
    return value;
}
