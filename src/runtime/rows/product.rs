//! The large matrix products: with weights, and of activations with each other.

use std::ops::Range;
use std::sync::Arc;

use faer::{MatMut, MatRef};
use rayon::prelude::*;

use super::{CPU, Rows};
use crate::backend::cpu::Factor;
use crate::backend::gpu::{Array, Product, Stream};
use crate::error::Result;
use crate::model::Module;

/// How many rows of weights a thread decodes at a time, so that not even one layer is ever in memory.
pub const WEIGHT_TILE: usize = 64;

/// How many rows of a result are one task for a thread.
const TASK_ROWS: usize = 128;

/// A GPU keeps a [`Gram`] in bands of about this many entries, since its buffers have a limit.
const BAND_ENTRIES: usize = 1 << 23;

impl Rows {
    /// x Wᵀ, on the host.
    pub fn by_weights(&self, module: &Module) -> Result<Self> {
        let (tokens, outputs) = (self.tokens(), module.weights.rows);
        let (x, mut y) = (Factor::new(*CPU, self.matrix()), self.zeros(tokens, outputs));
        let sums = MatMut::from_row_major_slice_mut(y.host_mut(), tokens, outputs);
        sums.par_col_chunks_mut(WEIGHT_TILE).enumerate().try_for_each(|(tile, sums)| {
            let (first, count) = (tile * WEIGHT_TILE, sums.ncols());
            let decoded = module.read_rows(first..first + count)?;
            let w = Factor::new(*CPU, MatRef::from_row_major_slice(&decoded, count, self.width));
            let tasks = sums.par_row_chunks_mut(TASK_ROWS).enumerate();
            tasks.for_each(|(task, sums)| CPU.add_product(sums, [&x, &w], [task * TASK_ROWS, 0]));
            Ok(())
        })?;
        Ok(y)
    }
}

/// Σ x xᵀ over tokens, as far as its lower triangle.
pub enum Gram {
    Host(Vec<f32>),
    /// Some rows, as wide as the last of them reaches.
    Device(Vec<(Range<usize>, Array)>),
}

impl Gram {
    pub fn new(side: usize, stream: Option<&Arc<Stream>>) -> Self {
        let Some(stream) = stream else { return Self::Host(vec![0.0; side * side]) };
        let height = (BAND_ENTRIES / side).next_multiple_of(TASK_ROWS);
        let bands = (0..side).step_by(height).map(|top| top..side.min(top + height));
        Self::Device(
            bands.map(|rows| (rows.clone(), stream.zeros(rows.len() * rows.end))).collect(),
        )
    }

    pub fn add(&mut self, x: &Rows) -> Result<()> {
        let (tokens, side) = (x.tokens(), x.width);
        match (&mut *self, x.array()) {
            (Self::Device(bands), Some(x)) => {
                for (rows, band) in bands {
                    let [a, b] = [rows.start, 0].map(|first| x.view(first, side).transposed());
                    band.view(0, rows.end).add_product(
                        a,
                        b,
                        Product::new(rows.len(), rows.end, tokens),
                    );
                }
            }
            (Self::Host(_), Some(x)) => self.add(&Rows::new(x.download()?, side))?,
            (Self::Host(sums), None) => {
                let columns = Factor::new(*CPU, x.matrix().transpose());
                let sums = MatMut::from_row_major_slice_mut(sums, side, side);
                let bands = sums.par_row_chunks_mut(TASK_ROWS).enumerate().with_max_len(1);
                bands.for_each(|(band, sums)| {
                    let (top, height) = (band * TASK_ROWS, sums.nrows());
                    let tiles = sums.subcols_mut(0, top + height).par_col_chunks_mut(WEIGHT_TILE);
                    tiles.enumerate().for_each(|(tile, sums)| {
                        CPU.add_product(sums, [&columns; 2], [top, tile * WEIGHT_TILE])
                    });
                });
            }
            (Self::Device(_), None) => unreachable!("a model on a GPU has its activations there"),
        }
        Ok(())
    }

    /// Square and row-major.
    pub fn into_values(self) -> Result<Vec<f32>> {
        let bands = match self {
            Self::Host(sums) => return Ok(sums),
            Self::Device(bands) => bands,
        };
        let side = bands.last().map_or(0, |it| it.0.end);
        let mut sums = vec![0.0; side * side];
        for (rows, band) in bands {
            for (row, found) in rows.clone().zip(band.download()?.chunks(rows.end)) {
                sums[row * side..][..rows.end].copy_from_slice(found);
            }
        }
        Ok(sums)
    }
}
