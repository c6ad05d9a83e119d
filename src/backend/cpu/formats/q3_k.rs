//! Q3_K: `hmask: [u8; 32]`, `qs: [u8; 64]`, `scales: [u8; 12]`, `d: f16`.
//! Follows ggml's `quantize_row_q3_K_ref`, and with an imatrix `quantize_row_q3_K_impl`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::descent::descend;
use crate::backend::cpu::search::symmetric::{fit_symmetric, recode_symmetric};
use crate::backend::cpu::search::{NEGLIGIBLE, weights};
use crate::format::Format;

const HMASK: usize = 0;
const QS: usize = 32;
const SCALES: usize = 96;
const D: usize = Format::Q3_K.factors_at();

const HALF: f32 = 4.0;
const SCALE_HALF: f32 = 32.0;

/// A scale, and sixteen codes counted from the lowest level.
type SubBlockFit<S> = (Floats<S>, [Floats<S>; 16]);

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let simd = block.token();
    let zero = splat(simd, 0.0);
    let variance = sum_of_squares(block.x) * 2.0 / 256.0;
    let (mut scales, mut costs, mut searched) = ([zero; 16], [zero; 16], [[zero; 16]; 16]);
    for j in 0..16 {
        let x = block.sub_block(j);
        let w = match block.importance(j) {
            Some(importance) => weights::by_importance(x, importance, variance),
            None => weights::by_square(x),
        };
        costs[j] = sum(&w);
        (scales[j], searched[j]) =
            if block.is_weighted() { search(simd, x, &w, HALF) } else { round_and_descend(x, &w) };
    }

    let (factor, scale_codes) = if block.is_weighted() {
        search(simd, &scales, &costs, SCALE_HALF)
    } else {
        round_scales(&scales)
    };
    let factor = packed.put_half(D, factor);
    for j in 0..16 {
        put_scale(packed, j, to_code(scale_codes[j]));
        let scale = factor * (scale_codes[j] - SCALE_HALF);
        for i in (16 * j..16 * (j + 1)).step_by(4) {
            let codes = recode_symmetric(block.four(i), scale, HALF, |k| searched[j][i % 16 + k]);
            put_code(packed, i, codes);
        }
    }
}

#[inline(always)]
pub fn put_scale<S: Simd>(packed: &mut Packed<S>, j: usize, code: Words<S>) {
    packed.put(SCALES + j % 8, j / 8 * 4, code & 15);
    packed.put(SCALES + 8 + j % 4, j / 4 * 2, code >> 4);
}

#[inline(always)]
pub fn put_code<S: Simd>(packed: &mut Packed<S>, i: usize, code: Words<S>) {
    packed.put(QS + i / 128 * 32 + i % 32, i / 32 % 4 * 2, low_bits(code, 2));
    packed.put(HMASK + i % 32, i / 32, low_bits(code >> 2, 1));
}

#[inline(always)]
fn search<S: Simd>(simd: S, x: &[Floats<S>; 16], w: &[Floats<S>; 16], half: f32) -> SubBlockFit<S> {
    let fit = fit_symmetric(simd, x, w, half);
    let mut codes = *x;
    for i in 0..16 {
        codes[i] = fit.code(x[i], half);
    }
    (fit.scale, codes)
}

/// ggml's `make_q3_quants`.
#[inline(always)]
fn round_and_descend<S: Simd>(x: &[Floats<S>; 16], w: &[Floats<S>; 16]) -> SubBlockFit<S> {
    let absmax = absmax(x);
    let counts = absmax.abs().simd_ge(NEGLIGIBLE);
    let multiplier = only(counts, -HALF / absmax);
    let mut q = *x;
    for i in 0..16 {
        q[i] = nearest_level(multiplier * x[i], -HALF, HALF - 1.0);
    }
    // As in ggml, no code moves if the absmax is positive: it maps to −4, so Σw·x·q is negative.
    let scale = descend(absmax.simd, x, w, &mut q, -HALF, HALF - 1.0);
    for i in 0..16 {
        q[i] = only(counts, q[i] + HALF);
    }
    (scale, q)
}

#[inline(always)]
fn round_scales<S: Simd>(scales: &[Floats<S>; 16]) -> SubBlockFit<S> {
    let multiplier = ratio(-SCALE_HALF, absmax(scales));
    let mut codes = *scales;
    for j in 0..16 {
        let q = nearest_level(multiplier * scales[j], -SCALE_HALF, SCALE_HALF - 1.0);
        codes[j] = only(multiplier.simd_ne(0.0), q + SCALE_HALF);
    }
    (ratio(1.0, multiplier), codes)
}
