//! Encodes a block by the high-effort search, with or without GPTQ, in any format with [`Levels`].

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::fields::{put_code, put_scales, stored_bits};
use super::scale_search;
use crate::backend::cpu::block::{FloatBlock, MAX_LEN, MAX_SUB_BLOCKS, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::panel::Panel;
use crate::backend::cpu::search::costs::find_costs;
use crate::backend::cpu::search::factors::{fit_codes, fit_factors, product};
use crate::backend::cpu::search::line::{Line, fit_line, fit_line_again};
use crate::format::{Format, IQ4_LEVELS, Levels, Precision, ScaleStorage, Shift};

#[simd]
pub fn encode<S: Simd>(
    block: &FloatBlock<S>,
    format: Format,
    mut gptq: Option<&mut Panel<S>>,
    packed: &mut Packed<S>,
) {
    if let Format::Rtn(rtn) = format
        && let Some(steps) = rtn.scale_steps()
    {
        return scale_search::encode(block, rtn, steps, packed);
    }
    let (simd, len) = (block.token(), format.geometry().sub_block_len);
    let levels =
        format.levels().expect("plans ask for a high-effort search only where there is one");
    let zero = splat(simd, 0.0);
    let (mut x, mut w) = ([zero; MAX_LEN], [zero; MAX_LEN]);
    let (x, w) = (&mut x[..block.x.len()], &mut w[..block.x.len()]);
    x.copy_from_slice(block.x);
    find_costs(block, w);
    if gptq.is_none() {
        favour_large_values(x, w, len);
    }

    let mut factors = Line::new(zero, zero);
    let lines = &mut [factors; MAX_SUB_BLOCKS][..x.len() / len];
    if let ScaleStorage::Coded { low, high } = levels.scales {
        factors = fit_factors(simd, x, w, levels, (low, high), lines);
        let [scale, min] = [factors.scale, -factors.offset];
        let scale = stored_bits(packed, scale, Precision::F16);
        let min = stored_bits(packed, min, Precision::F16);
        packed.put(format.factors_at(), 0, scale);
        // Where a format has no minimums, this is zero.
        packed.put(format.factors_at() + 2, 0, min);
    }

    for j in 0..lines.len() {
        if let Some(panel) = &gptq {
            panel.correct(&mut x[j * len..][..len]);
        }
        let (values, costs) = (&x[j * len..][..len], &w[j * len..][..len]);
        let (line, scale, shift) = match levels.scales {
            ScaleStorage::Coded { low, high } => {
                if gptq.is_some() && j > 0 {
                    lines[j] = fit_line_again(simd, values, costs, levels);
                }
                let codes =
                    fit_codes(simd, values, costs, levels, (low, high), &lines[j], &factors);
                (product(&codes, &factors), to_code(codes.scale - low), to_code(codes.offset))
            }
            ScaleStorage::Floats(precision) => {
                let mut line = fit_line(simd, values, costs, levels);
                (line.scale, line.offset) =
                    (narrowed(line.scale, precision), narrowed(line.offset, precision));
                let shift = stored_bits(packed, line.offset, precision) | to_code(line.zero_point);
                (line, stored_bits(packed, line.scale, precision), shift)
            }
            ScaleStorage::Given { precision, origin } => {
                let zero_point = only(
                    Mask::splat(simd, levels.shift == Shift::ZeroPoint),
                    block.row.zero_point - origin,
                );
                let line = Line { scale: block.row.scale, offset: zero, zero_point };
                (line, stored_bits(packed, line.scale, precision), to_code(line.zero_point))
            }
        };
        put_scales(packed, format, j, scale, shift);

        let multiplier = ratio(1.0, line.scale);
        for i in j * len..(j + 1) * len {
            let q = line.level(x[i], multiplier, levels);
            put_code(packed, format, i, code_of(q + line.zero_point, levels));
            if let Some(panel) = &mut gptq {
                panel.pass_on(line.residual(x[i], q), &mut x[i + 1..(j + 1) * len]);
            }
        }
    }
}

/// Multiplies each `w` by 1 + |x| / rms, since a clipped outlier hurts a model more than its
/// squared error suggests. GPTQ compensates in other columns, and needs no such bias.
#[inline(always)]
fn favour_large_values<S: Simd>(x: &[Floats<S>], w: &mut [Floats<S>], len: usize) {
    for (x, w) in x.chunks(len).zip(w.chunks_mut(len)) {
        let multiplier = ratio(1.0, (sum_of_squares(x) / len as f32).sqrt());
        for i in 0..len {
            w[i] *= x[i].abs() * multiplier + 1.0;
        }
    }
}

/// The index of `level`, with 0 for the lowest.
#[inline(always)]
fn code_of<S: Simd>(level: Floats<S>, levels: Levels) -> Words<S> {
    if !levels.are_uneven {
        return to_code(level - levels.low);
    }
    let mut code = Words::splat(level.simd, 0);
    for other in IQ4_LEVELS {
        code += one_if(level.simd_gt(f32::from(other)));
    }
    code
}
