//! The L2 norms of a matrix's rows, which merging a DoRA adapter needs.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::OnceLock;

use crate::backend::chunk::BadWeight;

/// How many rows are measured together.
const BAND: usize = 32;

type BandNorms = Result<Vec<f32>, BadWeight>;

/// A tile of part of a row needs the norm of all of it, which is then measured only once.
pub struct NormCache {
    rows: usize,
    columns: usize,
    bands: Box<[OnceLock<BandNorms>]>,
}

impl NormCache {
    pub fn new(rows: usize, columns: usize) -> Self {
        let bands = (0..rows.div_ceil(BAND)).map(|_| OnceLock::new()).collect();
        Self { rows, columns, bands }
    }

    /// Calls `read_rows` if the row's band has not been measured yet.
    pub fn norm_of(
        &self,
        row: usize,
        read_rows: impl FnOnce(Range<usize>) -> Result<Vec<f32>, BadWeight>,
    ) -> Result<f32, BadWeight> {
        let first = row - row % BAND;
        let measure = || {
            let values = read_rows(first..self.rows.min(first + BAND))?;
            Ok(values.chunks(self.columns).map(norm).collect())
        };
        match self.bands[row / BAND].get_or_init(measure) {
            Ok(norms) => Ok(norms[row - first]),
            Err(bad_weight) => Err(*bad_weight),
        }
    }
}

pub fn norm(row: &[f32]) -> f32 {
    row.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>().sqrt() as f32
}

// What has been measured so far does not change a view's values.
impl PartialEq for NormCache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for NormCache {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
