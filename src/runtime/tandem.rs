//! Runs a model beside its student: the same model, as far as it has been quantized.

use std::sync::OnceLock;

use super::block::{Block, Watch};
use super::observer::{Observation, Observed, Observer};
use super::pass::{Pass, device_and_batch_len};
use super::rows::{Gram, Rows};
use super::tokens::Tokens;
use crate::backend::gpu::Gpu;
use crate::error::{Error, Result};
use crate::model::{Half, Module, Transformer};
use crate::tensor::Matrix;

pub struct Tandem<'a> {
    source: Pass<'a>,
    student: Pass<'a>,
    /// The batches after these are held out.
    fitted_batches: usize,
    /// Whether the batches have the present layer's choice of experts.
    is_routed: bool,
}

/// What a group of modules takes in from the student, x̂, and how far that has drifted from the source.
///
/// The drift of a token is x − x̂. For a module that writes to the hidden state r, it is all that its
/// output lacks instead: W (x − x̂) + r − r̂. There each token is weighted by 1 / ‖r + W x‖.
pub struct Drift {
    pub inputs: Observation,
    pub is_of_outputs: bool,
    /// Σ drift · x̂ᵀ
    pub cross: Vec<f32>,
    /// The x̂ and the drift of each token that is held out.
    pub held_out: [Vec<f32>; 2],
}

impl<'a> Tandem<'a> {
    pub fn new(model: &'a Transformer, tokens: &'a Tokens, gpu: Option<&Gpu>) -> Result<Self> {
        let (device, batch_len) = device_and_batch_len(gpu, model, tokens, 2)?;
        let [source, student] =
            [(); 2].map(|()| Pass::on(device.clone(), model, tokens, batch_len, None));
        let (source, fitted) = (source?, tokens.parts()[0].as_ptr_range());
        let fitted_batches = source.batches.partition_point(|it| fitted.contains(&it.ids.as_ptr()));
        Ok(Self { source, student: student?, fitted_batches, is_routed: false })
    }

    /// For a group in this `half` of the next layer, or with no half for the head. Of a stack of
    /// experts it is for one `member`, after [`Self::tokens_of_expert`].
    pub fn drift(
        &mut self,
        half: Option<Half>,
        group: &[Module],
        member: usize,
        on_batch: &dyn Fn() -> Result<()>,
    ) -> Result<Drift> {
        self.source.start_layer();
        self.student.start_layer();
        let module = &group[0];
        let device = self.source.device();
        let is_of_outputs =
            half.is_some() && self.source.block(Watch::Nothing).writes_hidden(module.role);
        let Matrix { rows, columns, .. } = module.weights;
        let mut observer = Observer::new(columns, true, device);
        let height = if is_of_outputs { rows } else { columns };
        let mut cross = Gram::new(Some(height), columns, device.map(|device| &device.stream));
        let mut held_out = [Vec::new(), Vec::new()];

        for index in 0..self.source.batches.len() {
            on_batch()?;
            let passes = [&self.source, &self.student];
            let [x, own] = passes.map(|it| it.input_of(index, half, module, member));
            let Some((x, own)) = x?.zip(own?) else { continue };
            let [drift, own] = match is_of_outputs {
                true => self.drift_of_outputs(index, module, x, own)?,
                false => [x.minus(&own), own],
            };
            if index < self.fitted_batches {
                observer.add(&own);
                cross.add(&drift, &own);
            } else {
                held_out[0].extend(own.into_values()?);
                held_out[1].extend(drift.into_values()?);
            }
        }
        Ok(Drift {
            inputs: observer.finish()?,
            is_of_outputs,
            cross: cross.into_values()?,
            held_out,
        })
    }

    /// The drift and x̂ of a batch. The norms that follow divide a token's error by the size of its
    /// state, and so does this. Otherwise the few tokens with massive activations would decide all.
    fn drift_of_outputs(
        &self,
        index: usize,
        module: &Module,
        x: Rows,
        own: Rows,
    ) -> Result<[Rows; 2]> {
        let operations = &self.source.operations;
        let state_after = |pass: &Pass, x| {
            let before = pass.batches[index].hidden.clone();
            Result::Ok(
                operations
                    .linear(module, x)?
                    .plus(&before.scaled(operations.model.residual_scale().recip())),
            )
        };
        let (expected, found) = (state_after(&self.source, &x)?, state_after(&self.student, &own)?);
        let inverse_size =
            |row: &[f32]| (1e-12 + row.iter().map(|it| it * it).sum::<f32>()).sqrt().recip();
        let weights =
            expected.clone().into_values()?.chunks(expected.width).map(inverse_size).collect();
        let weights = operations.place(Rows::new(weights, 1));
        Ok([expected.minus(&found), own].map(|it| it.times(&weights)))
    }

    /// How many tokens there are to fit an expert of the next layer to.
    pub fn tokens_of_expert(&mut self, expert: usize) -> Result<usize> {
        if !std::mem::replace(&mut self.is_routed, true) {
            self.route()?;
        }
        let routed = self.student.batches[..self.fitted_batches].iter().flat_map(|it| &it.routed);
        Ok(routed.map(|it| it.shares[expert].tokens.len()).sum())
    }

    /// From now on the student has these weights for a module of the next layer, or for a member of one.
    pub fn replace(&mut self, module: &Module, weights: Matrix) {
        self.student.operations.replaced.insert((module.role, module.name.clone()), weights);
    }

    /// Takes both through a half of the next layer, and returns what the source's modules took in.
    pub fn advance(
        &mut self,
        half: Half,
        on_batch: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<Vec<Observed<'a>>> {
        self.student.run(&[half], Watch::Nothing, false, &|_| on_batch())?;
        self.student.operations.replaced.clear();
        self.is_routed = false;
        self.source.observe(&[half], &|_| false, &|_| on_batch())
    }

    /// Both get the student's choice of experts, so that each expert has the same tokens in both.
    fn route(&mut self) -> Result<()> {
        for index in 0..self.source.batches.len() {
            for pass in [&mut self.source, &mut self.student] {
                let mut batch = pass.batches[index].clone();
                stopped(pass.block(Watch::UntilRouted).run(Half::FeedForward, &mut batch))?;
                pass.batches[index].routed = batch.routed;
            }
            let both = self.source.batches[index]
                .routed
                .as_mut()
                .zip(self.student.batches[index].routed.as_ref());
            both.into_iter()
                .for_each(|(source, student)| source.shares.clone_from(&student.shares));
        }
        Ok(())
    }
}

impl<'a> Pass<'a> {
    fn block<'b>(&'b self, watch: Watch<'b>) -> Block<'b, 'a> {
        Block { operations: &self.operations, index: self.done, watch, keeps_routed: false }
    }

    /// Runs a copy of a batch as far as the module. None if no token reaches that.
    fn input_of(
        &self,
        index: usize,
        half: Option<Half>,
        module: &Module,
        member: usize,
    ) -> Result<Option<Rows>> {
        let (input, batch) = (OnceLock::new(), &self.batches[index]);
        let block = self.block(Watch::Until(module.role, &input));
        stopped(match (half, &batch.routed) {
            (None, _) => return self.head_input(batch.hidden.clone()).map(Some),
            (_, Some(routed)) if module.is_experts() => {
                block.units_of_expert(routed, member).map(drop)
            }
            (Some(half), _) => block.run(half, &mut batch.clone()),
        })?;
        Ok(input.into_inner())
    }
}

/// A block cannot be interrupted by anything but its watch.
fn stopped(result: Result<()>) -> Result<()> {
    if let Err(Error::Interrupted) = result { Ok(()) } else { result }
}
