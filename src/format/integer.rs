//! ONNX's blockwise integer formats, for MatMulNBits and DequantizeLinear.

use std::fmt;

use half::{bf16, f16};

use super::BlockGeometry;

/// Groups of codes that share a scale and a zero point: x ≈ (code − zero point) · scale.
///
/// A kernel writes each group as its codes, its scale in four bytes and its zero point in four
/// more. A file stores the three apart, as [planes](super::Plane).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NBits {
    /// 2, 4 or 8.
    pub bits: usize,
    /// A power of two from 16 to 256.
    pub group_len: usize,
    /// The zero point is the middle code, and is not stored.
    pub symmetric: bool,
    pub scale: Precision,
    /// For DequantizeLinear instead of MatMulNBits: values are rounded before the zero point is
    /// added, and symmetric codes are signed.
    pub standard: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    F32,
    F16,
    BF16,
}

/// The scale and zero point of one row in [`Format::Int8`](super::Format::Int8), or an outer scale of
/// [`Format::Rtn`](super::Format::Rtn).
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct RowScale {
    pub scale: f32,
    pub zero_point: f32,
}

impl NBits {
    pub const DEFAULT: Self =
        Self { bits: 4, group_len: 32, symmetric: false, scale: Precision::F32, standard: false };

    pub const fn code_bytes(self) -> usize {
        self.group_len * self.bits / 8
    }

    pub const fn geometry(self) -> BlockGeometry {
        BlockGeometry::of_groups(self.group_len, self.code_bytes())
    }
}

impl fmt::Display for NBits {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.symmetric { "sym" } else { "asym" };
        write!(formatter, "int{}-{kind}-{}", self.bits, self.group_len)
    }
}

impl Precision {
    /// The name of the dtype in PyTorch and in a config.
    pub fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
        }
    }

    pub fn from_torch_name(name: &str) -> Option<Self> {
        [Self::F32, Self::F16, Self::BF16].into_iter().find(|known| known.torch_name() == name)
    }

    /// The step from 1 to the next number.
    pub fn epsilon(self) -> f32 {
        match self {
            Self::F32 => f32::EPSILON,
            Self::F16 => f16::EPSILON.into(),
            Self::BF16 => bf16::EPSILON.into(),
        }
    }

    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).into(),
            Self::BF16 => bf16::from_f32(value).into(),
        }
    }

    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => bytemuck::pod_read_unaligned(&bytes[..4]),
            Self::F16 => bytemuck::pod_read_unaligned::<f16>(&bytes[..2]).into(),
            Self::BF16 => bytemuck::pod_read_unaligned::<bf16>(&bytes[..2]).into(),
        }
    }
}

/// The nearest f16 that is as finite and as far from zero, as ONNX Runtime's converter has it.
pub fn saturated_half(value: f32) -> half::f16 {
    let magnitude =
        value.abs().clamp(half::f16::MIN_POSITIVE_SUBNORMAL.into(), half::f16::MAX.into());
    half::f16::from_f32(if value == 0.0 || !value.is_finite() {
        value
    } else {
        magnitude.copysign(value)
    })
}
