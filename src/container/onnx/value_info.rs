//! The element type of a `ValueInfoProto`, whose other fields stay as they are.

use std::ops::Range;

use super::{DataType, Span, ValueInfo};
use crate::container::protobuf::{Wire, WireValue};

impl ValueInfo {
    /// The type of its elements, if it is a tensor, or a sequence or optional of those.
    pub fn element_type(&self) -> Option<DataType> {
        self.find_element_type().map(|(_, _, data_type)| data_type)
    }

    /// F32 becomes F16. Either takes one byte, so no length changes.
    pub fn halve(&mut self) {
        if let Some((index, end, DataType::F32)) = self.find_element_type() {
            let span = &self.unknown[index];
            let (mut bytes, at) = (span.bytes().to_vec(), end - 1 - span.range.start);
            bytes[at] = DataType::F16.0 as u8;
            self.unknown[index] = Span::owned(bytes);
        }
    }

    /// With the span that has it, and where it ends in that span's file.
    fn find_element_type(&self) -> Option<(usize, usize, DataType)> {
        self.unknown.iter().enumerate().find_map(|(index, Span { source, range })| {
            let find = |range: Range<usize>, number| {
                let mut wire = Wire::new(source, range);
                std::iter::from_fn(|| wire.field().ok()?).find(|it| it.number == number)
            };
            let inside = |range, number| match find(range, number)?.value {
                WireValue::Bytes(range) => Some(range),
                _ => None,
            };
            let mut any_type = inside(range.clone(), 2)?;
            while let Some(container) =
                [4, 9].into_iter().find_map(|it| inside(any_type.clone(), it))
            {
                any_type = inside(container, 1)?;
            }
            let field = find(inside(any_type, 1)?, 1)?;
            let WireValue::Varint(code) = field.value else { return None };
            Some((index, field.range.end, DataType(code)))
        })
    }
}
