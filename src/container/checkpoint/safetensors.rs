//! One safetensors file: a u64 header length, a JSON header, and then the tensors with no gaps.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use super::json::{self, Json};
use crate::container::Fault;
use crate::format::{Format, Minifloat, Precision};
use crate::io::{Source, Span};
use crate::tensor::Matrix;

/// The format's own limit.
pub const LARGEST_HEADER: u64 = 100_000_000;
const METADATA: &str = "__metadata__";
const TRUNCATED: &str = "the file is truncated; download it again";

#[expect(non_camel_case_types, clippy::upper_case_acronyms, reason = "the format's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dtype {
    BOOL,
    F4,
    F6_E2M3,
    F6_E3M2,
    U8,
    I8,
    F8_E5M2,
    F8_E4M3,
    F8_E8M0,
    F8_E4M3FNUZ,
    F8_E5M2FNUZ,
    I16,
    U16,
    F16,
    BF16,
    I32,
    U32,
    F32,
    C64,
    F64,
    I64,
    U64,
}

impl Dtype {
    pub fn bits(self) -> usize {
        use Dtype::*;
        match self {
            F4 => 4,
            F6_E2M3 | F6_E3M2 => 6,
            BOOL | U8 | I8 | F8_E5M2 | F8_E4M3 | F8_E8M0 | F8_E4M3FNUZ | F8_E5M2FNUZ => 8,
            I16 | U16 | F16 | BF16 => 16,
            I32 | U32 | F32 => 32,
            C64 | F64 | I64 | U64 => 64,
        }
    }

    /// None unless it is one of the float types that requant reads as weights.
    pub fn precision(self) -> Option<Precision> {
        match self {
            Self::F32 => Some(Precision::F32),
            Self::F16 => Some(Precision::F16),
            Self::BF16 => Some(Precision::BF16),
            _ => None,
        }
    }

    /// None unless it is one of the two usual kinds of FP8.
    pub fn minifloat(self) -> Option<Minifloat> {
        match self {
            Self::F8_E4M3 => Some(Minifloat::E4M3),
            Self::F8_E5M2 => Some(Minifloat::E5M2),
            _ => None,
        }
    }

    pub fn bytes_for(self, shape: &[usize]) -> usize {
        shape.iter().product::<usize>() * self.bits() / 8
    }
}

impl From<Precision> for Dtype {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::F16 => Self::F16,
            Precision::BF16 => Self::BF16,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// A tensor whose data is known to lie inside its file.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    /// The row length comes last.
    pub shape: Vec<usize>,
    pub data: Span,
    /// The index of its file among the checkpoint's shards.
    pub shard: usize,
    /// Its values, if they are not just `data`: decoded, or with an adapter merged in.
    pub view: Option<Arc<Matrix>>,
}

impl Tensor {
    /// Another tensor from the same place in a file, with the values of `matrix`.
    pub fn with_view(&self, name: String, shape: Vec<usize>, matrix: Matrix) -> Self {
        let dtype = Precision::of(matrix.format).map_or(Dtype::F32, Dtype::from);
        Self { name, dtype, shape, view: Some(matrix.into()), ..self.clone() }
    }

    /// A view whose rows run along the last axis. None unless it is F32, F16 or BF16.
    pub fn matrix(&self) -> Option<Matrix> {
        if let Some(view) = &self.view {
            return Some(Matrix::clone(view));
        }
        let format: Format = self.dtype.precision()?.format();
        let (&columns, leading) = self.shape.split_last().unwrap_or((&1, &[]));
        Some(Matrix::stored(self.data.clone(), format, leading.iter().product(), columns))
    }
}

/// A tensor in the JSON header.
#[derive(Serialize, Deserialize)]
struct HeaderEntry {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

pub fn looks_like_safetensors(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

/// The file's `__metadata__`, and its tensors in the order of their data.
pub fn read(file: &Arc<Source>, shard: usize) -> Result<(Option<Json>, Vec<Tensor>), Fault> {
    let (len, rest) = file.split_first_chunk().ok_or(TRUNCATED)?;
    let len = u64::from_le_bytes(*len);
    if len > LARGEST_HEADER {
        return Err(format!("its header has {len} bytes, and the limit is {LARGEST_HEADER}").into());
    }
    let (header, data) = rest.split_at_checked(len as usize).ok_or(TRUNCATED)?;
    let data_start = file.len() - data.len();

    // Entries stay unparsed here: as a tree of `Json`s, a header would take fifty times its size.
    let damaged = |error| format!("its header is damaged: {error}");
    let mut entries: BTreeMap<String, &RawValue> =
        serde_json::from_slice(header).map_err(damaged)?;
    let metadata = match entries.remove(METADATA) {
        Some(raw) => Some(json::parse(raw.get()).map_err(damaged)?),
        None => None,
    };
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, raw) in entries {
        let HeaderEntry { dtype, shape, data_offsets: [start, end] } =
            HeaderEntry::parse(&name, raw)?;
        if end > data.len() {
            return Err(Fault::naming(&name, TRUNCATED.into()));
        }
        let data = Span { source: file.clone(), range: data_start + start..data_start + end };
        tensors.push(Tensor { name, dtype, shape, data, shard, view: None });
    }
    file.release(0..data_start);

    tensors.sort_by_key(|tensor| (tensor.data.range.start, tensor.data.range.end));
    for [first, second] in tensors.array_windows() {
        if first.data.range.end > second.data.range.start {
            let problem = format!("tensors '{}' and '{}' overlap", first.name, second.name);
            return Err(Fault::naming(&second.name, problem));
        }
    }
    Ok((metadata, tensors))
}

impl HeaderEntry {
    /// Its offsets span exactly what its shape needs.
    fn parse(name: &str, raw: &RawValue) -> Result<Self, Fault> {
        let entry: Self = serde_json::from_str(raw.get())
            .map_err(|error| Fault::of_tensor(name, format!("is damaged: {error}")))?;
        // The size in bits must not overflow, for the widest dtype. A dimension of 0 counts as 1,
        // since later code multiplies the other dimensions without it.
        let most_bits =
            entry.shape.iter().try_fold(64usize, |bits, &len| bits.checked_mul(len.max(1)));
        let [start, end] = entry.data_offsets;
        if most_bits.is_none()
            || end.checked_sub(start) != Some(entry.dtype.bytes_for(&entry.shape))
        {
            let problem = format!("the shape of tensor '{name}' does not match its size");
            return Err(Fault::naming(name, problem));
        }
        Ok(entry)
    }
}

/// A tensor of a file that is to be written.
pub struct NewTensor<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
}

/// Where everything goes in a new file.
pub struct ShardPlacement {
    /// With its length in front.
    pub header: Vec<u8>,
    /// Where each tensor starts, from the start of the file.
    pub offsets: Vec<u64>,
    pub len: u64,
}

/// The format allows no gaps, so the widest types come first to keep every tensor aligned.
pub fn lay_out(metadata: Option<&Json>, tensors: &[NewTensor]) -> ShardPlacement {
    let mut order: Vec<_> = (0..tensors.len()).collect();
    order.sort_by_key(|&index| (Reverse(tensors[index].dtype.bits()), tensors[index].name));

    let metadata = metadata.cloned().unwrap_or_else(|| json!({ "format": "pt" }).into());
    let mut text = format!("{{{}:{metadata}", json!(METADATA));
    let mut starts = vec![0; tensors.len()];
    let mut data_len = 0;
    for index in order {
        let NewTensor { name, dtype, shape } = tensors[index];
        starts[index] = data_len;
        data_len += dtype.bytes_for(shape);
        let entry =
            HeaderEntry { dtype, shape: shape.into(), data_offsets: [starts[index], data_len] };
        text += &format!(",{}:{}", json!(name), json!(entry));
    }
    text.push('}');

    // Spaces after the JSON align the data to eight bytes.
    let text_len = text.len().next_multiple_of(8);
    let mut header = [&(text_len as u64).to_le_bytes(), text.as_bytes()].concat();
    header.resize(8 + text_len, b' ');
    let offsets = starts.into_iter().map(|start| (header.len() + start) as u64).collect();
    ShardPlacement { len: (header.len() + data_len) as u64, header, offsets }
}
