//! The large matrix products: with weights, and of activations with each other.

use std::ops::Range;
use std::sync::Arc;

use faer::{MatMut, MatRef};
use rayon::prelude::*;

use super::{CPU, Rows};
use crate::backend::cpu::Factor;
use crate::backend::gpu::{Array, PRODUCT_SIDE, Product, Stream};
use crate::error::Result;
use crate::tensor::Matrix;

/// How many rows of weights a thread decodes at a time, so that not even one layer is ever in memory.
pub const WEIGHT_TILE: usize = 64;

/// How many rows of a result are one task for a thread.
const TASK_ROWS: usize = 128;

/// A GPU takes weights, and keeps a [`Gram`], in bands of about this many values.
const BAND_VALUES: usize = 1 << 23;

/// The rows in a band.
pub fn band_height(columns: usize) -> usize {
    (BAND_VALUES / columns).max(1).next_multiple_of(PRODUCT_SIDE)
}

impl Rows {
    /// x Wᵀ, on the host.
    pub fn by_weights(&self, name: &str, weights: &Matrix) -> Result<Self> {
        let (tokens, outputs) = (self.tokens(), weights.rows);
        let (x, mut y) = (Factor::new(*CPU, self.matrix()), self.zeros(tokens, outputs));
        let sums = MatMut::from_row_major_slice_mut(y.host_mut(), tokens, outputs);
        sums.par_col_chunks_mut(WEIGHT_TILE).enumerate().try_for_each(|(tile, sums)| {
            let (first, count) = (tile * WEIGHT_TILE, sums.ncols());
            let decoded = weights.read_rows(name, first..first + count)?;
            let w = Factor::new(*CPU, MatRef::from_row_major_slice(&decoded, count, self.width));
            let tasks = sums.par_row_chunks_mut(TASK_ROWS).enumerate();
            tasks.for_each(|(task, sums)| CPU.add_product(sums, [&x, &w], [task * TASK_ROWS, 0]));
            Ok(())
        })?;
        Ok(y)
    }
}

/// Σ a bᵀ over tokens.
pub struct Gram {
    rows: usize,
    columns: usize,
    /// Only the lower triangle is wanted, as a and b are the same.
    is_lower: bool,
    sums: Sums,
}

enum Sums {
    Host(Vec<f32>),
    /// Some rows, and as many columns as they need.
    Device(Vec<(Range<usize>, Array)>),
}

impl Gram {
    /// With no number of `rows`, b is a.
    pub fn new(rows: Option<usize>, columns: usize, stream: Option<&Arc<Stream>>) -> Self {
        let (is_lower, rows) = (rows.is_none(), rows.unwrap_or(columns));
        let on_device = |stream: &Arc<Stream>| {
            let height = band_height(columns);
            let bands = (0..rows).step_by(height).map(|top| top..rows.min(top + height));
            let width = |band: &Range<usize>| if is_lower { band.end } else { columns };
            Sums::Device(
                bands.map(|it| (it.clone(), stream.zeros(it.len() * width(&it)))).collect(),
            )
        };
        let sums = stream.map_or_else(|| Sums::Host(vec![0.0; rows * columns]), on_device);
        Self { rows, columns, is_lower, sums }
    }

    pub fn add(&mut self, a: &Rows, b: &Rows) {
        let Self { rows, columns, is_lower, .. } = *self;
        match (&mut self.sums, a.array().zip(b.array())) {
            (Sums::Device(bands), Some((left, right))) => {
                for (band, sums) in bands {
                    let width = sums.len() / band.len();
                    let (left, right) = (left.view(band.start, rows), right.view(0, columns));
                    let sizes = Product::new(band.len(), width, a.tokens());
                    sums.view(0, width).add_product(left.transposed(), right.transposed(), sizes);
                }
            }
            (Sums::Host(sums), None) => {
                let right = Factor::new(*CPU, b.matrix().transpose());
                let left = (!is_lower).then(|| Factor::new(*CPU, a.matrix().transpose()));
                let sums = MatMut::from_row_major_slice_mut(sums, rows, columns);
                CPU.add_in_tiles(sums, [left.as_ref().unwrap_or(&right), &right], is_lower);
            }
            _ => unreachable!("operands are in one place"),
        }
    }

    /// Row by row.
    pub fn into_values(self) -> Result<Vec<f32>> {
        let bands = match self.sums {
            Sums::Host(sums) => return Ok(sums),
            Sums::Device(bands) => bands,
        };
        let mut sums = vec![0.0; self.rows * self.columns];
        for (rows, band) in bands {
            let width = band.len() / rows.len();
            for (row, found) in rows.zip(band.download()?.chunks(width)) {
                sums[row * self.columns..][..width].copy_from_slice(found);
            }
        }
        Ok(sums)
    }
}
