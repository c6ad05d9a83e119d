//! Generated inputs that suit every encoder, for the self-test, the benchmark and the tests.

use super::Kernel;
use crate::chunk::{Chunk, Search};
use crate::format::{Format, RowScale};
use crate::synthetic;

pub struct SideInputs {
    /// One for each column.
    pub importance: Vec<f32>,
    row_scales: Vec<RowScale>,
    feedback: Vec<f32>,
}

impl SideInputs {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self {
            importance: synthetic::importance(0, columns),
            row_scales: synthetic::row_scales(rows * columns.div_ceil(128)),
            feedback: synthetic::weights(0, 256 * 256),
        }
    }

    /// The chunk of these weights that `kernel` would be chosen for, if it is an encoder.
    pub fn chunk<'a>(&'a self, kernel: Kernel, bytes: &'a [u8], from: Format) -> Option<Chunk<'a>> {
        let Kernel::Encode { format, weighted, search, .. } = kernel else { return None };
        let chunk = Chunk::new(bytes, from, format, self.importance.len());
        Some(Chunk {
            importance: weighted.then_some(&self.importance),
            row_scales: &self.row_scales[..chunk.rows() * format.spans(chunk.columns)],
            search,
            feedback: (search == Search::Feedback)
                .then(|| &self.feedback[..format.layout().block_len.pow(2)]),
            ..chunk
        })
    }
}
