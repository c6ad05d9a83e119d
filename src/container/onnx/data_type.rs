//! `TensorProto.DataType`.

use std::fmt;

use crate::format::{Format, Precision};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DataType(pub i64);

/// Each type, with its name and its width in bits.
#[rustfmt::skip]
const DATA_TYPES: [(DataType, &str, usize); 25] = [
    (DataType::F32, "F32", 32), (DataType::U8, "uint8", 8), (DataType::I8, "int8", 8),
    (DataType(4), "uint16", 16), (DataType(5), "int16", 16), (DataType::I32, "int32", 32),
    (DataType::I64, "int64", 64), (DataType(9), "bool", 8), (DataType::F16, "F16", 16),
    (DataType::F64, "F64", 64), (DataType(12), "uint32", 32), (DataType(13), "uint64", 64),
    (DataType::BF16, "BF16", 16), (DataType(21), "uint4", 4), (DataType(22), "int4", 4),
    (DataType(25), "uint2", 2), (DataType(26), "int2", 2), (DataType(14), "complex64", 64),
    (DataType(15), "complex128", 128), (DataType::E4M3, "fp8_e4m3", 8), (DataType::E5M2, "fp8_e5m2", 8),
    (DataType(18), "fp8_e4m3fnuz", 8), (DataType(20), "fp8_e5m2fnuz", 8), (DataType(23), "fp4", 4),
    (DataType(24), "fp8_e8m0", 8),
];

impl DataType {
    pub const F32: Self = Self(1);
    pub const U8: Self = Self(2);
    pub const I8: Self = Self(3);
    pub const I32: Self = Self(6);
    pub const I64: Self = Self(7);
    pub const F16: Self = Self(10);
    pub const F64: Self = Self(11);
    pub const BF16: Self = Self(16);
    pub const E4M3: Self = Self(17);
    pub const E5M2: Self = Self(19);

    pub fn integer(bits: usize, signed: bool) -> Self {
        let unsigned = match bits {
            2 => 25,
            4 => 21,
            _ => 2,
        };
        Self(unsigned + i64::from(signed))
    }

    /// The precision, if this is one of the float types that can be quantized.
    pub fn precision(self) -> Option<Precision> {
        match self {
            Self::F32 => Some(Precision::F32),
            Self::F16 => Some(Precision::F16),
            Self::BF16 => Some(Precision::BF16),
            _ => None,
        }
    }

    /// The format, if the engine can read this type.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::U8 => Some(Format::U8),
            Self::I8 => Some(Format::I8),
            _ => self.precision().map(Precision::format),
        }
    }

    pub fn bits(self) -> Option<usize> {
        DATA_TYPES.iter().find(|(known, ..)| *known == self).map(|&(.., bits)| bits)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DATA_TYPES.iter().find(|(known, ..)| known == self) {
            Some((_, name, _)) => formatter.write_str(name),
            None => write!(formatter, "type {}", self.0),
        }
    }
}
