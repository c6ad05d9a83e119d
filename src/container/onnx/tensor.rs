//! `TensorProto`, whose values may be in `raw_data`, in typed fields or in an external file.

use std::sync::Arc;

use super::splice::Splice;
use super::{DataType, OnnxName, Span, Unknown, ValueInfo};
use crate::container::protobuf::{Wire, WireValue};
use crate::container::{Fault, Problem};
use crate::format::Format;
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
                (_, value) => value.for_each_integer(source, |integer| {
                    bytes.extend(&integer.to_le_bytes()[..element_bytes])
                })?,
            }
        }
        source.release(span.range.clone());
    }
    Ok(Span { range: 0..bytes.len(), source: Arc::new(Source::owned(source.path(), bytes)) })
}
