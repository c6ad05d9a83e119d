//! The i-quants IQ1, IQ2 and IQ3. All but IQ1_M start with `d: f16`, which is followed by:
//!
//! - IQ1_S: `qs: [u8; 32]`, `qh: [u16; 8]` with 4 × 3 high index bits, a scale and a shift's sign.
//! - IQ1_M: `qs: [u8; 32]`, `qh: [u8; 16]` with 3 high index bits and a shift's sign per nibble,
//!   `scales: [u16; 4]` with four scales and a nibble of `d` each.
//! - IQ2_XXS: for each sub-block four grid indices, then a u32 with its signs and its scale.
//! - IQ2_XS: `qs: [u16; 32]` with a grid index and its signs each, `scales: [u8; 8]`.
//! - IQ2_S: `qs: [u8; 32]`, `signs: [u8; 32]`, `qh: [u8; 8]`, `scales: [u8; 8]`.
//! - IQ3_XXS: `qs: [u8; 64]`, then for each sub-block a u32 as in IQ2_XXS.
//! - IQ3_S: `qs: [u8; 64]`, `qh: [u8; 8]`, `signs: [u8; 32]`, `scales: [u8; 4]`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{Block, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::grid::Costs;
use crate::backend::cpu::search::lattice::fit_lattice;
use crate::format::Format::{self, *};
use crate::format::Lattice;

#[simd]
pub fn encode<S: Simd>(
    block: &Block<S>,
    format: Format,
    lattice: &Lattice,
    packed: &mut Packed<S>,
) {
    let simd = block.token();
    let zero = splat(simd, 0.0);
    let len = format.layout().sub_block_len;
    let (mut guesses, mut greatest) = ([zero; 16], zero);
    for j in 0..256 / len {
        guesses[j] = absmax(&block.x[j * len..][..len]).abs() / lattice.search.absmax_level;
        greatest = greatest.max(guesses[j]);
    }
    let step = greatest / (2 * lattice.scale_codes - 1) as f32;

    let (groups, positions) = (len / lattice.grid.group_len, lattice.grid.positions());
    let mut costs = Costs::new(simd);
    let (mut sum_xq, mut sum_qq) = (zero, zero);
    for j in 0..256 / len {
        let w = block.importance_of(j, len).unwrap_or(&[1.0; 32]);
        let fit = fit_lattice(step, guesses[j], &block.x[j * len..][..len], w, lattice, &mut costs);
        sum_xq += fit.sum_xq;
        sum_qq += fit.sum_qq;
        put_scale(packed, format, j, to_code(fit.scale_code), fit.signs);
        for g in 0..groups {
            let point = fit.points[g];
            let position =
                Words::from_fn(simd, |lane| positions[usize::from(point[lane] as u16)].into());
            put_point(packed, format, j * groups + g, position, point >> 16);
        }
    }

    let d = only(sum_qq.simd_gt(0.0), sum_xq / sum_qq) * (lattice.search.gain / lattice.unit);
    if format == IQ1_M {
        let half = packed.checked_half(d);
        for nibble in 0..4 {
            packed.put(49 + 2 * nibble, 4, (half >> (4 * nibble as u32)) & 15);
        }
    } else {
        packed.put_half(0, d);
    }
}

/// Stores the grid index of group `g` of the block, and in IQ1 the sign of its shift.
#[inline(always)]
fn put_point<S: Simd>(
    packed: &mut Packed<S>,
    format: Format,
    g: usize,
    position: Words<S>,
    down: Words<S>,
) {
    let (low, high) = (position & 0xff, position >> 8);
    match format {
        IQ1_M => packed.put(g, 0, low),
        IQ2_XXS => packed.put(2 + g / 4 * 8 + g % 4, 0, low),
        IQ2_XS => packed.put(2 + 2 * g, 0, position),
        _ => packed.put(2 + g, 0, low),
    }
    match format {
        IQ1_S => packed.put(34 + g / 4 * 2, 0, (high << (g as u32 % 4 * 3)) | (down << 15)),
        IQ1_M => packed.put(32 + g / 2, g % 2 * 4, high | (down << 3)),
        IQ2_S => packed.put(66 + g / 4, g % 4 * 2, high),
        IQ3_S => packed.put(66 + g / 8, g % 8, high),
        _ => {}
    }
}

#[inline(always)]
fn put_scale<S: Simd>(
    packed: &mut Packed<S>,
    format: Format,
    j: usize,
    scale: Words<S>,
    signs: Words<S>,
) {
    match format {
        IQ1_S => packed.put(34 + 2 * j, 12, scale),
        IQ1_M => packed.put(48 + j / 4 * 2, j % 4 * 3, scale),
        IQ2_XS => {
            packed.put(66 + j / 2, j % 2 * 4, scale);
            packed.put(2 + 4 * j, 9, signs & 0x7f);
            packed.put(4 + 4 * j, 9, (signs >> 8) & 0x7f);
        }
        IQ2_S => {
            packed.put(74 + j / 2, j % 2 * 4, scale);
            packed.put(34 + 2 * j, 0, signs);
        }
        IQ3_S => {
            packed.put(106 + j / 2, j % 2 * 4, scale);
            packed.put_across(74 + 4 * j, signs);
        }
        _ => {
            let mut word = scale << 28;
            for octet in 0..4 {
                word |= ((signs >> (8 * octet)) & 0x7f) << (7 * octet);
            }
            packed.put_across(if format == IQ2_XXS { 6 + 8 * j } else { 66 + 4 * j }, word);
        }
    }
}
