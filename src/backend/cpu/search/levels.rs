//! Fits x ≈ scale · q over IQ4's non-linear levels, as ggml's `quantize_row_iq4_nl_impl` does.

use fearless_simd::{prelude::*, u8x16, u8x64};
use fearless_simd_macros::simd;

use super::NEGLIGIBLE;
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::pairs::IntPairs;
use crate::format::IQ4_LEVELS;

/// ggml's `best_index_int8` as byte shuffles. Midpoints between levels are multiples of ½, so ⌊2x⌋
/// decides. Its range is cut into 16 cells of 32, each with at most two midpoints.
struct Cells {
    /// The code at the start of each cell.
    first_codes: [u8; 16],
    /// Where in the cell the code rises, less one; 31 if it does not.
    rises: [[u8; 16]; 2],
}

const CELLS: Cells = {
    let mut cells = Cells { first_codes: [0; 16], rises: [[31; 16]; 2] };
    let mut code = 0;
    while code < 15 {
        let last_below = (IQ4_LEVELS[code] as i32 + IQ4_LEVELS[code + 1] as i32 + 255) as usize;
        let mut cell = last_below / 32;
        cells.rises[(cells.rises[0][cell] != 31) as usize][cell] = (last_below % 32) as u8;
        while cell < 15 {
            cell += 1;
            cells.first_codes[cell] += 1;
        }
        code += 1;
    }
    cells
};

#[inline(always)]
fn look_up<S: Simd>(table: [u8; 16], indices: u8x64<S>) -> u8x64<S> {
    u8x64::block_splat(u8x16::load_array(indices.simd, table)).swizzle_dyn_within_blocks(indices)
}

/// The codes of the levels nearest to `multiplier` times four values, one in each byte of a lane.
/// Ties go up.
#[inline(always)]
pub fn nearest_codes<S: Simd>(x: &[Floats<S>; 4], multiplier: Floats<S>) -> Words<S> {
    let twice = multiplier + multiplier;
    let (mut even, mut odd) = (Words::splat(twice.simd, 0), Words::splat(twice.simd, 0));
    for i in [2, 0] {
        even = (even << 16) | half_steps(twice * x[i]);
        odd = (odd << 16) | half_steps(twice * x[i + 1]);
    }
    let cell = (((even >> 5) & 0x000f_000f) | ((odd << 3) & 0x0f00_0f00)).to_bytes();
    let place = ((even & 0x001f_001f) | ((odd << 8) & 0x1f00_1f00)).to_bytes();
    codes_in(cell, place).bitcast()
}

/// The codes of the levels nearest to x, from ⌊2x⌋.
#[inline(always)]
pub fn codes_of_pairs<S: Simd>(twice: IntPairs<S>) -> IntPairs<S> {
    let steps = twice.max(-256).min(255) + 256;
    // The high bytes are all zero, and so are their codes.
    codes_in((steps >> 5).to_bytes(), (steps & 31).to_bytes()).bitcast()
}

#[inline(always)]
pub fn levels_of_pairs<S: Simd>(codes: IntPairs<S>) -> IntPairs<S> {
    (look_up(bytemuck::cast(IQ4_LEVELS), codes.to_bytes()).bitcast::<IntPairs<S>>() << 8) >> 8
}

#[inline(always)]
fn codes_in<S: Simd>(cell: u8x64<S>, place: u8x64<S>) -> u8x64<S> {
    let place = place.cast_signed();
    let mut codes = look_up(CELLS.first_codes, cell);
    for rises in CELLS.rises {
        codes = place.simd_gt(look_up(rises, cell).cast_signed()).select(codes + 1, codes);
    }
    codes
}

/// ⌊x⌋ + 256, from 0 to 511.
#[inline(always)]
fn half_steps<S: Simd>(x: Floats<S>) -> Words<S> {
    (x.floor().max(-256.0).min(255.0) + (8_388_608.0 + 256.0)).to_bits() & 0x1ff
}

/// Maps the signed absmax to 127, then to −134 … −120, and returns the best least-squares scale.
#[simd]
pub fn fit_levels<S: Simd>(simd: S, x: &[Floats<S>; 32], w: &[Floats<S>; 32]) -> Floats<S> {
    let absmax = absmax(x);
    let counts = absmax.abs().simd_ge(NEGLIGIBLE);
    let zero = splat(simd, 0.0);
    let (mut scale, mut best) = (zero, zero);
    for k in 0..16 {
        let multiplier =
            only(counts, if k == 0 { 1.0 / (absmax / 127.0) } else { (k - 135) as f32 / absmax });
        let (mut sum_xq, mut sum_qq) = (zero, zero);
        for (x, w) in x.as_chunks().0.iter().zip(w.as_chunks::<4>().0) {
            let codes = nearest_codes(x, multiplier).to_bytes();
            let levels: Ints<S> = look_up(bytemuck::cast(IQ4_LEVELS), codes).bitcast();
            for i in 0..4 {
                let q: Floats<S> = ((levels << (24 - 8 * i as u32)) >> 24).to_float();
                let wq = w[i] * q;
                sum_xq += wq * x[i];
                sum_qq += wq * q;
            }
        }
        let solvable = sum_qq.simd_gt(0.0);
        let wins =
            Mask::splat(simd, k == 0) | (solvable & (sum_xq * sum_xq).simd_gt(best * sum_qq));
        scale = wins.select(only(solvable, sum_xq / sum_qq), scale);
        best = wins.select(scale * sum_xq, best);
    }
    only(counts, scale)
}
