//! Runs a model over all the tokens one layer at a time, and gathers statistics of each module's
//! input.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::block::{Batch, Block, Watch};
use super::gpu_runner::GpuRunner;
use super::memory::DeviceNeed;
use super::noise::Noise;
use super::observer::{Observation, Observer, Observers};
use super::operations::Operations;
use super::pooling::read_out;
use super::predictor::Predictor;
use super::rows::{Multiplier, Rows};
use super::self_test::tested_runner;
use super::tokens::{Part, Tokens};
use crate::backend::buffer::Reuse;
use crate::backend::gpu::Gpu;
use crate::error::{Error, Result};
use crate::model::{Group, Half, InputId, Purpose, Role, Transformer};

pub type Observations = BTreeMap<InputId, Observation>;

/// Called with the range of tokens that has just passed the layer. An error stops the pass.
type OnBatch<'a> = &'a (dyn Fn(Range<usize>) -> Result<()> + Sync);

type WantsHessian<'a> = &'a (dyn Fn(InputId) -> bool + Sync);

pub struct Pass<'a> {
    pub(super) operations: Operations<'a>,
    pub(super) batches: Vec<Batch<'a>>,
    /// The layer that runs next.
    layer: usize,
    /// The layer whose weights are currently on the GPU.
    resident_layer: Option<usize>,
    tokens: &'a Tokens,
    venue: Venue,
    /// Whether each token's input is scaled to a mean square of 1 before it is observed.
    pub normalizes_inputs: bool,
    _reuse: Reuse,
}

/// The device that passes run on, and the number of tokens in a batch.
#[derive(Clone)]
pub(super) struct Venue {
    /// The GPU that runs the passes, or None for the CPU.
    pub device: Option<Arc<GpuRunner>>,
    pub batch_len: usize,
    pub multiplier: Multiplier,
}

impl Venue {
    /// Prepares the GPU, if there is one, with room for this many `passes` at the same time.
    pub fn new(
        gpu: Option<&Gpu>,
        model: &Transformer,
        tokens: &Tokens,
        passes: u64,
    ) -> Result<Self> {
        let Some(gpu) = gpu else {
            return Ok(Self {
                device: None,
                batch_len: tokens.batch_len(),
                multiplier: Multiplier::HOST,
            });
        };
        let device = tested_runner(gpu)?;
        let batch_len = device.reserve(model, tokens, passes)?;
        let need = DeviceNeed::of(model, tokens, batch_len / tokens.sequence_len, passes);
        let multiplier =
            Multiplier::on(device.stream.clone(), need.longest_array.min(gpu.longest_array()));
        Ok(Self { device: Some(Arc::new(device)), batch_len, multiplier })
    }
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Transformer, tokens: &'a Tokens, gpu: Option<&Gpu>) -> Result<Self> {
        Self::on(Venue::new(gpu, model, tokens, 1)?, model, tokens, None)
    }

    /// Starts a pass, and reserves room on the GPU for one [branch](Self::branch) of it as well.
    pub fn trunk(model: &'a Transformer, tokens: &'a Tokens, gpu: Option<&Gpu>) -> Result<Self> {
        Self::on(Venue::new(gpu, model, tokens, 2)?, model, tokens, None)
    }

    pub(super) fn on(
        venue: Venue,
        model: &'a Transformer,
        tokens: &'a Tokens,
        noise: Option<Noise>,
    ) -> Result<Self> {
        let operations = Operations {
            noise,
            ..Operations::new(model, tokens.sequence_len, venue.device.clone())
        };
        let mut batches = Vec::new();
        for part in tokens.parts(venue.batch_len) {
            let Part { ids, sequences, .. } = part;
            let hidden = operations.place(operations.embed(part)?);
            batches.push(Batch { ids, sequences, hidden, ..Batch::default() });
        }
        Ok(Self {
            operations,
            batches,
            layer: 0,
            resident_layer: None,
            tokens,
            venue,
            normalizes_inputs: false,
            _reuse: Reuse::begin(),
        })
    }

    /// Returns a multiplier for matrix products on the device that runs the model.
    pub fn multiplier(&self) -> &Multiplier {
        &self.venue.multiplier
    }

    /// Copies this pass at its current layer. The copy adds `noise`, if given. With noise in the
    /// embedding, the copy starts again from the first layer.
    pub fn branch(&self, noise: Option<Noise>) -> Result<Self> {
        let starts_anew = matches!(noise, Some(Noise::Embedding(_)));
        let mut pass = Self::on(self.venue.clone(), self.operations.model, self.tokens, noise)?;
        if !starts_anew {
            pass.batches.clone_from(&self.batches);
            pass.layer = self.layer;
        }
        Ok(pass)
    }

    /// Runs the next layer and returns the statistics of its inputs. After the last layer, it
    /// returns those of the head's inputs. The Hessians of MoE experts are left to
    /// [`Self::observe_experts`].
    pub fn observe_next(
        &mut self,
        wants_hessian: WantsHessian,
        on_batch: OnBatch,
    ) -> Result<Observations> {
        if self.layer == self.operations.model.layers.len() {
            return self.observe_head(wants_hessian, on_batch);
        }
        self.start_layer();
        let groups = Group::in_layer(self.operations.model, self.layer);
        let keeps_routed =
            groups.iter().any(|group| group.is_experts() && group.inputs().any(wants_hessian));
        let has_hessian = |input: InputId| input.member.is_none() && wants_hessian(input);
        let observers = self.observers(&groups, |_| true, has_hessian);
        self.run(self.halves(), Watch::Observers(&observers), keeps_routed, on_batch)?;
        collect(&groups, observers)
    }

    /// The halves of the next layer.
    fn halves(&self) -> &'static [Half] {
        self.operations.model.hyperparameters.layers[self.layer].halves()
    }

    /// Lists the groups of modules in one half (attention or FFN) of the next layer.
    pub(super) fn groups_in(&self, half: Half) -> Vec<Group<'a>> {
        let mut groups = Group::in_layer(self.operations.model, self.layer);
        groups.retain(|group| group.half == Some(half));
        groups
    }

    /// Runs some experts of the layer that has just run a second time, to sum their Hessians.
    pub fn observe_experts(
        &self,
        experts: Range<usize>,
        wants_hessian: WantsHessian,
    ) -> Result<Observations> {
        let index = self.layer - 1;
        let mut groups = Group::in_layer(self.operations.model, index);
        groups.retain(|group| group.is_experts());
        let observers = self.observers(&groups, |expert| experts.contains(&expert), wants_hessian);
        let watch = Watch::Observers(&observers);
        let block = Block { operations: &self.operations, index, watch, keeps_routed: false };
        for routed in self.batches.iter().flat_map(|batch| &batch.routed) {
            for expert in experts.start..experts.end.min(routed.shares.len()) {
                block.units_of_expert(routed, expert)?;
            }
        }
        collect(&groups, observers)
    }

    pub(super) fn observe_head(
        &mut self,
        wants_hessian: WantsHessian,
        on_batch: OnBatch,
    ) -> Result<Observations> {
        self.start_layer();
        let groups = Group::in_layer(self.operations.model, self.layer);
        let observers = self.observers(&groups, |_| true, wants_hessian);
        let mut observers = observers.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut first = 0;
        for batch in &self.batches {
            for (&(role, _), observer) in &mut observers {
                observer.add(&self.head_input(batch, role)?);
            }
            on_batch(first..first + batch.ids.len())?;
            first += batch.ids.len();
        }
        collect(&groups, observers.into())
    }

    /// Runs the next layer, and observes nothing.
    pub fn skip_next(&mut self, on_batch: OnBatch) -> Result<()> {
        self.run(self.halves(), Watch::Nothing, false, on_batch)
    }

    pub(super) fn run(
        &mut self,
        halves: &[Half],
        watch: Watch,
        keeps_routed: bool,
        on_batch: OnBatch,
    ) -> Result<()> {
        self.start_layer();
        let block = Block { operations: &self.operations, index: self.layer, watch, keeps_routed };
        let mut first = 0;
        for batch in &mut self.batches {
            for &half in halves {
                block.run(half, batch)?;
            }
            on_batch(first..first + batch.ids.len())?;
            first += batch.ids.len();
        }
        halves.iter().for_each(|&half| self.leave(half));
        Ok(())
    }

    /// Records that all batches have run this half. After the layer's last half, the pass moves to
    /// the next layer.
    pub(super) fn leave(&mut self, half: Half) {
        if self.halves().last() == Some(&half) {
            self.layer += 1;
        }
    }

    /// Borrows the next layer together with one batch to run it on.
    pub(super) fn block_and_batch<'b>(
        &'b mut self,
        watch: Watch<'b>,
        batch: usize,
    ) -> (Block<'b, 'a>, &'b mut Batch<'a>) {
        let block =
            Block { operations: &self.operations, index: self.layer, watch, keeps_routed: false };
        (block, &mut self.batches[batch])
    }

    /// Runs the remaining layers, and keeps the LM head's input at the [scored](Tokens::scored)
    /// positions, or else the embedding or the score of each passage.
    pub fn finish(mut self, on_batch: OnBatch) -> Result<Predictor<'a>> {
        let Operations { model, sequence_len, .. } = self.operations;
        while self.layer < model.layers.len() {
            self.skip_next(on_batch)?;
        }
        let mut states = Vec::new();
        let mut width = model.width();
        for batch in std::mem::take(&mut self.batches) {
            if model.purpose() != Purpose::Generating {
                let tokens = self.final_norm(batch.hidden)?;
                let outputs = read_out(&self.operations, tokens, batch.sequences, None)?;
                width = outputs.width;
                states.extend_from_slice(&outputs.into_values()?);
                continue;
            }
            let starts = (0..batch.ids.len()).step_by(sequence_len);
            let kept = starts.flat_map(|start| self.tokens.scored().map(move |at| start + at));
            let hidden = batch.hidden.gather(&Vec::from_iter(kept));
            states.extend_from_slice(&self.final_norm(hidden)?.into_values()?);
        }
        // Scoring alternates between the LM heads of several models, so none keeps its weights on
        // the GPU.
        if let Some(device) = self.device() {
            device.keep_nothing();
        }
        Ok(Predictor { operations: self.operations, states: Rows::new(states, width) })
    }

    /// Returns the input of a group of the next layer for one batch, by running a copy of the batch
    /// that far. Returns None for an expert that gets no token. For an expert, call [`Self::route`]
    /// first.
    pub(super) fn input_of(
        &self,
        batch: usize,
        group: Group,
        input: InputId,
    ) -> Result<Option<Rows>> {
        let batch = &self.batches[batch];
        let Some(half) = group.half else { return self.head_input(batch, group.role()).map(Some) };
        let found = OnceLock::new();
        let block = self.block(Watch::Until(group.role(), &found));
        let run = match (&batch.routed, input.member) {
            (Some(routed), Some(expert)) => block.units_of_expert(routed, expert).map(drop),
            _ => block.run(half, &mut batch.clone()),
        };
        ignore_stop(run)?;
        Ok(found.into_inner())
    }

    /// Lets the router of the next layer choose the experts for each batch.
    pub(super) fn route(&mut self) -> Result<()> {
        for index in 0..self.batches.len() {
            let mut batch = self.batches[index].clone();
            ignore_stop(self.block(Watch::UntilRouted).run(Half::FeedForward, &mut batch))?;
            self.batches[index].routed = batch.routed;
        }
        Ok(())
    }

    /// Returns the layer that runs next.
    pub(super) fn block<'b>(&'b self, watch: Watch<'b>) -> Block<'b, 'a> {
        Block { operations: &self.operations, index: self.layer, watch, keeps_routed: false }
    }

    pub(super) fn device(&self) -> Option<&GpuRunner> {
        self.operations.device.as_deref()
    }

    /// Drops the previous layer's weights from the GPU, if the pass has moved to a new layer.
    pub(super) fn start_layer(&mut self) {
        if self.resident_layer.replace(self.layer) != Some(self.layer)
            && let Some(device) = self.device()
        {
            device.start_layer();
        }
    }

    /// Returns the input of a module that comes after the layers.
    fn head_input(&self, batch: &Batch, role: Role) -> Result<Rows> {
        let tokens = self.final_norm(batch.hidden.clone())?;
        match self.operations.model.purpose() {
            Purpose::Generating => Ok(tokens),
            _ => read_out(&self.operations, tokens, batch.sequences, Some(role)),
        }
    }

    /// A model whose layers each end in a norm has no final one.
    fn final_norm(&self, hidden: Rows) -> Result<Rows> {
        let model = self.operations.model;
        match model.outer.get(model.family.final_norm()) {
            Some(norm) => self.operations.normalize(norm, hidden),
            None => Ok(hidden),
        }
    }

    fn observer(&self, columns: usize, has_hessian: bool) -> Observer {
        let mut observer = Observer::new(columns, has_hessian, self.device());
        observer.normalizes = self.normalizes_inputs;
        observer
    }

    /// Makes an observer for each input of the `groups`. In a stack of experts or heads, only the
    /// members for which `is_observed` is true get one.
    pub(super) fn observers(
        &self,
        groups: &[Group],
        is_observed: impl Fn(usize) -> bool,
        has_hessian: impl Fn(InputId) -> bool,
    ) -> Mutex<Observers> {
        let mut observers = Observers::new();
        for group in groups {
            for input in group.inputs().filter(|input| input.member.is_none_or(&is_observed)) {
                let observer = self.observer(group.columns(), has_hessian(input));
                observers.insert((group.role(), input.member.unwrap_or(0)), observer);
            }
        }
        observers.into()
    }
}

/// Finishes the `observers` of these `groups`, and returns their statistics by input.
pub(super) fn collect(groups: &[Group], observers: Mutex<Observers>) -> Result<Observations> {
    let mut by_role = observers.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut inputs = Vec::new();
    let mut observers = Vec::new();
    for group in groups {
        for input in group.inputs() {
            if let Some(observer) = by_role.remove(&(group.role(), input.member.unwrap_or(0))) {
                inputs.push(input);
                observers.push(observer);
            }
        }
    }
    Ok(inputs.into_iter().zip(Observer::finish_all(observers)?).collect())
}

/// Treats an early stop as success. A [`Watch`] stops a block with `Error::Interrupted`, which
/// nothing else within a block returns.
fn ignore_stop(result: Result<()>) -> Result<()> {
    match result {
        Err(Error::Interrupted) => Ok(()),
        other => other,
    }
}
