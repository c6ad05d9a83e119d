//! Generated inputs that suit every encoder, for the self-test, the benchmark and the tests.

use std::sync::OnceLock;

use super::Kernel;
use crate::backend::chunk::{Chunk, Search};
use crate::backend::gptq::GptqFactors;
use crate::backend::synthetic;
use crate::format::{Format, RowScale};

pub struct SideInputs {
    /// One for each column.
    pub importance: Vec<f32>,
    row_scales: Vec<RowScale>,
    gptq: OnceLock<GptqFactors>,
}

impl SideInputs {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self {
            importance: synthetic::importance(0, columns),
            row_scales: synthetic::row_scales(rows * columns.div_ceil(128)),
            gptq: OnceLock::new(),
        }
    }

    /// A chunk that selects `kernel`, but with the source format `from`. `None` for a non-encoder.
    pub fn chunk<'a>(&'a self, kernel: Kernel, bytes: &'a [u8], from: Format) -> Option<Chunk<'a>> {
        let Kernel::Encode { format, weighted, search, .. } = kernel else { return None };
        let chunk = Chunk::new(bytes, from, format, self.importance.len());
        Some(Chunk {
            importance: weighted.then_some(&self.importance),
            row_scales: &self.row_scales[..chunk.rows() * format.spans(chunk.columns)],
            search,
            gptq: (search == Search::Gptq)
                .then(|| self.gptq.get_or_init(|| factors_for(&self.importance))),
            ..chunk
        })
    }
}

/// D is the mean squares and `A[j, k] = √(D[j] / D[k]) / (1 + k − j)`, so errors stay mostly local.
fn factors_for(mean_squares: &[f32]) -> GptqFactors {
    // Scaled to a mean of 1 and damped, as a real Hessian is.
    let mean = mean_squares.iter().sum::<f32>() / mean_squares.len() as f32;
    let costs: Vec<_> = mean_squares.iter().map(|it| it / mean + 0.01).collect();
    let (columns, sizes) = (costs.len(), Vec::from_iter(costs.iter().map(|it| it.sqrt())));
    let entry = |k: usize, j: usize| match j == k {
        true => costs[k],
        false => (sizes[j] / sizes[k]) / (1 + k.abs_diff(j)) as f32,
    };
    let factors = (0..columns * columns).map(|at| entry(at / columns, at % columns));
    GptqFactors::new(factors.collect()).expect("D is positive")
}
