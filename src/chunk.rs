//! The unit of work that every backend takes.

use std::ops::Range;

use crate::format::Format;

/// Whole rows of a matrix in the source's own format, and what to make of them.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub bytes: &'a [u8],
    pub from: Format,
    pub to: Format,
    pub columns: usize,
    /// How much an error costs in each column.
    pub importance: Option<&'a [f32]>,
}

impl Chunk<'_> {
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
        Self { bytes: &self.bytes[rows.start * row_bytes..rows.end * row_bytes], ..self }
    }

    /// With an imatrix, the 32-wide formats weigh each value against its whole row.
    pub fn needs_row_mean_square(&self) -> bool {
        use Format::*;
        self.importance.is_some() && matches!(self.to, Q4_0 | Q4_1 | Q5_0 | Q5_1)
    }
}

/// Why a chunk has no encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadWeight {
    #[error("holds NaN or infinity; convert the model again from its original weights")]
    NotFinite,
    #[error("holds a weight too large for {0}; keep it in BF16 or F32")]
    TooLarge(Format),
}
