//! `TensorProto`, whose values may be in `raw_data`, in typed fields or in an external file.

use std::fmt;
use std::sync::Arc;

use super::splice::Splice;
use super::{OnnxName, Span, Unknown, ValueInfo};
use crate::container::protobuf::{Wire, WireValue};
use crate::container::{Fault, Problem};
use crate::format::{Format, Precision};
use crate::io::Source;

#[derive(Clone, Default)]
pub struct OnnxTensor {
    /// The message's offset in its file, which tells apart tensors of the same name. Zero if new.
    pub id: usize,
    pub name: OnnxName,
    pub shape: smallvec::SmallVec<[usize; 3]>,
    pub data_type: DataType,
    pub data: TensorData,
    pub(super) unknown: Unknown,
}

#[derive(Clone)]
pub enum TensorData {
    /// Little-endian values, from `raw_data` or from an external file.
    Raw(Span),
    /// Encoded fields such as `float_data`, each with its tag.
    Typed(Box<[Span]>),
    /// Bytes that the engine will compute. `index` numbers such tensors within a plan.
    Planned { index: usize, len: usize },
}

impl Default for TensorData {
    fn default() -> Self {
        Self::Typed(Box::default())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DataType(pub i64);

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
        DATA_TYPES.iter().find(|entry| entry.0 == self).map(|entry| entry.2)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DATA_TYPES.iter().find(|entry| entry.0 == *self) {
            Some(entry) => formatter.write_str(entry.1),
            None => write!(formatter, "type {}", self.0),
        }
    }
}

impl OnnxTensor {
    pub fn new(name: OnnxName, shape: &[usize], data_type: DataType, data: TensorData) -> Self {
        Self { name, shape: shape.into(), data_type, data, ..Self::default() }
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of its values as `raw_data`, if its type is known.
    pub fn raw_len(&self) -> Option<usize> {
        Some((self.element_count() * self.data_type.bits()?).div_ceil(8))
    }

    pub fn stored_len(&self) -> usize {
        match &self.data {
            TensorData::Raw(span) => span.range.len(),
            TensorData::Typed(fields) => fields.iter().map(|span| span.range.len()).sum(),
            TensorData::Planned { len, .. } => *len,
        }
    }

    /// Its values as `raw_data` would hold them, for a type of at most 32 bits.
    pub fn raw(&self) -> Result<Span, Fault> {
        let span = match &self.data {
            TensorData::Raw(span) => span.clone(),
            TensorData::Typed(fields) => {
                decode_typed(fields, self.data_type.bits().unwrap_or(0).div_ceil(8).min(8))?
            }
            TensorData::Planned { .. } => unreachable!("plans read only the source's tensors"),
        };
        if Some(span.range.len()) != self.raw_len() {
            return Err(Fault::of_tensor(
                &self.name,
                "does not hold the values that its shape claims",
            ));
        }
        Ok(span)
    }

    /// The values of a small tensor, such as a scale or a bias.
    pub fn numbers(&self) -> Option<Vec<f32>> {
        let format = self.data_type.format()?;
        let number = |bytes: &[u8]| match self.data_type.precision() {
            Some(precision) => precision.read(bytes),
            None if format == Format::I8 => bytes[0].cast_signed().into(),
            None => bytes[0].into(),
        };
        Some(self.raw().ok()?.bytes().chunks(format.bytes_for(1)).map(number).collect())
    }

    /// Its `ValueInfoProto`, for IR version 3, where every initializer must also be a graph input.
    pub fn value_info(&self) -> ValueInfo {
        let [mut shape, mut tensor_type, mut any_type, mut info] = <[Splice; 4]>::default();
        for &len in &self.shape {
            let mut dimension = Splice::default();
            dimension.int(1, len as i64);
            shape.message(1, dimension);
        }
        tensor_type.int(1, self.data_type.0);
        tensor_type.message(2, shape);
        any_type.message(1, tensor_type);
        info.message(2, any_type);
        ValueInfo { name: self.name.clone(), unknown: [info.into_span()].into() }
    }
}

impl TensorData {
    pub fn owned(bytes: Vec<u8>) -> Self {
        Self::Raw(Span::owned(bytes))
    }
}

/// `float_data` holds plain f32. `int32_data` holds the bits of each narrower value as a varint.
fn decode_typed(fields: &[Span], element_bytes: usize) -> Result<Span, Problem> {
    let Some(Span { source, .. }) = fields.first() else { return Ok(Span::owned(Vec::new())) };
    let mut bytes = Vec::new();
    for span in fields {
        let mut wire = Wire::new(source, span.range.clone());
        while let Some(field) = wire.field()? {
            match (field.number, field.value) {
                // The usual case, one packed run, needs no copy.
                (4, WireValue::Bytes(range)) if fields.len() == 1 && field.range == span.range => {
                    return Ok(Span { source: source.clone(), range });
                }
                (4, WireValue::Bytes(range)) => bytes.extend(&source[range]),
                (4, WireValue::Fixed32(value)) => bytes.extend(value),
                (_, value) => value.for_each_integer(source, |it| {
                    bytes.extend(&it.to_le_bytes()[..element_bytes])
                })?,
            }
        }
        source.release(span.range.clone());
    }
    Ok(Span { range: 0..bytes.len(), source: Arc::new(Source::owned(source.path(), bytes)) })
}
