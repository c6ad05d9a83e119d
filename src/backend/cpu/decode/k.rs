//! The K-quants and IQ4_XS, whose sub-block scales are themselves quantized.

use super::block::EncodedBlock;
use crate::format::IQ4_LEVELS;

#[inline(always)]
pub fn q2_k(block: EncodedBlock, i: usize) -> f32 {
    let scale = block.half(80) * block.bits(i / 16, 0, 4) as f32;
    let min = block.half(82) * block.bits(i / 16, 4, 4) as f32;
    scale * block.two_bits(16, i) as f32 - min
}

#[inline(always)]
pub fn q3_k(block: EncodedBlock, i: usize) -> f32 {
    let j = i / 16;
    let scale = block.nibble(96, 8, j) | block.bits(104 + j % 4, j / 4 * 2, 2) << 4;
    let code = block.two_bits(32, i) | block.bits(i % 32, i / 32, 1) << 2;
    block.half(108) * (scale as f32 - 32.0) * (code as f32 - 4.0)
}

#[inline(always)]
fn affine(block: EncodedBlock, j: usize, code: usize) -> f32 {
    let six_bits = |first: usize, nibble: usize| match j {
        ..4 => block.bits(first + j, 0, 6),
        _ => block.bits(8 + j, 4 * nibble, 4) | block.bits(first + j - 4, 6, 2) << 4,
    };
    block.half(0) * six_bits(4, 0) as f32 * code as f32 - block.half(2) * six_bits(8, 1) as f32
}

#[inline(always)]
pub fn q4_k(block: EncodedBlock, i: usize) -> f32 {
    affine(block, i / 32, block.nibble(16 + i / 64 * 32, 32, i % 64))
}

#[inline(always)]
pub fn q5_k(block: EncodedBlock, i: usize) -> f32 {
    let fifth_bit = block.bits(16 + i % 32, i / 32, 1);
    affine(block, i / 32, block.nibble(48 + i / 64 * 32, 32, i % 64) | fifth_bit << 4)
}

#[inline(always)]
pub fn q6_k(block: EncodedBlock, i: usize) -> f32 {
    let code = block.nibble(i / 128 * 64, 64, i % 128) | block.two_bits(128, i) << 4;
    block.half(208) * block.signed(192 + i / 16) * (code as f32 - 32.0)
}

#[inline(always)]
pub fn iq4_xs(block: EncodedBlock, i: usize) -> f32 {
    let j = i / 32;
    let scale = block.bits(4 + j / 2, j % 2 * 4, 4) | block.bits(2 + j / 4, j % 4 * 2, 2) << 4;
    let level = IQ4_LEVELS[block.nibble(8 + 16 * j, 16, i % 32)];
    block.half(0) * (scale as f32 - 32.0) * f32::from(level)
}
