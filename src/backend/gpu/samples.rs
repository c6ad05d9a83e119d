//! Generated inputs that suit every encoder, for the self-test, the benchmark and the tests.

use std::sync::{Arc, OnceLock};

use super::Kernel;
use crate::backend::chunk::{Chunk, Search};
use crate::backend::gptq::{GptqFactors, PANEL};
use crate::backend::synthetic;
use crate::format::{Format, RowScale};

pub struct SideInputs {
    /// One for each column.
    pub importance: Vec<f32>,
    row_scales: Vec<RowScale>,
    gptq: OnceLock<Arc<GptqFactors>>,
}

impl SideInputs {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self {
            importance: synthetic::importance(0, columns),
            row_scales: synthetic::row_scales(rows * columns.div_ceil(128)),
            gptq: OnceLock::new(),
        }
    }

    pub fn gptq(&self) -> &Arc<GptqFactors> {
        self.gptq.get_or_init(|| factors_for(&self.importance).into())
    }

    /// A chunk that selects `kernel`, but with the source format `from`. `None` for a non-encoder.
    pub fn chunk<'a>(&'a self, kernel: Kernel, bytes: &'a [u8], from: Format) -> Option<Chunk<'a>> {
        let Kernel::Encode { format, weighted, search, .. } = kernel else { return None };
        let chunk = Chunk::new(bytes, from, format, self.importance.len());
        Some(Chunk {
            importance: weighted.then_some(&self.importance),
            row_scales: &self.row_scales[..chunk.rows() * format.spans(chunk.columns)],
            search,
            gptq: (search == Search::Gptq).then(|| &**self.gptq()),
            ..chunk
        })
    }
}

/// D is the damped mean squares, and A[j, k] = H[j, k] / D[k] for inputs whose correlation is
/// 1 / (1 + k − j). So each error passes mostly to its near neighbours, and none to a dead column.
fn factors_for(mean_squares: &[f32]) -> GptqFactors {
    let (columns, sum) = (mean_squares.len(), mean_squares.iter().sum::<f32>());
    let sizes = Vec::from_iter(mean_squares.iter().map(|it| (it / sum * columns as f32).sqrt()));
    let cost = |k: usize| sizes[k] * sizes[k] + 0.01;
    let entry = |k: usize, j: usize| match j == k {
        true => cost(k),
        false => sizes[j] * sizes[k] / (1 + k.abs_diff(j)) as f32 / cost(k),
    };
    let panel = |first: usize| {
        let end = columns.min(first + PANEL);
        Vec::from_iter((first..end).flat_map(|k| (0..end).map(move |j| entry(k, j)))).into()
    };
    GptqFactors::new((0..columns).step_by(PANEL).map(panel).collect(), columns)
        .expect("D is positive")
}
