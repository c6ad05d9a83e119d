//! The i-quants IQ1, IQ2 and IQ3, which store four or eight weights as one point of a fixed grid.

use std::sync::OnceLock;

use super::walk::{Halves, Walk};
use super::{Format, grid_points};

/// A weight decodes as d · unit · (2 · scale code + 1) · (±level, or level ± shift).
#[derive(Clone, Copy)]
pub struct Lattice {
    pub grid: &'static Grid,
    pub unit: f32,
    pub scale_codes: usize,
    pub signs: Signs,
    pub search: LatticeTuning,
    pub fixed: FixedLevels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signs {
    /// A bit for each weight.
    Free,
    /// Seven bits for eight weights, whose parity gives the eighth: ggml's `ksigns_iq2xs`.
    Even,
    /// IQ1_S: the levels are signed, and all those of a sub-block move by ±[`SHIFT`].
    ShiftedSubBlock,
    /// IQ1_M: the levels are signed, and each group of eight has its own shift.
    ShiftedGroup,
}

/// ggml's `IQ1S_DELTA`.
pub const SHIFT: f32 = 0.125;

/// A column is salient if its error costs this many times its block's mean, as that of a massive activation does.
pub const SALIENCE: f32 = 8.0;

/// The encoder's parameters, tuned on weighted error and checked by KL divergence.
#[derive(Clone, Copy)]
pub struct LatticeTuning {
    /// The top scale puts a block's absmax at this level.
    pub absmax_level: f32,
    /// Multiplies d, since least squares shrinks every weight, which adds up over a model's layers.
    pub gain: f32,
}

/// How many pairs of a scale and a shift each sub-block tries on the grid.
pub const TRIALS: usize = 4;

/// The distance between two levels, as the search counts positions.
pub const GAP: i16 = 1024;

/// The levels in the search's fixed point. Level k is at (k + ½) · [`GAP`], except for the top one.
#[derive(Clone, Copy)]
pub struct FixedLevels {
    /// What one unit of [`Grid::levels`] measures.
    pub per_level: f32,
    /// How far position 0 is above the value 0, before any shift.
    pub origin: i16,
    pub shift: i16,
    pub top: i16,
    /// Halfway between the top level and the one below it.
    pub top_boundary: i16,
}

impl FixedLevels {
    fn new(levels: &[f32], signs: Signs) -> Self {
        let per_level = f32::from(GAP) / (levels[1] - levels[0]);
        let origin = (levels[0] * per_level) as i16 - GAP / 2;
        let position = |k: usize| (levels[k] * per_level) as i16 - origin;
        let top = position(levels.len() - 1);
        Self {
            per_level,
            origin,
            shift: (signs.shift() * per_level) as i16,
            top,
            top_boundary: top.midpoint(position(levels.len() - 2)),
        }
    }
}

pub struct Grid {
    /// Sorted. Each packs a level index for every weight of a group into 16 bits, the first lowest.
    pub points: &'static [u16],
    pub levels: &'static [f32],
    pub group_len: usize,
    positions: OnceLock<Box<[u16]>>,
    halves: OnceLock<Halves>,
    walk: OnceLock<Walk>,
}

impl Grid {
    const fn new(points: &'static [u16], levels: &'static [f32], group_len: usize) -> Self {
        Self {
            points,
            levels,
            group_len,
            positions: OnceLock::new(),
            halves: OnceLock::new(),
            walk: OnceLock::new(),
        }
    }

    pub fn digit_bits(&self) -> usize {
        16 / self.group_len
    }

    /// The level of weight `i` in the point at `position`.
    pub fn level(&self, position: usize, i: usize) -> f32 {
        let bits = self.digit_bits();
        self.levels[usize::from(self.points[position]) >> (i * bits) & ((1 << bits) - 1)]
    }

    /// The inverse of `points`: the grid index of each packed point.
    pub fn positions(&self) -> &[u16] {
        self.positions.get_or_init(|| {
            let mut positions = vec![0; 1 << 16];
            self.points
                .iter()
                .zip(0..)
                .for_each(|(&point, position)| positions[usize::from(point)] = position);
            positions.into()
        })
    }

    pub fn walk(&self) -> &Walk {
        self.walk.get_or_init(|| Walk::new(self.halves()))
    }

    pub fn halves(&self) -> &Halves {
        self.halves.get_or_init(|| {
            let lows =
                (0..=u8::MAX).filter(|&low| self.points.iter().any(|&point| point as u8 == low));
            let run = |points: &[u16]| {
                ((points[0] >> 8) as u8, points.iter().map(|&point| point as u8).collect())
            };
            Halves {
                lows: lows.collect(),
                runs: self.points.chunk_by(|a, b| a >> 8 == b >> 8).map(run).collect(),
            }
        })
    }
}

const TWO_BIT_LEVELS: &[f32] = &[8.0, 25.0, 43.0];

static IQ1: Grid = Grid::new(&grid_points::IQ1, &[-1.0, 0.0, 1.0], 8);
static IQ2_XXS: Grid = Grid::new(&grid_points::IQ2_XXS, TWO_BIT_LEVELS, 8);
static IQ2_XS: Grid = Grid::new(&grid_points::IQ2_XS, TWO_BIT_LEVELS, 8);
static IQ2_S: Grid = Grid::new(&grid_points::IQ2_S, TWO_BIT_LEVELS, 8);
static IQ3_XXS: Grid =
    Grid::new(&grid_points::IQ3_XXS, &[4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0], 4);
static IQ3_S: Grid =
    Grid::new(&grid_points::IQ3_S, &[1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.0], 4);

impl Format {
    pub fn lattice(self) -> Option<Lattice> {
        let (grid, unit, scale_codes, signs, absmax_level, gain) = match self {
            Self::IQ1_S => (&IQ1, 1.0, 8, Signs::ShiftedSubBlock, 1.45, 1.11),
            Self::IQ1_M => (&IQ1, 1.0, 8, Signs::ShiftedGroup, 1.35, 1.09),
            Self::IQ2_XXS => (&IQ2_XXS, 0.125, 16, Signs::Even, 47.0, 1.055),
            Self::IQ2_XS => (&IQ2_XS, 0.125, 16, Signs::Even, 45.0, 1.04),
            Self::IQ2_S => (&IQ2_S, 0.125, 16, Signs::Free, 47.0, 1.028),
            Self::IQ3_XXS => (&IQ3_XXS, 0.25, 16, Signs::Even, 59.0, 1.012),
            Self::IQ3_S => (&IQ3_S, 1.0, 16, Signs::Free, 14.5, 1.005),
            _ => return None,
        };
        Some(Lattice {
            grid,
            unit,
            scale_codes,
            signs,
            search: LatticeTuning { absmax_level, gain },
            fixed: FixedLevels::new(grid.levels, signs),
        })
    }
}

impl Lattice {
    /// A sub-block's scale is an odd multiple of this times the block's absmax.
    pub fn step_per_absmax(&self) -> f32 {
        1.0 / (self.search.absmax_level * (2 * self.scale_codes - 1) as f32)
    }

    /// With GPTQ, `d` is this times the block's absmax. It clips a little more than the plain search,
    /// as later columns make up for what is clipped.
    pub fn d_per_absmax(&self) -> f32 {
        0.9 * self.search.gain / (self.search.absmax_level * self.top_scale())
    }

    /// And it is at least this times the weight of a salient column, which the top level then reaches.
    pub fn d_per_salient(&self) -> f32 {
        let top_level = self.grid.levels[self.grid.levels.len() - 1] + self.signs.shift();
        1.0 / (top_level * self.top_scale())
    }

    fn top_scale(&self) -> f32 {
        (2 * self.scale_codes - 1) as f32 * self.unit
    }
}

impl Signs {
    pub fn are_shifted(self) -> bool {
        matches!(self, Self::ShiftedSubBlock | Self::ShiftedGroup)
    }

    /// What is added to every level, or taken from it.
    pub fn shift(self) -> f32 {
        if self.are_shifted() { SHIFT } else { 0.0 }
    }
}
