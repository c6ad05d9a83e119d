//! Q4_K: `d: f16`, `dmin: f16`, `scales: [u8; 12]`, `qs: [u8; 128]`.
//! Q5_K has its fifth bits, `qh: [u8; 32]`, before `qs`.
//! Follows ggml's `quantize_row_q4_K_ref`, or with an imatrix `quantize_row_q4_K_impl`, and their
//! counterparts for Q5_K.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::affine::Sweep;
use crate::backend::cpu::search::affine_block::{AffineFormat, fit_affine_block};

const SCALES: usize = 4;
const QH: usize = 16;

const Q4_K: AffineFormat = AffineFormat {
    top: 15.0,
    scale_top: 63.0,
    factors_at: 0,
    variance_factor: 2.0,
    rms_factor: 1.0,
    plain_sweep: Sweep { first: -1.0, step: 0.1, count: 21, absolute_error: false },
};

const Q5_K: AffineFormat = AffineFormat {
    top: 31.0,
    plain_sweep: Sweep { first: -0.5, step: 0.1, count: 16, absolute_error: false },
    ..Q4_K
};

#[simd]
pub fn encode<S: Simd, const BITS: u32>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let format = if BITS == 5 { &Q5_K } else { &Q4_K };
    let fit = fit_affine_block::<S, 32, 8>(block, format, packed);
    for j in 0..8 {
        put_scales(packed, j, to_code(fit.scales.q[j]), to_code(fit.mins.q[j]));
        for i in (32 * j..32 * (j + 1)).step_by(4) {
            put_code::<S, BITS>(packed, i, fit.codes(j, block.four(i)));
        }
    }
}

#[inline(always)]
pub fn put_code<S: Simd, const BITS: u32>(packed: &mut Packed<S>, i: usize, code: Words<S>) {
    let qs = if BITS == 5 { QH + 32 } else { QH };
    packed.put(qs + i / 64 * 32 + i % 32, i / 32 % 2 * 4, low_bits(code, 4));
    if BITS == 5 {
        packed.put(QH + i % 32, i / 32, low_bits(code >> 4, 1));
    }
}

/// Packs a six-bit scale and minimum where ggml's `get_scale_min_k4` reads them.
#[inline(always)]
pub fn put_scales<S: Simd>(packed: &mut Packed<S>, j: usize, scale: Words<S>, min: Words<S>) {
    if j < 4 {
        packed.put(SCALES + j, 0, scale);
        packed.put(SCALES + j + 4, 0, min);
    } else {
        packed.put(SCALES + j + 4, 0, (scale & 15) | ((min & 15) << 4));
        packed.put(SCALES + j - 4, 6, scale >> 4);
        packed.put(SCALES + j, 6, min >> 4);
    }
}
