//! The unit of work that every backend takes.

use std::borrow::Cow;
use std::ops::Range;

use super::gptq::{GptqFactors, PANEL};
use crate::error::Result;
use crate::error::terms::TENSOR_TYPES;
use crate::format::{Format, RowScale};

/// How an encoder chooses its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Search {
    /// `Effort::Fast`, for a format that has [`Format::fast_search`].
    Fast,
    /// The algorithm of ggml, ONNX Runtime or llmcompressor, which gives that tool's bytes.
    Reference,
    /// `Effort::High`, for a format that has [`Format::levels`].
    High,
    /// The high-effort search with GPTQ, whose factored Hessian is [`Chunk::gptq`].
    Gptq,
}

impl Search {
    pub fn is_high_effort(self) -> bool {
        matches!(self, Self::High | Self::Gptq)
    }

    /// With an imatrix, ggml's `quantize_row_q4_0_impl` and its kin take `sigma2` over a whole row.
    pub fn weighs_by_row(self, format: Format) -> bool {
        use Format::*;
        self == Self::Reference && matches!(format, Q4_0 | Q4_1 | Q5_0 | Q5_1)
    }
}

/// Whole rows of a matrix in the source's format, and how to encode them.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub bytes: &'a [u8],
    pub from: Format,
    pub to: Format,
    pub columns: usize,
    /// The tensor's imatrix entry, one value for each column: ggml's `quant_weights`.
    pub importance: Option<&'a [f32]>,
    /// The scales that span more than one block, row by row. If they are missing, a backend
    /// computes those of [`Format::Rtn`] from the chunk.
    pub row_scales: &'a [RowScale],
    pub search: Search,
    /// For [`Search::Gptq`], which uses it instead of `importance`.
    pub gptq: Option<&'a GptqFactors>,
    /// The panel's [`GptqFactors::shares`], when the CPU's kernel is given one GPTQ panel.
    pub shares: Option<&'a [f32]>,
    /// The backend has just encoded these same bytes in another format, and may still have them.
    pub is_repeat: bool,
}

impl<'a> Chunk<'a> {
    pub fn new(bytes: &'a [u8], from: Format, to: Format, columns: usize) -> Self {
        Self {
            bytes,
            from,
            to,
            columns,
            importance: None,
            row_scales: &[],
            search: Search::Reference,
            gptq: None,
            shares: None,
            is_repeat: false,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.from.bytes_for(self.columns)
    }

    pub fn encoded_row_bytes(&self) -> usize {
        self.to.bytes_for(self.columns)
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }

    pub fn encoded_bytes(&self) -> usize {
        self.rows() * self.encoded_row_bytes()
    }

    pub fn slice(self, rows: Range<usize>) -> Self {
        let row_bytes = self.row_bytes();
        let bytes = &self.bytes[rows.start * row_bytes..rows.end * row_bytes];
        let spans = self.to.spans(self.columns);
        let row_scales = self.row_scales.get(rows.start * spans..rows.end * spans);
        Self { bytes, row_scales: row_scales.unwrap_or_default(), ..self }
    }

    /// Pads each row of floats to `columns` with its last weight, so no block's range changes.
    pub fn padded(self, columns: usize, buffer: &'a mut Vec<u8>) -> Self {
        if columns == self.columns {
            return self;
        }
        buffer.clear();
        for row in self.bytes.chunks(self.row_bytes()) {
            let last = &row[self.from.bytes_for(self.columns - 1)..];
            buffer.extend_from_slice(row);
            (self.columns..columns).for_each(|_| buffer.extend_from_slice(last));
        }
        Self { bytes: buffer, columns, ..self }
    }

    pub fn split(self, rows: usize) -> impl Iterator<Item = Self> {
        let count = self.rows();
        (0..count).step_by(rows).map(move |first| self.slice(first..count.min(first + rows)))
    }

    /// Copies the GPTQ panel from column `first` on into `output`, which is this chunk's encoding.
    /// The panel's rows are `stride` bytes apart in `blocks`.
    pub fn copy_panel(&self, first: usize, blocks: &[u8], stride: usize, output: &mut [u8]) {
        let [start, len] = [first, PANEL.min(self.columns - first)].map(|it| self.to.bytes_for(it));
        let rows = output.chunks_mut(self.encoded_row_bytes()).zip(blocks.chunks(stride));
        rows.for_each(|(row, blocks)| row[start..][..len].copy_from_slice(&blocks[..len]));
    }

    pub fn lacks_outer_scales(&self) -> bool {
        let needed = self.rows() * self.to.spans(self.columns);
        self.to.outer_span().is_some() && self.row_scales.len() != needed
    }

    pub fn needs_row_mean_square(&self) -> bool {
        self.importance.is_some() && self.search.weighs_by_row(self.to)
    }
}

/// Pads with zeros, since an error in the padding costs nothing.
pub fn pad_importance(importance: &[f32], padded_width: usize) -> Cow<'_, [f32]> {
    let mut padded = Cow::from(importance);
    if padded.len() < padded_width {
        padded.to_mut().resize(padded_width, 0.0);
    }
    padded
}

/// Encodes a chunk. The outer error is a failure of the backend, and the inner one a bad weight.
pub trait ChunkEncoder: FnMut(Chunk, &mut [u8]) -> Result<Result<(), BadWeight>> {}

impl<T: FnMut(Chunk, &mut [u8]) -> Result<Result<(), BadWeight>>> ChunkEncoder for T {}

/// Why a chunk has no encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadWeight {
    #[error("holds NaN or infinity; convert the model again from its original weights")]
    NotFinite,
    #[error("holds a weight too large for {0}; keep it as it is with {TENSOR_TYPES} NAME=keep")]
    TooLarge(Format),
}
