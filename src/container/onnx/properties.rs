//! A model's producer, doc string and `metadata_props`, which are parsed only for reports.

use std::ops::Range;

use super::Onnx;
use crate::container::protobuf::{Wire, WireField, WireValue};

const TEXT_FIELDS: [(u64, &str); 4] =
    [(2, "producer_name"), (3, "producer_version"), (4, "domain"), (6, "doc_string")];
const METADATA_PROPS: u64 = 14;

impl Onnx {
    pub fn properties(&self) -> Vec<(String, String)> {
        let text = |range: Range<usize>| String::from_utf8_lossy(&self.file[range]).into_owned();
        let property = |(number, range): (u64, Range<usize>)| {
            if number != METADATA_PROPS {
                let (_, name) = TEXT_FIELDS.into_iter().find(|known| known.0 == number)?;
                return Some((name.into(), text(range)));
            }
            let part = |wanted| self.byte_fields(range.clone()).find(|field| field.0 == wanted);
            Some((text(part(1)?.1), part(2).map(|value| text(value.1)).unwrap_or_default()))
        };
        let fields = self.model.unknown.iter().flat_map(|it| self.byte_fields(it.range.clone()));
        fields.filter_map(property).collect()
    }

    fn byte_fields(&self, message: Range<usize>) -> impl Iterator<Item = (u64, Range<usize>)> {
        let mut wire = Wire::new(&self.file, message);
        std::iter::from_fn(move || wire.field().ok()?).filter_map(|field| match field {
            WireField { number, value: WireValue::Bytes(range), .. } => Some((number, range)),
            _ => None,
        })
    }
}
