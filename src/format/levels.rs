//! What the integer formats have in common: x ≈ scale · (level − zero point) + offset.

use super::{Code, Format, IQ4_LEVELS, Precision, Rtn, Scaling};

/// What the fast and high-effort searches need to know about a format.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    pub low: f32,
    pub high: f32,
    /// Whether the levels are [`IQ4_LEVELS`], instead of every integer from `low` to `high`.
    pub are_uneven: bool,
    pub shift: Shift,
    pub scales: ScaleStorage,
    /// Whether a scale may be negative, so that an extra level like Q4_0's −8 suits either sign.
    pub may_flip: bool,
}

/// How the levels are moved away from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shift {
    None,
    /// By an offset that is stored like the scale: `m` in Q4_1, or the minimum in Q4_K.
    Offset,
    ZeroPoint,
}

/// How the scale of a sub-block is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleStorage {
    Floats(Precision),
    /// As an integer in this range, times the super-block's f16 `d`.
    Coded {
        low: f32,
        high: f32,
    },
    /// Once for the whole row, and fixed before the search. Its zero point counts from `origin`.
    Given {
        precision: Precision,
        origin: f32,
    },
}

impl ScaleStorage {
    pub fn precision(self) -> Precision {
        match self {
            Self::Floats(precision) | Self::Given { precision, .. } => precision,
            Self::Coded { .. } => Precision::F16,
        }
    }
}

impl Levels {
    fn new(bits: usize, shift: Shift, scales: ScaleStorage) -> Self {
        let count = (1 << bits) as f32;
        let low = if shift == Shift::None { -count / 2.0 } else { 0.0 };
        Self { low, high: low + count - 1.0, are_uneven: false, shift, scales, may_flip: true }
    }

    fn uneven(scales: ScaleStorage) -> Self {
        let (low, high) = (IQ4_LEVELS[0].into(), IQ4_LEVELS[15].into());
        Self { low, high, are_uneven: true, ..Self::new(4, Shift::None, scales) }
    }

    /// The unit of the search's clipping: the mean gap between levels, but at most `high` / 2.
    pub fn step(self) -> f32 {
        if self.are_uneven { (self.high - self.low) / 15.0 } else { (self.high / 2.0).min(1.0) }
    }

    /// Whether zero has to lie within the levels.
    pub fn are_anchored(self) -> bool {
        self.shift != Shift::Offset || matches!(self.scales, ScaleStorage::Coded { .. })
    }
}

impl Format {
    pub fn has_gptq(self) -> bool {
        self.levels().is_some() || self.lattice().is_some()
    }

    /// `None` unless the format has the high-effort search.
    pub fn levels(self) -> Option<Levels> {
        use Format::*;
        let half = ScaleStorage::Floats(Precision::F16);
        let coded = |low, high| ScaleStorage::Coded { low, high };
        let shift = |symmetric| if symmetric { Shift::None } else { Shift::ZeroPoint };
        Some(match self {
            Q4_0 => Levels::new(4, Shift::None, half),
            Q5_0 => Levels::new(5, Shift::None, half),
            Q4_1 => Levels::new(4, Shift::Offset, half),
            Q5_1 => Levels::new(5, Shift::Offset, half),
            // ggml's dot products cannot negate −128.
            Q8_0 => Levels { low: -127.0, may_flip: false, ..Levels::new(8, Shift::None, half) },
            Q2_K => Levels::new(2, Shift::Offset, coded(0.0, 15.0)),
            Q3_K => Levels::new(3, Shift::None, coded(-32.0, 31.0)),
            Q4_K => Levels::new(4, Shift::Offset, coded(0.0, 63.0)),
            Q5_K => Levels::new(5, Shift::Offset, coded(0.0, 63.0)),
            Q6_K => Levels::new(6, Shift::None, coded(-128.0, 127.0)),
            IQ4_NL => Levels::uneven(half),
            IQ4_XS => Levels::uneven(coded(-32.0, 31.0)),
            NBits(it) => Levels::new(it.bits, shift(it.symmetric), ScaleStorage::Floats(it.scale)),
            Self::Rtn(it @ self::Rtn { code: Code::Int { bits, symmetric, .. }, .. }) => {
                let scales = match it.scaling {
                    Scaling::Group(_) => ScaleStorage::Floats(it.scale_precision()?),
                    _ => ScaleStorage::Given {
                        precision: it.scale_precision()?,
                        origin: if symmetric { 0.0 } else { it.range().0 },
                    },
                };
                // llmcompressor and msModelSlim write no negative scale, so loaders may reject one.
                Levels { may_flip: false, ..Levels::new(bits, shift(symmetric), scales) }
            }
            Self::Rtn(self::Rtn { code: Code::Affine { bits }, precision, .. }) => {
                Levels::new(bits, Shift::Offset, ScaleStorage::Floats(precision))
            }
            _ => return None,
        })
    }

    /// The byte offset of a super-block's `d`. Any `dmin` follows it.
    pub const fn factors_at(self) -> usize {
        match self {
            Self::Q2_K => 80,
            Self::Q3_K => 108,
            Self::Q6_K => 208,
            _ => 0,
        }
    }

    /// Whether the high-effort search makes a better model even without GPTQ. In Q5_K and Q6_K it
    /// lowers the error of the weights, and yet raises the KL divergence.
    pub fn gains_by_high_effort(self) -> bool {
        let has_own_scales = |levels: Levels| !matches!(levels.scales, ScaleStorage::Given { .. });
        match self {
            Self::Q5_K | Self::Q6_K => false,
            Self::Rtn(rtn) if rtn.scale_steps().is_some() => true,
            _ => self.levels().is_some_and(has_own_scales),
        }
    }
}
