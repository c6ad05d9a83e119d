//! The super-block of Q2_K, Q4_K and Q5_K: x ≈ d · scale · q − dmin · min. Each sub-block gets an
//! affine fit, and then the scales and minimums are quantized.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::affine::{AffineFit, Sweep, WEIGHTED_SWEEP, fit_affine};
use super::positive::{PositiveFit, fit_positive, round_positive};
use super::weights;
use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;

/// Sub-blocks that are searched at once. Their values, weights and codes fit the first-level cache.
const TOGETHER: usize = 4;

pub struct AffineFormat {
    pub top: f32,
    /// The highest code of a sub-block's scale or minimum.
    pub scale_top: f32,
    /// The byte offset of `d`, which `dmin` follows.
    pub factors_at: usize,
    /// With an imatrix, ggml's `sigma2` is this times the super-block's mean square.
    pub variance_factor: f32,
    /// Without one, w = |x| + this times the sub-block's root mean square.
    pub rms_factor: f32,
    pub plain_sweep: Sweep,
}

/// A fitted super-block. `scales.scale` is `d` and `mins.scale` is `dmin`, both rounded to f16.
pub struct AffineBlock<S: Simd, const COUNT: usize> {
    pub scales: PositiveFit<S, COUNT>,
    pub mins: PositiveFit<S, COUNT>,
    fits: [AffineFit<S>; COUNT],
    top: f32,
}

/// Fits a super-block, and stores `d` and `dmin`.
#[simd]
pub fn fit_affine_block<S: Simd, const LEN: usize, const COUNT: usize>(
    block: &FloatBlock<S>,
    format: &AffineFormat,
    packed: &mut Packed<S>,
) -> AffineBlock<S, COUNT> {
    let simd = block.token();
    let zero = splat(simd, 0.0);
    let (variance, sweep) = if block.is_weighted() {
        (sum_of_squares(block.x) * format.variance_factor / 256.0, WEIGHTED_SWEEP)
    } else {
        (zero, format.plain_sweep)
    };

    let mut fits = [AffineFit::zero(simd); COUNT];
    let (mut scales, mut mins, mut costs) = ([zero; COUNT], [zero; COUNT], [zero; COUNT]);
    let (mut w, mut q) = ([[zero; LEN]; TOGETHER], [[zero; LEN]; TOGETHER]);
    for (group, x) in block.x.as_chunks::<LEN>().0.as_chunks::<TOGETHER>().0.iter().enumerate() {
        let first = group * TOGETHER;
        for m in 0..TOGETHER {
            w[m] = match block.importance(first + m) {
                Some(importance) => weights::by_importance(&x[m], importance, variance),
                None => {
                    let rms = (sum_of_squares(&x[m]) / LEN as f32).sqrt();
                    weights::by_magnitude(&x[m], rms * format.rms_factor)
                }
            };
            costs[first + m] = sum(&w[m]);
        }
        fits[first..][..TOGETHER]
            .copy_from_slice(&fit_affine(simd, x, &w, &mut q, format.top, sweep));
    }
    for j in 0..COUNT {
        (scales[j], mins[j]) = (fits[j].scale, -fits[j].offset);
    }

    let top = format.scale_top;
    let (mut scales, mut mins) = if block.is_weighted() {
        (fit_positive(simd, &scales, &costs, top), fit_positive(simd, &mins, &costs, top))
    } else {
        (round_positive(simd, &scales, top), round_positive(simd, &mins, top))
    };
    scales.scale = packed.put_half(format.factors_at, scales.scale);
    mins.scale = packed.put_half(format.factors_at + 2, mins.scale);
    AffineBlock { scales, mins, fits, top: format.top }
}

impl<S: Simd, const COUNT: usize> AffineBlock<S, COUNT> {
    /// Requantizes four values of sub-block `j` with the stored scale and minimum, to a byte each.
    /// Where that scale is zero, the codes from the search are kept, as in ggml.
    #[inline(always)]
    pub fn codes(&self, j: usize, x: &[Floats<S>; 4]) -> Words<S> {
        let scale = self.scales.scale * self.scales.q[j];
        let min = self.mins.scale * self.mins.q[j];
        let mut codes = *x;
        for i in 0..4 {
            codes[i] = (x[i] + min) / scale;
        }
        let codes = nearest_bytes_wrapping(codes, 0, self.top as i32);
        let is_zero = scale.simd_eq(0.0);
        if is_zero.all_false() {
            return codes;
        }
        let mut searched = *x;
        for i in 0..4 {
            searched[i] = self.fits[j].code(x[i], self.top);
        }
        is_zero.select(nearest_bytes_wrapping(searched, 0, self.top as i32), codes)
    }
}
