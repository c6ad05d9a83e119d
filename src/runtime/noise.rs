//! Noise in the place of rounding errors, to learn how much those of one kind of weight matter.
//!
//! GPTQ leaves errors that are about as large in every direction of the output, and unrelated from
//! token to token. So noise in a module's output stands for them, and needs no weights to be encoded.

use std::collections::HashMap;

use super::rows::Rows;
use crate::error::Result;
use crate::io::hash_of;
use crate::model::{Module, Role};

/// How many rows of weights are read at a time.
const BAND_ROWS: usize = 256;

/// Each size is the noise's variance over the mean square of the row of weights that it stands for.
#[derive(Clone)]
pub enum Noise {
    /// In the rows that the tokens look up.
    Embedding(f32),
    /// In the outputs of the modules with this role, by their layer.
    Outputs { role: Role, sizes: HashMap<Option<usize>, f32> },
}

impl Noise {
    /// A token has the same error wherever it occurs.
    pub(super) fn add_to_embedding(&self, ids: &[u32], mut x: Rows) -> Rows {
        if let Self::Embedding(size) = self {
            x.change_rows(|token, row| {
                let mut random = fastrand::Rng::with_seed(hash_of(ids[token]));
                let spread = spread(*size, row);
                for value in row {
                    *value += spread * (random.f32() - 0.5);
                }
            });
        }
        x
    }

    pub(super) fn add_to_outputs(&self, module: &Module, mut y: Rows) -> Result<Rows> {
        let Self::Outputs { role, sizes } = self else { return Ok(y) };
        let Some(&size) = sizes.get(&module.layer).filter(|_| *role == module.role) else {
            return Ok(y);
        };
        let rows = module.weights.rows;
        let mut spreads = Vec::new();
        for first in (0..rows).step_by(BAND_ROWS) {
            let weights = module.read_rows(first..rows.min(first + BAND_ROWS))?;
            spreads.extend(weights.chunks(module.weights.columns).map(|row| spread(size, row)));
        }
        y.change_rows(|token, row| {
            let mut random = fastrand::Rng::with_seed(hash_of((&module.name, token)));
            for (value, spread) in row.iter_mut().zip(&spreads) {
                *value += spread * (random.f32() - 0.5);
            }
        });
        Ok(y)
    }
}

/// The width of a uniform distribution, whose variance is a twelfth of its square.
fn spread(size: f32, row: &[f32]) -> f32 {
    (12.0 * size * row.iter().map(|it| it * it).sum::<f32>() / row.len() as f32).sqrt()
}
