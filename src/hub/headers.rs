//! Finds the bytes of a model's file that are not weights.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::container::checkpoint::pytorch::{self, looks_like_pytorch};
use crate::container::checkpoint::safetensors::{LARGEST_HEADER, looks_like_safetensors};
use crate::container::onnx::looks_like_onnx;
use crate::container::protobuf::{Wire, WireValue};
use crate::container::{ggml, gguf};
use crate::error::Error;
use crate::io::Source;

/// Enough to tell the containers apart, and what is often mistaken for one.
const MAGIC_LEN: usize = 32;
const FIRST_GGUF_READ: usize = 16 << 10;
/// A tag and a length, which are varints.
const LONGEST_FIELD_START: usize = 20;
/// A smaller field costs less to fetch than to skip.
const SMALLEST_SKIPPED: usize = 1 << 10;
/// Protobuf's own readers stop here.
const DEEPEST_MESSAGE: usize = 100;

/// Why a header was not read.
pub enum Unread {
    /// It cannot be had without the weights.
    AmongWeights,
    Failed(Error),
}

/// Makes a range of the file's mapping hold its real bytes.
pub type FetchRange<'a> = &'a mut dyn FnMut(Range<usize>) -> Result<(), Unread>;

/// Fills all that opening the model reads, and returns the paths of its external data. Where the
/// file is damaged this just stops, and the reader of its container will say what is wrong.
pub fn fill_header(file: &Source, fill: FetchRange) -> Result<BTreeSet<String>, Unread> {
    let mut len = MAGIC_LEN.min(file.len());
    fill(0..len)?;
    let start = &file[..len];
    if start.starts_with(gguf::MAGIC) {
        // Only parsing finds the end of a GGUF header.
        while len < file.len() && gguf::header_continues(&file[..len]) {
            len = (2 * len).max(FIRST_GGUF_READ).min(file.len());
            fill(0..len)?;
        }
    } else if ggml::magic_of(start).is_some() {
        return Err(Unread::AmongWeights);
    } else if looks_like_safetensors(start) {
        let json_len: u64 = bytemuck::pod_read_unaligned(&start[..8]);
        if json_len <= LARGEST_HEADER {
            fill(0..file.len().min(8 + json_len as usize))?;
        }
    } else if looks_like_pytorch(start) {
        if !pytorch::fetch_header(file, fill)? {
            return Err(Unread::AmongWeights);
        }
    } else if looks_like_onnx(start) {
        let mut walk = OnnxWalk { file, fill, locations: BTreeSet::new() };
        walk.message(OnnxMessage::Model, 0..file.len(), 0)?;
        return Ok(walk.locations);
    }
    Ok(BTreeSet::new())
}

/// The messages of `onnx.proto` that may hold a tensor.
#[derive(Clone, Copy, PartialEq)]
enum OnnxMessage {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
}

impl OnnxMessage {
    fn child(self, field: u64) -> Option<Self> {
        match (self, field) {
            (Self::Model, 7) | (Self::Attribute, 6 | 11) => Some(Self::Graph),
            (Self::Model, 25) => Some(Self::Function),
            (Self::Graph, 1) | (Self::Function, 7) => Some(Self::Node),
            (Self::Node, 5) => Some(Self::Attribute),
            (Self::Graph, 15) | (Self::Attribute, 22) => Some(Self::SparseTensor),
            (Self::Graph, 5) | (Self::Attribute, 5 | 10) | (Self::SparseTensor, 1 | 2) => {
                Some(Self::Tensor)
            }
            _ => None,
        }
    }
}

/// Fields of `TensorProto`.
const FLOAT_DATA: u64 = 4;
const RAW_DATA: u64 = 9;
const EXTERNAL_DATA: u64 = 13;

/// An ONNX file has no header: its graph lies between its weights.
struct OnnxWalk<'a, 'b> {
    file: &'a Source,
    fill: FetchRange<'b>,
    locations: BTreeSet<String>,
}

impl OnnxWalk<'_, '_> {
    fn message(
        &mut self,
        kind: OnnxMessage,
        mut rest: Range<usize>,
        depth: usize,
    ) -> Result<(), Unread> {
        while !rest.is_empty() && depth < DEEPEST_MESSAGE {
            (self.fill)(rest.start..rest.end.min(rest.start + LONGEST_FIELD_START))?;
            let Ok(Some(field)) = Wire::new(self.file, rest.clone()).field() else { break };
            rest.start = field.range.end;
            let WireValue::Bytes(content) = field.value else { continue };
            let is_weights =
                kind == OnnxMessage::Tensor && matches!(field.number, FLOAT_DATA | RAW_DATA);
            if let Some(child) = kind.child(field.number) {
                self.message(child, content, depth + 1)?;
            } else if !is_weights || content.len() < SMALLEST_SKIPPED {
                (self.fill)(content.clone())?;
                if kind == OnnxMessage::Tensor && field.number == EXTERNAL_DATA {
                    self.locations.extend(location_in(self.file, content));
                }
            }
        }
        Ok(())
    }
}

/// The value of a `StringStringEntryProto` whose key is `location`.
fn location_in(file: &[u8], entry: Range<usize>) -> Option<String> {
    let mut wire = Wire::new(file, entry);
    let mut key: &[u8] = b"";
    let mut value: &[u8] = b"";
    while let Some(field) = wire.field().ok()? {
        match (field.number, field.value) {
            (1, WireValue::Bytes(range)) => key = &file[range],
            (2, WireValue::Bytes(range)) => value = &file[range],
            _ => {}
        }
    }
    (key == b"location").then(|| String::from_utf8_lossy(value).into())
}
