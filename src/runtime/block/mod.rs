//! One layer of a decoder, of any family, for a batch of whole sequences.

mod delta_net;
mod feed_forward;
mod self_attention;

use std::sync::{Mutex, OnceLock, PoisonError};

use super::observer::Observers;
use super::operations::{Operations, look_up};
use super::rows::Rows;
use crate::error::{Error, Result};
use crate::model::{Half, LayerShape, Mixer, Modules, Role};
pub use feed_forward::Routed;

/// What a batch takes from one layer to the next.
#[derive(Clone, Default)]
pub struct Batch<'a> {
    pub ids: &'a [u32],
    pub hidden: Rows,
    /// The first layer's input, if every layer reads it.
    pub embedded: Option<Rows>,
    /// The layer's input, between its halves, if both read it.
    pub parallel: Option<Rows>,
    /// The keys and values that later layers share: a full layer's, and a sliding one's.
    pub shared: [Option<[Rows; 2]>; 2],
    /// What the latest layer gave its experts, if their Hessians are wanted.
    pub routed: Option<Routed>,
}

pub struct Block<'a, 'model> {
    pub operations: &'a Operations<'model>,
    pub index: usize,
    pub watch: Watch<'a>,
    pub keeps_routed: bool,
}

#[derive(Clone, Copy)]
pub enum Watch<'a> {
    Nothing,
    Observers(&'a Mutex<Observers>),
    /// Keeps the input of this module, and stops there with [`Error::Interrupted`].
    Until(Role, &'a OnceLock<Rows>),
    /// Stops in the same way once the batch has its [`Routed`].
    UntilRouted,
}

impl Block<'_, '_> {
    pub fn run(&self, half: Half, batch: &mut Batch) -> Result<()> {
        match half {
            Half::Mixer => self.mix(batch),
            Half::FeedForward => self.feed(batch),
        }
    }

    /// Whether the output of this module goes into the hidden state with no more than a factor.
    pub fn writes_hidden(&self, role: Role) -> bool {
        let lacks = |norm| self.modules().get(norm).is_none();
        match role {
            Role::AttentionOutput | Role::DeltaOutput => lacks(self.middle_norms()[0]),
            Role::Down => lacks(Role::FfnPostNorm) && lacks(Role::DensePostNorm),
            _ => false,
        }
    }

    /// The norms after attention and before the feed-forward. If there is one, it is the latter.
    fn middle_norms(&self) -> [Role; 2] {
        match self.modules().get(Role::FfnNorm) {
            Some(_) => [Role::AttentionPostNorm, Role::FfnNorm],
            None => [Role::Other, Role::AttentionPostNorm],
        }
    }

    fn mix(&self, batch: &mut Batch) -> Result<()> {
        if self.index == 0 {
            self.enter(batch)?;
        }
        let (x, constants) = (std::mem::take(&mut batch.hidden), &self.operations.constants);
        let normed = self.norm(Role::AttentionNorm, x.clone())?;
        let mixed = match self.shape().mixer {
            Mixer::DeltaNet => self.delta_net(&normed)?,
            Mixer::Full | Mixer::Sliding => self.self_attention(&normed, &mut batch.shared)?,
        };
        batch.hidden =
            self.norm(self.middle_norms()[0], mixed)?.scaled(constants.residual_scale).plus(&x);
        batch.parallel = constants.is_parallel.then_some(x);
        Ok(())
    }

    fn feed(&self, batch: &mut Batch) -> Result<()> {
        let (x, scale) =
            (std::mem::take(&mut batch.hidden), self.operations.constants.residual_scale);
        let input = batch.parallel.take().unwrap_or_else(|| x.clone());
        let fed = self.feed_forward(input, self.middle_norms()[1], &mut batch.routed)?;
        let mut y = self.norm(Role::FfnPostNorm, fed)?.scaled(scale).plus(&x);

        if let Some(embedded) = &batch.embedded {
            y = self.per_layer_embedding(&y, batch.ids, embedded)?.plus(&y);
        }
        let scale =
            self.modules().get(Role::LayerScale).map(|it| it.read_rows(0..1)).transpose()?;
        batch.hidden = y.scaled(scale.map_or(1.0, |it| it[0]));
        Ok(())
    }

    /// What comes between the embedding and the first layer.
    fn enter(&self, batch: &mut Batch) -> Result<()> {
        let outer = &self.operations.model.outer;
        if let Some(norm) = outer.get(Role::EmbeddingNorm) {
            batch.hidden = self.operations.normalize(norm, std::mem::take(&mut batch.hidden))?;
        }
        batch.embedded = outer.get(Role::PerLayerInput).map(|_| batch.hidden.clone());
        Ok(())
    }

    fn modules(&self) -> &Modules {
        &self.operations.model.layers[self.index]
    }

    fn shape(&self) -> LayerShape {
        self.operations.model.hyperparameters.layers[self.index]
    }

    fn table(&self, role: Role) -> Result<Rows> {
        self.operations.table(&self.modules()[role].name, &self.modules()[role].weights)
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
        match self.watch {
            Watch::Observers(observers) => {
                let mut observers = observers.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some(observer) = observers.get_mut(&(role, member)) {
                    observer.add(x);
                }
                Ok(())
            }
            Watch::Until(wanted, input) if wanted == role => {
                input.get_or_init(|| x.clone());
                Err(Error::Interrupted)
            }
            _ => Ok(()),
        }
    }

    /// Gemma 4 gates a small embedding of the token that is this layer's own.
    fn per_layer_embedding(&self, x: &Rows, ids: &[u32], embedded: &Rows) -> Result<Rows> {
        let (operations, model) = (self.operations, self.operations.model);
        let len = model.hyperparameters.per_layer_width;
        let own =
            model.outer[Role::PerLayerInput].outputs(self.index * len..(self.index + 1) * len);
        let projected = operations.linear(&own, embedded)?.scaled((x.width as f32).sqrt().recip());
        let embedding = look_up(&model.outer[Role::PerLayerEmbedding], ids, self.index * len, len)?;
        let embedding = operations
            .place(embedding.scaled((len as f32).sqrt()))
            .plus(&operations.normalize(&model.outer[Role::PerLayerInputNorm], projected)?)
            .scaled(0.5f32.sqrt());
        let gated = operations.activate(self.linear(Role::PerLayerGate, x)?).times(&embedding);
        self.norm(Role::PerLayerOutputNorm, self.linear(Role::PerLayerOutput, &gated)?)
    }
}
