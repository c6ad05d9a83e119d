//! A model's producer, doc string and `metadata_props`, which are parsed only for reports.

use std::ops::Range;

use super::Onnx;
use crate::container::protobuf::{Wire, WireField, WireValue};

const TEXT_FIELDS: [(u64, &str); 4] =
    [(2, "producer_name"), (3, "producer_version"), (4, "domain"), (6, "doc_string")];
const METADATA_PROPS: u64 = 14;
/// The fields of each of those.
const KEY: u64 = 1;
const VALUE: u64 = 2;

/// Each property's key and text.
pub fn properties_of(onnx: &Onnx) -> Vec<(String, String)> {
    let text = |range: Range<usize>| String::from_utf8_lossy(&onnx.file[range]).into_owned();
    let mut properties = Vec::new();
    let fields =
        onnx.model.unknown.iter().flat_map(|span| byte_fields(&onnx.file, span.range.clone()));
    for (number, contents) in fields {
        if number == METADATA_PROPS {
            let part = |wanted| {
                let mut parts = byte_fields(&onnx.file, contents.clone());
                parts.find(|(number, _)| *number == wanted).map(|(_, range)| text(range))
            };
            if let Some(key) = part(KEY) {
                properties.push((key, part(VALUE).unwrap_or_default()));
            }
        } else if let Some(&(_, name)) = TEXT_FIELDS.iter().find(|(known, _)| *known == number) {
            properties.push((name.into(), text(contents)));
        }
    }
    properties
}

/// The number and the contents of each string or message in `message`.
fn byte_fields(file: &[u8], message: Range<usize>) -> impl Iterator<Item = (u64, Range<usize>)> {
    let mut wire = Wire::new(file, message);
    std::iter::from_fn(move || wire.field().ok()?).filter_map(|field| match field {
        WireField { number, value: WireValue::Bytes(range), .. } => Some((number, range)),
        _ => None,
    })
}
