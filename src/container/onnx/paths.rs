//! Keeps the paths of the user's machine out of an output.
//!
//! PyTorch's exporters give each node a stack trace, and others note where the checkpoint or the
//! data set was. In doc strings and `metadata_props`, each absolute path becomes its file name.

use std::ops::Range;

use super::Span;
use super::splice::Splice;
use crate::container::protobuf::{Wire, WireField, WireValue};
use crate::io::paths_in_text::without_paths;

/// The numbers of the fields in which a message has free text.
pub struct TextFields {
    strings: &'static [u64],
    /// Repeated messages, and their own such fields.
    messages: &'static [(u64, &'static TextFields)],
}

const ENTRY: TextFields = TextFields { strings: &[2], messages: &[] };
pub const MODEL: TextFields = TextFields { strings: &[6], messages: &[(14, &ENTRY)] };
/// Some converters name a graph after its source file.
pub const GRAPH: TextFields = TextFields { strings: &[2, 10], messages: &[(16, &ENTRY)] };
pub const NODE: TextFields = TextFields { strings: &[6], messages: &[(9, &ENTRY)] };
pub const ATTRIBUTE: TextFields = TextFields { strings: &[13], messages: &[] };
pub const TENSOR: TextFields = TextFields { strings: &[12], messages: &[(16, &ENTRY)] };
pub const VALUE_INFO: TextFields = TextFields { strings: &[3], messages: &[(4, &ENTRY)] };
pub const FUNCTION: TextFields =
    TextFields { strings: &[8], messages: &[(12, &VALUE_INFO), (14, &ENTRY)] };

/// Copies the unparsed fields of a message, without the absolute paths in their free text.
pub fn copy_fields(out: &mut Splice, spans: &[Span], text_fields: &TextFields) {
    for Span { source, range } in spans {
        let span = |range| [Span { source: source.clone(), range }];
        let mut copied = range.start;
        for (field, cleaned) in cleaned_fields(source, range.clone(), text_fields) {
            out.push_spans(&span(copied..field.range.start));
            out.start_bytes(field.number, cleaned.len());
            out.push_bytes(&cleaned);
            copied = field.range.end;
        }
        out.push_spans(&span(copied..range.end));
    }
}

/// The fields in `range` that hold a path, each with its new contents.
fn cleaned_fields(
    file: &[u8],
    range: Range<usize>,
    text_fields: &TextFields,
) -> Vec<(WireField, Vec<u8>)> {
    let mut found = Vec::new();
    let mut wire = Wire::new(file, range);
    while let Ok(Some(field)) = wire.field() {
        let WireValue::Bytes(contents) = &field.value else { continue };
        let message = text_fields.messages.iter().find(|(number, _)| *number == field.number);
        let cleaned = if let Some((_, inner)) = message {
            cleaned_message(file, contents.clone(), inner)
        } else if text_fields.strings.contains(&field.number) {
            str::from_utf8(&file[contents.clone()]).ok().and_then(without_paths).map(Vec::from)
        } else {
            None
        };
        if let Some(cleaned) = cleaned {
            found.push((field, cleaned));
        }
    }
    found
}

/// None if the message holds no path.
fn cleaned_message(file: &[u8], range: Range<usize>, text_fields: &TextFields) -> Option<Vec<u8>> {
    let changes = cleaned_fields(file, range.clone(), text_fields);
    if changes.is_empty() {
        return None;
    }
    let mut message = Splice::default();
    let mut copied = range.start;
    for (field, cleaned) in changes {
        message.push_bytes(&file[copied..field.range.start]);
        message.start_bytes(field.number, cleaned.len());
        message.push_bytes(&cleaned);
        copied = field.range.end;
    }
    message.push_bytes(&file[copied..range.end]);
    Some(message.into_span().bytes().into())
}
