//! Generated inputs that suit every encoder, for the self-test, the benchmark and the tests.

use std::sync::OnceLock;

use super::Kernel;
use crate::chunk::{Chunk, Search};
use crate::feedback::Feedback;
use crate::format::{Format, RowScale};
use crate::synthetic;

pub struct SideInputs {
    /// One for each column.
    pub importance: Vec<f32>,
    row_scales: Vec<RowScale>,
    feedback: OnceLock<Feedback>,
}

impl SideInputs {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self {
            importance: synthetic::importance(0, columns),
            row_scales: synthetic::row_scales(rows * columns.div_ceil(128)),
            feedback: OnceLock::new(),
        }
    }

    /// The chunk of these weights that `kernel`, or its like for `from`, would be chosen for, if it
    /// is an encoder.
    pub fn chunk<'a>(&'a self, kernel: Kernel, bytes: &'a [u8], from: Format) -> Option<Chunk<'a>> {
        let Kernel::Encode { format, weighted, search, .. } = kernel else { return None };
        let chunk = Chunk::new(bytes, from, format, self.importance.len());
        Some(Chunk {
            importance: weighted.then_some(&self.importance),
            row_scales: &self.row_scales[..chunk.rows() * format.spans(chunk.columns)],
            search,
            feedback: (search == Search::Feedback)
                .then(|| self.feedback.get_or_init(|| feedback_for(&self.importance))),
            ..chunk
        })
    }
}

/// For inputs with these mean squares, whose correlation is 1 / (1 + their distance).
fn feedback_for(mean_squares: &[f32]) -> Feedback {
    let sizes: &[f32] = &mean_squares.iter().map(|it| it.sqrt()).collect::<Vec<_>>();
    let row =
        |i: usize| (0..sizes.len()).map(move |k| sizes[i] * sizes[k] / (1 + i.abs_diff(k)) as f32);
    Feedback::new((0..sizes.len()).flat_map(row).collect(), 1 << 16)
        .expect("a convex, falling correlation is positive definite")
}
