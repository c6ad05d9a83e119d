//! The operations that take a model's weights, on either backend.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use super::constants::Constants;
use super::gpu_runner::GpuRunner;
use super::noise::Noise;
use super::rows::{Angles, Rows};
use crate::backend::formula::Unary;
use crate::error::Result;
use crate::model::{Activation, Module, Norm, Role, Transformer, bias_of};
use crate::tensor::{Matrix, Tile};

/// What all the layers compute with.
pub struct Operations<'a> {
    pub model: &'a Transformer,
    /// None on the CPU.
    pub device: Option<Arc<GpuRunner>>,
    pub constants: Constants,
    pub sequence_len: usize,
    /// For the full layers, and for the sliding ones if they have their own.
    pub angles: [Option<Angles>; 2],
    /// Weights to use in place of the present layer's own, by their role and name.
    pub replaced: HashMap<(Role, String), Matrix>,
    pub noise: Option<Noise>,
}

impl<'a> Operations<'a> {
    pub fn new(
        model: &'a Transformer,
        sequence_len: usize,
        device: Option<Arc<GpuRunner>>,
    ) -> Self {
        let (shape, stream) = (&model.hyperparameters, device.as_ref().map(|it| &it.stream));
        let angles = [&shape.rope, &shape.sliding_rope].map(|rope| {
            let mut angles = Angles::new(rope.as_ref()?, sequence_len, shape.latent.is_some());
            angles.table = angles.table.on(stream);
            Some(angles)
        });
        Self {
            model,
            device,
            constants: Constants::of(model),
            sequence_len,
            angles,
            replaced: HashMap::new(),
            noise: None,
        }
    }

    /// Moves rows to where the model runs.
    pub fn place(&self, rows: Rows) -> Rows {
        rows.on(self.device.as_ref().map(|it| &it.stream))
    }

    /// On the host, so that only the rows that are needed leave their file.
    pub fn embed(&self, ids: &[u32]) -> Result<Rows> {
        let x = look_up(self.model.embedding(), ids, 0, self.model.width())?;
        let x = self.noise.iter().fold(x, |x, noise| noise.add_to_embedding(ids, x));
        let x = x.scaled(self.constants.embedding_scale);
        let Some(table) = self.model.outer.get(Role::Positions) else { return Ok(x) };
        Ok(x.plus(&Rows::new(table.read_rows(0..self.sequence_len)?, self.model.width())))
    }

    /// x Wᵀ + b
    pub fn linear(&self, module: &Module, x: &Rows) -> Result<Rows> {
        let Module { role, name, weights, .. } = module;
        let weights = self.replaced.get(&(*role, name.clone())).unwrap_or(weights);
        let x = &*self.as_input_of(module, x);
        let y = match &self.device {
            Some(device) => device.product(x, name, weights)?,
            None => x.by_weights(name, weights)?,
        };
        let y = self.noise.iter().try_fold(y, |y, noise| noise.add_to_outputs(module, y))?;
        self.add_bias(module, y)
    }

    /// Rounded, if the module quantizes its activations.
    pub fn as_input_of<'x>(&self, module: &Module, x: &'x Rows) -> Cow<'x, Rows> {
        match self.model.fake_quants.get(&module.name) {
            Some(&formula) => Cow::Owned(x.clone().fake_quant(formula)),
            None => Cow::Borrowed(x),
        }
    }

    /// Each stretch of a row that is as long as the norm, such as a head, is normalized by itself.
    pub fn normalize(&self, norm: &Module, x: Rows) -> Result<Rows> {
        let gains = self.table(&norm.name, &norm.weights)?;
        self.add_bias(norm, self.standardize(x, gains.width).times(&gains))
    }

    /// A norm without its gain.
    pub fn standardize(&self, x: Rows, len: usize) -> Rows {
        x.standardize(
            len,
            self.model.family.norm == Norm::Layer,
            self.model.hyperparameters.epsilon,
        )
    }

    pub fn activate(&self, x: Rows) -> Rows {
        x.map(match self.model.family.activation {
            Activation::Gelu => Unary::Gelu,
            Activation::Silu => Unary::Silu,
        })
    }

    /// The values of a vector, or of another small matrix.
    pub fn table(&self, name: &str, matrix: &Matrix) -> Result<Rows> {
        match &self.device {
            Some(device) => device.table(name, matrix),
            None => Ok(Rows::new(matrix.read_all(name)?, matrix.columns)),
        }
    }

    fn add_bias(&self, module: &Module, y: Rows) -> Result<Rows> {
        let Some(bias) = &module.bias else { return Ok(y) };
        Ok(y.plus(&self.table(&bias_of(&module.name), bias)?))
    }
}

/// `len` columns from `first` on, of each token's row.
pub fn look_up(table: &Module, ids: &[u32], first: usize, len: usize) -> Result<Rows> {
    let rows = table.weights.clone().reordered(ids.iter().map(|&it| it as usize).collect());
    // A tile is whole blocks of any format.
    let columns = first / 256 * 256..rows.columns.min((first + len).next_multiple_of(256));
    let tile = Tile { rows: 0..ids.len(), columns: columns.clone() };
    let blocks =
        Rows::new(rows.read(&tile).map_err(|it| rows.blame(&table.name, it))?, columns.len());
    Ok(blocks.columns(first - columns.start..first - columns.start + len))
}
