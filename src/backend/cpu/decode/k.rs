//! The K-quants and IQ4_XS, whose sub-block scales are themselves quantized.
//!
//! A decoder returns run `r` of a block: its weights from 16 r on. A run has one scale, and its
//! codes lie in consecutive bytes, so the compiler makes one vector of it.

use super::block::{EncodedBlock, RUN};
use crate::format::IQ4_LEVELS;

#[inline(always)]
pub fn q2_k(block: EncodedBlock, r: usize) -> [f32; RUN] {
    let scale = block.half(80) * block.bits(r, 0, 4) as f32;
    let min = block.half(82) * block.bits(r, 4, 4) as f32;
    let codes = two_bits(block, 16, r);
    scaled(codes, scale, min)
}

#[inline(always)]
pub fn q3_k(block: EncodedBlock, r: usize) -> [f32; RUN] {
    let scale_code = block.nibble(96, 8, r) | block.bits(104 + r % 4, r / 4 * 2, 2) << 4;
    let scale = block.half(108) * (scale_code as f32 - 32.0);
    let low = two_bits(block, 32, r);
    let high = one_bit(block, 0, r);
    centred(joined(low, high, 2), 4.0, scale)
}

#[inline(always)]
pub fn q4_k(block: EncodedBlock, r: usize) -> [f32; RUN] {
    affine(block, r / 2, four_bits(block, 16, r))
}

#[inline(always)]
pub fn q5_k(block: EncodedBlock, r: usize) -> [f32; RUN] {
    let low = four_bits(block, 48, r);
    let high = one_bit(block, 16, r);
    affine(block, r / 2, joined(low, high, 4))
}

#[inline(always)]
pub fn q6_k(block: EncodedBlock, r: usize) -> [f32; RUN] {
    let scale = block.half(208) * block.signed(192 + r);
    let low = block.run(r / 8 * 64 + r % 4 * RUN, r / 4 % 2 * 4, 4);
    let high = two_bits(block, 128, r);
    centred(joined(low, high, 4), 32.0, scale)
}

#[inline(always)]
pub fn iq4_xs(block: EncodedBlock, r: usize) -> [f32; RUN] {
    let j = r / 2;
    let scale_code = block.bits(4 + j / 2, j % 2 * 4, 4) | block.bits(2 + j / 4, j % 4 * 2, 2) << 4;
    let scale = block.half(0) * (scale_code as f32 - 32.0);
    let codes = block.run(8 + j * RUN, r % 2 * 4, 4);
    let mut weights = [0.0; RUN];
    for i in 0..RUN {
        weights[i] = scale * f32::from(IQ4_LEVELS[usize::from(codes[i])]);
    }
    weights
}

/// The weights that the `codes` give in sub-block `j` of Q4_K or Q5_K.
#[inline(always)]
fn affine(block: EncodedBlock, j: usize, codes: [u8; RUN]) -> [f32; RUN] {
    let six_bits = |first: usize, nibble: usize| match j {
        ..4 => block.bits(first + j, 0, 6),
        _ => block.bits(8 + j, 4 * nibble, 4) | block.bits(first + j - 4, 6, 2) << 4,
    };
    let scale = block.half(0) * six_bits(4, 0) as f32;
    let min = block.half(2) * six_bits(8, 1) as f32;
    scaled(codes, scale, min)
}

/// scale · code − min
#[inline(always)]
fn scaled(codes: [u8; RUN], scale: f32, min: f32) -> [f32; RUN] {
    let mut weights = [0.0; RUN];
    for i in 0..RUN {
        weights[i] = scale * f32::from(codes[i]) - min;
    }
    weights
}

/// scale · (code − centre)
#[inline(always)]
fn centred(codes: [u8; RUN], centre: f32, scale: f32) -> [f32; RUN] {
    let mut weights = [0.0; RUN];
    for i in 0..RUN {
        weights[i] = scale * (f32::from(codes[i]) - centre);
    }
    weights
}

/// Puts the `high` bits above the `width` low ones.
#[inline(always)]
fn joined(mut low: [u8; RUN], high: [u8; RUN], width: usize) -> [u8; RUN] {
    for i in 0..RUN {
        low[i] |= high[i] << width;
    }
    low
}

/// From 32 bytes at `start`, in which each bit serves 32 weights.
#[inline(always)]
fn one_bit(block: EncodedBlock, start: usize, r: usize) -> [u8; RUN] {
    block.run(start + r % 2 * RUN, r / 2, 1)
}

/// From 64 bytes at `start`, in the order of Q2_K's `qs`.
#[inline(always)]
fn two_bits(block: EncodedBlock, start: usize, r: usize) -> [u8; RUN] {
    block.run(start + r / 8 * 32 + r % 2 * RUN, r / 2 % 4 * 2, 2)
}

/// From 128 bytes at `start`, in the order of Q4_K's `qs`.
#[inline(always)]
fn four_bits(block: EncodedBlock, start: usize, r: usize) -> [u8; RUN] {
    block.run(start + r / 4 * 32 + r % 2 * RUN, r / 2 % 2 * 4, 4)
}
