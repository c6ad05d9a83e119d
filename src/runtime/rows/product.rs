//! The large matrix products: with weights, and of activations with each other.

use std::ops::Range;
use std::sync::Arc;

use faer::{Accum, MatMut, MatRef};
use rayon::prelude::*;

use super::activations::{CPU, Rows};
use crate::backend::buffer::Buffer;
use crate::backend::cpu::{Factor, Term};
use crate::backend::gpu::{Array, PRODUCT_SIDE, Product, Stream};
use crate::error::Result;
use crate::tensor::{Matrix, Reader, Tile};

/// How many rows of weights a thread decodes at a time, so that not even one layer is ever in memory.
pub const WEIGHT_TILE: usize = 64;

/// How many rows of a result are one task for a thread.
const TASK_ROWS: usize = 128;

/// A GPU takes weights, and keeps a [`Gram`], in bands of about this many values.
pub(super) const BAND_VALUES: usize = 1 << 23;

/// How many rows a band has.
pub fn band_height(columns: usize) -> usize {
    (BAND_VALUES / columns).max(1).next_multiple_of(PRODUCT_SIDE)
}

/// x Wᵀ, on the host.
pub fn multiply(x: &Rows, name: &str, weights: &Matrix) -> Result<Rows> {
    let inputs = Factor::new(*CPU, x.matrix());
    let mut y = x.blank(x.tokens(), weights.rows);
    let sums = MatMut::from_row_major_slice_mut(y.host_mut(), x.tokens(), weights.rows);
    let tiles = sums.par_col_chunks_mut(WEIGHT_TILE).enumerate();
    tiles.try_for_each_init(
        || Reader::new(*CPU),
        |reader, (tile, sums)| {
            let first = tile * WEIGHT_TILE;
            let tile = Tile { rows: first..first + sums.ncols(), columns: 0..x.width };
            let mut values = Buffer::unfilled(tile.weights());
            let read = reader.read_finite(weights, &tile, &mut values);
            read.map_err(|bad_weight| weights.blame(name, bad_weight))?;
            let decoded =
                Factor::new(*CPU, MatRef::from_row_major_slice(&values, sums.ncols(), x.width));
            sums.par_row_chunks_mut(TASK_ROWS).enumerate().for_each(|(task, sums)| {
                let term = Term::new(&inputs, &decoded).from(task * TASK_ROWS, 0);
                CPU.multiply(sums, Accum::Replace, &[term]);
            });
            Ok(())
        },
    )?;
    Ok(y)
}

/// Σ a bᵀ over tokens. Where b is a, that is the Hessian of GPTQ.
pub struct Gram {
    rows: usize,
    columns: usize,
    /// Only the lower triangle is wanted, as a and b are the same.
    is_lower: bool,
    sums: ProductSums,
}

enum ProductSums {
    Host(Buffer),
    Device(Vec<GramBand>),
}

/// Some rows of the sums, with as many columns as those need.
struct GramBand {
    rows: Range<usize>,
    width: usize,
    sums: Array,
}

impl Gram {
    /// With no number of `rows`, b is a.
    pub fn new(rows: Option<usize>, columns: usize, stream: Option<&Arc<Stream>>) -> Self {
        let is_lower = rows.is_none();
        let rows = rows.unwrap_or(columns);
        let Some(stream) = stream else {
            return Self {
                rows,
                columns,
                is_lower,
                sums: ProductSums::Host(Buffer::zeros(rows * columns)),
            };
        };
        let height = band_height(columns);
        let band = |top: usize| {
            let bottom = rows.min(top + height);
            let width = if is_lower { bottom } else { columns };
            GramBand { rows: top..bottom, width, sums: stream.zeros((bottom - top) * width) }
        };
        let bands = (0..rows).step_by(height).map(band).collect();
        Self { rows, columns, is_lower, sums: ProductSums::Device(bands) }
    }

    pub fn add(&mut self, a: &Rows, b: &Rows) {
        let Self { rows, columns, is_lower, .. } = *self;
        match (&mut self.sums, a.array().zip(b.array())) {
            (ProductSums::Device(bands), Some((left, right))) => {
                for band in bands {
                    let left = left.view(band.rows.start, rows).transposed();
                    let right = right.view(0, columns).transposed();
                    let sizes = Product::new(band.rows.len(), band.width, a.tokens());
                    band.sums.view(0, band.width).add_product(left, right, sizes);
                }
            }
            (ProductSums::Host(sums), None) => {
                let right = Factor::new(*CPU, b.matrix().transpose());
                let left = (!is_lower).then(|| Factor::new(*CPU, a.matrix().transpose()));
                let sums = MatMut::from_row_major_slice_mut(sums, rows, columns);
                let term = Term::new(left.as_ref().unwrap_or(&right), &right);
                CPU.multiply_in_tiles(sums, Accum::Add, &[term], is_lower);
            }
            _ => unreachable!("operands are in one place"),
        }
    }

    /// Row by row.
    pub fn into_values(self) -> Result<Buffer> {
        let bands = match self.sums {
            ProductSums::Host(sums) => return Ok(sums),
            ProductSums::Device(bands) => bands,
        };
        let mut sums = Buffer::zeros(self.rows * self.columns);
        for GramBand { rows, width, sums: band } in bands {
            for (row, found) in rows.zip(band.download()?.chunks(width)) {
                sums[row * self.columns..][..width].copy_from_slice(found);
            }
        }
        Ok(sums)
    }
}
