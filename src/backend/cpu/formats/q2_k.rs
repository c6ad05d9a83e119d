//! Q2_K: `scales: [u8; 16]`, `qs: [u8; 64]`, `d: f16`, `dmin: f16`.
//! Follows ggml's `quantize_row_q2_K_ref`, and with an imatrix `quantize_row_q2_K_impl`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::affine::Sweep;
use crate::backend::cpu::search::affine_block::{AffineFormat, fit_affine_block};
use crate::format::Format;

const SCALES: usize = 0;
const QS: usize = 16;
const D: usize = Format::Q2_K.factors_at();

const FORMAT: AffineFormat = AffineFormat {
    top: 3.0,
    scale_top: 15.0,
    factors_at: D,
    variance_factor: 1.0,
    rms_factor: 0.0,
    plain_sweep: Sweep { first: -0.5, step: 0.1, count: 16, absolute_error: true },
};

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let fit = fit_affine_block::<S, 16, 16>(block, &FORMAT, packed);
    for j in 0..16 {
        put_scales(packed, j, to_code(fit.scales.q[j]), to_code(fit.mins.q[j]));
        for i in (16 * j..16 * (j + 1)).step_by(4) {
            put_code(packed, i, fit.codes(j, block.four(i)));
        }
    }
}

#[inline(always)]
pub fn put_scales<S: Simd>(packed: &mut Packed<S>, j: usize, scale: Words<S>, min: Words<S>) {
    packed.put(SCALES + j, 0, scale | (min << 4));
}

#[inline(always)]
pub fn put_code<S: Simd>(packed: &mut Packed<S>, i: usize, code: Words<S>) {
    packed.put(QS + i / 128 * 32 + i % 32, i / 32 % 4 * 2, code);
}
