//! Sums up what goes into a linear layer.

use faer::{MatMut, MatRef};
use rayon::prelude::*;

use super::product::Multiplier;
use crate::error::Result;
use crate::model::{Module, Role};
use std::collections::BTreeMap;

/// By the role of the first module of a group, and the matrix within its stack.
pub(super) type Observers = BTreeMap<(Role, usize), Observer>;

/// Modules that share their input, with an observer for some matrices of their stack.
pub struct Observed<'a> {
    pub group: &'a [Module],
    pub members: Vec<(usize, Observer)>,
}

pub struct Observer {
    pub tokens: usize,
    /// Σ x² for each column.
    pub squares: Vec<f64>,
    pub least: Vec<f32>,
    pub greatest: Vec<f32>,
    /// The lower triangle of Σ x xᵀ, or nothing.
    pub hessian: Vec<f32>,
}

impl Observer {
    pub(super) fn new(columns: usize, has_hessian: bool) -> Self {
        Self {
            tokens: 0,
            squares: vec![0.0; columns],
            least: vec![f32::MAX; columns],
            greatest: vec![f32::MIN; columns],
            hessian: vec![0.0; if has_hessian { columns * columns } else { 0 }],
        }
    }

    /// `x` has a row for each token.
    pub(super) fn add(&mut self, multiplier: &Multiplier, x: &[f32]) -> Result<()> {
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
}
