//! TQ1_0, as ggml's `quantize_row_tq1_0_ref`: `qs: [u8; 48]`, `qh: [u8; 4]`, `d: f16`.
//! TQ2_0, as `quantize_row_tq2_0_ref`: `qs: [u8; 64]`, `d: f16`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;

#[simd]
pub fn encode_tq1_0<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let multiplier = put_scale(block, 52, packed);
    // Three runs of bytes. In a run of `len`, a byte packs trits that are `len` weights apart.
    for (first_byte, len, digits) in [(0, 32, 5), (32, 16, 5), (48, 4, 4)] {
        for i in 0..len {
            let mut number = splat(block.token(), 0.0);
            for digit in 0..5 {
                number *= 3.0;
                if digit < digits {
                    number += trit(block.x[5 * first_byte + digit * len + i], multiplier);
                }
            }
            // ⌈number · 256 / 3⁵⌉, so that a decoder gets each trit by multiplying by 3.
            packed.put(first_byte + i, 0, to_code((number * 256.0 + 242.0) / 243.0));
        }
    }
}

#[simd]
pub fn encode_tq2_0<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let multiplier = put_scale(block, 64, packed);
    for i in 0..256 {
        packed.put(i / 128 * 32 + i % 32, i / 32 % 4 * 2, to_code(trit(block.x[i], multiplier)));
    }
}

/// Stores d = absmax, and returns 1 / d.
#[inline(always)]
fn put_scale<S: Simd>(block: &FloatBlock<S>, byte: usize, packed: &mut Packed<S>) -> Floats<S> {
    let scale = absmax(block.x).abs();
    packed.put_half(byte, scale);
    ratio(1.0, scale)
}

#[inline(always)]
fn trit<S: Simd>(x: Floats<S>, multiplier: Floats<S>) -> Floats<S> {
    (x * multiplier).round() + 1.0
}
