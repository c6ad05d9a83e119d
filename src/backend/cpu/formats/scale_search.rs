//! The formats of four bits whose scale is one byte: MXFP4, NVFP4 and ComfyUI's W4A8. Such a scale
//! has so few values that those near the usual one can all be tried.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::rtn::power_above;
use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;
use crate::backend::cpu::minifloat::{from_minifloat, to_minifloat};
use crate::backend::cpu::search::costs::find_costs;
use crate::format::{Code, LLOYD_MAX_LEVELS, Minifloat, Rtn, Scaling};

/// How often W4A8 rounds a group and refits its scale by least squares.
const REFITS: usize = 2;

/// The codes of E4M3's least and greatest positive values.
const LEAST_CODE: i32 = 1;
const GREATEST_E4M3: i32 = 126;

/// A weight's code, and what that decodes to.
struct Rounded<S: Simd> {
    code: Words<S>,
    value: Floats<S>,
}

/// Gives each group the scale with the least weighted error, among the usual one moved by `steps`.
#[simd]
pub fn encode<S: Simd>(
    block: &FloatBlock<S>,
    format: Rtn,
    steps: RangeInclusive<i32>,
    packed: &mut Packed<S>,
) {
    let simd = block.token();
    let outer = block.row.scale;
    let len = format.group_len();
    let mut w = [outer; 32];
    find_costs(block, &mut w);
    let mut x = [outer; 32];
    for i in 0..32 {
        x[i] = match format.scaling {
            Scaling::Nvfp4 => block.x[i] * outer,
            Scaling::E4M3InRow => block.x[i] / outer,
            _ => block.x[i],
        };
    }

    for (index, (x, w)) in x.chunks_exact(len).zip(w.chunks_exact(len)).enumerate() {
        let usual = usual_code(x, format).cast_signed();
        let greatest = if format.scaling == Scaling::Mx { 254 } else { GREATEST_E4M3 };
        let mut best = usual.max(LEAST_CODE).cast_unsigned();
        let mut least_error = splat(simd, f32::INFINITY);
        for step in steps.clone().filter(|_| steps.start() != steps.end()) {
            let code = (usual + step).max(LEAST_CODE).min(greatest).cast_unsigned();
            let grid = ScaledLevels::new(code, format);
            let mut error = splat(simd, 0.0);
            for i in 0..len {
                let residual = x[i] - grid.round(x[i]).value;
                error += w[i] * residual * residual;
            }
            best = error.simd_lt(least_error).select(code, best);
            least_error = error.min(least_error);
        }

        let start = index * format.geometry().sub_block_bytes();
        let grid = ScaledLevels::new(best, format);
        packed.put_all(
            start,
            4,
            x,
            #[inline(always)]
            |x| grid.round(x).code,
        );
        packed.put(start + format.code_bytes(), 0, best);
        if format.outer_span().is_some() {
            packed.put(start + format.code_bytes() + 4, 0, outer.to_bits());
        }
    }
}

#[inline(always)]
fn usual_code<S: Simd>(x: &[Floats<S>], format: Rtn) -> Words<S> {
    if format.scaling == Scaling::Mx {
        return power_above(largest(x) / format.steps());
    }
    if format.code != Code::LloydMax {
        return to_minifloat(largest(x) / format.steps(), Minifloat::E4M3, false);
    }
    // scale = Σ x · l / Σ l², for the nearest levels l.
    let mut scale = largest(x);
    let mut levels = [scale; 16];
    for k in 0..16 {
        levels[k] = splat(scale.simd, LLOYD_MAX_LEVELS[k]);
    }
    let ladder = Ladder::new(levels);
    for _ in 0..REFITS {
        let multiplier = ratio(1.0, scale);
        let mut sum_xl = splat(scale.simd, 0.0);
        let mut sum_ll = sum_xl;
        for &x in x {
            let level = ladder.round(x * multiplier).value;
            sum_xl += x * level;
            sum_ll += level * level;
        }
        scale = sum_xl / sum_ll;
    }
    to_minifloat(scale.abs(), Minifloat::E4M3, false)
}

/// The values that a group can have under one scale.
enum ScaledLevels<S: Simd> {
    E2M1 { scale: Floats<S>, multiplier: Floats<S> },
    Int8(Ladder<S>),
}

impl<S: Simd> ScaledLevels<S> {
    #[inline(always)]
    fn new(code: Words<S>, format: Rtn) -> Self {
        let scale = match format.scaling {
            Scaling::Mx => Floats::from_bits(code << 23),
            _ => from_minifloat(code, Minifloat::E4M3),
        };
        if format.code != Code::LloydMax {
            return Self::E2M1 { scale, multiplier: ratio(1.0, scale) };
        }
        let mut levels = [scale; 16];
        for k in 0..16 {
            levels[k] = nearest_level(scale * LLOYD_MAX_LEVELS[k], -127.0, 127.0);
        }
        Self::Int8(Ladder::new(levels))
    }

    #[inline(always)]
    fn round(&self, x: Floats<S>) -> Rounded<S> {
        match self {
            Self::E2M1 { scale, multiplier } => {
                let size = to_minifloat(x.abs() * *multiplier, Minifloat::E2M1, false);
                let value = from_minifloat(size, Minifloat::E2M1) * *scale;
                let is_negative = x.simd_lt(0.0);
                Rounded {
                    code: is_negative.select(size | 8, size),
                    value: is_negative.select(-value, value),
                }
            }
            Self::Int8(ladder) => ladder.round(x),
        }
    }
}

/// Sixteen ascending levels, and the midpoints between them.
struct Ladder<S: Simd> {
    levels: [Floats<S>; 16],
    boundaries: [Floats<S>; 15],
}

impl<S: Simd> Ladder<S> {
    #[inline(always)]
    fn new(levels: [Floats<S>; 16]) -> Self {
        let mut boundaries = [levels[0]; 15];
        for k in 0..15 {
            boundaries[k] = (levels[k] + levels[k + 1]) * 0.5;
        }
        Self { levels, boundaries }
    }

    #[inline(always)]
    fn round(&self, x: Floats<S>) -> Rounded<S> {
        let mut found = Rounded { code: Words::splat(x.simd, 0), value: self.levels[0] };
        for k in 1..16 {
            let is_above = x.simd_gt(self.boundaries[k - 1]);
            found.code = is_above.select(Words::splat(x.simd, k as u32), found.code);
            found.value = is_above.select(self.levels[k], found.value);
        }
        found
    }
}
