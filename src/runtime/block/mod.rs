//! One layer of a decoder, of any family, for a batch of whole sequences.

mod delta_net;
mod feed_forward;
mod layer;
mod router;
mod self_attention;

use std::mem;

use super::operations::{Operations, look_up};
use super::rows::Rows;
use crate::backend::formula::Unary;
use crate::error::Result;
use crate::model::{Half, Mixer, Role};
pub use feed_forward::Routed;
use layer::Layer;
pub use layer::Watch;
use self_attention::SharedKv;

/// What a batch takes from one layer to the next.
#[derive(Clone, Default)]
pub struct Batch<'a> {
    pub ids: &'a [u32],
    /// The residual stream.
    pub hidden: Rows,
    /// The first layer's input, if every layer reads it.
    pub embedded: Option<Rows>,
    /// With a parallel residual, the layer's input, from the mixer's run until the FFN's.
    pub parallel: Option<Rows>,
    pub shared_kv: SharedKv,
    /// What the latest layer gave its experts, if their Hessians are wanted.
    pub routed: Option<Routed>,
}

pub struct Block<'a, 'model> {
    pub operations: &'a Operations<'model>,
    pub index: usize,
    pub watch: Watch<'a>,
    /// Whether an MoE layer leaves its [`Routed`] in the batch.
    pub keeps_routed: bool,
}

impl<'a, 'model> Block<'a, 'model> {
    pub fn run(&self, half: Half, batch: &mut Batch) -> Result<()> {
        match half {
            Half::Mixer => self.mix(batch),
            Half::FeedForward => self.feed_forward(batch),
        }
    }

    /// Whether this module's output is added to the residual stream with no norm in between.
    pub fn writes_hidden(&self, role: Role) -> bool {
        let half = match role {
            Role::AttentionOutput | Role::DeltaOutput => Half::Mixer,
            Role::Down => Half::FeedForward,
            _ => return false,
        };
        self.operations.model.family.norm_placement.after(half).is_none()
    }

    /// Runs one expert up to the input of its down projection. None if it got no tokens.
    pub fn units_of_expert(&self, routed: &Routed, expert: usize) -> Result<Option<Rows>> {
        feed_forward::units_of_expert(self.layer(), routed, expert)
    }

    fn layer(&self) -> Layer<'a, 'model> {
        Layer { operations: self.operations, index: self.index, watch: self.watch }
    }

    fn mix(&self, batch: &mut Batch) -> Result<()> {
        if self.index == 0 {
            self.enter(batch)?;
        }
        let layer = self.layer();
        let x = mem::take(&mut batch.hidden);
        let normed = layer.norm_if(layer.family().norm_placement.before(Half::Mixer), x.clone())?;
        let mixed = match layer.shape().mixer {
            Mixer::DeltaNet => delta_net::run(layer, &normed)?,
            Mixer::Full | Mixer::Sliding => {
                self_attention::run(layer, &normed, &mut batch.shared_kv)?
            }
        };
        batch.hidden = self.add_to_residual(Half::Mixer, mixed, &x)?;
        batch.parallel = self.operations.model.has_parallel_residual().then_some(x);
        Ok(())
    }

    fn feed_forward(&self, batch: &mut Batch) -> Result<()> {
        let layer = self.layer();
        let x = mem::take(&mut batch.hidden);
        let input = batch.parallel.take().unwrap_or_else(|| x.clone());
        let fed = feed_forward::run(layer, input, &mut batch.routed)?;
        if !self.keeps_routed {
            batch.routed = None;
        }
        let mut y = self.add_to_residual(Half::FeedForward, fed, &x)?;

        if let Some(embedded) = &batch.embedded {
            y = self.per_layer_embedding(&y, batch.ids, embedded)?.plus(&y);
        }
        if let Some(scale) = layer.vector(Role::LayerScale)? {
            y = y.scaled(scale[0]);
        }
        batch.hidden = y;
        Ok(())
    }

    fn add_to_residual(&self, half: Half, output: Rows, residual: &Rows) -> Result<Rows> {
        let model = self.operations.model;
        let output = self.layer().norm_if(model.family.norm_placement.after(half), output)?;
        Ok(output.scaled(model.residual_scale()).plus(residual))
    }

    /// What comes between the embedding and the first layer.
    fn enter(&self, batch: &mut Batch) -> Result<()> {
        let outer = &self.operations.model.outer;
        if let Some(norm) = outer.get(Role::EmbeddingNorm) {
            batch.hidden = self.operations.normalize(norm, mem::take(&mut batch.hidden))?;
        }
        if outer.has(Role::PerLayerInput) {
            batch.embedded = Some(batch.hidden.clone());
        }
        Ok(())
    }

    /// Gemma 4's per-layer embeddings (PLE): each layer gates a small embedding of the token, which
    /// is the sum of a row that is looked up and a projection of the main embedding.
    fn per_layer_embedding(&self, x: &Rows, ids: &[u32], embedded: &Rows) -> Result<Rows> {
        let operations = self.operations;
        let outer = &operations.model.outer;
        let len = operations.model.hyperparameters.per_layer_width;
        let own = self.index * len..(self.index + 1) * len;

        let projected =
            operations.linear(&outer[Role::PerLayerInput].outputs(own.clone()), embedded)?;
        let projected = projected.scaled((x.width as f32).sqrt().recip());
        let projected = operations.normalize(&outer[Role::PerLayerInputNorm], projected)?;
        let looked_up = look_up(&outer[Role::PerLayerEmbedding], ids, own)?;
        let looked_up = operations.place(looked_up.scaled((len as f32).sqrt()));
        let embedding = looked_up.plus(&projected).scaled(0.5f32.sqrt());

        let layer = self.layer();
        let gated = layer.linear(Role::PerLayerGate, x)?.map(Unary::Gelu).times(&embedding);
        layer.norm(Role::PerLayerOutputNorm, layer.linear(Role::PerLayerOutput, &gated)?)
    }
}
