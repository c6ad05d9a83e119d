//! Runs a model over all the tokens one layer at a time, and observes what its modules take in.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::block::{Batch, Block, Operations};
use super::constants::Constants;
use super::observer::{Observed, Observer, Observers};
use super::product::Multiplier;
use super::rope::Angles;
use super::rows::Rows;
use super::tokens::Tokens;
use crate::backend::gpu::Gpu;
use crate::error::Result;
use crate::model::{Module, Role, Transformer, member_name};

/// Enough tokens to keep many threads busy, and few enough that their activations stay small.
pub const BATCH_TOKENS: usize = 2048;

/// Told which tokens have just passed the layer. An error stops the pass.
type OnBatch<'a> = &'a (dyn Fn(Range<usize>) -> Result<()> + Sync);

/// Asked for the name of a weight, or of a [member](member_name) of a stack.
type WantsHessian<'a> = &'a (dyn Fn(&str) -> bool + Sync);

pub struct Pass<'a> {
    operations: Operations<'a>,
    batches: Vec<Batch<'a>>,
    /// How many layers have run.
    done: usize,
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Transformer, tokens: &'a Tokens, gpu: Option<&'a Gpu>) -> Result<Self> {
        let (sequence_len, hyperparameters) = (tokens.sequence_len, &model.hyperparameters);
        let angles = [&hyperparameters.rope, &hyperparameters.sliding_rope].map(|rope| {
            rope.as_ref().map(|it| Angles::new(it, sequence_len, hyperparameters.latent.is_some()))
        });
        let (multiplier, constants) = (Multiplier::new(gpu)?, Constants::of(model));
        let operations = Operations { model, multiplier, constants, sequence_len, angles };
        let batch = |ids| Ok(Batch { ids, hidden: operations.embed(ids)?, ..Batch::default() });
        let batches = tokens.ids.chunks(tokens.batch_len()).map(batch).collect::<Result<_>>()?;
        Ok(Self { operations, batches, done: 0 })
    }

    /// Runs the next layer, and after the last takes the head's input. The Hessians of experts are
    /// left to [`Self::observe_experts`].
    pub fn observe_next(
        &mut self,
        wants_hessian: WantsHessian,
        on_batch: OnBatch,
    ) -> Result<Vec<Observed<'a>>> {
        let model = self.operations.model;
        let Some(layer) = model.layers.get(self.done) else {
            return self.observe_head(wants_hessian, on_batch);
        };
        let has_hessian = |group: &[Module], _| {
            group[0].stacked.is_none() && group.iter().any(|it| wants_hessian(&it.name))
        };
        let observers = observers(layer.groups(), 0..usize::MAX, has_hessian);
        let mut experts = layer.groups().flatten().filter(|it| it.is_experts());
        let keeps_routed = experts.any(|it| {
            (0..it.stacked.unwrap_or(0)).any(|index| wants_hessian(&member_name(&it.name, index)))
        });
        self.run_next(Some(&observers), keeps_routed, on_batch)?;
        Ok(observed(layer.groups(), observers))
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
        let observers = observers(groups(), experts.clone(), has_hessian);
        let block = Block {
            operations: &self.operations,
            index,
            observers: Some(&observers),
            keeps_routed: false,
        };
        for routed in self.batches.iter().flat_map(|batch| &batch.routed) {
            experts
                .clone()
                .try_for_each(|expert| block.units_of_expert(routed, expert).map(drop))?;
        }
        Ok(observed(groups(), observers))
    }

    fn observe_head(
        &self,
        wants_hessian: WantsHessian,
        on_batch: OnBatch,
    ) -> Result<Vec<Observed<'a>>> {
        let (model, mut first) = (self.operations.model, 0);
        let mut observer = Observer::new(model.width(), wants_hessian(&model.head().name));
        for batch in &self.batches {
            let x =
                self.operations.normalize(&model.outer[Role::FinalNorm], batch.hidden.clone())?;
            observer.add(&self.operations.multiplier, &x.values)?;
            on_batch(first..first + batch.ids.len())?;
            first += batch.ids.len();
        }
        Ok(vec![Observed {
            group: std::slice::from_ref(model.head()),
            members: vec![(0, observer)],
        }])
    }

    fn run_next(
        &mut self,
        observers: Option<&Mutex<Observers>>,
        keeps_routed: bool,
        on_batch: OnBatch,
    ) -> Result<()> {
        let (block, mut first) =
            (Block { operations: &self.operations, index: self.done, observers, keeps_routed }, 0);
        for batch in &mut self.batches {
            block.run(batch)?;
            on_batch(first..first + batch.ids.len())?;
            first += batch.ids.len();
        }
        self.done += 1;
        Ok(())
    }

    /// Runs all the layers, and keeps what the head needs for these `positions` of each sequence.
    pub fn finish(mut self, positions: Range<usize>, on_batch: OnBatch) -> Result<Predictor<'a>> {
        let (model, sequence_len) = (self.operations.model, self.operations.sequence_len);
        while self.done < model.layers.len() {
            self.run_next(None, false, on_batch)?;
        }
        let mut states = Vec::new();
        for batch in self.batches {
            for first in (0..batch.ids.len()).step_by(sequence_len) {
                let x =
                    batch.hidden.gather(&Vec::from_iter(positions.clone().map(|it| first + it)));
                states.push(self.operations.normalize(&model.outer[Role::FinalNorm], x)?);
            }
        }
        Ok(Predictor { operations: self.operations, states })
    }
}

/// A model that has read a text.
pub struct Predictor<'a> {
    operations: Operations<'a>,
    /// The head's input for each sequence.
    states: Vec<Rows>,
}

impl Predictor<'_> {
    /// `rows` counts among the positions that were kept.
    pub fn logits(&self, sequence: usize, rows: Range<usize>) -> Result<Rows> {
        let Operations { model, constants, .. } = &self.operations;
        let logits = self
            .operations
            .linear(model.head(), &self.states[sequence].gather(&Vec::from_iter(rows)))?;
        let logits = logits.times(constants.logit_divisor.recip());
        Ok(match constants.logit_cap {
            Some(cap) => logits.map(|it| cap * (it / cap).tanh()),
            None => logits,
        })
    }
}

/// For those `members` of each group that it has.
fn observers<'a>(
    groups: impl Iterator<Item = &'a [Module]>,
    members: Range<usize>,
    has_hessian: impl Fn(&[Module], usize) -> bool,
) -> Mutex<Observers> {
    let mut observers = Observers::new();
    for group in groups {
        let Module { role, weights, stacked, .. } = &group[0];
        for member in members.start..members.end.min(stacked.unwrap_or(1)) {
            observers.insert(
                (*role, member),
                Observer::new(weights.columns, has_hessian(group, member)),
            );
        }
    }
    observers.into()
}

fn observed<'a>(
    groups: impl Iterator<Item = &'a [Module]>,
    observers: Mutex<Observers>,
) -> Vec<Observed<'a>> {
    let mut observers = observers.into_inner().unwrap_or_else(PoisonError::into_inner);
    let take = |group: &'a [Module]| {
        let members =
            observers.extract_if((group[0].role, 0)..(group[0].role, usize::MAX), |_, _| true);
        Observed { group, members: members.map(|((_, member), it)| (member, it)).collect() }
    };
    groups.map(take).collect()
}
