//! What each stored format is: its name and the size of its blocks.

mod codebook;
mod content;
mod fast;
mod geometry;
mod grid_points;
mod integer;
mod lattice;
mod levels;
mod minifloat;
mod planes;
mod rtn;
pub mod scheme;
mod walk;

use std::fmt;

use half::{bf16, f16};

use crate::error::{Error, Result};
pub use codebook::Codebook;
pub use content::Content;
pub use fast::{FULL_SCALE, FastSearch, MOST_CLIPPED};
pub use geometry::BlockGeometry;
pub use integer::{NBits, Precision, RowScale, saturated_half};
pub use lattice::{GAP, Grid, Lattice, SALIENCE, SHIFT, Signs, TRIALS};
pub use levels::{Levels, ScaleStorage, Shift};
pub use minifloat::Minifloat;
pub use planes::{Field, Order, Packing, Plane, SWIZZLE_ROWS, swizzled, swizzled_shape};
pub use rtn::{Code, Rtn, Rule, Scaling};

/// The non-linear levels of IQ4_NL and IQ4_XS: ggml's `kvalues_iq4nl`.
pub const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the non-negative values of E2M1: the first half of ggml's `kvalues_mxfp4`.
pub const FP4_LEVELS: [f32; 8] = [0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0];

/// The levels of ComfyUI's W4A8, for a group of 16 Gaussian weights whose absmax is 1.
#[rustfmt::skip]
pub const LLOYD_MAX_LEVELS: [f32; 16] = [
    -0.980_602, -0.794_529, -0.638_165, -0.500_986, -0.377_321, -0.263_187, -0.155_21, -0.050_72,
    0.052_541, 0.156_985, 0.265_284, 0.379_533, 0.502_636, 0.638_953, 0.794_876, 0.980_671,
];

/// A way to store a row of numbers. The names in capitals are ggml's.
#[expect(non_camel_case_types, reason = "the field's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    F64,
    F32,
    F16,
    BF16,
    /// Input only. Its scale is a separate tensor, which llama.cpp applies to a weight of any type.
    F8_E4M3,
    U8,
    I8,
    I16,
    I32,
    I64,
    Q1_0,
    Q2_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    IQ4_NL,
    IQ4_XS,
    TQ1_0,
    TQ2_0,
    MXFP4,
    NVFP4,
    NBits(NBits),
    Rtn(Rtn),
    /// A byte from `low` to `high` for each weight. Each row has a [`RowScale`], stored apart.
    Int8 {
        low: i16,
        high: i16,
        signed: bool,
    },
}

impl Format {
    /// The GGUF formats that have an encoder.
    pub const GGUF_TARGETS: [Self; 28] = {
        use Format::*;
        [
            F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S,
            IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, TQ1_0, TQ2_0, Q1_0,
            Q2_0, MXFP4, NVFP4,
        ]
    };

    /// [`Self::GGUF_TARGETS`], and enough of the other formats to run every line of every kernel.
    pub fn targets() -> impl Iterator<Item = Self> + Clone {
        let default = NBits::DEFAULT;
        let nbits = [
            default,
            NBits { symmetric: true, group_len: 128, scale: Precision::BF16, ..default },
            NBits { bits: 2, group_len: 16, scale: Precision::F16, standard: true, ..default },
            NBits { bits: 8, group_len: 256, symmetric: true, standard: true, ..default },
        ];
        let int8 = Self::Int8 { low: -127, high: 127, signed: true };
        let families = nbits.map(Self::NBits).into_iter().chain([int8]);
        Self::GGUF_TARGETS.into_iter().chain(families).chain(Rtn::examples().map(Self::Rtn))
    }

    pub const fn geometry(self) -> BlockGeometry {
        use Format::*;
        let (block_len, sub_block_len, block_bytes) = match self {
            Self::NBits(nbits) => return nbits.geometry(),
            Self::Rtn(rtn) => return rtn.geometry(),
            Int8 { .. } => (32, 32, 32),
            F8_E4M3 | U8 | I8 => (1, 1, 1),
            F16 | BF16 | I16 => (1, 1, 2),
            F32 | I32 => (1, 1, 4),
            F64 | I64 => (1, 1, 8),
            Q1_0 => (128, 128, 18),
            Q2_0 => (64, 64, 18),
            Q4_0 | IQ4_NL => (32, 32, 18),
            Q4_1 => (32, 32, 20),
            Q5_0 => (32, 32, 22),
            Q5_1 => (32, 32, 24),
            Q8_0 => (32, 32, 34),
            Q2_K => (256, 16, 84),
            Q3_K => (256, 16, 110),
            Q4_K => (256, 32, 144),
            Q5_K => (256, 32, 176),
            Q6_K => (256, 16, 210),
            IQ1_S => (256, 32, 50),
            IQ1_M => (256, 16, 56),
            IQ2_XXS => (256, 32, 66),
            IQ2_XS => (256, 16, 74),
            IQ2_S => (256, 16, 82),
            IQ3_XXS => (256, 32, 98),
            IQ3_S => (256, 32, 110),
            IQ4_XS => (256, 32, 136),
            TQ1_0 => (256, 256, 54),
            TQ2_0 => (256, 256, 66),
            MXFP4 => (32, 32, 17),
            NVFP4 => (64, 16, 36),
        };
        BlockGeometry { block_len, sub_block_len, block_bytes }
    }

    /// Finds `name` among `known`, ignoring case.
    pub fn from_name(name: &str, known: impl Iterator<Item = Self> + Clone) -> Result<Self> {
        let found = known.clone().find(|it| it.to_string().eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::unknown_type(name, known.map(|it| it.to_string())))
    }

    /// Whether the encoders can read this format as it is.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    pub fn is_quantized(self) -> bool {
        self.geometry().block_len > 1
    }

    /// Whether it can be decoded to weights, unlike a table of integers.
    pub fn holds_weights(self) -> bool {
        self.is_float() || self.is_quantized() || self == Self::F8_E4M3
    }

    pub fn fits(self, columns: usize) -> bool {
        columns.is_multiple_of(self.geometry().block_len)
    }

    pub fn bytes_for(self, weights: usize) -> usize {
        let geometry = self.geometry();
        weights / geometry.block_len * geometry.block_bytes
    }

    /// `[rows, columns]` that share an outer scale: see [`Rtn::outer_span`].
    pub fn outer_span(self) -> Option<[usize; 2]> {
        if let Self::Rtn(rtn) = self { rtn.outer_span() } else { None }
    }

    /// How many [`RowScale`]s a row has, if it has any.
    pub fn spans(self, columns: usize) -> usize {
        self.outer_span().map_or(1, |[_, width]| columns.div_ceil(width))
    }

    /// Stores a few numbers in a float or byte format, with no check that they fit.
    pub fn to_bytes(self, values: &[f32]) -> Vec<u8> {
        let values = values.iter().copied();
        match self {
            Self::U8 | Self::I8 => values.map(|value| value as i32 as u8).collect(),
            Self::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            _ => values.flat_map(f32::to_le_bytes).collect(),
        }
    }

    /// Whether an imatrix changes the result.
    pub fn uses_importance(self) -> bool {
        use Format::*;
        let only_rounds = matches!(self, Q1_0 | Q2_0 | Q8_0 | TQ1_0 | TQ2_0 | MXFP4 | NVFP4)
            || matches!(self, NBits(_) | Rtn(_) | Int8 { .. });
        self.is_quantized() && !only_rounds
    }

    /// Whether the encoder tries many scales. One that does not is bound by memory bandwidth.
    pub fn searches(self, has_importance: bool) -> bool {
        use Format::*;
        self.uses_importance() && (has_importance || !matches!(self, Q4_0 | Q4_1 | Q5_0 | Q5_1))
    }
}

/// A precision is one of three formats.
impl Precision {
    pub fn of(format: Format) -> Option<Self> {
        [Self::F32, Self::F16, Self::BF16].into_iter().find(|it| it.format() == format)
    }

    pub fn format(self) -> Format {
        match self {
            Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::BF16 => Format::BF16,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NBits(nbits) => nbits.fmt(formatter),
            Self::Rtn(rtn) => rtn.fmt(formatter),
            Self::Int8 { signed: false, .. } => formatter.write_str("uint8"),
            Self::Int8 { .. } => formatter.write_str("int8"),
            _ => write!(formatter, "{self:?}"),
        }
    }
}
