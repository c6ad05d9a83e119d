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

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::panel::Panel;
use crate::backend::cpu::search::costs::column_costs;
use crate::backend::cpu::search::grid::Costs;
use crate::backend::cpu::search::lattice::{fit_scale, level_of, odd_multiple, split_signs};
use crate::format::Format::{self, *};
use crate::format::{Lattice, SALIENCE};

#[simd]
pub fn encode<S: Simd>(
    block: &FloatBlock<S>,
    format: Format,
    lattice: &Lattice,
    packed: &mut Packed<S>,
) {
    let simd = block.token();
    let zero = splat(simd, 0.0);
    let len = format.geometry().sub_block_len;
    let step = largest(block.x) * lattice.step_per_absmax();

    let group_len = lattice.grid.group_len;
    let mut costs = Costs::new(simd);
    let mut targets = [zero; 32];
    // Σw·x·q and Σw·q², with q in units of the step. The least-squares step is their quotient.
    let (mut sum_xq, mut sum_qq) = (zero, zero);
    for j in 0..256 / len {
        let w = block.importance_of(j, len).unwrap_or(&[1.0; 32]);
        let signs = split_signs(&block.x[j * len..][..len], w, lattice.signs, &mut targets);
        let fit = fit_scale(step, &targets[..len], w, lattice, &mut costs);
        put_scale(packed, format, j, to_code(fit.code), signs);
        let (mut own_xq, mut own_qq) = (zero, zero);
        for g in 0..len / group_len {
            let first = g * group_len;
            let point = fit.point(g, &targets[first..], lattice, &mut costs);
            let index = (j * len + first) / group_len;
            put_point(packed, format, index, position_of(point, lattice), point >> 16);
            for i in 0..group_len {
                let q = odd_multiple(fit.code) * level_of(point, i, lattice);
                own_xq += q * w[first + i] * targets[first + i];
                own_qq += q * w[first + i] * q;
            }
        }
        sum_xq += own_xq;
        sum_qq += own_qq;
    }

    let d = only(sum_qq.simd_gt(0.0), sum_xq / sum_qq) * (lattice.search.gain / lattice.unit);
    put_d(packed, format, d);
}

/// GPTQ, eight columns at a time: BlockLDLQ in QuIP# (Tseng et al., 2024). `d` is fixed first, each
/// sub-block's scale when it is reached, and each point from values that have all earlier errors.
///
/// No other column can make up for a salient one. So its weight is never clipped, and in the end
/// `d` moves by the least-squares step Σ w·q·(x − q) over those columns / Σ w·q² over all.
#[simd]
pub fn encode_with_feedback<S: Simd>(
    block: &FloatBlock<S>,
    format: Format,
    lattice: &Lattice,
    panel: &mut Panel<S>,
    packed: &mut Packed<S>,
) {
    let (simd, len, search) = (block.token(), format.geometry().sub_block_len, lattice.search);
    let (mut x, mut w) = ([splat(simd, 0.0); 256], [1.0; 256]);
    x.copy_from_slice(block.x);
    w.iter_mut()
        .zip(column_costs(block.importance_of(0, 256).unwrap_or_default()))
        .for_each(|(w, it)| *w = it);
    let salient = w.iter().sum::<f32>() * (SALIENCE / 256.0);
    let mut d = largest(&x) * lattice.d_per_absmax();
    for k in (0..256).filter(|&k| w[k] > salient) {
        d = d.max(x[k].abs() * lattice.d_per_salient());
    }
    let d = from_half(packed.checked_half(d));
    let stored_step = d * lattice.unit;
    let (mut pull, mut sum_qq) = (splat(simd, 0.0), splat(simd, 0.0));
    let step = stored_step * (1.0 / search.gain);

    let (groups, mut costs) = (8 / lattice.grid.group_len, Costs::new(simd));
    let mut targets = [step; 32];
    for j in 0..256 / len {
        let (x, w) = (&mut x[j * len..][..len], &w[j * len..][..len]);
        panel.correct(x);
        drop_signs_of_zeros(x);
        split_signs(x, w, lattice.signs, &mut targets);
        let fit = fit_scale(step, &targets[..len], w, lattice, &mut costs);
        let odd = odd_multiple(fit.code);
        let mut all_signs = Words::splat(simd, 0);
        for first in (0..len).step_by(8) {
            drop_signs_of_zeros(&mut x[first..][..8]);
            let signs = split_signs(&x[first..][..8], &w[first..], lattice.signs, &mut targets);
            all_signs |= signs << first as u32;
            let mut points = [signs; 2];
            for g in 0..groups {
                let targets = &targets[g * lattice.grid.group_len..];
                points[g] = fit.point(first / 8 * groups + g, targets, lattice, &mut costs);
                let index = (j * len + first) / 8 * groups + g;
                put_point(packed, format, index, position_of(points[g], lattice), points[g] >> 16);
            }
            for i in 0..8 {
                let level = level_of(points[i * groups / 8], i % lattice.grid.group_len, lattice);
                let stored = (stored_step * odd * level).to_bits() ^ ((signs >> i as u32) << 31);
                let (stored, w) = (Floats::from_bits(stored), w[first + i]);
                let error = x[first + i] - stored;
                sum_qq += stored * w * stored;
                if w > salient {
                    pull += stored * w * error;
                }
                panel.pass_on(error, &mut x[first + i + 1..]);
            }
        }
        put_scale(packed, format, j, to_code(fit.code), all_signs);
    }
    let change = only(sum_qq.simd_gt(0.0), pull / sum_qq).max(-0.5).min(1.0);
    put_d(packed, format, d * (change + 1.0));
}

/// A GPU's arithmetic may lose them, and they would be stored.
#[inline(always)]
fn drop_signs_of_zeros<S: Simd>(values: &mut [Floats<S>]) {
    for value in values {
        *value = only(value.simd_ne(0.0), *value);
    }
}

#[inline(always)]
fn position_of<S: Simd>(point: Words<S>, lattice: &Lattice) -> Words<S> {
    let positions = lattice.grid.positions();
    Words::from_fn(point.simd, |lane| positions[usize::from(point[lane] as u16)].into())
}

#[inline(always)]
fn put_d<S: Simd>(packed: &mut Packed<S>, format: Format, d: Floats<S>) {
    if format != IQ1_M {
        packed.put_half(0, d);
        return;
    }
    let half = packed.checked_half(d);
    for nibble in 0..4 {
        packed.put(49 + 2 * nibble, 4, (half >> (4 * nibble as u32)) & 15);
    }
}

/// Stores the grid index of group `g` of the block, and in IQ1 the sign of its shift.
#[inline(always)]
pub fn put_point<S: Simd>(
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
pub fn put_scale<S: Simd>(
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
