// Float arithmetic that gives the same bits on every GPU.
//
// WGSL lets a compiler fuse and regroup operations, approximate quotients and roots, round an f16
// either way, and flush subnormals. So encoders do their float arithmetic through this file, which
// a test enforces. Where a result may be inexact, the block is marked and the CPU redoes it.

var<private> inexact: bool;

const SIGN = 0x80000000u;
const MANTISSA = 0x007fffffu;
const IMPLICIT_ONE = 0x00800000u;

// Marks the block for the CPU unless the condition holds.
fn need(condition: bool) {
    inexact |= !condition;
}

// The compiler cannot know that `params.zero` is zero, so it has to finish rounding `x` here.
fn pin(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) | params.zero);
}

fn add(a: f32, b: f32) -> f32 {
    return pin(a + b);
}

fn sub(a: f32, b: f32) -> f32 {
    return pin(a - b);
}

// For the inner loops, where the limits of input.wgsl keep a product in range.
fn mul(a: f32, b: f32) -> f32 {
    return pin(a * b);
}

// The integer nearest to the product, ties to even. Nothing can be fused across the rounding.
fn round_product(a: f32, b: f32) -> f32 {
    return round(a * b);
}

// The bits of the sum. The caller goes on with integer operations, so it needs no `pin`.
fn sum_bits(a: f32, b: f32) -> u32 {
    return bitcast<u32>(a + b);
}

// x − a · b, where a and b have at most 12 significant bits. The product is exact, fused or not.
fn sub_short_product(x: f32, a: f32, b: f32) -> f32 {
    return pin(x - a * b);
}

// For products of sums, which can leave the range whatever the inputs are.
fn mul_checked(a: f32, b: f32) -> f32 {
    let product = mul(a, b);
    need(is_ordinary(exponent(product)) | is_zero(a) | is_zero(b));
    return product;
}

// a · b − c · d. Next to a product of 2⁻⁹⁸ or more, a subnormal one vanishes, flushed or not.
fn cross_difference(a: f32, b: f32, c: f32, d: f32) -> f32 {
    let left = mul(a, b);
    let right = mul(c, d);
    let larger = exponent(max(abs(left), abs(right)));
    need((u32(larger + 98) <= 98u + 124u) | is_zero(max(min(abs(a), abs(b)), min(abs(c), abs(d)))));
    return sub(left, right);
}

// Far enough from the subnormals that the difference of two such numbers is normal too.
fn is_ordinary(power_of_two: i32) -> bool {
    return u32(power_of_two + 102) <= 102u + 124u;
}

fn exponent(x: f32) -> i32 {
    return i32(extractBits(bitcast<u32>(x), 23u, 8u)) - 127;
}

fn magnitude_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & ~SIGN;
}

fn is_zero(x: f32) -> bool {
    return x == 0.0;
}

// Unary minus may lose the sign of a zero, and that sign reaches the output.
fn neg(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ SIGN);
}

// A `select` that cannot be turned into `min` or `max`, which are free to pick either zero.
fn choose(condition: bool, if_true: f32, if_false: f32) -> f32 {
    return bitcast<f32>(select(bitcast<u32>(if_false), bitcast<u32>(pin(if_true)), condition));
}

fn div(a: f32, b: f32) -> f32 {
    need(!is_zero(b));
    return bitcast<f32>(quotient_bits(a, b) | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN));
}

// `a / b`, or zero where `b` is.
fn ratio(a: f32, b: f32) -> f32 {
    return bitcast<f32>(quotient_bits(a, b) | select((bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN, 0u, is_zero(b)));
}

// The correctly rounded |a / b|, or zero if either is. The float work only guesses it; integer
// remainders decide.
fn quotient_bits(a: f32, b: f32) -> u32 {
    let fraction = (bitcast<u32>(a) & MANTISSA) | IMPLICIT_ONE;
    let divisor = i32((bitcast<u32>(b) & MANTISSA) | IMPLICIT_ONE);
    let dividend = fraction << u32(i32(fraction) < divisor);

    // 2²³ / divisor
    let reciprocal = 1.0 / bitcast<f32>((bitcast<u32>(b) & MANTISSA) | 0x3f800000u);
    // From 2²³ to 2²⁴ the bits of a float count in ones, which spares a conversion and its clamp.
    let guess = bitcast<i32>(f32(dividend) * reciprocal) - (149i << 23u);
    // Both terms of a remainder wrap, but their small difference is exact.
    let remainder = i32(dividend << 23u) - guess * divisor;
    // ⌊remainder / divisor⌋, read off the bits in the same way. It can be off only next to an
    // integer, so the nearest integer is this or the one above.
    let correction = (bitcast<i32>(f32(remainder) * reciprocal + 0x1.8p38f) >> 8u) - 0x52c000;
    let quotient = guess + correction + i32(remainder - correction * divisor > (divisor >> 1u));

    // The subtraction borrows from the exponent exactly when the mantissas' quotient is below 1.
    let power = i32(magnitude_bits(a) - magnitude_bits(b)) >> 23u;
    let has_zero = is_zero(a) | is_zero(b);
    need(has_zero | is_ordinary(power));
    return select((u32(power + 126) << 23u) + u32(quotient), 0u, has_zero);
}

// The correctly rounded square root, found in the same way.
fn root(x: f32) -> f32 {
    let biased = u32(exponent(x) + 254);
    let square = ((bitcast<u32>(x) & MANTISSA) | IMPLICIT_ONE) << (biased & 1u);
    let estimate = sqrt(f32(square) * 8388608.0);
    let guess = i32(estimate);
    let low = guess + i32(floor(f32(i32(square << 23u) - guess * guess) * (0.5 / estimate)));
    // The root is above low + ½ if its square is above low² + low.
    let result = low + i32(i32(square << 23u) - low * low > low);
    return bitcast<f32>(select((((biased >> 1u) - 1u) << 23u) + u32(result), 0u, is_zero(x)));
}
