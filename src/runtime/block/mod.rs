//! One layer of a decoder, of any family, for a batch of whole sequences.

mod delta_net;
mod feed_forward;
mod self_attention;

use std::sync::{Mutex, PoisonError};

use super::constants::Constants;
use super::observer::Observers;
use super::product::Multiplier;
use super::rope::Angles;
use super::rows::Rows;
use crate::error::Result;
use crate::model::{Activation, LayerShape, Mixer, Module, Modules, Norm, Role, Transformer};
pub use feed_forward::Routed;

/// What all the layers compute with.
pub struct Operations<'a> {
    pub model: &'a Transformer,
    pub multiplier: Multiplier<'a>,
    pub constants: Constants,
    pub sequence_len: usize,
    /// For the full layers, and for the sliding ones if they have their own.
    pub angles: [Option<Angles>; 2],
}

/// What a batch takes from one layer to the next.
#[derive(Default)]
pub struct Batch<'a> {
    pub ids: &'a [u32],
    pub hidden: Rows,
    /// The keys and values that later layers share: a full layer's, and a sliding one's.
    pub shared: [Option<[Rows; 2]>; 2],
    /// What the latest layer gave its experts, if their Hessians are wanted.
    pub routed: Option<Routed>,
}

pub struct Block<'a, 'model> {
    pub operations: &'a Operations<'model>,
    pub index: usize,
    pub observers: Option<&'a Mutex<Observers>>,
    pub keeps_routed: bool,
}

impl Operations<'_> {
    pub fn embed(&self, ids: &[u32]) -> Result<Rows> {
        let mut x = look_up(self.model.embedding(), ids, 0, self.model.width())?
            .times(self.constants.embedding_scale);
        if let Some(table) = self.model.outer.get(Role::Positions) {
            let table = Rows { values: table.read_rows(0..self.sequence_len)?, width: x.width };
            x = x.plus(
                &table.gather(&Vec::from_iter((0..ids.len()).map(|it| it % self.sequence_len))),
            );
        }
        match self.model.outer.get(Role::EmbeddingNorm) {
            Some(norm) => self.normalize(norm, x),
            None => Ok(x),
        }
    }

    /// x Wᵀ + b
    pub fn linear(&self, module: &Module, x: &Rows) -> Result<Rows> {
        let mut y = Rows::zeros(x.tokens(), module.weights.rows);
        self.multiplier.add_output(module, &x.values, &mut y.values).map(|()| y)
    }

    /// Each stretch of a row that is as long as the norm, such as a head, is normalized by itself.
    pub fn normalize(&self, norm: &Module, x: Rows) -> Result<Rows> {
        let (gains, bias) = (norm.read_rows(0..1)?, norm.read_bias()?.unwrap_or_default());
        Ok(x.map_rows(|_, row| {
            for part in row.chunks_mut(gains.len()) {
                self.standardize(part);
                part.iter_mut().zip(&gains).for_each(|(x, gain)| *x *= gain);
                part.iter_mut().zip(&bias).for_each(|(x, bias)| *x += bias);
            }
        }))
    }

    /// A norm without its gain.
    fn standardize(&self, x: &mut [f32]) {
        let centre = if self.model.family.norm == Norm::Layer { mean(x, |x| x) } else { 0.0 };
        let scale =
            (mean(x, |x| (x - centre).powi(2)) + self.model.hyperparameters.epsilon).sqrt().recip();
        x.iter_mut().for_each(|x| *x = (*x - centre) * scale);
    }

    fn activate(&self, x: Rows) -> Rows {
        let cpu = self.multiplier.cpu;
        match self.model.family.activation {
            Activation::Gelu => x.map_rows(|_, row| cpu.gelu(row)),
            Activation::Silu => x.map_rows(|_, row| cpu.silu(row)),
        }
    }
}

impl Block<'_, '_> {
    pub fn run(&self, batch: &mut Batch) -> Result<()> {
        let (x, constants) = (std::mem::take(&mut batch.hidden), &self.operations.constants);
        // Where there is no other, the norm after attention is the one before the feed-forward.
        let (after_attention, before_ffn) = match self.modules().get(Role::FfnNorm) {
            Some(_) => (Role::AttentionPostNorm, Role::FfnNorm),
            None => (Role::Other, Role::AttentionPostNorm),
        };

        let normed = self.norm(Role::AttentionNorm, x.clone())?;
        let mixed = match self.shape().mixer {
            Mixer::DeltaNet => self.delta_net(&normed)?,
            Mixer::Full | Mixer::Sliding => self.self_attention(&normed, &mut batch.shared)?,
        };
        drop(normed);
        let sum = self.norm(after_attention, mixed)?.times(constants.residual_scale).plus(&x);

        let input = if constants.is_parallel { x } else { sum.clone() };
        let fed = self.feed_forward(input, before_ffn, &mut batch.routed)?;
        let mut y = self.norm(Role::FfnPostNorm, fed)?.times(constants.residual_scale).plus(&sum);

        if self.modules().get(Role::PerLayerGate).is_some() {
            y = self.per_layer_embedding(&y, batch.ids)?.plus(&y);
        }
        let scale =
            self.modules().get(Role::LayerScale).map(|it| it.read_rows(0..1)).transpose()?;
        batch.hidden = y.times(scale.map_or(1.0, |it| it[0]));
        Ok(())
    }

    fn modules(&self) -> &Modules {
        &self.operations.model.layers[self.index]
    }

    fn shape(&self) -> LayerShape {
        self.operations.model.hyperparameters.layers[self.index]
    }

    /// Does nothing if the layer has no such norm.
    fn norm(&self, role: Role, x: Rows) -> Result<Rows> {
        match self.modules().get(role) {
            Some(norm) => self.operations.normalize(norm, x),
            None => Ok(x),
        }
    }

    fn linear(&self, role: Role, x: &Rows) -> Result<Rows> {
        self.observe(role, 0, x)?;
        self.operations.linear(&self.modules()[role], x)
    }

    /// With one matrix of a stack.
    fn member(&self, role: Role, index: usize, x: &Rows) -> Result<Rows> {
        self.observe(role, index, x)?;
        self.operations.linear(&self.modules()[role].member(index), x)
    }

    fn observe(&self, role: Role, member: usize, x: &Rows) -> Result<()> {
        let Some(observers) = self.observers else { return Ok(()) };
        let mut observers = observers.lock().unwrap_or_else(PoisonError::into_inner);
        let observer = observers.get_mut(&(role, member));
        observer.map_or(Ok(()), |it| it.add(&self.operations.multiplier, &x.values))
    }

    /// Gemma 4 gates a small embedding of the token that is this layer's own.
    fn per_layer_embedding(&self, x: &Rows, ids: &[u32]) -> Result<Rows> {
        let (operations, model) = (self.operations, self.operations.model);
        let (len, input) =
            (model.hyperparameters.per_layer_width, &model.outer[Role::PerLayerInput]);
        let own = Module {
            stacked: Some(model.layers.len()),
            name: input.name.clone(),
            weights: input.weights.clone(),
            bias: None,
            ..*input
        };
        let projected = operations.linear(&own.member(self.index), &operations.embed(ids)?)?;
        let projected = projected.times((x.width as f32).sqrt().recip());
        let embedding = look_up(&model.outer[Role::PerLayerEmbedding], ids, self.index * len, len)?
            .times((len as f32).sqrt())
            .plus(&operations.normalize(&model.outer[Role::PerLayerInputNorm], projected)?)
            .times(0.5f32.sqrt());
        let gated = operations
            .activate(self.linear(Role::PerLayerGate, x)?)
            .zip(&embedding, |gate, it| gate * it);
        self.norm(Role::PerLayerOutputNorm, self.linear(Role::PerLayerOutput, &gated)?)
    }
}

/// `len` columns from `first` on, of each token's row.
fn look_up(table: &Module, ids: &[u32], first: usize, len: usize) -> Result<Rows> {
    let mut rows = Rows::zeros(ids.len(), len);
    for (row, &id) in rows.values.chunks_mut(len).zip(ids) {
        row.copy_from_slice(&table.read_rows(id as usize..id as usize + 1)?[first..][..len]);
    }
    Ok(rows)
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Sums in several lanes, which a compiler may not do of its own accord.
fn mean(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    vectors
        .iter()
        .for_each(|vector| sums.iter_mut().zip(vector).for_each(|(sum, &x)| *sum += term(x)));
    sums.into_iter().chain(rest.iter().map(|&x| term(x))).sum::<f32>() / values.len() as f32
}
