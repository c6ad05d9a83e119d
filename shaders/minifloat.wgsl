// Conversion to and from floats of eight bits or fewer.

struct Minifloat {
    bits: u32,
    mantissa_bits: u32,
    // The biased f32 exponent of the smallest normal value.
    least: u32,
    largest: f32,
}

// The code of the nearest finite value. Ties go to even, or with `ties_away` away from zero.
fn to_minifloat(x: f32, float: Minifloat, ties_away: bool) -> u32 {
    let kept = float.mantissa_bits;
    let dropped = 23u - kept;
    let bits = min(magnitude_bits(x), bitcast<u32>(float.largest));
    let tie_up = ((bits >> dropped) | u32(ties_away)) & 1u;
    let normal = ((bits + (1u << (dropped - 1u)) - 1u + tie_up) >> dropped) - ((float.least - 1u) << kept);
    let steps = mul(bitcast<f32>(min(bits, float.least << 23u)), bitcast<f32>((254u + kept - float.least) << 23u));
    let subnormal = to_code(select(round(steps), round_away(steps), ties_away));
    return select(normal, subnormal, bits < (float.least << 23u)) | ((bitcast<u32>(x) >> 31u) << (float.bits - 1u));
}

// The value of a code that is not negative.
fn from_minifloat(code: u32, float: Minifloat) -> f32 {
    let kept = float.mantissa_bits;
    let normal = bitcast<f32>((code + ((float.least - 1u) << kept)) << (23u - kept));
    return select(normal, mul(f32(code), bitcast<f32>((float.least - kept) << 23u)), code < (1u << kept));
}
