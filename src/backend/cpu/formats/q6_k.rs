//! Q6_K: `ql: [u8; 128]`, `qh: [u8; 64]`, `scales: [i8; 16]`, `d: f16`.
//! Follows ggml's `quantize_row_q6_K_ref`, and with an imatrix `quantize_row_q6_K_impl`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::symmetric::{SymmetricFit, fit_symmetric, recode_symmetric};
use crate::backend::cpu::search::{NEGLIGIBLE, weights};
use crate::format::Format;

const QL: usize = 0;
const QH: usize = 128;
const SCALES: usize = 192;
const D: usize = Format::Q6_K.factors_at();

const HALF: f32 = 32.0;

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let simd = block.token();
    let mut fits = [SymmetricFit::zero(simd); 16];
    let mut scales = [splat(simd, 0.0); 16];
    for j in 0..16 {
        let x = block.sub_block::<16>(j);
        let w = match block.importance(j) {
            Some(importance) => weights::by_importance_alone(simd, importance),
            None => weights::by_square(x),
        };
        fits[j] = fit_symmetric(simd, x, &w, HALF);
        scales[j] = fits[j].scale;
    }

    let absmax = absmax(&scales);
    let multiplier = ratio(-128.0, absmax);
    let factor = packed.put_half(D, ratio(1.0, multiplier));
    for j in 0..16 {
        let scale_code = nearest_level(multiplier * scales[j], -128.0, 127.0);
        put_scale(packed, j, to_code(scale_code + 128.0));
        for i in (16 * j..16 * (j + 1)).step_by(4) {
            let x = block.four(i);
            let codes = recode_symmetric(
                x,
                factor * scale_code,
                HALF,
                #[inline(always)]
                |k| fits[j].code(x[k], HALF),
            );
            put_code(packed, i, codes);
        }
    }
    packed.clear_lanes(absmax.abs().simd_lt(NEGLIGIBLE), D + 2);
}

/// `code` is the signed scale plus 128.
#[inline(always)]
pub fn put_scale<S: Simd>(packed: &mut Packed<S>, j: usize, code: Words<S>) {
    packed.put(SCALES + j, 0, code ^ 0x80);
}

#[inline(always)]
pub fn put_code<S: Simd>(packed: &mut Packed<S>, i: usize, code: Words<S>) {
    packed.put(QL + i / 128 * 64 + i % 64, i / 64 % 2 * 4, low_bits(code, 4));
    packed.put(QH + i / 128 * 32 + i % 32, i / 32 % 4 * 2, low_bits(code >> 4, 2));
}
