//! Noise in the place of rounding errors, to learn how much those of one kind of weight matter.
//!
//! GPTQ leaves errors that are about as large in every direction of the output, and unrelated from
//! token to token. So noise in a module's output stands for them, and needs no weights to be encoded.
//! Like a rounding error, it grows with the token's input.

use std::collections::HashMap;

use super::rows::Rows;
use crate::backend::buffer::Buffer;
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

    /// The noise in the outputs of `module` for this many `tokens`, if it has any. Each token's has
    /// yet to be multiplied by the root mean square of its input.
    pub(super) fn of_outputs(
        &self,
        module: &Module,
        tokens: usize,
        sequence_len: usize,
    ) -> Result<Option<Rows>> {
        let Self::Outputs { role, sizes } = self else { return Ok(None) };
        let Some(&size) = sizes.get(&module.layer).filter(|_| *role == module.role) else {
            return Ok(None);
        };
        let rows = module.weights.rows;
        let mut spreads = Vec::new();
        for first in (0..rows).step_by(BAND_ROWS) {
            let weights = module.read_rows(first..rows.min(first + BAND_ROWS))?;
            spreads.extend(weights.chunks(module.weights.columns).map(|row| spread(size, row)));
        }
        let mut noise = Rows::new(Buffer::unfilled(tokens * rows), rows);
        noise.change_rows(|token, row| {
            // GPTQ gives an attention sink so much weight that it is nearly exact.
            if token % sequence_len == 0 && !module.is_experts() {
                return row.fill(0.0);
            }
            let mut random = fastrand::Rng::with_seed(hash_of((&module.name, token)));
            for (value, spread) in row.iter_mut().zip(&spreads) {
                *value = spread * (random.f32() - 0.5);
            }
        });
        Ok(Some(noise))
    }
}

/// The width of a uniform distribution, whose variance is a twelfth of its square.
fn spread(size: f32, row: &[f32]) -> f32 {
    (12.0 * size * row.iter().map(|it| it * it).sum::<f32>() / row.len() as f32).sqrt()
}
