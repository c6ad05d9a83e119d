//! Noise in the place of rounding errors, to learn how much those of one kind of weight matter.
//!
//! GPTQ leaves errors that are about as large in every direction of the output, and unrelated from
//! token to token. So noise in a module's output stands for them, and needs no weights to be encoded.

use std::collections::HashMap;

use super::rows::Rows;
use crate::error::Result;
use crate::io::hash_of;
use crate::model::{Module, Role};

/// Each size is the noise's variance over the mean square of the row of weights that it stands for.
#[derive(Clone)]
pub enum Noise {
    /// In the rows that the tokens look up.
    Embedding(f32),
    /// In the outputs of the modules with this role, by their layer.
    Outputs(Role, HashMap<Option<usize>, f32>),
}

impl Noise {
    /// A token has the same error wherever it occurs.
    pub(super) fn add_to_embedding(&self, ids: &[u32], mut x: Rows) -> Rows {
        if let Self::Embedding(size) = self {
            x.change_rows(|token, row| {
                let (mut random, spread) =
                    (fastrand::Rng::with_seed(hash_of(ids[token])), spread(*size, row));
                row.iter_mut().for_each(|it| *it += spread * (random.f32() - 0.5));
            });
        }
        x
    }

    pub(super) fn add_to_outputs(&self, module: &Module, mut y: Rows) -> Result<Rows> {
        let Self::Outputs(role, sizes) = self else { return Ok(y) };
        let Some(&size) = sizes.get(&module.layer).filter(|_| *role == module.role) else {
            return Ok(y);
        };
        let (rows, mut spreads) = (module.weights.rows, Vec::new());
        for first in (0..rows).step_by(256) {
            let weights = module.read_rows(first..rows.min(first + 256))?;
            spreads.extend(weights.chunks(module.weights.columns).map(|row| spread(size, row)));
        }
        y.change_rows(|token, row| {
            let mut random = fastrand::Rng::with_seed(hash_of((&module.name, token)));
            row.iter_mut()
                .zip(&spreads)
                .for_each(|(it, spread)| *it += spread * (random.f32() - 0.5));
        });
        Ok(y)
    }
}

/// The width of a uniform distribution, whose variance is a twelfth of its square.
fn spread(size: f32, row: &[f32]) -> f32 {
    (12.0 * size * row.iter().map(|it| it * it).sum::<f32>() / row.len() as f32).sqrt()
}
