//! Encodes a block with the search of `Effort::Fast`. Each format supplies only its bit layout.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::fields::{put_code, put_scales, stored_bits};
use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::search::factors::product;
use crate::backend::cpu::search::fast::{FastFit, SubBlock};
use crate::backend::cpu::search::line::Line;
use crate::format::{FastSearch, Format, Precision, ScaleStorage, Shift};

#[inline(always)]
pub fn encode<S: Simd>(
    block: &FloatBlock<S>,
    format: Format,
    search: &FastSearch,
    packed: &mut Packed<S>,
) {
    match (block.x.len(), format.geometry().sub_block_len) {
        (32, _) => encode_block::<S, 16, 1>(block, format, search, packed),
        (_, 32) => encode_block::<S, 16, 8>(block, format, search, packed),
        _ => encode_block::<S, 8, 16>(block, format, search, packed),
    }
}

/// For `COUNT` sub-blocks of `N` pairs.
#[simd]
fn encode_block<S: Simd, const N: usize, const COUNT: usize>(
    block: &FloatBlock<S>,
    format: Format,
    search: &FastSearch,
    packed: &mut Packed<S>,
) {
    let (simd, len) = (block.token(), 2 * N);
    let (zero, has_offset) = (splat(simd, 0.0), search.levels.shift == Shift::Offset);
    let none = Line::new(zero, zero);
    let mut sub_blocks = [SubBlock::<S, N>::zero(simd); COUNT];
    let mut fits = [FastFit { line: none, mean_q: zero, costs: none }; COUNT];
    let [mut scales, mut offsets, mut scale_costs, mut offset_costs] = [[zero; COUNT]; 4];
    for j in 0..COUNT {
        sub_blocks[j].load(&block.x[j * len..], block.importance_of(j, len), search);
    }
    for j in 0..COUNT {
        fits[j] = sub_blocks[j].fit(simd, search);
        (scales[j], offsets[j]) = (fits[j].line.scale, fits[j].line.offset);
        (scale_costs[j], offset_costs[j]) = (fits[j].costs.scale, fits[j].costs.offset);
    }

    // The block's two f16 fields: its scale and offset, or `d` and `dmin` of a super-block.
    let halves = match search.levels.scales {
        ScaleStorage::Coded { low, high } => Line::new(
            fit_factor(&scales, &scale_costs, low, high),
            if has_offset { fit_factor(&offsets, &offset_costs, 0.0, high) } else { zero },
        ),
        _ => fits[0].line,
    };
    let d = stored_bits(packed, halves.scale, Precision::F16);
    let dmin = stored_bits(packed, halves.offset.abs(), Precision::F16);
    let halves = Line::new(from_half(d), -from_half(dmin));

    for j in 0..COUNT {
        let line = if let ScaleStorage::Coded { low, high } = search.levels.scales {
            let codes = choose_codes(&sub_blocks[j], &fits[j], &halves, (low, high), search);
            put_scales(packed, format, j, to_code(codes.scale - low), to_code(codes.offset));
            product(&codes, &halves)
        } else {
            halves
        };
        let ruler = sub_blocks[j].ruler(&line, search);
        for i in (0..len).step_by(4) {
            put_code(packed, format, j * len + i, sub_blocks[j].codes(i, &ruler, search));
        }
    }
    if COUNT == 1 {
        let offset = stored_bits(packed, halves.offset, Precision::F16);
        put_scales(packed, format, 0, d, offset);
    } else {
        packed.put(format.factors_at(), 0, d);
        // Where a format has no minimums, this is zero.
        packed.put(format.factors_at() + 2, 0, dmin);
    }
}

/// Fits `d` or `dmin`: maps the absmax of the sub-blocks' values to the outermost code, then moves
/// the result by up to 5% by least squares, weighted by the imatrix.
#[inline(always)]
fn fit_factor<S: Simd>(
    values: &[Floats<S>],
    costs: &[Floats<S>],
    low: f32,
    high: f32,
) -> Floats<S> {
    let factor = absmax(values) / if low < 0.0 { low } else { high };
    let multiplier = ratio(1.0, factor);
    let [mut sum_rq, mut sum_qq] = [splat(factor.simd, 0.0); 2];
    for (&value, &cost) in values.iter().zip(costs) {
        let q = nearest_level(value * multiplier, low, high);
        sum_rq += cost * q * (value * multiplier - q);
        sum_qq += cost * q * q;
    }
    factor * (quotient(sum_rq, sum_qq).max(-0.05).min(0.05) + 1.0)
}

/// Quantizes a sub-block's scale and minimum: to the nearest codes, unless a neighbour fits better.
#[inline(always)]
fn choose_codes<S: Simd, const N: usize>(
    sub_block: &SubBlock<S, N>,
    FastFit { line, mean_q, .. }: &FastFit<S>,
    factors: &Line<S>,
    (low, high): (f32, f32),
    search: &FastSearch,
) -> Line<S> {
    let per_min = ratio(1.0, factors.offset);
    let scale_code = quotient(line.scale, factors.scale);
    let mut best = Line::new(
        nearest_level(scale_code, low, high),
        nearest_level(line.offset * per_min, 0.0, high),
    );
    if search.neighbours == 1 {
        return best;
    }
    let mut least_error = splat(per_min.simd, f32::MAX);
    let reach = (search.neighbours - 1) as f32;
    let first_scale = nearest_level(scale_code - reach / 2.0, low, high - reach);
    for across in 0..search.neighbours {
        let scale = first_scale + across as f32;
        // Least squares for the new scale: the offset changes by −Δscale · mean(q).
        let offset = line.offset - (scale * factors.scale - line.scale) * *mean_q;
        let first_min = nearest_level(offset * per_min - reach / 2.0, 0.0, high - reach);
        for up in 0..if search.levels.shift == Shift::Offset { search.neighbours } else { 1 } {
            let codes = Line::new(scale, first_min + up as f32);
            let error = sub_block.error(&codes, factors, search);
            best.replace_where(error.simd_lt(least_error), codes);
            least_error = least_error.min(error);
        }
    }
    best
}
