//! Runs the source model beside its student, a copy that uses the weights quantized so far.

use rayon::prelude::*;

use super::block::{Batch, Watch};
use super::memory::kept_input_bytes;
use super::observer::{Observation, Observer};
use super::pass::{Observations, Pass, Venue, collect};
use super::rows::{Gram, Multiplier, Rows, Sequences};
use super::tokens::Tokens;
use crate::backend::buffer::Buffer;
use crate::backend::gpu::Gpu;
use crate::error::Result;
use crate::model::{Group, Half, InputId, Module, Transformer};
use crate::tensor::Matrix;

/// Called after each batch. An error stops the run.
type AfterBatch<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub struct Tandem<'a> {
    source: Pass<'a>,
    student: Pass<'a>,
    /// How many batches the weights are fitted to. The remaining batches are held out.
    fitted_batches: usize,
    /// Whether the MoE router of the current layer has already chosen each batch's experts.
    is_routed: bool,
    /// The statistics of the source's inputs, if the source has already run the current half
    /// (attention or FFN) of the layer.
    source_ahead: Option<Observations>,
    /// How many values of an output projection's input the student may cache, over all batches.
    most_kept: usize,
}

/// The statistics of a group's input in the student, x̂, and of its drift from the source's input
/// x.
///
/// The drift of a token is x − x̂. For a module that adds its output to the residual stream r, the
/// drift is the error of that sum instead, W (x − x̂) + r − r̂, and each token is weighted by 1 /
/// ‖r + W x‖.
pub struct Drift {
    pub inputs: Observation,
    /// Whether the drift is that of the residual stream.
    pub is_of_outputs: bool,
    /// Σ drift · x̂ᵀ
    pub cross: Buffer,
    pub held_out: HeldOut,
}

/// The student's input and the drift of each held-out token, one row for each token.
#[derive(Default)]
pub struct HeldOut {
    pub inputs: Vec<f32>,
    pub drifts: Vec<f32>,
}

/// The running sums that become a [`Drift`].
struct DriftSums {
    observer: Observer,
    cross: Gram,
    held_out: HeldOut,
    is_of_outputs: bool,
}

impl<'a> Tandem<'a> {
    pub fn new(model: &'a Transformer, tokens: &'a Tokens, gpu: Option<&Gpu>) -> Result<Self> {
        let venue = Venue::new(gpu, model, tokens, 2)?;
        let held_out_batches = tokens.only_held_out().parts(venue.batch_len).len();
        Ok(Self {
            fitted_batches: tokens.parts(venue.batch_len).len() - held_out_batches,
            source: Pass::on(venue.clone(), model, tokens, None)?,
            student: Pass::on(venue, model, tokens, None)?,
            is_routed: false,
            source_ahead: None,
            most_kept: kept_input_bytes(model, tokens) as usize / size_of::<f32>(),
        })
    }

    pub fn multiplier(&self) -> &Multiplier {
        self.source.multiplier()
    }

    /// Measures the drift of one `input` of a group, in the half of the layer that runs next. Call
    /// it for the groups in the order in which they run. For an expert, call
    /// [`Self::tokens_of_expert`] first.
    pub fn drift(&mut self, group: Group, input: InputId, on_batch: AfterBatch) -> Result<Drift> {
        self.source.start_layer();
        self.student.start_layer();
        let block = self.source.block(Watch::Nothing);
        if let Some(half) = group.half
            && block.projection(half) == Some(group.role())
        {
            return self.drift_of_projection(half, group.first(), on_batch);
        }
        let mut sums = DriftSums::new(group.first(), false, &self.source);
        // Position weights do not apply to an expert, which gets only some of the tokens, or to the
        // LM head, whose output no later token attends to.
        let is_weighted = input.member.is_none() && group.half.is_some();
        for batch in 0..self.source.batches.len() {
            on_batch()?;
            let Some(source_input) = self.source.input_of(batch, group, input)? else { continue };
            let Some(student_input) = self.student.input_of(batch, group, input)? else { continue };
            let drift = source_input.minus(&student_input);
            let by_position = is_weighted.then(|| self.position_weights(batch));
            sums.add(drift, student_input, by_position, batch < self.fitted_batches)?;
        }
        sums.finish()
    }

    /// Measures the drift at the output projection of attention or of the FFN. Nearly all the work
    /// of a half comes before that projection, so it is not repeated: the source runs on to the end
    /// of the half, and the student pauses until the projection is quantized.
    fn drift_of_projection(
        &mut self,
        half: Half,
        module: &Module,
        on_batch: AfterBatch,
    ) -> Result<Drift> {
        let role = module.role;
        let is_of_outputs = self.source.block(Watch::Nothing).writes_hidden(role);
        let mut sums = DriftSums::new(module, is_of_outputs, &self.source);
        let groups = self.source.groups_in(half);
        let observers = self.source.observers(&groups, |_| true, |_| false);
        let mut kept = 0;
        for index in 0..self.source.batches.len() {
            on_batch()?;
            let by_position = Some(self.position_weights(index));
            let (source, expected) =
                self.source.block_and_batch(Watch::Observers(&observers), index);
            let sequences = expected.sequences;
            let source_input = source.start(half, expected)?;
            source.add_output(half, expected, source.project(role, &source_input, sequences)?)?;

            let (student, paused) = self.student.block_and_batch(Watch::Nothing, index);
            let mut found = paused.clone();
            let student_input = student.start(half, &mut found)?;
            kept += student_input.tokens() * student_input.width;
            if kept <= self.most_kept {
                *paused = Batch { paused: Some(student_input.clone()), ..found.clone() };
            }

            let is_fitted = index < self.fitted_batches;
            if !is_of_outputs {
                let drift = source_input.minus(&student_input);
                sums.add(drift, student_input, by_position, is_fitted)?;
                source.normalize_sum(half, expected)?;
                continue;
            }
            drop(source_input);
            // The student's projection still has the source's weights.
            student.add_output(
                half,
                &mut found,
                student.project(role, &student_input, sequences)?,
            )?;
            let weights = source.operations.place(inverse_norms(&expected.hidden)?);
            let residual_scale = source.operations.model.residual_scale();
            let drift = expected.hidden.clone().minus(&found.hidden).scaled(residual_scale.recip());
            sums.add(drift.times(&weights), student_input.times(&weights), by_position, is_fitted)?;
            source.normalize_sum(half, expected)?;
        }
        self.source_ahead = Some(collect(&groups, observers)?);
        sums.finish()
    }

    /// Returns a factor on the input and the drift of each token of a batch.
    fn position_weights(&self, batch: usize) -> Rows {
        self.source.operations.place(position_weights(self.source.batches[batch].sequences))
    }

    /// Counts the tokens that the next layer routes to this expert, leaving out held-out tokens.
    pub fn tokens_of_expert(&mut self, expert: usize) -> Result<usize> {
        if !self.is_routed {
            self.route()?;
        }
        let fitted = &self.student.batches[..self.fitted_batches];
        let routed = fitted.iter().flat_map(|batch| &batch.routed);
        Ok(routed.map(|routed| routed.shares[expert].tokens.len()).sum())
    }

    /// Gives the student quantized `weights` for a module of the next layer, or for one expert.
    pub fn replace(&mut self, module: &Module, weights: Matrix) {
        self.student.operations.replaced.insert((module.role, module.name.clone()), weights);
    }

    /// Runs the source and the student through one half of the next layer. With None, it observes
    /// the input of the source's LM head. Returns the statistics of the source's inputs, without
    /// Hessians.
    pub fn advance(&mut self, half: Option<Half>, on_batch: AfterBatch) -> Result<Observations> {
        let Some(half) = half else { return self.source.observe_head(&|_| false, &|_| on_batch()) };
        self.student.run(&[half], Watch::Nothing, false, &|_| on_batch())?;
        self.student.operations.replaced.clear();
        self.is_routed = false;
        if let Some(observations) = self.source_ahead.take() {
            self.source.leave(half);
            return Ok(observations);
        }
        let groups = self.source.groups_in(half);
        let observers = self.source.observers(&groups, |_| true, |_| false);
        self.source.run(&[half], Watch::Observers(&observers), false, &|_| on_batch())?;
        collect(&groups, observers)
    }

    /// Routes both models by the student's choice of experts, so that an expert gets the same
    /// tokens in both.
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

impl DriftSums {
    fn new(module: &Module, is_of_outputs: bool, pass: &Pass) -> Self {
        let Matrix { rows, columns, .. } = module.weights;
        let drift_len = if is_of_outputs { rows } else { columns };
        let device = pass.device();
        Self {
            observer: Observer::new(columns, true, device),
            cross: Gram::new(Some(drift_len), columns, device.map(|device| &device.stream)),
            held_out: HeldOut::default(),
            is_of_outputs,
        }
    }

    fn add(
        &mut self,
        mut drift: Rows,
        mut student_input: Rows,
        position_weights: Option<Rows>,
        is_fitted: bool,
    ) -> Result<()> {
        if is_fitted {
            if let Some(weights) = &position_weights {
                drift = drift.times(weights);
                student_input = student_input.times(weights);
            }
            self.observer.add(&student_input);
            self.cross.add(&drift, &student_input);
        } else {
            self.held_out.inputs.extend_from_slice(&student_input.into_values()?);
            self.held_out.drifts.extend_from_slice(&drift.into_values()?);
        }
        Ok(())
    }

    fn finish(self) -> Result<Drift> {
        let Self { observer, cross, held_out, is_of_outputs, .. } = self;
        Ok(Drift {
            inputs: observer.finish()?,
            is_of_outputs,
            cross: cross.into_values()?,
            held_out,
        })
    }
}

/// Weights the first token as a sixteenth of its sequence. That token is the attention sink, so its
/// error reaches all later tokens. The weight is a square root, since the Hessian squares it.
fn position_weights(sequences: Sequences) -> Rows {
    let mut weights = Vec::new();
    for tokens in sequences.ranges() {
        weights.resize(tokens.end, 1.0);
        weights[tokens.start] = (tokens.len() as f32 / 16.0).max(1.0).sqrt();
    }
    Rows::new(weights, 1)
}

/// Returns 1 / ‖row‖ for each token. The next norm divides a token's error by the size of its
/// hidden state, so the fit does the same. Otherwise a few tokens with massive activations would
/// dominate the fit.
fn inverse_norms(hidden: &Rows) -> Result<Rows> {
    let inverse_norm =
        |row: &[f32]| (1e-12 + row.iter().map(|x| x * x).sum::<f32>()).sqrt().recip();
    let values = hidden.clone().into_values()?;
    Ok(Rows::new(Vec::from_par_iter(values.par_chunks(hidden.width).map(inverse_norm)), 1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::SyntheticModel;

    #[test]
    fn the_first_token_counts_as_a_sixteenth_of_its_sequence() {
        let model = SyntheticModel { width: 64, layers: 1, experts: 0 }.build();
        let group = Group::in_layer(&model, 0)[0];
        let input = group.inputs().next().unwrap();
        let squares_of = |tokens: &Tokens| {
            let mut pass = Pass::new(&model, tokens, None).unwrap();
            pass.observe_next(&|_| false, &|_| Ok(())).unwrap().remove(&input).unwrap().squares
        };
        let tokens = SyntheticModel::tokens(2, 64);
        let of_all = squares_of(&tokens);
        let of_first = squares_of(&tokens.sample(2, 1));

        let mut tandem = Tandem::new(&model, &tokens, None).unwrap();
        let found = tandem.drift(group, input, &|| Ok(())).unwrap().inputs.squares;
        for column in 0..found.len() {
            let expected = of_all[column] + 3.0 * of_first[column];
            assert!((found[column] / expected - 1.0).abs() < 1e-4, "column {column}");
        }
    }
}
