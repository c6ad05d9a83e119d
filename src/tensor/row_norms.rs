//! A matrix whose rows are scaled to given L2 norms, which is how DoRA's weights are merged.

use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use super::{Matrix, Tile};
use crate::backend::chunk::BadWeight;

/// How many rows are measured together.
const BAND: usize = 32;

type BandNorms = Result<Vec<f32>, BadWeight>;

pub struct RowNorms {
    pub of: Matrix,
    /// One row, with the norm that each row of `of` is to have.
    wanted: Matrix,
    /// The norms of `of`, by band. A tile of part of a row needs all of it, but only once.
    measured: Box<[OnceLock<BandNorms>]>,
}

impl RowNorms {
    pub fn new(of: Matrix, wanted: Matrix) -> Self {
        let measured = (0..of.rows.div_ceil(BAND)).map(|_| OnceLock::new()).collect();
        Self { of, wanted, measured }
    }

    /// `values` is that tile of `of`.
    pub fn rescale(&self, tile: &Tile, values: &mut [f32]) -> Result<(), BadWeight> {
        let wanted = self.wanted.read(&Tile { rows: 0..1, columns: tile.rows.clone() })?;
        let rows = values.chunks_mut(tile.columns.len()).zip(tile.rows.clone());
        for ((row, index), wanted) in rows.zip(wanted) {
            let is_whole = row.len() == self.of.columns;
            let factor = wanted / if is_whole { norm(row) } else { self.norm_of(index)? };
            row.iter_mut().for_each(|value| *value *= factor);
        }
        Ok(())
    }

    fn norm_of(&self, row: usize) -> Result<f32, BadWeight> {
        let Matrix { rows, columns, .. } = self.of;
        let first = row - row % BAND;
        let measure = || {
            let band = Tile { rows: first..rows.min(first + BAND), columns: 0..columns };
            Ok(self.of.read(&band)?.chunks(columns).map(norm).collect())
        };
        match self.measured[row / BAND].get_or_init(measure) {
            Ok(norms) => Ok(norms[row - first]),
            Err(bad_weight) => Err(*bad_weight),
        }
    }
}

fn norm(row: &[f32]) -> f32 {
    row.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>().sqrt() as f32
}

// What has been measured so far does not change the values.
impl PartialEq for RowNorms {
    fn eq(&self, other: &Self) -> bool {
        self.of == other.of && self.wanted == other.wanted
    }
}

impl Hash for RowNorms {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.of.hash(state);
        self.wanted.hash(state);
    }
}
