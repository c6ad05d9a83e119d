//! Two 16-bit integers in each lane: the values of two neighbouring columns of its row.

use fearless_simd::{i16x32, prelude::*};

use super::lanes::*;

pub type IntPairs<S> = i16x32<S>;

/// Rounds both to nearest, ties to even. Both have to fit in an i16.
#[inline(always)]
pub fn to_pair<S: Simd>(first: Floats<S>, second: Floats<S>) -> IntPairs<S> {
    let (first, second) = (first + ROUNDING_BIAS, second + ROUNDING_BIAS);
    ((first.to_bits() & 0xffff) | (second.to_bits() << 16)).bitcast()
}

/// Both have to fit in an i16.
#[inline(always)]
pub fn pair_of<S: Simd>(first: Ints<S>, second: Ints<S>) -> IntPairs<S> {
    ((first & 0xffff) | (second << 16)).bitcast()
}

/// ⌊a · b / 2¹⁶⌋. The compiler makes one instruction of this on x86.
#[inline(always)]
pub fn mul_high<S: Simd>(a: IntPairs<S>, b: IntPairs<S>) -> IntPairs<S> {
    let (first, second) = a.widening_mul(b);
    first.bitcast::<IntPairs<S>>().unzip_high(second.bitcast::<IntPairs<S>>())
}

/// a₀ · b₀ + a₁ · b₁
#[inline(always)]
pub fn dot<S: Simd>(a: IntPairs<S>, b: IntPairs<S>) -> Ints<S> {
    a.pairwise_dot_product(b)
}

/// Four codes below 256, a byte each.
#[inline(always)]
pub fn to_bytes<S: Simd>(first: IntPairs<S>, second: IntPairs<S>) -> Words<S> {
    let (first, second): (Words<S>, Words<S>) = (first.bitcast(), second.bitcast());
    ((first | (first >> 8)) & 0xffff) | ((second | (second >> 8)) << 16)
}
