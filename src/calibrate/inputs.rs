//! The statistics of what goes into one linear layer.

use std::sync::Arc;

use faer::{MatMut, MatRef};
use rayon::prelude::*;

use super::product::Multiplier;
use crate::backend::gptq::GptqFactors;
use crate::error::Result;
use crate::method::gptq;

/// What will be known of some inputs, before any of it is measured.
#[derive(Clone, Copy)]
pub struct Known {
    pub tokens: usize,
    pub has_hessian: bool,
    /// How many ranges each column has: none, one, or one for each step of a diffusion.
    pub steps: usize,
}

pub struct Inputs {
    pub mean_squares: Arc<[f32]>,
    /// The least value of each column, step after step.
    pub least: Vec<f32>,
    pub greatest: Vec<f32>,
    /// Only where it was asked for.
    pub gptq: Option<Arc<GptqFactors>>,
}

/// Statistics that are still being summed.
pub struct Observer {
    tokens: usize,
    squares: Vec<f64>,
    least: Vec<f32>,
    greatest: Vec<f32>,
    /// The lower triangle of Σ x xᵀ, or nothing.
    hessian: Vec<f32>,
}

impl Observer {
    pub fn new(columns: usize, has_hessian: bool) -> Self {
        Self {
            tokens: 0,
            squares: vec![0.0; columns],
            least: vec![f32::MAX; columns],
            greatest: vec![f32::MIN; columns],
            hessian: vec![0.0; if has_hessian { columns * columns } else { 0 }],
        }
    }

    /// `x` has a row for each token.
    pub fn add(&mut self, multiplier: &Multiplier, x: &[f32]) -> Result<()> {
        /// Summed in single precision, and in an order that no thread decides.
        const TOKEN_STEP: usize = 128;
        let columns = self.squares.len();
        let tokens = x.len() / columns;
        self.tokens += tokens;
        let parts: Vec<_> = x
            .par_chunks(TOKEN_STEP * columns)
            .map(|part| multiplier.cpu.summarize(part, columns))
            .collect();
        for [squares, least, greatest] in parts {
            for column in 0..columns {
                self.squares[column] += f64::from(squares[column]);
                self.least[column] = self.least[column].min(least[column]);
                self.greatest[column] = self.greatest[column].max(greatest[column]);
            }
        }
        if self.hessian.is_empty() {
            return Ok(());
        }
        let hessian = MatMut::from_row_major_slice_mut(&mut self.hessian, columns, columns);
        multiplier.add_hessian(hessian, MatRef::from_row_major_slice(x, tokens, columns))
    }

    /// None if the values were too large to sum.
    pub fn finish(self) -> Option<Inputs> {
        let Self { tokens, squares, least, greatest, hessian } = self;
        let mean_squares: Arc<[f32]> =
            squares.iter().map(|sum| (sum / tokens as f64) as f32).collect();
        let gptq =
            if hessian.is_empty() { None } else { Some(gptq::factor(hessian, tokens)?.into()) };
        let is_finite = mean_squares.iter().all(|it| it.is_finite());
        is_finite.then_some(Inputs { mean_squares, least, greatest, gptq })
    }
}
