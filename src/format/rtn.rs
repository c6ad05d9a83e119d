//! The round-to-nearest (RTN) formats of checkpoints: q = round(x / scale + zero point).

use std::fmt;
use std::ops::RangeInclusive;

use super::{BlockGeometry, Codebook, Minifloat, Precision};

/// A kernel writes each group as its codes, its scale in four bytes, and four more for its zero
/// point, its offset or its outer scale. A file stores these apart, as [planes](super::Plane).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rtn {
    pub code: Code,
    pub scaling: Scaling,
    /// The model's dtype, to which PyTorch rounds after every operation.
    pub precision: Precision,
    pub rule: Rule,
}

/// Whose arithmetic to reproduce, where the tools differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// A symmetric scale is absmax / ((high − low) / 2), stored in the model's precision.
    LlmCompressor,
    /// A symmetric scale is absmax / high, stored as f32. Ascend's checkpoints are made this way.
    MsModelSlim,
    /// `mx.quantize`. An MX scale is rounded up, so that nothing is clipped.
    Mlx,
    /// ComfyUI's comfy-kitchen. A symmetric scale is absmax / high, and an MX scale is rounded up.
    ComfyKitchen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// A packed code is stored as q + 2^(bits − 1). Any other takes a byte, in two's complement.
    Int {
        bits: usize,
        symmetric: bool,
        packed: bool,
    },
    /// An unsigned q, for x = scale · q + offset. MLX calls the offset a bias.
    Affine {
        bits: usize,
    },
    Float(Minifloat),
    /// An index into a codebook. Two share a byte, with the first in the high nibble.
    Level(Codebook),
    /// An index into [`LLOYD_MAX_LEVELS`](super::LLOYD_MAX_LEVELS). The level times its group's
    /// scale is rounded to an int8, so that a GPU multiplies in integers.
    LloydMax,
}

/// Which weights share a scale, and what kind of number that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// One scale for the whole tensor, measured before encoding.
    Tensor,
    Row,
    /// 128 rows by 128 columns.
    Block,
    /// This many consecutive weights of a row: a power of two from 16 to 256.
    Group(usize),
    /// OCP microscaling (MX): an E8M0 scale for each 32 weights.
    Mx,
    /// MX, under a second f32 scale for each 512 weights.
    DualMx,
    /// An E4M3 scale for each 16 weights, divided by the tensor's global scale.
    Nvfp4,
    /// An E4M3 scale for each 16 weights, and no other. This is NVFP4 as MLX has it.
    E4M3,
    /// An E4M3 scale for each 16 weights, times the row's absmax / 127.
    E4M3InRow,
}

impl Code {
    pub const fn int(bits: usize, symmetric: bool, packed: bool) -> Self {
        Self::Int { bits, symmetric, packed }
    }

    pub const fn stored_bits(self) -> usize {
        match self {
            Self::Int { bits, packed, .. } => {
                if packed {
                    bits
                } else {
                    8
                }
            }
            Self::Affine { bits } => bits,
            Self::Float(float) => float.bits(),
            Self::Level(_) | Self::LloydMax => 4,
        }
    }

    pub fn has_zero_point(self) -> bool {
        matches!(self, Self::Int { symmetric: false, .. })
    }
}

impl Rtn {
    /// A span that is wider than any row, and a multiple of every group length.
    const WHOLE_ROW: usize = 1 << 40;

    /// Together these run every line of the kernel.
    pub fn examples() -> [Self; 17] {
        use Minifloat::{E2M1, E2M3, E4M3, E5M2};
        use Scaling::{Block, DualMx, E4M3InRow, Group, Mx, Nvfp4, Row, Tensor};
        use {Code::*, Precision::*};
        [
            (Code::int(4, true, true), Group(128), BF16, Rule::LlmCompressor),
            (Code::int(8, false, true), Group(64), F16, Rule::LlmCompressor),
            (Code::int(4, true, false), Row, BF16, Rule::MsModelSlim),
            (Float(E4M3), Block, BF16, Rule::LlmCompressor),
            (Float(E5M2), Tensor, F32, Rule::LlmCompressor),
            (Float(E2M1), Mx, BF16, Rule::LlmCompressor),
            (Float(E2M3), Mx, F16, Rule::LlmCompressor),
            (Float(E4M3), Mx, BF16, Rule::MsModelSlim),
            (Float(E2M1), DualMx, F32, Rule::MsModelSlim),
            (Float(E2M1), Nvfp4, BF16, Rule::LlmCompressor),
            (Level(Codebook::Nf4), Group(64), F32, Rule::LlmCompressor),
            (Affine { bits: 3 }, Group(64), BF16, Rule::Mlx),
            (Float(E2M1), Mx, F16, Rule::Mlx),
            (Float(E2M1), Scaling::E4M3, BF16, Rule::Mlx),
            (Code::int(8, true, false), Row, F32, Rule::ComfyKitchen),
            (Float(E2M1), Nvfp4, F32, Rule::ComfyKitchen),
            (LloydMax, E4M3InRow, F32, Rule::ComfyKitchen),
        ]
        .map(|(code, scaling, precision, rule)| Self { code, scaling, precision, rule })
    }

    pub const fn group_len(self) -> usize {
        match self.scaling {
            Scaling::Group(len) => len,
            Scaling::Mx | Scaling::DualMx => 32,
            Scaling::Nvfp4 | Scaling::E4M3 | Scaling::E4M3InRow => 16,
            Scaling::Tensor | Scaling::Row | Scaling::Block => 64,
        }
    }

    pub const fn code_bytes(self) -> usize {
        self.group_len() * self.code.stored_bits() / 8
    }

    pub const fn geometry(self) -> BlockGeometry {
        BlockGeometry::of_groups(self.group_len(), self.code_bytes())
    }

    /// `[rows, columns]` that share an outer scale, which is one that spans more than a block.
    pub fn outer_span(self) -> Option<[usize; 2]> {
        match self.scaling {
            Scaling::Tensor | Scaling::Nvfp4 | Scaling::Row | Scaling::E4M3InRow => {
                Some([1, Self::WHOLE_ROW])
            }
            Scaling::Block => Some([128, 128]),
            Scaling::DualMx => Some([1, 512]),
            Scaling::Group(_) | Scaling::Mx | Scaling::E4M3 => None,
        }
    }

    /// The type of a stored scale, or `None` where it is one byte: E8M0 or E4M3.
    pub fn scale_precision(self) -> Option<Precision> {
        match self.scaling {
            Scaling::Mx | Scaling::DualMx | Scaling::Nvfp4 | Scaling::E4M3 | Scaling::E4M3InRow => {
                None
            }
            _ => Some(if self.rule == Rule::MsModelSlim { Precision::F32 } else { self.precision }),
        }
    }

    /// The least and the greatest value of a code.
    pub fn range(self) -> (f32, f32) {
        match self.code {
            Code::Int { bits, .. } => ((-1 << (bits - 1)) as f32, ((1 << (bits - 1)) - 1) as f32),
            Code::Float(float) => (-float.largest(), float.largest()),
            Code::Affine { bits } => (0.0, ((1 << bits) - 1) as f32),
            Code::Level(_) => (-1.0, 1.0),
            Code::LloydMax => (-127.0, 127.0),
        }
    }

    /// The value of the stored integer 0.
    pub fn origin(self) -> f32 {
        if let Code::Int { packed: true, .. } = self.code { self.range().0 } else { 0.0 }
    }

    /// scale = absmax / steps, or with a zero point, (max − min) / steps.
    pub fn steps(self) -> f32 {
        let (low, high) = self.range();
        match self.code {
            Code::Int { symmetric: false, .. } | Code::Affine { .. } => high - low,
            _ if self.rule == Rule::LlmCompressor => (high - low) / 2.0,
            _ => high,
        }
    }

    /// The scale of a group that is all zeros.
    pub fn fallback_scale(self) -> f32 {
        match self.rule {
            _ if self.scaling == Scaling::DualMx => 0.0,
            Rule::LlmCompressor => self.precision.epsilon(),
            Rule::MsModelSlim => f32::EPSILON,
            Rule::Mlx => 1e-7,
            Rule::ComfyKitchen => 1e-30,
        }
    }

    /// Whether an MX group's scale is 2^⌈log₂(absmax / high)⌉.
    pub fn rounds_power_up(self) -> bool {
        matches!(self.rule, Rule::Mlx | Rule::ComfyKitchen)
    }

    /// For a format of four bits whose scale is one byte, the steps from the usual scale's code to
    /// those that the high-effort search tries. None for any other format, and under the rules
    /// of llmcompressor and msModelSlim.
    pub fn scale_steps(self) -> Option<RangeInclusive<i32>> {
        match (self.code, self.scaling) {
            (Code::LloydMax, _) => Some(-2..=2),
            _ if !self.rounds_power_up() => None,
            // The next lower power clips the absmax, and halves the steps for all other weights.
            (Code::Float(Minifloat::E2M1), Scaling::Mx) => Some(-1..=0),
            // The highest of these map the absmax to 4 and not to 6, which avoids E2M1's widest gap.
            (Code::Float(Minifloat::E2M1), _) => Some(-2..=6),
            _ => None,
        }
    }
}

impl fmt::Display for Rtn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = match self.code {
            Code::Int { bits, symmetric: true, .. } => format!("int{bits}"),
            Code::Int { bits, .. } => format!("int{bits}-asym"),
            Code::Affine { bits } => format!("affine{bits}"),
            Code::Float(float) => float.to_string(),
            Code::LloydMax => "table4".into(),
            Code::Level(codebook) => codebook.name().into(),
        };
        match self.scaling {
            Scaling::Tensor => write!(formatter, "{code}-tensor"),
            Scaling::Row => write!(formatter, "{code}-channel"),
            Scaling::Block => write!(formatter, "{code}-block"),
            Scaling::Group(len) => write!(formatter, "{code}-{len}"),
            Scaling::Mx => write!(formatter, "{code}-mx"),
            Scaling::DualMx => write!(formatter, "{code}-mx-dual"),
            Scaling::Nvfp4 | Scaling::E4M3 => write!(formatter, "{code}-nv"),
            Scaling::E4M3InRow => write!(formatter, "{code}-16"),
        }
    }
}
