//! `ValueInfoProto`. Only its name is parsed, and its element type is found when it is asked for.

use std::ops::Range;

use super::{DataType, OnnxName, Span, Unknown};
use crate::container::protobuf::{Wire, WireValue};

/// `ValueInfoProto.type`.
const TYPE: u64 = 2;
/// Fields of `TypeProto`.
const TENSOR_TYPE: u64 = 1;
const SEQUENCE_TYPE: u64 = 4;
const OPTIONAL_TYPE: u64 = 9;
/// The same field in the type of a tensor, a sequence and an optional.
const ELEM_TYPE: u64 = 1;

#[derive(Clone, Default)]
pub struct ValueInfo {
    pub name: OnnxName,
    pub(super) unknown: Unknown,
}

/// Where a value's element type is stored.
struct ElementTypeField {
    data_type: DataType,
    /// An index into [`ValueInfo::unknown`].
    span: usize,
    /// The offset of the field's last byte in that span.
    last_byte: usize,
}

impl ValueInfo {
    /// The type of its elements, if it is a tensor, or a sequence or optional of those.
    pub fn element_type(&self) -> Option<DataType> {
        self.find_element_type().map(|field| field.data_type)
    }

    /// F32 becomes F16. Either takes one byte, so no length changes.
    pub fn halve(&mut self) {
        if let Some(field) = self.find_element_type()
            && field.data_type == DataType::F32
        {
            let mut bytes = self.unknown[field.span].bytes().to_vec();
            bytes[field.last_byte] = DataType::F16.0 as u8;
            self.unknown[field.span] = Span::owned(bytes);
        }
    }

    fn find_element_type(&self) -> Option<ElementTypeField> {
        self.unknown.iter().enumerate().find_map(|(span, Span { source, range })| {
            let find = |message: Range<usize>, number| {
                let mut wire = Wire::new(source, message);
                std::iter::from_fn(|| wire.field().ok()?).find(|field| field.number == number)
            };
            let inside = |message: &Range<usize>, number| match find(message.clone(), number)?.value
            {
                WireValue::Bytes(contents) => Some(contents),
                _ => None,
            };
            let mut any_type = inside(range, TYPE)?;
            while let Some(wrapper) =
                inside(&any_type, SEQUENCE_TYPE).or_else(|| inside(&any_type, OPTIONAL_TYPE))
            {
                any_type = inside(&wrapper, ELEM_TYPE)?;
            }
            let field = find(inside(&any_type, TENSOR_TYPE)?, ELEM_TYPE)?;
            let WireValue::Varint(code) = field.value else { return None };
            let last_byte = field.range.end - 1 - range.start;
            Some(ElementTypeField { data_type: DataType(code), span, last_byte })
        })
    }
}
