//! Counts the work of a job that runs the model, for its estimate of time and its progress.
//!
//! The unit is one multiply-add as timed by [`product_speed`](crate::runtime::product_speed). The
//! constants below give the cost of other kinds of work in that unit.

use std::collections::{BTreeSet, HashMap};

use super::input::{Input, Needs};
use super::resumed::is_layer_written;
use super::schedule::{LayerSteps, Schedule, demands_of};
use super::sensitivity;
use super::step::Step;
use crate::backend::chunk::Search;
use crate::backend::effort::Effort;
use crate::engine::{Sink, Task};
use crate::format::Format;
use crate::model::{Group, InputId, Mixer, Purpose, Role, Transformer};
use crate::runtime::{Text, Tokens};

/// The cost of a multiply-add with a model's weights.
const PRODUCT: f64 = 1.0;
/// The cost of norms, activations and conversions, per input or output value of a linear module.
const ACTIVATION: f64 = 200.0;
/// The cost of reading and decoding a weight, which is paid once for each batch.
const DECODING: f64 = 300.0;
/// The cost of a multiply-add in attention's Q Kᵀ or its product with V.
const ATTENTION: f64 = 6.0;
/// The cost of one pass over a recurrent layer's state, per value of the state.
const RECURRENCE: f64 = 12.0;
/// The cost of the softmax, per logit.
const LOGIT: f64 = 200.0;
/// The cost of a multiply-add in a Hessian, or in the cross term Σ drift · x̂ᵀ.
const HESSIAN: f64 = 1.0;
/// The cost of a multiply-add in a Cholesky factorization.
const FACTORING: f64 = 2.0;
/// The cost of a multiply-add in a triangular solve.
const SOLVING: f64 = 1.5;
/// The cost of a multiply-add that carries GPTQ's errors on to later columns.
const CARRYING: f64 = 1.0;
/// The cost of reading, converting and writing a weight, apart from any search.
const COPYING: f64 = 100.0;

/// How many weights of each module a size target encodes as a trial, over all candidate formats.
const TRIAL_WEIGHTS: f64 = 12.0 * 65536.0;

/// The encoder that is assumed while a size target has not yet chosen its formats.
const USUAL_ENCODER: Encoder =
    Encoder { to: Format::Q4_K, search: Search::Gptq, is_weighted: true };

#[derive(Default)]
pub struct Cost {
    pub(super) multiply_adds: f64,
    /// How many weights each encoder gets.
    pub(super) weights: HashMap<Encoder, f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Encoder {
    pub to: Format,
    pub search: Search,
    /// Whether the encoder's search is weighted by an imatrix.
    pub is_weighted: bool,
}

impl Cost {
    /// Counts the tasks that need no calibration.
    pub fn of_tasks(tasks: &[Task]) -> Self {
        let mut cost = Self::default();
        for task in tasks {
            let weights = task.matrix.weights() as f64;
            cost.multiply_adds += COPYING * weights;
            if task.search_count() == 0 {
                continue;
            }
            for encoding in &task.encodings {
                let is_weighted = encoding.importance.is_some();
                cost.encode(
                    Encoder { to: encoding.to, search: encoding.search, is_weighted },
                    weights,
                );
            }
        }
        cost
    }

    /// Counts the work of each layer, in running order. A layer that an `earlier` run has written
    /// costs only its forward pass.
    pub fn of_layers(schedule: &Schedule, text: &Text, earlier: Option<&dyn Sink>) -> Vec<Self> {
        let mut costs = Vec::new();
        for layer in schedule.rounds().flat_map(|outputs| schedule.layers(outputs)) {
            let mut cost = Self::default();
            cost.run_layer(&text.model, layer.index, &text.tokens, passes(schedule.effort));
            if !earlier.is_some_and(|sink| is_layer_written(sink, &layer)) {
                cost.quantize(text, &layer, schedule.effort);
            }
            costs.push(cost);
        }
        costs
    }

    /// Counts running this many `models` over the `tokens`, and scoring their predictions.
    pub fn of_predicting(model: &Transformer, tokens: &Tokens, models: usize) -> Self {
        let mut cost = Self::default();
        cost.predict(model, 0, tokens, models as f64);
        cost
    }

    /// Counts encoding the `schedule`'s tensors with no calibration, to make the baselines that the
    /// outputs are compared with.
    pub fn of_rounding(schedule: &Schedule) -> Self {
        let mut cost = Self::default();
        for step in schedule.steps() {
            if let Step::Encode(deferred) = step {
                let to = deferred.task.encodings[0].to;
                let encoder = Encoder { to, search: Search::Reference, is_weighted: false };
                cost.encode(encoder, deferred.task.matrix.weights() as f64);
            }
        }
        cost
    }

    /// Counts the first stage of a size target, which finds the error of each format in each
    /// module.
    pub fn of_finding_errors(text: &Text) -> Self {
        let model = &text.model;
        let outline = sensitivity::outline(text);
        let mut cost = Self::default();
        for layer in 0..=model.layers.len() {
            cost.run_layer(model, layer, &outline.for_hessians, 1.0);
        }
        for group in Group::all(model) {
            cost.encode(USUAL_ENCODER, TRIAL_WEIGHTS * group.modules.len() as f64);
            if group.first().stacked.is_none() {
                cost.fit(group, outline.for_hessians.ids.len() as f64, Effort::Reference);
            }
        }
        cost
    }

    /// Counts the second stage of a size target: the runs with noise.
    pub fn of_probes(text: &Text) -> Self {
        let outline = sensitivity::outline(text);
        let mut cost = Self::default();
        for (layer, runs) in outline.runs_by_first_layer {
            cost.predict(&text.model, layer, &outline.for_probes, runs as f64);
        }
        cost
    }

    /// Counts the calibration run that follows a size target's probes, before its formats are
    /// known.
    pub fn of_unplanned_run(text: &Text, effort: Effort) -> Self {
        let mut cost = Self::default();
        for layer in 0..=text.model.layers.len() {
            cost.run_layer(&text.model, layer, &text.tokens, passes(effort));
        }
        for group in Group::all(&text.model) {
            for input in group.inputs().map(|id| Input::in_text(text, group, id)) {
                if input.has_hessian {
                    cost.fit(group, input.tokens as f64, effort);
                }
            }
            for module in group.modules {
                cost.encode_with_gptq(USUAL_ENCODER.to, module.weights.weights(), group.columns());
            }
        }
        cost
    }

    pub fn add(&mut self, other: &Self) {
        self.multiply_adds += other.multiply_adds;
        for (&encoder, &weights) in &other.weights {
            self.encode(encoder, weights);
        }
    }

    /// Adds the forward pass of one layer. The head, which counts as a layer after the last, adds
    /// nothing, since calibration computes no logits.
    fn run_layer(&mut self, model: &Transformer, layer: usize, tokens: &Tokens, passes: f64) {
        let Some(modules) = model.layers.get(layer) else { return };
        let count = tokens.ids.len() as f64;
        let batches = tokens.ids.len().div_ceil(tokens.batch_len()) as f64;
        let state_len = model.hyperparameters.recurrent_state_len() as f64;
        let mut per_token = match model.hyperparameters.layers[layer].mixer {
            // With a causal mask, a token attends to half its sequence on average. It does so twice:
            // for K and for V.
            Mixer::Full | Mixer::Sliding => {
                let squares: usize = tokens.lengths.iter().map(|len| len * len).sum();
                let sides = if model.is_causal() { 1.0 } else { 2.0 };
                ATTENTION * sides * model.width() as f64 * squares as f64 / count
            }
            // The delta rule reads its state before it corrects it.
            Mixer::DeltaNet => 2.0 * RECURRENCE * state_len,
            Mixer::Mamba2 => RECURRENCE * state_len,
            // A short convolution costs no more than the activations around it.
            Mixer::ShortConv | Mixer::None => 0.0,
        };
        let mut per_batch = 0.0;
        for module in modules.groups().flatten() {
            let members = module.stacked.unwrap_or(1);
            let used =
                if module.is_experts() { model.hyperparameters.experts_used } else { members };
            let rows = (module.weights.rows / members) as f64;
            let columns = module.weights.columns as f64;
            per_token += used as f64 * (PRODUCT * rows * columns + ACTIVATION * (rows + columns));
            per_batch += DECODING * module.weights.weights() as f64;
        }
        self.multiply_adds += passes * (count * per_token + batches * per_batch);
    }

    /// Adds the layers from `first` on, and the logits at the scored positions.
    fn predict(&mut self, model: &Transformer, first: usize, tokens: &Tokens, passes: f64) {
        for layer in first..model.layers.len() {
            self.run_layer(model, layer, tokens, passes);
        }
        if model.purpose() != Purpose::Generating {
            return;
        }
        let head = &model.head().weights;
        let logits = (tokens.sequences() * tokens.scored().len() * head.rows) as f64;
        let per_logit = PRODUCT * head.columns as f64 + LOGIT;
        self.multiply_adds += passes * (logits * per_logit + DECODING * head.weights() as f64);
    }

    fn quantize(&mut self, text: &Text, layer: &LayerSteps, effort: Effort) {
        let hessians = demands_of(&layer.steps).filter(|demand| demand.needs == Needs::Hessian);
        let hessians: BTreeSet<InputId> = hessians.map(|demand| demand.input.id).collect();
        let groups = Group::in_layer(&text.model, layer.index);
        for id in hessians {
            let group = groups[id.group];
            self.fit(group, Input::in_text(text, group, id).tokens as f64, effort);
        }
        for scheduled in &layer.steps {
            match &scheduled.step {
                Step::Encode(deferred) => {
                    let to = deferred.task.encodings[0].to;
                    let weights = deferred.task.matrix.weights();
                    if deferred.needs == Needs::Hessian {
                        self.encode_with_gptq(to, weights, deferred.input.columns);
                    } else {
                        let encoder = Encoder { to, search: effort.search(), is_weighted: true };
                        self.encode(encoder, weights as f64);
                    }
                }
                Step::Edit(edit) => {
                    for tensor in &edit.tensors {
                        let Some(quantization) = &tensor.quantization else { continue };
                        let to = Format::Rtn(quantization.format);
                        let encoder = Encoder { to, search: Search::High, is_weighted: true };
                        self.encode(encoder, tensor.matrix.weights() as f64);
                    }
                }
                Step::Record(_) => {}
            }
        }
    }

    /// Adds the Hessian and the fit for one input of the `group`, which sees this many `tokens`.
    /// The input has K columns, and the group's modules have N rows together.
    fn fit(&mut self, group: Group, tokens: f64, effort: Effort) {
        let k = group.columns() as f64;
        let rows = group.modules.iter().map(|module| module.weights.rows);
        let n = (rows.sum::<usize>() / group.first().stacked.unwrap_or(1)) as f64;
        let hessian = HESSIAN * tokens * k * k / 2.0;
        let factoring = FACTORING * k * k * k / 6.0;
        let one_more_run = PRODUCT * tokens * n * k;

        let writes_residual = group.role().ends_half().is_some();
        self.multiply_adds += if effort != Effort::Best {
            // The experts run again, a few at a time, as far as the input of their down
            // projections.
            let runs_again = group.is_experts() && group.role() != Role::ExpertDown;
            hessian + factoring + if runs_again { one_more_run } else { 0.0 }
        } else if writes_residual {
            let cross = HESSIAN * tokens * n * k;
            hessian + cross + one_more_run + factoring + SOLVING * n * k * k
        } else {
            let cross = HESSIAN * tokens * k * k;
            let correction = SOLVING * k * k * k + PRODUCT * n * k * k;
            hessian + cross + factoring + correction
        };
    }

    fn encode_with_gptq(&mut self, to: Format, weights: usize, columns: usize) {
        self.multiply_adds += weights as f64 * (CARRYING * columns as f64 / 2.0 + COPYING);
        self.encode(Encoder { to, search: Search::Gptq, is_weighted: true }, weights as f64);
    }

    fn encode(&mut self, encoder: Encoder, weights: f64) {
        *self.weights.entry(encoder).or_default() += weights;
    }
}

/// How many forward passes calibration runs. The best effort runs both the source and the student.
fn passes(effort: Effort) -> f64 {
    if effort == Effort::Best { 2.0 } else { 1.0 }
}
