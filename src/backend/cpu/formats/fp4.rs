//! MXFP4, as ggml's `quantize_row_mxfp4_ref`: `e: u8`, an E8M0 scale, then `qs: [u8; 16]`.
//! NVFP4, as `quantize_row_nvfp4_ref`: `d: [u8; 4]`, unsigned E4M3 scales, then `qs: [u8; 32]`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::format::{FP4_LEVELS, Precision};

/// The code of NVFP4's largest scale, 448, and the value above which a scale is too large for it.
const LARGEST_SCALE: u32 = 0x7e;
const SCALE_LIMIT: f32 = 464.0;

#[simd]
pub fn encode_mxfp4<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let x = block.sub_block::<32>(0);
    let e = logarithm(largest(x), Precision::F32).max(2) - 2;
    packed.put(0, 0, e);
    put_codes(packed, 1, x, Floats::from_bits((e + 2) << 23) * 0.125);
}

#[simd]
pub fn encode_nvfp4<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    for j in 0..4 {
        let x = block.sub_block::<16>(j);
        let scale = largest(x) / 6.0;
        packed.note_overflow(scale.simd_gt(SCALE_LIMIT));
        let subnormal = to_code((scale * 512.0 + 0.5).min(7.0));
        let normal = ((scale.to_bits() + (1 << 19)) >> 20) - (120 << 3);
        // ggml stores 448 for every scale that rounds to 256 or more.
        let normal =
            normal.simd_ge(15 << 3).select(Words::splat(scale.simd, LARGEST_SCALE), normal);
        let code = scale.simd_lt(1.0 / 64.0).select(subnormal, normal);
        packed.put(j, 0, code);

        let stored = Floats::from_bits((code + (120 << 3)) << 20);
        let stored =
            code.simd_lt(8).select(code.cast_signed().to_float::<Floats<S>>() / 512.0, stored);
        put_codes(packed, 4 + 8 * j, x, stored * 0.5);
    }
}

/// Each value takes the nearest multiple of `unit` among the levels, the smaller one on a tie.
#[inline(always)]
fn put_codes<S: Simd, const N: usize>(
    packed: &mut Packed<S>,
    start: usize,
    x: &[Floats<S>; N],
    unit: Floats<S>,
) {
    for i in 0..N {
        let magnitude = only(unit.simd_gt(0.0), x[i].abs());
        let mut code = Words::splat(unit.simd, 0);
        for level in 0..7 {
            code += one_if(
                magnitude.simd_gt(unit * ((FP4_LEVELS[level] + FP4_LEVELS[level + 1]) / 2.0)),
            );
        }
        let sign = one_if(x[i].simd_lt(0.0) & code.simd_gt(0)) << 3;
        packed.put(start + i % (N / 2), i / (N / 2) * 4, code | sign);
    }
}
