//! Round-to-nearest (RTN), as in llmcompressor, msModelSlim, bitsandbytes, MLX and comfy-kitchen.
//! `Rtn` has the layout.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, MAX_LEN, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::minifloat::{from_minifloat, to_minifloat};
use crate::format::{Code, Minifloat, Precision, Rtn, Rule, Scaling};

/// The clamp on x / scale: no code is larger, and it is finite in f16.
const LARGEST_QUOTIENT: f32 = 57_344.0;

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, format: Rtn, packed: &mut Packed<S>) {
    let (outer, precision) = (block.row.scale, format.precision);
    // Setting up room for the longest group takes about as long as encoding a short one.
    let quotients: &mut [_] =
        if format.group_len() <= 64 { &mut [outer; 64] } else { &mut [outer; MAX_LEN] };
    for (index, x) in block.x.chunks_exact(format.group_len()).enumerate() {
        let start = index * format.geometry().sub_block_bytes();
        let (scale_at, y) = (start + format.code_bytes(), &mut quotients[..x.len()]);
        let mut zero_point = block.row.zero_point;
        match (format.scaling, format.code) {
            (Scaling::Mx, Code::Float(float)) => {
                let power = power_for(x, float, format);
                put_power(packed, scale_at, power, x, y);
                // Where the scale underflows, MLX stores the least one, and divides by 1.
                for i in (0..x.len()).filter(|_| format.rule == Rule::Mlx) {
                    y[i] = power.simd_eq(0).select(x[i], y[i]);
                }
            }
            (Scaling::DualMx, Code::Float(float)) => {
                packed.put(scale_at + 4, 0, outer.to_bits());
                // Under an outer scale of zero, msModelSlim stores nothing but zeros.
                let (is_zero, mut inner) = (outer.simd_eq(0.0), [outer; 32]);
                divide(x, is_zero.select(splat(outer.simd, 1.0), outer), precision, &mut inner);
                let power = power_for(&inner, float, format);
                let power = is_zero.select(Words::splat(outer.simd, 0), power);
                put_power(packed, scale_at, power, &inner, y);
            }
            (Scaling::Nvfp4, _) => {
                let scale = narrowed(largest(x) / format.steps(), precision) * outer;
                let code = to_minifloat(scale, Minifloat::E4M3, false);
                // llmcompressor replaces a scale of zero by E4M3's epsilon, 0.125.
                let code = code.simd_eq(0).select(Words::splat(outer.simd, 0x20), code);
                packed.put(scale_at, 0, code);
                packed.put(scale_at + 4, 0, outer.to_bits());
                divide(x, from_minifloat(code, Minifloat::E4M3) / outer, Precision::F32, y);
            }
            (Scaling::E4M3, _) => {
                let scale = narrowed(largest(x) / format.steps(), precision);
                let code = to_minifloat(scale, Minifloat::E4M3, false);
                packed.put(scale_at, 0, code);
                let scale = from_minifloat(code, Minifloat::E4M3);
                for i in 0..x.len() {
                    y[i] = quotient(x[i], scale);
                }
            }
            (_, Code::Affine { .. }) => {
                let (scale, offset) = fit_affine(x, format);
                packed.note_overflow(!narrowed(scale, precision).is_finite());
                put_scale(packed, scale_at, narrowed(scale, precision), precision);
                put_scale(packed, scale_at + 4, narrowed(offset, precision), precision);
                // MLX takes the codes from the scale and the offset before they are rounded.
                for i in 0..x.len() {
                    y[i] = (x[i] - offset) / scale;
                }
            }
            (_, Code::Level(_)) => {
                let scale = largest(x);
                put_scale(packed, scale_at, scale, precision);
                let multiplier = ratio(1.0, scale);
                for i in 0..x.len() {
                    y[i] = x[i] * multiplier;
                }
            }
            _ => {
                let mut scale = outer;
                if let Scaling::Group(_) = format.scaling {
                    let (min, max) = extremes(x);
                    (scale, zero_point) = fit_range(min, max, format);
                }
                put_scale(packed, scale_at, scale, format.scale_precision().unwrap_or(precision));
                divide(x, scale, precision, y);
            }
        }
        if format.code.has_zero_point() {
            packed.put(scale_at + 4, 0, to_code(zero_point - format.origin()) & 0xff);
            for value in &mut *y {
                *value = narrowed(*value + zero_point, precision);
            }
        }
        put_codes(packed, start, y, format);
    }
}

/// The scale and zero point for a range that includes 0: compressed-tensors' `calculate_qparams`.
#[inline(always)]
pub fn fit_range<S: Simd>(min: Floats<S>, max: Floats<S>, format: Rtn) -> (Floats<S>, Floats<S>) {
    let ((low, high), precision) = (format.range(), format.precision);
    let (min, max, has_zero_point) = (min.min(0.0), max.max(0.0), format.code.has_zero_point());
    let span = if has_zero_point { narrowed(max - min, precision) } else { max.max(-min) };
    let scale = narrowed(span / format.steps(), precision);
    let fallback = splat(min.simd, format.fallback_scale());
    let is_zero = scale.simd_eq(0.0);
    let scale = if format.rule == Rule::LlmCompressor {
        is_zero.select(fallback, scale)
    } else {
        scale.max(fallback)
    };
    if !has_zero_point {
        return (scale, splat(min.simd, 0.0));
    }
    let zero_point = narrowed(low - narrowed(min / scale, precision), precision);
    // Where the scale is 0, llmcompressor's zero point is +∞, clamped, or NaN, cast to 0.
    let over_zero = only(min.simd_lt(0.0), splat(min.simd, high));
    (scale, is_zero.select(over_zero, nearest_level(zero_point, low, high)))
}

/// The scale and offset of `mx.quantize`. Code 0 is the end of the range that is further from zero,
/// and the scale is then stretched until zero is a level too.
#[inline(always)]
fn fit_affine<S: Simd>(x: &[Floats<S>], format: Rtn) -> (Floats<S>, Floats<S>) {
    let (min, max) = extremes(x);
    let step = ((max - min) / format.steps()).max(format.fallback_scale());
    let starts_low = min.abs().simd_gt(max.abs());
    let edge = starts_low.select(min, max);
    let scale = starts_low.select(step, -step);
    let steps_from_zero = (edge / scale).round_ties_even();
    let is_apart = steps_from_zero.simd_ne(0.0);
    (is_apart.select(edge / steps_from_zero, scale), only(is_apart, edge))
}

#[inline(always)]
fn put_scale<S: Simd>(packed: &mut Packed<S>, byte: usize, scale: Floats<S>, precision: Precision) {
    match precision {
        Precision::F32 => packed.put(byte, 0, scale.to_bits()),
        Precision::F16 => _ = packed.put_half(byte, scale),
        Precision::BF16 => packed.put(byte, 0, scale.to_bits() >> 16),
    }
}

#[inline(always)]
fn divide<S: Simd>(x: &[Floats<S>], scale: Floats<S>, precision: Precision, y: &mut [Floats<S>]) {
    for i in 0..x.len() {
        y[i] = narrowed((x[i] / scale).max(-LARGEST_QUOTIENT).min(LARGEST_QUOTIENT), precision);
    }
}

/// The shared E8M0 exponent of an MX group. For llmcompressor, see `generate_mx_scales`.
#[inline(always)]
fn power_for<S: Simd>(x: &[Floats<S>], float: Minifloat, format: Rtn) -> Words<S> {
    let (absmax, precision) = (largest(x), format.precision);
    if format.rounds_power_up() {
        return power_above(narrowed(absmax / format.steps(), precision));
    }
    let round_up: u32 = if float == Minifloat::E2M3 { 1 << 19 } else { 1 << 21 };
    let exponent = match float {
        Minifloat::E2M1 if format.rule == Rule::MsModelSlim => {
            let widened = narrowed(narrowed(absmax / 0.875, precision) + 9.6e-7, precision);
            logarithm(widened, precision)
        }
        _ if format.rule == Rule::MsModelSlim => logarithm(absmax, precision),
        _ if precision == Precision::F16 => {
            // For an absmax that is subnormal in f16, llmcompressor uses a scale of 1.
            let half = (to_half(absmax) + (round_up >> 13)) >> 10;
            let unit = Words::splat(absmax.simd, 127 + float.greatest_power());
            half.simd_eq(0).select(unit, half + 112)
        }
        _ => (absmax.to_bits() + round_up) >> 23,
    };
    exponent.max(float.greatest_power()) - float.greatest_power()
}

/// ⌈log₂ x⌉ + 127, and 0 for zero.
#[inline(always)]
pub fn power_above<S: Simd>(x: Floats<S>) -> Words<S> {
    (x.to_bits() + 0x7f_ffff) >> 23
}

#[inline(always)]
fn put_power<S: Simd>(
    packed: &mut Packed<S>,
    byte: usize,
    exponent: Words<S>,
    x: &[Floats<S>],
    y: &mut [Floats<S>],
) {
    packed.put(byte, 0, exponent);
    let multiplier = Floats::from_bits((254 - exponent) << 23);
    for i in 0..x.len() {
        y[i] = x[i] * multiplier;
    }
}

#[inline(always)]
fn put_codes<S: Simd>(packed: &mut Packed<S>, start: usize, y: &[Floats<S>], format: Rtn) {
    let (bits, (low, high)) = (format.code.stored_bits(), format.range());
    match format.code {
        Code::Int { .. } | Code::Affine { .. } => {
            let origin = format.origin();
            packed.put_all(
                start,
                bits,
                y,
                #[inline(always)]
                |y| to_code(nearest_level(y, low, high) - origin) & 0xff,
            );
        }
        // The commonest floats get loops of their own, in which their parameters are constants.
        Code::Float(Minifloat::E4M3) => {
            put_floats(packed, start, y, Minifloat::E4M3, format.rule == Rule::MsModelSlim)
        }
        Code::Float(Minifloat::E2M1) => {
            put_floats(packed, start, y, Minifloat::E2M1, format.rule == Rule::MsModelSlim)
        }
        Code::Float(float) => put_floats(packed, start, y, float, format.rule == Rule::MsModelSlim),
        Code::LloydMax => unreachable!("its scales come from `scale_search`"),
        Code::Level(codebook) => {
            let (codes, boundaries) = codebook.ladder();
            for i in 0..y.len() {
                let mut code = Words::splat(y[i].simd, codes[0]);
                for rung in 0..15 {
                    let higher = Words::splat(code.simd, codes[rung + 1]);
                    code = y[i].simd_gt(boundaries[rung]).select(higher, code);
                }
                packed.put(start + i / 2, (i + 1) % 2 * 4, code);
            }
        }
    }
}

#[inline(always)]
fn put_floats<S: Simd>(
    packed: &mut Packed<S>,
    start: usize,
    y: &[Floats<S>],
    float: Minifloat,
    ties_away: bool,
) {
    // llmcompressor's FP4 takes its sign from a comparison, so −0 becomes +0.
    let zero = if float == Minifloat::E2M1 { 0.0 } else { -0.0 };
    packed.put_all(
        start,
        float.bits(),
        y,
        #[inline(always)]
        |y| to_minifloat(y + zero, float, ties_away),
    );
}

#[inline(always)]
pub fn put_scales<S: Simd>(
    packed: &mut Packed<S>,
    format: Rtn,
    j: usize,
    scale: Words<S>,
    shift: Words<S>,
) {
    let byte = j * format.geometry().sub_block_bytes() + format.code_bytes();
    packed.put(byte, 0, scale);
    if format.code.has_zero_point() {
        packed.put(byte + 4, 0, stored_integer(shift, format));
    } else if let Code::Affine { .. } = format.code {
        packed.put(byte + 4, 0, shift);
    }
}

#[inline(always)]
pub fn put_code<S: Simd>(packed: &mut Packed<S>, format: Rtn, i: usize, code: Words<S>) {
    let start = i / format.group_len() * format.geometry().sub_block_bytes();
    let bits = format.code.stored_bits();
    let bit = i % format.group_len() * bits;
    let stored = stored_integer(code, format);
    packed.put(start + bit / 8, bit % 8, stored);
    // Codes of 3, 5 and 6 bits run on into the next word.
    let room = 32 - bit % 32;
    if room < bits {
        packed.put(start + bit / 8 + 1, 0, stored >> room as u32);
    }
}

/// `code` counts from the lowest level.
#[inline(always)]
fn stored_integer<S: Simd>(code: Words<S>, format: Rtn) -> Words<S> {
    (code + (256.0 + format.range().0 - format.origin()) as u32) & 0xff
}
