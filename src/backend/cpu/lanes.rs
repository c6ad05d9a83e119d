//! The vector types, and the arithmetic that all kernels share.
//!
//! Arithmetic that decides an output byte must never fuse a multiply and an add, or reorder a sum.

use fearless_simd::{f32x16, i32x16, mask32x16, prelude::*, u32x16};

use crate::format::Precision;

/// The same for every instruction set. A narrower one uses several registers for a vector, which
/// hides the latency of sums that have to run in order.
pub const LANES: usize = 16;

pub type Floats<S> = f32x16<S>;
pub type Ints<S> = i32x16<S>;
pub type Words<S> = u32x16<S>;
pub type Mask<S> = mask32x16<S>;

const SIGN: u32 = 1 << 31;
pub const INFINITY_BITS: u32 = 0x7f80_0000;

/// 1.5 · 2²³, from ggml's `nearest_int`. Adding it rounds any |x| < 2²² into the low mantissa bits.
pub const ROUNDING_BIAS: f32 = 12_582_912.0;

#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> Floats<S> {
    Floats::splat(simd, value)
}

/// `value` where the mask is set, and zero elsewhere.
#[inline(always)]
pub fn only<S: Simd>(mask: Mask<S>, value: Floats<S>) -> Floats<S> {
    mask.select(value, splat(value.simd, 0.0))
}

#[inline(always)]
pub fn one_if<S: Simd>(mask: Mask<S>) -> Words<S> {
    mask.select(Words::splat(mask.token(), 1), Words::splat(mask.token(), 0))
}

/// The bits of |x|. They order as the magnitudes do, with NaN above infinity.
#[inline(always)]
pub fn magnitude_bits<S: Simd>(x: Floats<S>) -> Words<S> {
    x.to_bits() & !SIGN
}

/// The signed absmax: the first value with the largest magnitude.
#[inline(always)]
pub fn absmax<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut absmax = splat(x[0].simd, 0.0);
    let mut magnitude = absmax;
    for &value in x {
        absmax = value.abs().simd_gt(magnitude).select(value, absmax);
        magnitude = magnitude.max(value.abs());
    }
    absmax
}

#[inline(always)]
pub fn largest<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut bits = Words::splat(x[0].simd, 0);
    for &value in x {
        bits = bits.max(magnitude_bits(value));
    }
    Floats::from_bits(bits)
}

/// The minimum and maximum. Between +0 and −0 the first wins, which `min` and `max` do not promise.
#[inline(always)]
pub fn extremes<S: Simd>(x: &[Floats<S>]) -> (Floats<S>, Floats<S>) {
    // Each comparison waits for the one before it, so four quarters are searched side by side.
    // They are joined in order, which keeps the first of two zeros.
    let quarter = x.len() / 4;
    let mut mins = [x[0], x[quarter], x[2 * quarter], x[3 * quarter]];
    let mut maxes = mins;
    for i in 1..quarter {
        for part in 0..4 {
            let value = x[part * quarter + i];
            mins[part] = value.simd_lt(mins[part]).select(value, mins[part]);
            maxes[part] = value.simd_gt(maxes[part]).select(value, maxes[part]);
        }
    }
    let (mut min, mut max) = (mins[0], maxes[0]);
    for part in 1..4 {
        min = mins[part].simd_lt(min).select(mins[part], min);
        max = maxes[part].simd_gt(max).select(maxes[part], max);
    }
    for &value in &x[4 * quarter..] {
        min = value.simd_lt(min).select(value, min);
        max = value.simd_gt(max).select(value, max);
    }
    (min, max)
}

#[inline(always)]
pub fn sum<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut sum = splat(x[0].simd, 0.0);
    for &value in x {
        sum += value;
    }
    sum
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut sum = splat(x[0].simd, 0.0);
    for &value in x {
        sum += value * value;
    }
    sum
}

/// `numerator / denominator`, or zero where that is not finite.
#[inline(always)]
pub fn quotient<S: Simd>(numerator: Floats<S>, denominator: Floats<S>) -> Floats<S> {
    let quotient = numerator / denominator;
    only(quotient.is_finite(), quotient)
}

#[inline(always)]
pub fn ratio<S: Simd>(numerator: f32, denominator: Floats<S>) -> Floats<S> {
    quotient(splat(denominator.simd, numerator), denominator)
}

/// The nearest integer from `low` to `high`, ties to even. `x` must not be NaN.
#[inline(always)]
pub fn nearest_level<S: Simd>(x: Floats<S>, low: f32, high: f32) -> Floats<S> {
    x.round_ties_even().max(low).min(high)
}

/// [`nearest_level`] without a bound on `x`. Like ggml's `nearest_int`, it reads the integer from
/// the mantissa of a sum, so it wraps past 2²² and takes NaN to zero.
#[inline(always)]
pub fn nearest_level_wrapping<S: Simd>(x: Floats<S>, low: f32, high: f32) -> Floats<S> {
    let mantissa = (x + ROUNDING_BIAS).to_bits() & 0x7f_ffff;
    let integer: Floats<S> = (mantissa.cast_signed() - 0x40_0000).to_float();
    integer.max(low).min(high)
}

/// [`nearest_level_wrapping`] minus `low` for four values, packed a byte each.
#[inline(always)]
pub fn nearest_bytes_wrapping<S: Simd>(x: [Floats<S>; 4], low: i32, high: i32) -> Words<S> {
    let mut bytes = Ints::splat(x[0].simd, 0);
    for i in 0..4 {
        let mantissa = (x[i] + ROUNDING_BIAS).to_bits() & 0x7f_ffff;
        let code = (mantissa.cast_signed() - (0x40_0000 + low)).max(0).min(high - low);
        bytes |= code << (8 * i as u32);
    }
    bytes.cast_unsigned()
}

/// The integer part, in two's complement.
#[inline(always)]
pub fn to_code<S: Simd>(x: Floats<S>) -> Words<S> {
    x.to_int::<Ints<S>>().cast_unsigned()
}

/// The low `bits` of each byte.
#[inline(always)]
pub fn low_bits<S: Simd>(bytes: Words<S>, bits: u32) -> Words<S> {
    bytes & (((1 << bits) - 1) * 0x0101_0101)
}

/// The bits of the nearest f16, ties to even. Overflow and NaN give infinity.
#[inline(always)]
pub fn to_half<S: Simd>(x: Floats<S>) -> Words<S> {
    let magnitude = magnitude_bits(x);
    let normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // From 0.5 up, floats step by 2⁻²⁴ as f16 subnormals do, so the addition does the rounding.
    let subnormal = (x.abs() + 0.5).to_bits() - 0.5f32.to_bits();
    let half = magnitude.simd_lt(113 << 23).select(subnormal, normal.min(0x7c00));
    half | ((x.to_bits() & SIGN) >> 16)
}

/// The value of the f16 in the low half of each word.
#[inline(always)]
pub fn from_half<S: Simd>(half: Words<S>) -> Floats<S> {
    let magnitude = half & 0x7fff;
    let normal = (magnitude << 13) + (112 << 23);
    let subnormal = magnitude.cast_signed().to_float::<Floats<S>>() * (1.0 / 16_777_216.0);
    let bits = magnitude.simd_lt(0x400).select(subnormal.to_bits(), normal);
    let bits = magnitude.simd_ge(0x7c00).select(bits | INFINITY_BITS, bits);
    Floats::from_bits(bits | ((half << 16) & SIGN))
}

#[inline(always)]
pub fn to_bfloat<S: Simd>(x: Floats<S>) -> Words<S> {
    (x.to_bits() + 0x7fff + ((x.to_bits() >> 16) & 1)) >> 16
}

/// The value of the bf16 in the low half of each word.
#[inline(always)]
pub fn from_bfloat<S: Simd>(bfloat: Words<S>) -> Floats<S> {
    Floats::from_bits(bfloat << 16)
}

/// The nearest number of that precision.
#[inline(always)]
pub fn narrowed<S: Simd>(x: Floats<S>, precision: Precision) -> Floats<S> {
    match precision {
        Precision::F32 => x,
        Precision::F16 => from_half(to_half(x)),
        Precision::BF16 => from_bfloat(to_bfloat(x)),
    }
}

/// ⌊log₂ x⌋ + 127, where log₂ x is first rounded to the given precision, as in the reference. So an
/// x just below a power of two counts as that power, over a gap that grows with epsilon.
#[inline(always)]
pub fn logarithm<S: Simd>(x: Floats<S>, precision: Precision) -> Words<S> {
    let below: Floats<S> = ((x.to_bits() >> 23).cast_signed() - 127).to_float();
    let size = Floats::from_bits(below.max(-below - 1.0).to_bits() & INFINITY_BITS);
    let t = size * (std::f32::consts::LN_2 * precision.epsilon() / 2.0);
    // 1 − exp(−t), to the third order.
    let gap = t * (1.0 - t * (0.5 - t * (1.0 / 6.0)));
    (x.to_bits() + to_code(gap * 16_777_216.0)) >> 23
}
