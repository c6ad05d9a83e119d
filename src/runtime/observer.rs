//! Accumulates statistics of the inputs of a linear layer.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::gpu_runner::GpuRunner;
use super::rows::{CPU, Gram, Rows};
use crate::backend::buffer::Buffer;
use crate::backend::gpu::{Array, SUMMARY_SHARES};
use crate::error::Result;
use crate::model::Role;

/// The observers of a layer, by the role of a group's first module and the index of the expert or
/// head.
pub(super) type Observers = BTreeMap<(Role, usize), Observer>;

/// Sums over all the inputs x of a linear module.
pub struct Observation {
    pub tokens: usize,
    /// Σ x² for each column.
    pub squares: Vec<f64>,
    pub least: Vec<f32>,
    pub greatest: Vec<f32>,
    /// The lower triangle of Σ x xᵀ. It is empty if no Hessian was asked for.
    pub hessian: Buffer,
}

/// Accumulates an [`Observation`] batch by batch.
pub(super) struct Observer {
    found: Observation,
    /// On a GPU, the sums and ranges so far. They are read back and added to `found` at the end.
    summary: Option<Array>,
    hessian: Option<Gram>,
    /// Whether each token is first scaled to a mean square of 1.
    pub normalizes: bool,
}

impl Observer {
    pub fn new(columns: usize, has_hessian: bool, device: Option<&GpuRunner>) -> Self {
        let found = Observation {
            tokens: 0,
            squares: vec![0.0; columns],
            least: vec![f32::MAX; columns],
            greatest: vec![f32::MIN; columns],
            hessian: Buffer::default(),
        };
        let stream = device.map(|device| &device.stream);
        let summary = stream.map(|stream| stream.zeros(3 * SUMMARY_SHARES * columns));
        let hessian = has_hessian.then(|| Gram::new(None, columns, stream));
        Self { found, summary, hessian, normalizes: false }
    }

    pub fn add(&mut self, x: &Rows) {
        /// This many tokens at a time are summed in single precision, in an order that does not
        /// depend on the threads.
        const TOKEN_STEP: usize = 128;
        let normalized = self.normalizes.then(|| x.clone().normalized());
        let x = normalized.as_ref().unwrap_or(x);
        if let Some(summary) = &self.summary
            && let Some(x) = x.array()
        {
            summary.summarize(x, self.found.tokens == 0);
        } else {
            let parts = x.host().par_chunks(TOKEN_STEP * x.width);
            let parts: Vec<_> = parts.map(|part| CPU.summarize(part, x.width)).collect();
            parts.iter().for_each(|part| self.found.include(part));
        }
        self.found.tokens += x.tokens();
        if let Some(hessian) = &mut self.hessian {
            hessian.add(x, x);
        }
    }

    pub fn finish(self) -> Result<Observation> {
        Ok(Self::finish_all(vec![self])?.remove(0))
    }

    /// Finishes all the observers together, so that a GPU sends their results in one transfer. An
    /// MoE layer has hundreds of them.
    pub fn finish_all(observers: Vec<Self>) -> Result<Vec<Observation>> {
        let on_device: Vec<_> = observers.iter().filter_map(|it| it.summary.as_ref()).collect();
        let summaries = on_device.first().map(|first| first.stream.download(&on_device));
        let mut summaries = summaries.transpose()?.into_iter().flatten();
        let finish = |Self { mut found, hessian, .. }| {
            if let Some(shares) = summaries.next()
                && found.tokens > 0
            {
                shares.chunks(3 * found.squares.len()).for_each(|share| found.include(share));
            }
            found.hessian = hessian.map_or(Ok(Buffer::default()), Gram::into_values)?;
            Ok(found)
        };
        observers.into_iter().map(finish).collect()
    }
}

impl Observation {
    /// Adds a `summary` of three rows: each column's sum of squares, its least value and its
    /// greatest.
    fn include(&mut self, summary: &[f32]) {
        let columns = self.squares.len();
        for column in 0..columns {
            self.squares[column] += f64::from(summary[column]);
            self.least[column] = self.least[column].min(summary[columns + column]);
            self.greatest[column] = self.greatest[column].max(summary[2 * columns + column]);
        }
    }
}
