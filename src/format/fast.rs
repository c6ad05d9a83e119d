//! Each format's parameters for the search of `Effort::Fast`. They do not affect decoding.
//!
//! They were tuned against ggml's weighted error on tensors of SmolLM2-1.7B and GPT-2.

use super::{Format, Levels};

/// The absmax of a sub-block, once it is scaled to 16-bit integers.
pub const FULL_SCALE: f32 = 32_767.0;

/// The most levels by which a stored scale may clip a value. With more, the integer sum of the
/// squared errors could overflow: 32 · (1.35 · 64 · 127)² is just under 2³².
pub const MOST_CLIPPED: f32 = 1.35;

#[derive(Clone, Copy, Debug)]
pub struct FastSearch {
    pub levels: Levels,
    /// For each candidate, the levels to which it maps the minimum and the maximum, or in a format
    /// without offsets, the signed absmax and zero.
    pub candidates: &'static [[f32; 2]],
    /// How many scale codes near the best scale are tried, each with as many codes for the minimum.
    /// IQ4 takes only the nearest.
    pub neighbours: usize,
    /// The fraction bits of a value's fixed-point position among the levels.
    pub fraction_bits: u32,
    /// The error weight is (1 + (base + slope · |x| / 2¹⁶) · √(importance / max importance) / 2)².
    pub weight_base: i16,
    pub weight_slope: i16,
}

/// Maps the minimum and the maximum each a little inside or outside the outermost level.
#[rustfmt::skip]
const fn around_ends(top: f32) -> [[f32; 2]; 9] {
    let (short, level, beyond) = (0.3, -0.1, -0.5);
    [
        [level, top - level], [level, top - short], [level, top - beyond],
        [short, top - level], [short, top - short], [short, top - beyond],
        [beyond, top - level], [beyond, top - short], [beyond, top - beyond],
    ]
}

const fn around_lowest(low: f32) -> [[f32; 2]; 7] {
    let mut candidates = [[0.0; 2]; 7];
    let mut k = 0;
    while k < 7 {
        candidates[k][0] = low + 0.3 * (k as f32 - 3.0);
        k += 1;
    }
    candidates
}

/// IQ4's levels are asymmetric, so mapping the absmax to their upper end gives different fits.
const AROUND_IQ4_ENDS: [[f32; 2]; 5] =
    [[-127.0, 0.0], [-119.0, 0.0], [-135.0, 0.0], [109.0, 0.0], [119.0, 0.0]];

impl Format {
    /// `None` for IQ1, IQ2 and IQ3, and where the reference is RTN, which is faster still.
    pub fn fast_search(self, has_importance: bool) -> Option<FastSearch> {
        use Format::*;
        let (candidates, neighbours): (&[_], _) = match self {
            _ if !self.searches(has_importance) => return None,
            Q2_K => (&const { around_ends(3.0) }, 2),
            Q4_K => (&const { around_ends(15.0) }, 2),
            // A six-bit scale is coarse for five-bit codes, so more neighbours pay off.
            Q5_K => (&const { around_ends(31.0) }, 3),
            Q4_1 => (&const { around_ends(15.0) }, 1),
            Q5_1 => (&const { around_ends(31.0) }, 1),
            Q3_K => (&const { around_lowest(-4.0) }, 1),
            Q4_0 => (&const { around_lowest(-8.0) }, 1),
            Q5_0 => (&const { around_lowest(-16.0) }, 1),
            Q6_K => (&const { around_lowest(-32.0) }, 2),
            IQ4_NL | IQ4_XS => (&AROUND_IQ4_ENDS, 1),
            _ => return None,
        };
        // ggml weights large values more. This is √(w(0) / w(absmax)), chosen to come close to it.
        let floor = match (self, has_importance) {
            (Q6_K, true) => 1.0,
            (_, true) => 0.67,
            (Q2_K | Q4_K | Q5_K, false) => 0.5,
            (Q6_K, false) => 0.0,
            (_, false) => 0.25,
        };
        // √w is at most 127, or 63 with the large levels of IQ4, so that no sum overflows.
        let levels = self.levels()?;
        let (fraction_bits, top) = if levels.are_uneven { (2, 124.0) } else { (6, 252.0) };
        let weight_base = (floor * top) as i16;
        let weight_slope = 2 * (top as i16 - weight_base);
        Some(FastSearch {
            levels,
            candidates,
            neighbours,
            fraction_bits,
            weight_base,
            weight_slope,
        })
    }
}
