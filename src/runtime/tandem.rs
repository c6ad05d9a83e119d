//! Runs a model beside its student: the same model, as far as it has been quantized.

use super::block::Watch;
use super::observer::{Observation, Observer};
use super::pass::{Observations, Pass, Venue};
use super::rows::{Gram, Rows};
use super::tokens::Tokens;
use crate::backend::gpu::Gpu;
use crate::error::Result;
use crate::model::{Group, Half, InputId, Module, Transformer};
use crate::tensor::Matrix;

/// Called after each batch. An error stops the run.
type AfterBatch<'a> = &'a (dyn Fn() -> Result<()> + Sync);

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
/// The drift of a token is x − x̂. For a module that adds its output to the residual stream r, it is
/// the error of that sum instead: W (x − x̂) + r − r̂. There each token is weighted by 1 / ‖r + W x‖.
pub struct Drift {
    pub inputs: Observation,
    /// Whether the drift is that of the residual stream.
    pub is_of_outputs: bool,
    /// Σ drift · x̂ᵀ
    pub cross: Vec<f32>,
    pub held_out: HeldOut,
}

/// A row for each token that is not in the sums.
#[derive(Default)]
pub struct HeldOut {
    pub inputs: Vec<f32>,
    pub drifts: Vec<f32>,
}

struct BatchDrift {
    drift: Rows,
    student_input: Rows,
}

impl<'a> Tandem<'a> {
    pub fn new(model: &'a Transformer, tokens: &'a Tokens, gpu: Option<&Gpu>) -> Result<Self> {
        let venue = Venue::new(gpu, model, tokens, 2)?;
        Ok(Self {
            fitted_batches: tokens.fitted().len().div_ceil(venue.batch_len),
            source: Pass::on(venue.clone(), model, tokens, None)?,
            student: Pass::on(venue, model, tokens, None)?,
            is_routed: false,
        })
    }

    /// For an `input` of a group in the half that runs next. An expert's needs
    /// [`Self::tokens_of_expert`] first.
    pub fn drift(&mut self, group: Group, input: InputId, on_batch: AfterBatch) -> Result<Drift> {
        self.source.start_layer();
        self.student.start_layer();
        let module = group.first();
        let device = self.source.device();
        let is_of_outputs =
            group.half.is_some() && self.source.block(Watch::Nothing).writes_hidden(module.role);
        let Matrix { rows, columns, .. } = module.weights;
        let drift_len = if is_of_outputs { rows } else { columns };

        let mut observer = Observer::new(columns, true, device);
        let mut cross = Gram::new(Some(drift_len), columns, device.map(|device| &device.stream));
        let mut held_out = HeldOut::default();
        for batch in 0..self.source.batches.len() {
            on_batch()?;
            let Some(source_input) = self.source.input_of(batch, group, input)? else { continue };
            let Some(student_input) = self.student.input_of(batch, group, input)? else { continue };
            let BatchDrift { drift, student_input } = if is_of_outputs {
                self.drift_of_outputs(batch, module, source_input, student_input)?
            } else {
                BatchDrift { drift: source_input.minus(&student_input), student_input }
            };
            if batch < self.fitted_batches {
                observer.add(&student_input);
                cross.add(&drift, &student_input);
            } else {
                held_out.inputs.extend(student_input.into_values()?);
                held_out.drifts.extend(drift.into_values()?);
            }
        }
        Ok(Drift {
            inputs: observer.finish()?,
            is_of_outputs,
            cross: cross.into_values()?,
            held_out,
        })
    }

    /// The norm that follows divides a token's error by the size of its hidden state, and so does
    /// this. Otherwise the few tokens with massive activations would decide the fit.
    fn drift_of_outputs(
        &self,
        batch: usize,
        module: &Module,
        source_input: Rows,
        student_input: Rows,
    ) -> Result<BatchDrift> {
        let operations = &self.source.operations;
        let hidden_after = |pass: &Pass, input| -> Result<Rows> {
            let residual = pass.batches[batch].hidden.clone();
            let residual = residual.scaled(operations.model.residual_scale().recip());
            Ok(operations.linear(module, input)?.plus(&residual))
        };
        let expected = hidden_after(&self.source, &source_input)?;
        let found = hidden_after(&self.student, &student_input)?;

        let inverse_norm =
            |row: &[f32]| (1e-12 + row.iter().map(|x| x * x).sum::<f32>()).sqrt().recip();
        let values = expected.clone().into_values()?;
        let weights = values.chunks(expected.width).map(inverse_norm).collect();
        let weights = operations.place(Rows::new(weights, 1));
        Ok(BatchDrift {
            drift: expected.minus(&found).times(&weights),
            student_input: student_input.times(&weights),
        })
    }

    /// How many tokens there are to fit an expert of the next layer to.
    pub fn tokens_of_expert(&mut self, expert: usize) -> Result<usize> {
        if !self.is_routed {
            self.route()?;
        }
        let fitted = &self.student.batches[..self.fitted_batches];
        let routed = fitted.iter().flat_map(|batch| &batch.routed);
        Ok(routed.map(|routed| routed.shares[expert].tokens.len()).sum())
    }

    /// From now on the student has these weights for a module of the next layer, or for one expert.
    pub fn replace(&mut self, module: &Module, weights: Matrix) {
        self.student.operations.replaced.insert((module.role, module.name.clone()), weights);
    }

    /// Takes both through a half of the next layer, or with None to the head. Returns what the
    /// source's modules took in, without Hessians.
    pub fn advance(&mut self, half: Option<Half>, on_batch: AfterBatch) -> Result<Observations> {
        let Some(half) = half else { return self.source.observe_head(&|_| false, &|_| on_batch()) };
        self.student.run(&[half], Watch::Nothing, false, &|_| on_batch())?;
        self.student.operations.replaced.clear();
        self.is_routed = false;
        self.source.observe(&[half], &|_| false, &|_| on_batch())
    }

    /// Both get the student's choice of experts, so that each expert has the same tokens in both.
    fn route(&mut self) -> Result<()> {
        self.source.route()?;
        self.student.route()?;
        for (source, student) in self.source.batches.iter_mut().zip(&self.student.batches) {
            if let (Some(source), Some(student)) = (&mut source.routed, &student.routed) {
                source.shares.clone_from(&student.shares);
            }
        }
        self.is_routed = true;
        Ok(())
    }
}
