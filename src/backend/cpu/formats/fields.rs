//! Each integer format's bit layout behind one interface, for the fast and high-effort searches.

use fearless_simd::prelude::*;

use super::{iq4, nbits, q2_k, q3_k, q6_k, q8_0, q45, q45_k, rtn};
use crate::backend::cpu::block::Packed;
use crate::backend::cpu::lanes::*;
use crate::format::{Format, Precision};

/// Stores −0 as +0, since a GPU's arithmetic may lose the sign of a zero.
#[inline(always)]
pub fn stored_bits<S: Simd>(
    packed: &mut Packed<S>,
    value: Floats<S>,
    precision: Precision,
) -> Words<S> {
    let value = only(value.simd_ne(0.0), value);
    packed.note_overflow(!value.is_finite());
    match precision {
        Precision::F32 => value.to_bits(),
        Precision::F16 => packed.checked_half(value),
        Precision::BF16 => to_bfloat(value),
    }
}

#[inline(always)]
pub fn put_scales<S: Simd>(
    packed: &mut Packed<S>,
    format: Format,
    j: usize,
    scale: Words<S>,
    shift: Words<S>,
) {
    match format {
        Format::Q2_K => q2_k::put_scales(packed, j, scale, shift),
        Format::Q3_K => q3_k::put_scale(packed, j, scale),
        Format::Q4_K | Format::Q5_K => q45_k::put_scales(packed, j, scale, shift),
        Format::Q6_K => q6_k::put_scale(packed, j, scale),
        Format::IQ4_XS => iq4::put_scale(packed, j, scale),
        Format::NBits(format) => nbits::put_scales(packed, format, j, scale, shift),
        Format::Rtn(format) => rtn::put_scales(packed, format, j, scale, shift),
        _ => packed.put(0, 0, scale | (shift << 16)),
    }
}

/// Stores the code of value `i`. A GGUF format with a search also takes four codes at once, a
/// byte each, where `i` is a multiple of four.
#[inline(always)]
pub fn put_code<S: Simd>(packed: &mut Packed<S>, format: Format, i: usize, code: Words<S>) {
    match format {
        Format::Q4_0 | Format::IQ4_NL => q45::put_code::<S, 4>(packed, 2, i, code),
        Format::Q4_1 => q45::put_code::<S, 4>(packed, 4, i, code),
        Format::Q5_0 => q45::put_code::<S, 5>(packed, 2, i, code),
        Format::Q5_1 => q45::put_code::<S, 5>(packed, 4, i, code),
        Format::Q2_K => q2_k::put_code(packed, i, code),
        Format::Q3_K => q3_k::put_code(packed, i, code),
        Format::Q4_K => q45_k::put_code::<S, 4>(packed, i, code),
        Format::Q5_K => q45_k::put_code::<S, 5>(packed, i, code),
        Format::Q6_K => q6_k::put_code(packed, i, code),
        Format::IQ4_XS => q45::put_code::<S, 4>(packed, 8 + i / 32 * 16, i % 32, code),
        Format::NBits(format) => nbits::put_code(packed, format, i, code),
        Format::Rtn(format) => rtn::put_code(packed, format, i, code),
        _ => q8_0::put_code(packed, i, code),
    }
}
