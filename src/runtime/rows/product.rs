//! The large matrix products: activations by weights, and activations by activations for Hessians.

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

/// How many rows of weights a thread decodes at a time, so that a whole layer is never held as F32.
pub const WEIGHT_TILE: usize = 64;

/// How many rows of a result are one task for a thread.
const TASK_ROWS: usize = 128;

/// On a GPU, weights and [`Gram`] matrices are split into bands of rows with about this many
/// values.
pub(super) const BAND_VALUES: usize = 1 << 23;

/// The number of rows in a band of a matrix with this many `columns`.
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

/// The sum of the outer products a bᵀ over tokens. With b = a, this is GPTQ's Hessian.
pub struct Gram {
    rows: usize,
    columns: usize,
    /// Whether a and b are the same, so that only the lower triangle is needed.
    is_lower: bool,
    sums: ProductSums,
}

enum ProductSums {
    Host(Buffer),
    Device(Vec<GramBand>),
}

/// A band of rows of the sums on a GPU. In a lower triangle, its columns end at the band's last
/// row.
struct GramBand {
    rows: Range<usize>,
    width: usize,
    sums: Array,
}

impl Gram {
    /// Starts the sums at zero. If `rows` is None, b is a, and only the lower triangle is needed.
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

    /// Returns the sums in row-major order.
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
