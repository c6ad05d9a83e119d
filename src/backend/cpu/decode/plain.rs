//! The formats with one level of scales.

use super::block::EncodedBlock;
use crate::format::{FP4_LEVELS, IQ4_LEVELS};

#[inline(always)]
pub fn q1_0(block: EncodedBlock, i: usize) -> f32 {
    if block.bits(2 + i / 8, i % 8, 1) == 1 { block.half(0) } else { -block.half(0) }
}

#[inline(always)]
pub fn q2_0(block: EncodedBlock, i: usize) -> f32 {
    (block.bits(2 + i / 4, i % 4 * 2, 2) as f32 - 1.0) * block.half(0)
}

#[inline(always)]
pub fn q4_0(block: EncodedBlock, i: usize) -> f32 {
    (block.nibble(2, 16, i) as f32 - 8.0) * block.half(0)
}

#[inline(always)]
pub fn q4_1(block: EncodedBlock, i: usize) -> f32 {
    block.nibble(4, 16, i) as f32 * block.half(0) + block.half(2)
}

#[inline(always)]
fn five_bits(block: EncodedBlock, start: usize, i: usize) -> f32 {
    (block.nibble(start + 4, 16, i) | block.bits(start + i / 8, i % 8, 1) << 4) as f32
}

#[inline(always)]
pub fn q5_0(block: EncodedBlock, i: usize) -> f32 {
    (five_bits(block, 2, i) - 16.0) * block.half(0)
}

#[inline(always)]
pub fn q5_1(block: EncodedBlock, i: usize) -> f32 {
    five_bits(block, 4, i) * block.half(0) + block.half(2)
}

#[inline(always)]
pub fn q8_0(block: EncodedBlock, i: usize) -> f32 {
    block.signed(2 + i) * block.half(0)
}

#[inline(always)]
pub fn iq4_nl(block: EncodedBlock, i: usize) -> f32 {
    block.half(0) * f32::from(IQ4_LEVELS[block.nibble(2, 16, i)])
}

#[inline(always)]
pub fn tq1_0(block: EncodedBlock, i: usize) -> f32 {
    let (first_byte, len) = match i {
        ..160 => (0, 32),
        160..240 => (32, 16),
        _ => (48, 4),
    };
    let (digit, byte) = ((i - 5 * first_byte) / len, first_byte + i % len);
    let fraction = block.0[byte].wrapping_mul(3u8.pow(digit as u32));
    (f32::from((u16::from(fraction) * 3) >> 8) - 1.0) * block.half(52)
}

#[inline(always)]
pub fn tq2_0(block: EncodedBlock, i: usize) -> f32 {
    (block.two_bits(0, i) as f32 - 1.0) * block.half(64)
}

#[inline(always)]
fn fp4(code: usize) -> f32 {
    // Subtracted from zero, because the code for a negative zero decodes as a positive one.
    if code < 8 { FP4_LEVELS[code] } else { 0.0 - FP4_LEVELS[code - 8] }
}

#[inline(always)]
pub fn mxfp4(block: EncodedBlock, i: usize) -> f32 {
    let e = u32::from(block.0[0]);
    let unit = f32::from_bits(if e < 2 { 1 << (21 + e) } else { (e - 1) << 23 });
    fp4(block.nibble(1, 16, i)) * unit
}

#[inline(always)]
pub fn nvfp4(block: EncodedBlock, i: usize) -> f32 {
    let scale = match u32::from(block.0[i / 16]) {
        // E4M3's code for NaN.
        0x7f => 0.0,
        code if code & 0x7f < 8 => (code & 7) as f32 / 512.0,
        code => f32::from_bits(((code & 0x7f) + (120 << 3)) << 20),
    };
    fp4(block.nibble(4 + i / 16 * 8, 8, i % 16)) * (scale * 0.5)
}
