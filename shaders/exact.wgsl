// Float arithmetic that gives the same bits on every GPU.
//
// WGSL lets a compiler fuse and regroup operations, approximate quotients and roots, round an f16
// either way, and flush subnormals. So this is the only file that may use float operators; a test
// holds every other one to that. What cannot be made exact marks its block, and the CPU redoes it.

var<private> inexact: bool;

const SIGN = 0x80000000u;
const MANTISSA = 0x007fffffu;
const IMPLICIT_ONE = 0x00800000u;

// Marks the block for the CPU unless the condition holds.
fn need(condition: bool) {
    inexact = inexact || !condition;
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

// For the inner loops, where the limits on what `load` accepts keep a product in range.
fn mul(a: f32, b: f32) -> f32 {
    return pin(a * b);
}

// For products of sums, which can leave the range whatever the inputs are.
fn mul_checked(a: f32, b: f32) -> f32 {
    need(is_zero(a) || is_zero(b) || is_ordinary(exponent(a) + exponent(b)));
    return mul(a, b);
}

// Far enough from the subnormals that the difference of two such numbers is normal too.
fn is_ordinary(power_of_two: i32) -> bool {
    return power_of_two >= -102 && power_of_two <= 124;
}

fn exponent(x: f32) -> i32 {
    return i32(magnitude_bits(x) >> 23u) - 127;
}

fn magnitude_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & ~SIGN;
}

fn is_zero(x: f32) -> bool {
    return magnitude_bits(x) == 0u;
}

// The float operator may lose the sign of a zero, and that sign is stored.
fn neg(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ SIGN);
}

// A `select` that cannot be turned into `min` or `max`, which are free to pick either zero.
fn choose(condition: bool, if_true: f32, if_false: f32) -> f32 {
    return bitcast<f32>(select(bitcast<u32>(if_false), bitcast<u32>(pin(if_true)), condition));
}

// The correctly rounded quotient. The float work only guesses it; integer remainders decide.
fn div(a: f32, b: f32) -> f32 {
    let sign = (bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN;
    let fraction = (bitcast<u32>(a) & MANTISSA) | IMPLICIT_ONE;
    let divisor = i32((bitcast<u32>(b) & MANTISSA) | IMPLICIT_ONE);
    let below_one = u32(i32(fraction) < divisor);
    let dividend = fraction << below_one;

    let reciprocal = 1.0 / f32(divisor);
    var quotient = i32(f32(dividend) * reciprocal * 8388608.0);
    // Both terms of a remainder wrap, but their small difference is exact.
    quotient += i32(round(f32(i32(dividend << 23u) - quotient * divisor) * reciprocal));
    let twice_remainder = 2 * (i32(dividend << 23u) - quotient * divisor);
    quotient += i32(twice_remainder > divisor) - i32(twice_remainder < -divisor);

    let power = exponent(a) - exponent(b) - i32(below_one);
    need(!is_zero(b) && (is_zero(a) || is_ordinary(power)));
    let magnitude = (u32(power + 126) << 23u) + u32(quotient);
    return bitcast<f32>(select(magnitude, 0u, is_zero(a)) | sign);
}

// The correctly rounded square root, found in the same way.
fn root(x: f32) -> f32 {
    let biased = u32(exponent(x) + 254);
    let square = ((bitcast<u32>(x) & MANTISSA) | IMPLICIT_ONE) << (biased & 1u);
    var result = i32(sqrt(f32(square) * 8388608.0));
    result += i32(round(f32(i32(square << 23u) - result * result) / f32(2 * result)));
    let remainder = i32(square << 23u) - result * result;
    result += i32(remainder > result) - i32(remainder <= -result);
    return bitcast<f32>(select((((biased >> 1u) - 1u) << 23u) + u32(result), 0u, is_zero(x)));
}
