//! Conversion to and from floats of eight bits or fewer.

use fearless_simd::prelude::*;

use super::lanes::*;
use crate::format::Minifloat;

/// The code of the nearest finite value. Ties go to even, or with `ties_away` away from zero.
#[inline(always)]
pub fn to_minifloat<S: Simd>(x: Floats<S>, float: Minifloat, ties_away: bool) -> Words<S> {
    let (kept, least) = (float.mantissa_bits(), (127 + float.least_power()) as u32);
    let magnitude = x.abs().min(float.largest());
    let (bits, dropped) = (magnitude.to_bits(), 23 - kept);
    let tie_up = ((bits >> dropped) | u32::from(ties_away)) & 1;
    let normal = ((bits + ((1 << (dropped - 1)) - 1) + tie_up) >> dropped) - ((least - 1) << kept);
    let steps = magnitude * f32::from_bits((254 + kept - least) << 23);
    let subnormal = to_code(if ties_away { steps.round() } else { steps.round_ties_even() });
    bits.simd_lt(least << 23).select(subnormal, normal)
        | ((x.to_bits() >> 31) << (float.bits() as u32 - 1))
}

/// The value of a code that is not negative.
#[inline(always)]
pub fn from_minifloat<S: Simd>(code: Words<S>, float: Minifloat) -> Floats<S> {
    let (kept, least) = (float.mantissa_bits(), (127 + float.least_power()) as u32);
    let normal = Floats::from_bits((code + ((least - 1) << kept)) << (23 - kept));
    let subnormal =
        code.cast_signed().to_float::<Floats<S>>() * f32::from_bits((least - kept) << 23);
    code.simd_lt(1 << kept).select(subnormal, normal)
}
