//! GGUF: versions 2 and 3 in, version 3 out.

mod imatrix;
mod metadata;
mod read;
mod split;
mod write;

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::format::Format;
use crate::io::{Source, Span};
use crate::tensor::Matrix;
pub use imatrix::Imatrix;
pub use metadata::{Metadata, Value, WrongKind};
pub use read::header_continues;
pub use split::{read_shards, read_with_shards, shard_metadata, shard_path};
pub use write::{TensorHeader, lay_out};

pub const MAGIC: &[u8] = b"GGUF";
pub const DEFAULT_ALIGNMENT: usize = 32;

const SPLIT_NUMBER: &str = "split.no";
const SPLIT_COUNT: &str = "split.count";
const SPLIT_TENSOR_COUNT: &str = "split.tensors.count";
/// The keys that only a shard has.
pub const SPLIT_KEYS: [&str; 3] = [SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSOR_COUNT];

pub struct Gguf {
    /// The file or the folder that was opened.
    pub path: PathBuf,
    /// The model's name: the file's, without its extension or shard number.
    pub name: OsString,
    /// The files that hold its tensors. Never empty.
    pub shards: Vec<Arc<Source>>,
    pub metadata: Metadata,
    pub alignment: usize,
    pub tensors: Vec<GgufTensor>,
}

/// A tensor whose data is known to lie inside its file.
#[derive(Clone)]
pub struct GgufTensor {
    /// Usually UTF-8, but nothing promises that.
    pub raw_name: Vec<u8>,
    /// ggml's `ne`: the row length comes first. Never empty.
    pub shape: Vec<usize>,
    /// All its rows, one expert after another.
    pub matrix: Matrix,
    pub shard: usize,
    /// Its model was published in this quantized format, which a conversion keeps.
    pub passes_through: bool,
}

impl GgufTensor {
    pub fn stored(raw_name: Vec<u8>, shape: Vec<usize>, format: Format, span: Span) -> Self {
        let matrix = Matrix::stored(span, format, shape[1..].iter().product(), shape[0]);
        Self { raw_name, shape, matrix, shard: 0, passes_through: false }
    }

    pub fn name(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.raw_name)
    }

    pub fn dimension(&self, axis: usize) -> usize {
        self.shape.get(axis).copied().unwrap_or(1)
    }

    /// The shape without trailing dimensions of 1.
    pub fn trimmed_shape(&self) -> &[usize] {
        let last = self.shape.iter().rposition(|&len| len != 1).unwrap_or(0);
        &self.shape[..=last]
    }

    pub fn weights(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn format(&self) -> Format {
        self.matrix.format
    }

    /// What the weights were stored as, before any cast.
    pub fn source_format(&self) -> Format {
        self.matrix.uncast().format
    }

    pub fn path(&self) -> &Path {
        self.matrix.source().path()
    }
}

/// The values of `enum ggml_type`. The gaps are types that ggml has retired or never stores.
#[rustfmt::skip]
const TYPE_IDS: [(u32, Format); 34] = {
    use Format::*;
    [
        (0, F32), (1, F16), (2, Q4_0), (3, Q4_1), (6, Q5_0), (7, Q5_1), (8, Q8_0), (10, Q2_K),
        (11, Q3_K), (12, Q4_K), (13, Q5_K), (14, Q6_K), (16, IQ2_XXS), (17, IQ2_XS), (18, IQ3_XXS),
        (19, IQ1_S), (20, IQ4_NL), (21, IQ3_S), (22, IQ2_S), (23, IQ4_XS), (24, I8), (25, I16),
        (26, I32), (27, I64), (28, F64), (29, IQ1_M), (30, BF16), (34, TQ1_0), (35, TQ2_0),
        (39, MXFP4), (40, NVFP4), (41, Q1_0), (42, Q2_0), (43, F8_E4M3),
    ]
};

fn format_of(type_id: u32) -> Option<Format> {
    TYPE_IDS.iter().find(|&&(id, _)| id == type_id).map(|&(_, format)| format)
}

fn type_id_of(format: Format) -> u32 {
    let found = TYPE_IDS.iter().find(|&&(_, known)| known == format);
    let &(id, _) = found.expect("plans use only GGUF's formats");
    id
}
