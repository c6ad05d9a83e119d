// The arithmetic that all kernels share.

// What one invocation holds. The host adds `Scales`, an array with one value for each sub-block.
alias SubBlock = array<f32, SUB_BLOCK_LEN>;

// ggml's `GROUP_MAX_EPS`: a group with a smaller absmax is stored as zeros.
const NEGLIGIBLE = 1e-15;

// The signed absmax: the first value with the largest magnitude.
fn absmax(x: ptr<function, SubBlock>) -> f32 {
    var found = 0.0;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        found = choose(abs(x[i]) > abs(found), x[i], found);
    }
    return found;
}

struct Extremes {
    min: f32,
    max: f32,
}

// Of zeros with different signs the first wins, which `min` and `max` would not promise.
fn widened(range: Extremes, x: f32) -> Extremes {
    return Extremes(choose(x < range.min, x, range.min), choose(x > range.max, x, range.max));
}

fn extremes(x: ptr<function, SubBlock>) -> Extremes {
    var found = Extremes(x[0], x[0]);
    for (var i = 1u; i < SUB_BLOCK_LEN; i++) {
        found = widened(found, x[i]);
    }
    return found;
}

fn sum(x: ptr<function, SubBlock>) -> f32 {
    var total = 0.0;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        total = add(total, x[i]);
    }
    return total;
}

fn squares(x: ptr<function, SubBlock>) -> SubBlock {
    var found: SubBlock;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        found[i] = mul(x[i], x[i]);
    }
    return found;
}

// Four fields side by side, each `stride` bits above the one before it.
fn joined(fields: vec4<u32>, stride: u32) -> u32 {
    return fields.x | (fields.y << stride) | (fields.z << (2u * stride)) | (fields.w << (3u * stride));
}

// The nearest integer from `low` to `high`, ties to even.
fn nearest_level(x: f32, low: f32, high: f32) -> f32 {
    return clamp(round(x), low, high);
}

// `nearest_level` of `multiplier` · `x`.
fn scaled_level(multiplier: f32, x: f32, low: f32, high: f32) -> f32 {
    return clamp(round_product(multiplier, x), low, high);
}

// `nearest_level` for an unbounded quotient. Like ggml's `nearest_int`, it wraps past 2²².
fn nearest_level_wrapping(x: f32, low: f32, high: f32) -> f32 {
    let mantissa = bitcast<u32>(add(x, 12582912.0)) & MANTISSA;
    return clamp(f32(i32(mantissa) - 0x400000), low, high);
}

// The nearest integer, ties away from zero.
fn round_away(x: f32) -> f32 {
    let whole = trunc(x);
    return add(whole, trunc(mul(2.0, sub(x, whole))));
}

// The integer part, in two's complement.
fn to_code(x: f32) -> u32 {
    return bitcast<u32>(i32(x));
}

// The bits of the nearest f16, ties to even. Overflow and NaN give infinity.
fn to_half(x: f32) -> u32 {
    let magnitude = magnitude_bits(x);
    let subnormal = exponent(x) < -14;
    let wide = select(magnitude - (112u << 23u), (magnitude & MANTISSA) | IMPLICIT_ONE, subnormal);
    let dropped = select(13u, u32(min(-1 - exponent(x), 25)), subnormal);
    let rounded = (wide + (1u << (dropped - 1u)) - 1u + ((wide >> dropped) & 1u)) >> dropped;
    return ((bitcast<u32>(x) & SIGN) >> 16u) | min(rounded, 0x7c00u);
}

fn to_bfloat(bits: u32) -> u32 {
    return (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
}

// The f32 bits of the f16 in the low half of a word.
fn widen_half(half: u32) -> u32 {
    let magnitude = half & 0x7fffu;
    var bits = (magnitude << 13u) + (112u << 23u);
    bits = select(bits, bitcast<u32>(mul(f32(magnitude), 0x1p-24f)), magnitude < 0x400u);
    bits = select(bits, bits | 0x7f800000u, magnitude >= 0x7c00u);
    return bits | ((half << 16u) & SIGN);
}

// ⌊log₂ x⌋ + 127, where log₂ x is first rounded to the given precision, as in the reference. So an
// x just below a power of two counts as that power, over a gap that grows with epsilon.
fn logarithm(x: f32, epsilon: f32) -> u32 {
    let size = bitcast<f32>(bitcast<u32>(f32(max(exponent(x), -exponent(x) - 1))) & 0x7f800000u);
    let t = mul(size, mul(mul(0.6931472, epsilon), 0.5));
    // 1 − exp(−t), to the third order.
    let gap = mul(t, sub(1.0, mul(t, sub(0.5, mul(t, 0.16666667)))));
    return (magnitude_bits(x) + to_code(mul(gap, 16777216.0))) >> 23u;
}

// Element `k` of the sequence 0, −reach … −1, 1 … reach.
fn centre_first(k: i32, reach: i32) -> f32 {
    return f32(select(k - reach - i32(k <= reach), 0, k == 0));
}
