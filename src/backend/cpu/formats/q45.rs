//! Q4_0 and Q5_0: `d: f16`, codes. Q4_1 and Q5_1: `d: f16`, `m: f16`, codes.
//!
//! The codes are `qh: [u8; 4]` with the fifth bits, if there are any, then `qs: [u8; 16]`.
//! Follows ggml's `quantize_row_q4_0_ref`, or with an imatrix `quantize_row_q4_0_impl`, and their
//! counterparts for the other three.

use std::array::{from_mut, from_ref};

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::affine::{WEIGHTED_SWEEP, fit_affine};
use crate::backend::cpu::search::symmetric::fit_symmetric;
use crate::backend::cpu::search::weights;

#[simd]
pub fn encode_symmetric<S: Simd, const BITS: u32>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let x = block.sub_block::<32>(0);
    let half = (1 << (BITS - 1)) as f32;
    let mut q = *x;
    if let Some(importance) = block.importance(0) {
        let w = weights::by_importance(x, importance, block.row.mean_square);
        let fit = fit_symmetric(block.token(), x, &w, half);
        packed.put_half(0, fit.scale);
        for i in 0..32 {
            q[i] = fit.code(x[i], half);
        }
    } else {
        let scale = absmax(x) / -half;
        packed.put_half(0, scale);
        let multiplier = ratio(1.0, scale);
        // ggml writes codes of zero where 1 / d overflows.
        let bias =
            only(multiplier.simd_ne(0.0) | scale.simd_eq(0.0), splat(scale.simd, half + 0.5));
        for i in 0..32 {
            q[i] = (x[i] * multiplier + bias).min(2.0 * half - 1.0);
        }
    }
    put_codes::<S, BITS>(packed, 2, &q);
}

#[simd]
pub fn encode_affine<S: Simd, const BITS: u32>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let x = block.sub_block::<32>(0);
    let top = ((1 << BITS) - 1) as f32;
    let mut q = *x;
    if let Some(importance) = block.importance(0) {
        let w = weights::by_importance(x, importance, block.row.mean_square);
        let [fit] = fit_affine(
            block.token(),
            from_ref(x),
            from_ref(&w),
            from_mut(&mut q),
            top,
            WEIGHTED_SWEEP,
        );
        packed.put_half(0, fit.scale);
        packed.put_half(2, fit.offset);
        for i in 0..32 {
            q[i] = fit.code(x[i], top);
        }
    } else {
        let (min, max) = extremes(x);
        let scale = (max - min) / top;
        packed.put_half(0, scale);
        packed.put_half(2, min);
        let multiplier = ratio(1.0, scale);
        for i in 0..32 {
            q[i] = (x[i] - min) * multiplier + 0.5;
        }
    }
    put_codes::<S, BITS>(packed, 4, &q);
}

/// Stores the integer part of each `q`, from byte `start` on.
#[inline(always)]
fn put_codes<S: Simd, const BITS: u32>(packed: &mut Packed<S>, start: usize, q: &[Floats<S>; 32]) {
    // Two bytes at a time, in a loop short enough to be unrolled into registers.
    let qs = if BITS == 5 { start + 4 } else { start };
    for i in (0..16).step_by(2) {
        let first = to_code(q[i]) | (to_code(q[i + 1]) << 8);
        let second = to_code(q[i + 16]) | (to_code(q[i + 17]) << 8);
        packed.put(qs + i, 0, (first & 0x0f0f) | ((second & 0x0f0f) << 4));
        if BITS == 5 {
            packed.put(start, i, ((first >> 4) & 1) | ((first >> 11) & 2));
            packed.put(start + 2, i, ((second >> 4) & 1) | ((second >> 11) & 2));
        }
    }
}

#[inline(always)]
pub fn put_code<S: Simd, const BITS: u32>(
    packed: &mut Packed<S>,
    start: usize,
    i: usize,
    code: Words<S>,
) {
    let qs = if BITS == 5 { start + 4 } else { start };
    packed.put_across(qs + i % 16, low_bits(code, 4) << (i as u32 / 16 * 4));
    if BITS == 5 {
        // The product moves bit 0 of byte k to bit 24 + k.
        let fifth_bits = (low_bits(code >> 4, 1) * 0x0102_0408) >> 24;
        packed.put(start + i / 16 * 2, i % 16, fifth_bits);
    }
}
