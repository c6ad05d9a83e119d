//! Runs a model over all the tokens one layer at a time, and observes what its modules take in.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::block::{Batch, Block, Watch};
use super::gpu_runner::GpuRunner;
use super::noise::Noise;
use super::observer::{Observed, Observer, Observers};
use super::operations::Operations;
use super::predictor::{Predictor, scored};
use super::rows::Rows;
use super::self_test::tested_runner;
use super::tokens::Tokens;
use crate::backend::gpu::Gpu;
use crate::error::Result;
use crate::model::{Half, Module, Role, Transformer, member_name};

/// Enough tokens to keep many threads busy, and few enough that their activations stay small.
pub const BATCH_TOKENS: usize = 2048;

/// Told which tokens have just passed the layer. An error stops the pass.
type OnBatch<'a> = &'a (dyn Fn(Range<usize>) -> Result<()> + Sync);

/// Asked for the name of a weight, or of a [member](member_name) of a stack.
type WantsHessian<'a> = &'a (dyn Fn(&str) -> bool + Sync);

pub struct Pass<'a> {
    pub(super) operations: Operations<'a>,
    pub(super) batches: Vec<Batch<'a>>,
    /// How many layers have run.
    pub(super) done: usize,
    /// The layer whose weights a device keeps.
    started: Option<usize>,
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Transformer, tokens: &'a Tokens, gpu: Option<&Gpu>) -> Result<Self> {
        let (device, batch_len) = device_and_batch_len(gpu, model, tokens, 1)?;
        Self::on(device, model, tokens, batch_len, None)
    }

    pub(super) fn on(
        device: Option<Arc<GpuRunner>>,
        model: &'a Transformer,
        tokens: &'a Tokens,
        batch_len: usize,
        noise: Option<Noise>,
    ) -> Result<Self> {
        let operations =
            Operations { noise, ..Operations::new(model, tokens.sequence_len, device) };
        let batch = |ids| {
            let hidden = operations.place(operations.embed(ids)?);
            Ok(Batch { ids, hidden, ..Batch::default() })
        };
        let batches = tokens
            .parts()
            .iter()
            .flat_map(|it| it.chunks(batch_len))
            .map(batch)
            .collect::<Result<_>>()?;
        Ok(Self { operations, batches, done: 0, started: None })
    }

    /// A pass on the CPU that goes on from here with noise. This one has to be on the CPU too.
    pub fn with_noise(&self, tokens: &'a Tokens, noise: Noise) -> Result<Self> {
        let (model, is_at_start) = (self.operations.model, matches!(noise, Noise::Embedding(_)));
        let pass = Self::on(None, model, tokens, tokens.batch_len(), Some(noise))?;
        Ok(if is_at_start {
            pass
        } else {
            Self { batches: self.batches.clone(), done: self.done, ..pass }
        })
    }

    /// Runs the next layer, and after the last takes the head's input. The Hessians of experts are
    /// left to [`Self::observe_experts`].
    pub fn observe_next(
        &mut self,
        wants_hessian: WantsHessian,
        on_batch: OnBatch,
    ) -> Result<Vec<Observed<'a>>> {
        match self.done < self.operations.model.layers.len() {
            true => self.observe(&Half::BOTH, wants_hessian, on_batch),
            false => self.observe_head(wants_hessian, on_batch),
        }
    }

    pub(super) fn observe(
        &mut self,
        halves: &[Half],
        wants_hessian: WantsHessian,
        on_batch: OnBatch,
    ) -> Result<Vec<Observed<'a>>> {
        self.start_layer();
        let layer = &self.operations.model.layers[self.done];
        let groups = || halves.iter().flat_map(|&half| layer.groups_in(half));
        let has_hessian = |group: &[Module], _| {
            group[0].stacked.is_none() && group.iter().any(|it| wants_hessian(&it.name))
        };
        let observers = self.observers(groups(), 0..usize::MAX, has_hessian);
        let mut experts = layer.groups().flatten().filter(|it| it.is_experts());
        let keeps_routed = experts.any(|it| {
            (0..it.stacked.unwrap_or(0)).any(|index| wants_hessian(&member_name(&it.name, index)))
        });
        self.run(halves, Watch::Observers(&observers), keeps_routed, on_batch)?;
        self.observed(groups(), observers)
    }

    /// Runs some experts of the latest layer again, this time for their Hessians.
    pub fn observe_experts(
        &self,
        experts: Range<usize>,
        wants_hessian: WantsHessian,
    ) -> Result<Vec<Observed<'a>>> {
        let (index, layers) = (self.done - 1, &self.operations.model.layers);
        let groups = || layers[index].groups().filter(|group| group[0].is_experts());
        let has_hessian = |group: &[Module], expert| {
            group.iter().any(|it| wants_hessian(&member_name(&it.name, expert)))
        };
        let observers = self.observers(groups(), experts.clone(), has_hessian);
        let block = Block {
            operations: &self.operations,
            index,
            watch: Watch::Observers(&observers),
            keeps_routed: false,
        };
        for routed in self.batches.iter().flat_map(|batch| &batch.routed) {
            experts
                .clone()
                .try_for_each(|expert| block.units_of_expert(routed, expert).map(drop))?;
        }
        self.observed(groups(), observers)
    }

    fn observe_head(
        &mut self,
        wants_hessian: WantsHessian,
        on_batch: OnBatch,
    ) -> Result<Vec<Observed<'a>>> {
        self.start_layer();
        let (model, mut first) = (self.operations.model, 0);
        let mut observer =
            Observer::new(model.width(), wants_hessian(&model.head().name), self.device());
        for batch in &self.batches {
            observer.add(&self.head_input(batch.hidden.clone())?);
            on_batch(first..first + batch.ids.len())?;
            first += batch.ids.len();
        }
        Ok(vec![Observed {
            group: std::slice::from_ref(model.head()),
            members: vec![(0, observer.finish()?)],
        }])
    }

    pub(super) fn head_input(&self, hidden: Rows) -> Result<Rows> {
        let norm = &self.operations.model.outer[Role::FinalNorm];
        self.operations.normalize(norm, hidden)
    }

    pub(super) fn device(&self) -> Option<&GpuRunner> {
        self.operations.device.as_deref()
    }

    pub(super) fn start_layer(&mut self) {
        if self.started.replace(self.done) != Some(self.done) {
            self.device().inspect(|it| it.start_layer());
        }
    }

    /// Runs the next layer, and observes nothing.
    pub fn skip_next(&mut self, on_batch: OnBatch) -> Result<()> {
        self.run(&Half::BOTH, Watch::Nothing, false, on_batch)
    }

    pub(super) fn run(
        &mut self,
        halves: &[Half],
        watch: Watch,
        keeps_routed: bool,
        on_batch: OnBatch,
    ) -> Result<()> {
        self.start_layer();
        let (block, mut first) =
            (Block { operations: &self.operations, index: self.done, watch, keeps_routed }, 0);
        for batch in &mut self.batches {
            halves.iter().try_for_each(|&half| block.run(half, batch))?;
            on_batch(first..first + batch.ids.len())?;
            first += batch.ids.len();
        }
        self.done += usize::from(halves.contains(&Half::FeedForward));
        Ok(())
    }

    /// Runs all the layers, and keeps what the head needs for the [scored] positions.
    pub fn finish(mut self, on_batch: OnBatch) -> Result<Predictor<'a>> {
        let (model, sequence_len) = (self.operations.model, self.operations.sequence_len);
        while self.done < model.layers.len() {
            self.skip_next(on_batch)?;
        }
        let mut states = Vec::new();
        for batch in std::mem::take(&mut self.batches) {
            let starts = (0..batch.ids.len()).step_by(sequence_len);
            let kept = starts.flat_map(|start| scored(sequence_len).map(move |it| start + it));
            states.extend(
                self.head_input(batch.hidden.gather(&Vec::from_iter(kept)))?.into_values()?,
            );
        }
        // The heads of several models take turns, so none keeps its weights on the device.
        self.device().inspect(|it| it.keep_nothing());
        Ok(Predictor { operations: self.operations, states: Rows::new(states, model.width()) })
    }

    /// For those `members` of each group that it has.
    fn observers(
        &self,
        groups: impl Iterator<Item = &'a [Module]>,
        members: Range<usize>,
        has_hessian: impl Fn(&[Module], usize) -> bool,
    ) -> Mutex<Observers> {
        let mut observers = Observers::new();
        for group in groups {
            let Module { role, weights, stacked, .. } = &group[0];
            for member in members.start..members.end.min(stacked.unwrap_or(1)) {
                let observer =
                    Observer::new(weights.columns, has_hessian(group, member), self.device());
                observers.insert((*role, member), observer);
            }
        }
        observers.into()
    }

    fn observed(
        &self,
        groups: impl Iterator<Item = &'a [Module]>,
        observers: Mutex<Observers>,
    ) -> Result<Vec<Observed<'a>>> {
        let observers = observers.into_inner().unwrap_or_else(PoisonError::into_inner);
        let (keys, observers): (Vec<_>, Vec<_>) = observers.into_iter().unzip();
        let mut found: BTreeMap<_, _> =
            keys.into_iter().zip(Observer::finish_all(observers)?).collect();
        let take = |group: &'a [Module]| {
            let role = group[0].role;
            let members = found.extract_if((role, 0)..(role, usize::MAX), |_, _| true);
            let members = members.map(|((_, member), observation)| (member, observation));
            Observed { group, members: members.collect() }
        };
        Ok(groups.map(take).collect())
    }
}

/// Prepares the GPU, if there is one, for so many `passes` side by side.
pub(super) fn device_and_batch_len(
    gpu: Option<&Gpu>,
    model: &Transformer,
    tokens: &Tokens,
    passes: u64,
) -> Result<(Option<Arc<GpuRunner>>, usize)> {
    let Some(gpu) = gpu else { return Ok((None, tokens.batch_len())) };
    let device = tested_runner(gpu)?;
    let batch_len = device.reserve(model, tokens, passes)?;
    Ok((Some(Arc::new(device)), batch_len))
}
