//! The types of fields that many messages have.

use crate::io::Span;

/// Most names are short enough to need no allocation, and a graph may have a million.
pub type OnnxName = compact_str::CompactString;

/// The protobuf fields of a message that are not parsed, each with its tag.
pub type Unknown = Box<[Span]>;
