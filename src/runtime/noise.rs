//! Noise that stands in for quantization error, to measure how sensitive the model is to each
//! weight.
//!
//! GPTQ's errors are about equally large in every direction of a module's output, and uncorrelated
//! between tokens. So noise added to the output can model them without quantizing any weights. Like
//! a real quantization error, the noise grows with the token's input.

use std::collections::HashMap;

use super::rows::Rows;
use crate::backend::buffer::Buffer;
use crate::error::Result;
use crate::io::hash_of;
use crate::model::{Module, Role};

/// How many rows of weights are read at a time.
const BAND_ROWS: usize = 256;

/// Where noise is added, and its size. A size is the noise's variance divided by the mean square of
/// the corresponding row of weights.
#[derive(Clone)]
pub enum Noise {
    /// Noise in the token embeddings.
    Embedding(f32),
    /// Noise in the outputs of the modules with this role, with a size for each layer.
    Outputs { role: Role, sizes: HashMap<Option<usize>, f32> },
}

impl Noise {
    /// Adds noise to the embeddings `x`. The token id is the seed, so that a token has the same
    /// error wherever it occurs.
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

    /// Returns the noise for the outputs of `module` over this many `tokens`, or None if the module
    /// gets none. The caller multiplies each token's noise by the RMS of that token's input.
    pub(super) fn of_outputs(
        &self,
        module: &Module,
        tokens: usize,
        sinks: &[usize],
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
            // An attention sink gets no noise. GPTQ weights it so heavily that its output is nearly
            // exact.
            if sinks.binary_search(&token).is_ok() && !module.is_experts() {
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

/// The width of the uniform noise of this `size` for a `row` of weights. Its variance is width² /
/// 12.
fn spread(size: f32, row: &[f32]) -> f32 {
    (12.0 * size * row.iter().map(|it| it * it).sum::<f32>() / row.len() as f32).sqrt()
}
