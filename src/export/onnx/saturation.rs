//! Chooses between int8 and uint8 for weights that may be multiplied with uint8 activations.
//!
//! On x86 without VNNI, ONNX Runtime multiplies uint8 by int8 with `vpmaddubsw`, which saturates
//! a₀·w₀ + a₁·w₁ to 16 bits. Its kernel for uint8 by uint8 is exact, and adding 128 to both the
//! codes and their zero point changes no weight.

use std::ops::RangeInclusive;

use crate::format::Format;
use crate::io::Span;

/// The int8 codes that cannot saturate, since 2 · 255 · 64 = 32,640 still fits in 16 bits.
const SAFE_CODES: RangeInclusive<i16> = -64..=64;

/// Added to int8 codes and zero points to make them uint8.
pub const UINT8_OFFSET: i16 = 128;

pub const WARNING: &str = "on x86 without VNNI, ONNX Runtime's uint8 by int8 products saturate \
    and give wrong results; without this option the same weights are stored as uint8";

pub fn range_can_saturate((low, high): (i16, i16)) -> bool {
    !SAFE_CODES.contains(&low) || !SAFE_CODES.contains(&high)
}

/// Whether any int8 code is outside [`SAFE_CODES`]. Stops reading at the first one.
pub fn codes_can_saturate(Span { source, range }: &Span) -> bool {
    const STEP: usize = 1 << 20;
    let is_large = |byte: &u8| !SAFE_CODES.contains(&byte.cast_signed().into());
    range.clone().step_by(STEP).any(|start| {
        let part = Span { source: source.clone(), range: start..range.end.min(start + STEP) };
        part.visit(|bytes| bytes.iter().any(is_large))
    })
}

/// The symmetric codes of `quantize_dynamic`, from −high to high around their zero point.
#[derive(Clone, Copy)]
pub struct SymmetricCodes {
    high: i16,
    pub zero_point: i16,
}

impl SymmetricCodes {
    /// `is_narrow` keeps the codes within [`SAFE_CODES`].
    pub fn new(is_narrow: bool, is_unsigned: bool) -> Self {
        Self {
            high: if is_narrow { *SAFE_CODES.end() } else { 127 },
            zero_point: if is_unsigned { UINT8_OFFSET } else { 0 },
        }
    }

    pub fn can_saturate(self) -> bool {
        self.is_signed() && range_can_saturate((-self.high, self.high))
    }

    pub fn is_signed(self) -> bool {
        self.zero_point == 0
    }

    pub fn format(self) -> Format {
        let Self { high, zero_point } = self;
        Format::Int8 { low: zero_point - high, high: zero_point + high, signed: self.is_signed() }
    }
}
