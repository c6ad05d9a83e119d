//! IQ4_NL: `d: f16`, `qs: [u8; 16]`.
//! IQ4_XS: `d: f16`, `scales_h: u16`, `scales_l: [u8; 4]`, `qs: [u8; 128]`.
//!
//! Both follow ggml's `quantize_row_iq4_nl_impl`, which picks codes before `d` is rounded to f16.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::levels::{fit_levels, nearest_codes};
use crate::backend::cpu::search::weights;

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let variance = sum_of_squares(block.x) * (2.0 / block.x.len() as f32);
    let mut scales = [variance; 8];
    for j in 0..block.x.len() / 32 {
        let x = block.sub_block(j);
        let w = match block.importance(j) {
            Some(importance) => weights::by_importance(x, importance, variance),
            None => weights::by_square(x),
        };
        scales[j] = fit_levels(block.token(), x, &w);
    }
    if block.x.len() == 32 {
        packed.put_half(0, scales[0]);
        return put_codes(packed, 2, block.sub_block(0), scales[0]);
    }

    let factor = -absmax(&scales) / 32.0;
    packed.put_half(0, factor);
    for j in 0..8 {
        let q = nearest_level(ratio(1.0, factor) * scales[j], -32.0, 31.0);
        put_scale(packed, j, to_code(q + 32.0));
        put_codes(packed, 8 + 16 * j, block.sub_block(j), factor * q);
    }
}

#[inline(always)]
pub fn put_scale<S: Simd>(packed: &mut Packed<S>, j: usize, code: Words<S>) {
    packed.put(2, 2 * j, code >> 4);
    packed.put(4, 4 * j, code & 15);
}

#[inline(always)]
fn put_codes<S: Simd>(packed: &mut Packed<S>, start: usize, x: &[Floats<S>; 32], scale: Floats<S>) {
    let (multiplier, quads) = (ratio(1.0, scale), x.as_chunks().0);
    for i in 0..4 {
        let bytes =
            nearest_codes(&quads[i], multiplier) | (nearest_codes(&quads[i + 4], multiplier) << 4);
        packed.put_across(start + 4 * i, bytes);
    }
}
