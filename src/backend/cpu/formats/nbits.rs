//! Blockwise RTN, as ONNX Runtime's `MlasQuantizeBlockwise` and `MlasQDQQuantizeBlockwise`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::format::{NBits, Precision};

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, format: NBits, packed: &mut Packed<S>) {
    let top = ((1 << format.bits) - 1) as f32;
    let middle = 1 << (format.bits - 1);
    let flip = flip_of(format);
    for (index, x) in block.x.chunks_exact(format.group_len).enumerate() {
        let start = index * format.geometry().sub_block_bytes();
        let (min, max) = extremes(x);
        let (scale, zero_point) = if format.symmetric {
            let absmax = max.abs().simd_gt(min.abs()).select(max, min);
            (-absmax / middle as f32, splat(absmax.simd, middle as f32))
        } else {
            let (min, max) = (only(min.simd_le(0.0), min), only(max.simd_ge(0.0), max));
            let scale = (max - min) / top;
            (scale, only(scale.simd_ne(0.0), -min / scale).round().max(0.0).min(top))
        };
        let scale = put_scale(packed, start + format.code_bytes(), scale, format.scale);
        packed.put(start + format.code_bytes() + 4, 0, to_code(zero_point));

        let multiplier = ratio(1.0, scale);
        for (word, x) in x.chunks_exact(32 / format.bits).enumerate() {
            let mut codes = Words::splat(scale.simd, 0);
            for &value in x.iter().rev() {
                let q = if format.standard {
                    (value * multiplier).round() + zero_point
                } else {
                    (value * multiplier + zero_point).round()
                };
                codes = (codes << format.bits as u32) | (to_code(q.max(0.0).min(top)) ^ flip);
            }
            packed.put(start + 4 * word, 0, codes);
        }
    }
}

/// Returns the scale to quantize with. ONNX Runtime rounds it to f16 first, but to bf16 only after.
#[inline(always)]
fn put_scale<S: Simd>(
    packed: &mut Packed<S>,
    byte: usize,
    scale: Floats<S>,
    precision: Precision,
) -> Floats<S> {
    match precision {
        Precision::F16 => return packed.put_half(byte, scale),
        Precision::BF16 => packed.put(byte, 0, to_bfloat(scale)),
        Precision::F32 => packed.put(byte, 0, scale.to_bits()),
    }
    scale
}

/// XORed into a code to make it two's complement, in the formats whose codes are signed.
fn flip_of(format: NBits) -> u32 {
    u32::from(format.standard && format.symmetric) << (format.bits - 1)
}

#[inline(always)]
pub fn put_scales<S: Simd>(
    packed: &mut Packed<S>,
    format: NBits,
    j: usize,
    scale: Words<S>,
    zero_point: Words<S>,
) {
    let byte = j * format.geometry().sub_block_bytes() + format.code_bytes();
    packed.put(byte, 0, scale);
    packed.put(byte + 4, 0, zero_point | (u32::from(format.symmetric) << (format.bits - 1)));
}

#[inline(always)]
pub fn put_code<S: Simd>(packed: &mut Packed<S>, format: NBits, i: usize, code: Words<S>) {
    let (start, bit) = (
        i / format.group_len * format.geometry().sub_block_bytes(),
        i % format.group_len * format.bits,
    );
    packed.put(start + bit / 8, bit % 8, code ^ flip_of(format));
}
