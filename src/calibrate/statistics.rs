//! The statistics of the inputs of a layer's linear modules.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::backend::gptq::GptqFactors;
use crate::error::{Error, Result};
use crate::method::gptq::{self, Hessian};
use crate::model::{Group, InputId, Module};
use crate::runtime::{Multiplier, Observation, Observations};

/// An expert with fewer tokens than this has its statistics filled in from the layer's average.
pub const FEW_TOKENS: usize = 16;

pub type LayerStatistics = HashMap<InputId, Statistics>;

#[derive(Default)]
pub struct Statistics {
    /// How many tokens were measured, if the statistics come from running a text.
    pub tokens: usize,
    /// The mean square of each input column, which is what an imatrix holds.
    pub mean_squares: Arc<[f32]>,
    /// The minimum of each input column. Statistics of a diffusion model may have one such row for
    /// each timestep.
    pub least: Vec<f32>,
    pub greatest: Vec<f32>,
    /// The factored Hessian, if GPTQ needs one for this input.
    pub gptq: Option<Arc<GptqFactors>>,
}

impl Statistics {
    /// Takes the means and factors any Hessian. Returns None if the sums have overflowed.
    fn new(observation: Observation, multiplier: &Multiplier) -> Result<Option<Self>> {
        let Observation { tokens, squares, least, greatest, hessian } = observation;
        let mean_squares: Arc<[f32]> =
            squares.iter().map(|sum| (sum / tokens as f64) as f32).collect();
        let mut statistics = Self { tokens, mean_squares, least, greatest, gptq: None };
        if !hessian.is_empty() {
            let factors = gptq::factor(&mut Hessian { sums: hessian, tokens }, multiplier)?;
            let Some(factors) = factors else { return Ok(None) };
            statistics.gptq = Some(factors.into());
        }
        let is_finite = statistics.mean_squares.iter().all(|mean| mean.is_finite());
        Ok(is_finite.then_some(statistics))
    }
}

/// Lists the experts in the `observations` that got fewer than [`FEW_TOKENS`] tokens.
pub fn starved_experts(groups: &[Group], observations: &Observations) -> BTreeSet<usize> {
    let inputs = groups.iter().filter(|group| group.is_experts()).flat_map(|group| group.inputs());
    let is_starved =
        |input: &InputId| observations.get(input).is_some_and(|it| it.tokens < FEW_TOKENS);
    inputs.filter(is_starved).filter_map(|input| input.member).collect()
}

/// Turns the sums observed for the `groups` into means, and factors the Hessians.
pub fn statistics_of(
    groups: &[Group],
    mut observations: Observations,
    multiplier: &Multiplier,
) -> Result<LayerStatistics> {
    let mut statistics = LayerStatistics::new();
    for group in groups {
        let (inputs, mut members): (Vec<_>, Vec<_>) =
            group.inputs().filter_map(|input| observations.remove_entry(&input)).unzip();
        if group.is_experts() {
            fill_in_starved(&mut members);
        }
        for (input, observation) in inputs.into_iter().zip(members) {
            let found =
                Statistics::new(observation, multiplier)?.ok_or_else(|| overflow(group.first()))?;
            statistics.insert(input, found);
        }
    }
    Ok(statistics)
}

/// Brings each expert up to [`FEW_TOKENS`] tokens, by adding made-up tokens whose mean squares are
/// the average over all the `experts`.
fn fill_in_starved(experts: &mut [Observation]) {
    let tokens: usize = experts.iter().map(|expert| expert.tokens).sum();
    let columns = experts.first().map_or(0, |expert| expert.squares.len());
    let mean_square = |column: usize| {
        let sum: f64 = experts.iter().map(|expert| expert.squares[column]).sum();
        // If no expert got a token, every column gets the same importance.
        if tokens == 0 { 1.0 } else { sum / tokens as f64 }
    };
    let mean_squares: Vec<_> = (0..columns).map(mean_square).collect();

    for expert in experts.iter_mut().filter(|expert| expert.tokens < FEW_TOKENS) {
        let lacking = (FEW_TOKENS - expert.tokens) as f64;
        for (column, mean) in mean_squares.iter().enumerate() {
            expert.squares[column] += lacking * mean;
            expert.least[column] = expert.least[column].min(-mean.sqrt() as f32);
            expert.greatest[column] = expert.greatest[column].max(mean.sqrt() as f32);
            if let Some(diagonal) = expert.hessian.get_mut(column * (columns + 1)) {
                *diagonal += (lacking * mean) as f32;
            }
        }
        expert.tokens = FEW_TOKENS;
    }
}

pub fn overflow(module: &Module) -> Error {
    let name = &module.name;
    let problem = format!("the inputs of tensor '{name}' overflow as the model runs");
    Error::input(module.weights.source().path(), problem).in_tensor(name)
}
