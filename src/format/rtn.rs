//! The round-to-nearest (RTN) formats of checkpoints: q = round(x / scale + zero point).

use std::fmt;

use super::{BlockGeometry, Codebook, Minifloat, Precision};

/// A kernel writes each group as its codes, its scale in four bytes, and four more for its zero
/// point or its outer scale. A file stores these apart, as [planes](super::Plane).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rtn {
    pub code: Code,
    pub scaling: Scaling,
    /// The model's dtype, to which PyTorch rounds after every operation.
    pub precision: Precision,
    pub rule: Rule,
}

/// Whose arithmetic to reproduce, where the two tools differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// A symmetric scale is absmax / ((high − low) / 2), stored in the model's precision.
    LlmCompressor,
    /// A symmetric scale is absmax / high, stored as f32. Ascend's checkpoints are made this way.
    MsModelSlim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// A packed code is stored as q + 2^(bits − 1). Any other takes a byte, in two's complement.
    Int {
        bits: usize,
        symmetric: bool,
        packed: bool,
    },
    Float(Minifloat),
    /// An index into a codebook. Two share a byte, with the first in the high nibble.
    Level(Codebook),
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
            Self::Float(float) => float.bits(),
            Self::Level(_) => 4,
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
    pub fn examples() -> [Self; 11] {
        use {Code::*, Minifloat::*, Precision::*, Scaling::*};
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
        ]
        .map(|(code, scaling, precision, rule)| Self { code, scaling, precision, rule })
    }

    pub const fn group_len(self) -> usize {
        match self.scaling {
            Scaling::Group(len) => len,
            Scaling::Mx | Scaling::DualMx => 32,
            Scaling::Nvfp4 => 16,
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
            Scaling::Tensor | Scaling::Nvfp4 | Scaling::Row => Some([1, Self::WHOLE_ROW]),
            Scaling::Block => Some([128, 128]),
            Scaling::DualMx => Some([1, 512]),
            Scaling::Group(_) | Scaling::Mx => None,
        }
    }

    /// The type of a stored scale, or `None` where it is one byte: E8M0 or E4M3.
    pub fn scale_precision(self) -> Option<Precision> {
        match self.scaling {
            Scaling::Mx | Scaling::DualMx | Scaling::Nvfp4 => None,
            _ => Some(if self.rule == Rule::MsModelSlim { Precision::F32 } else { self.precision }),
        }
    }

    /// The least and the greatest value of a code.
    pub fn range(self) -> (f32, f32) {
        match self.code {
            Code::Int { bits, .. } => ((-1 << (bits - 1)) as f32, ((1 << (bits - 1)) - 1) as f32),
            Code::Float(float) => (-float.largest(), float.largest()),
            Code::Level(_) => (-1.0, 1.0),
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
            Code::Int { symmetric: false, .. } => high - low,
            _ if self.rule == Rule::MsModelSlim => high,
            _ => (high - low) / 2.0,
        }
    }

    /// The scale of a group that is all zeros.
    pub fn fallback_scale(self) -> f32 {
        match self.scaling {
            Scaling::DualMx => 0.0,
            _ if self.rule == Rule::MsModelSlim => f32::EPSILON,
            _ => self.precision.epsilon(),
        }
    }
}

impl fmt::Display for Rtn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = match self.code {
            Code::Int { bits, symmetric: true, .. } => format!("int{bits}"),
            Code::Int { bits, .. } => format!("int{bits}-asym"),
            Code::Float(float) => float.to_string(),
            Code::Level(codebook) => codebook.name().into(),
        };
        match self.scaling {
            Scaling::Tensor => write!(formatter, "{code}-tensor"),
            Scaling::Row => write!(formatter, "{code}-channel"),
            Scaling::Block => write!(formatter, "{code}-block"),
            Scaling::Group(len) => write!(formatter, "{code}-{len}"),
            Scaling::Mx => write!(formatter, "{code}-mx"),
            Scaling::DualMx => write!(formatter, "{code}-mx-dual"),
            Scaling::Nvfp4 => write!(formatter, "{code}-nv"),
        }
    }
}
