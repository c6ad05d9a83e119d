//! One layer of any family, for a batch of whole sequences.

mod delta_net;
mod feed_forward;
mod layer;
mod mamba2;
mod router;
mod self_attention;
mod short_conv;

use std::mem;

use super::operations::{Operations, look_up};
use super::rows::{Rows, Sequences};
use crate::backend::formula::Unary;
use crate::error::Result;
use crate::model::{Half, Mixer, Role};
pub use feed_forward::Routed;
use layer::Layer;
pub use layer::Watch;
use self_attention::SharedKv;

/// The state that a batch carries from one layer to the next.
#[derive(Clone, Default)]
pub struct Batch<'a> {
    pub ids: &'a [u32],
    pub sequences: Sequences<'a>,
    /// The residual stream.
    pub hidden: Rows,
    /// The first layer's input, if every layer reads it.
    pub embedded: Option<Rows>,
    /// With a parallel residual, the layer's input, which attention saves here for the FFN.
    pub parallel: Option<Rows>,
    pub shared_kv: SharedKv,
    /// The inputs and routing of the latest MoE layer, kept if its experts' Hessians are wanted.
    pub routed: Option<Routed>,
    /// The input of the output projection, if the batch is paused after [`Block::start`].
    pub paused: Option<Rows>,
}

pub struct Block<'a, 'model> {
    pub operations: &'a Operations<'model>,
    pub index: usize,
    pub watch: Watch<'a>,
    /// Whether an MoE layer leaves its [`Routed`] in the batch.
    pub keeps_routed: bool,
}

impl<'a, 'model> Block<'a, 'model> {
    /// Runs one half (attention or FFN) of the layer. A paused batch resumes at the output
    /// projection.
    pub fn run(&self, half: Half, batch: &mut Batch) -> Result<()> {
        let Some(projection) = self.projection(half) else {
            let input = batch.parallel.take().unwrap_or_else(|| batch.hidden.clone());
            let output =
                feed_forward::run(self.layer_over(batch.sequences), input, &mut batch.routed)?;
            return self.finish(half, batch, output);
        };
        let input = match batch.paused.take() {
            Some(input) => input,
            None => self.start(half, batch)?,
        };
        self.finish(half, batch, self.project(projection, &input, batch.sequences)?)
    }

    /// Returns the role of the output projection that ends this half. Returns None for an MoE,
    /// which has one for each expert, and for Gemma 4's FFN, which the per-layer embedding follows.
    pub fn projection(&self, half: Half) -> Option<Role> {
        let layer = self.layer();
        match half {
            Half::Mixer => match layer.shape().mixer {
                Mixer::Full | Mixer::Sliding => Some(Role::AttentionOutput),
                Mixer::DeltaNet => Some(Role::DeltaOutput),
                Mixer::ShortConv => Some(Role::ShortConvOutput),
                Mixer::Mamba2 => Some(Role::MambaOutput),
                Mixer::None => unreachable!("a layer runs only the halves that it has"),
            },
            Half::FeedForward if layer.shape().has_experts || layer.has(Role::PerLayerGate) => None,
            Half::FeedForward => Some(Role::Down),
        }
    }

    /// Runs a half up to its [output projection](Self::projection), and returns that module's
    /// input.
    pub fn start(&self, half: Half, batch: &mut Batch) -> Result<Rows> {
        let layer = self.layer_over(batch.sequences);
        if half == Half::FeedForward {
            let input = batch.parallel.take().unwrap_or_else(|| batch.hidden.clone());
            return feed_forward::dense_units(layer, input);
        }
        if self.index == 0 {
            self.enter(batch)?;
        }
        // ModernBERT's first layer lacks this norm.
        let norm =
            layer.family().norm_placement.before(Half::Mixer).filter(|&norm| layer.has(norm));
        let normed = layer.norm_if(norm, batch.hidden.clone())?;
        match layer.shape().mixer {
            Mixer::DeltaNet => delta_net::run(layer, &normed),
            Mixer::ShortConv => short_conv::run(layer, &normed),
            Mixer::Mamba2 => mamba2::run(layer, &normed),
            Mixer::None => unreachable!("a layer runs only the halves that it has"),
            Mixer::Full | Mixer::Sliding => {
                self_attention::run(layer, &normed, &mut batch.shared_kv)
            }
        }
    }

    pub fn project(&self, projection: Role, input: &Rows, sequences: Sequences) -> Result<Rows> {
        self.layer_over(sequences).linear(projection, input)
    }

    /// Ends a half that has given this `output`.
    fn finish(&self, half: Half, batch: &mut Batch, output: Rows) -> Result<()> {
        self.add_output(half, batch, output)?;
        self.normalize_sum(half, batch)
    }

    /// Applies BERT's post-norm to the residual stream, if the family has one.
    pub fn normalize_sum(&self, half: Half, batch: &mut Batch) -> Result<()> {
        let norm = self.operations.model.family.norm_placement.of_sum(half);
        batch.hidden = self.layer().norm_if(norm, mem::take(&mut batch.hidden))?;
        Ok(())
    }

    /// Adds the half's `output` to the residual stream.
    pub fn add_output(&self, half: Half, batch: &mut Batch, output: Rows) -> Result<()> {
        let layer = self.layer();
        let model = self.operations.model;
        let residual = mem::take(&mut batch.hidden);
        let output = layer.norm_if(model.family.norm_placement.after(half), output)?;
        let mut y = output.scaled(model.residual_scale()).plus(&residual);
        if half == Half::Mixer {
            batch.parallel = model.has_parallel_residual().then_some(residual);
            batch.hidden = y;
            return Ok(());
        }
        if !self.keeps_routed {
            batch.routed = None;
        }
        if let Some(embedded) = &batch.embedded {
            y = self.per_layer_embedding(&y, batch.ids, embedded)?.plus(&y);
        }
        if let Some(scale) = layer.vector(Role::LayerScale)? {
            y = y.scaled(scale[0]);
        }
        batch.hidden = y;
        Ok(())
    }

    /// Whether this module's output is added to the residual stream with no norm in between.
    pub fn writes_hidden(&self, role: Role) -> bool {
        let Some(half) = role.ends_half() else { return false };
        self.operations.model.family.norm_placement.after(half).is_none()
    }

    /// Runs one expert up to the input of its down projection. None if it got no tokens.
    pub fn units_of_expert(&self, routed: &Routed, expert: usize) -> Result<Option<Rows>> {
        feed_forward::units_of_expert(self.layer(), routed, expert)
    }

    /// The layer, for work that takes each token by itself.
    fn layer(&self) -> Layer<'a, 'model> {
        self.layer_over(Sequences::default())
    }

    fn layer_over<'b>(&self, sequences: Sequences<'b>) -> Layer<'b, 'model>
    where
        'a: 'b,
    {
        Layer { operations: self.operations, index: self.index, watch: self.watch, sequences }
    }

    /// Prepares a batch for the first layer: applies any embedding norm, and saves the embedding if
    /// every layer reads it.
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

    /// Gemma 4's per-layer embeddings (PLE). Each layer gates a small embedding of the token, which
    /// is the sum of a row from a table and a projection of the main embedding.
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
