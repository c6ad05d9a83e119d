//! What is known of the inputs of a linear layer.

use std::collections::HashMap;
use std::sync::Arc;

use super::gptq;
use crate::backend::gptq::GptqFactors;
use crate::error::{Error, Result};
use crate::model::{Module, member_name};
use crate::runtime::{Observation, Observed};

/// By the name of the weight. Layers that share their input share its statistics.
pub type Statistics = HashMap<String, Arc<Inputs>>;

/// What will be known of some inputs, before any of it is measured.
#[derive(Clone, Copy)]
pub struct Known {
    pub tokens: usize,
    pub has_hessian: bool,
    /// How many ranges each column has: none, one, or one for each step of a diffusion.
    pub steps: usize,
}

#[derive(Default)]
pub struct Inputs {
    /// How many were measured, if a text was run.
    pub tokens: usize,
    pub mean_squares: Arc<[f32]>,
    /// The least value of each column, step after step.
    pub least: Vec<f32>,
    pub greatest: Vec<f32>,
    /// Only where it was asked for.
    pub gptq: Option<Arc<GptqFactors>>,
}

impl Inputs {
    /// Factors the Hessian, if there is one. None if the values were too large to sum.
    fn new(Observation { tokens, squares, least, greatest, hessian }: Observation) -> Option<Self> {
        let mean_squares: Arc<[f32]> =
            squares.iter().map(|sum| (sum / tokens as f64) as f32).collect();
        let gptq =
            if hessian.is_empty() { None } else { Some(gptq::factor(hessian, tokens)?.into()) };
        let is_finite = mean_squares.iter().all(|it| it.is_finite());
        is_finite.then_some(Self { tokens, mean_squares, least, greatest, gptq })
    }
}

/// An expert that has seen fewer tokens than this leans on the other experts of its layer.
pub const FEW_TOKENS: usize = 16;

/// Makes up the tokens that an expert lacks with the mean squares over all the `members`, and returns
/// how many experts that took.
pub fn pool_experts(members: &mut [(usize, Observation)]) -> usize {
    let tokens: usize = members.iter().map(|it| it.1.tokens).sum();
    let columns = members.first().map_or(0, |it| it.1.squares.len());
    let mean =
        |column: usize| members.iter().map(|it| it.1.squares[column]).sum::<f64>() / tokens as f64;
    // With no tokens at all, every column counts the same.
    let pooled: Vec<_> = (0..columns).map(|it| if tokens == 0 { 1.0 } else { mean(it) }).collect();
    let lean = |(_, expert): &mut (_, Observation)| {
        let lacking = (FEW_TOKENS - expert.tokens) as f64;
        for (column, mean) in pooled.iter().enumerate() {
            expert.squares[column] += lacking * mean;
            expert.least[column] = expert.least[column].min(-mean.sqrt() as f32);
            expert.greatest[column] = expert.greatest[column].max(mean.sqrt() as f32);
            expert
                .hessian
                .get_mut(column * (columns + 1))
                .into_iter()
                .for_each(|it| *it += (lacking * mean) as f32);
        }
        expert.tokens = FEW_TOKENS;
    };
    members.iter_mut().filter(|it| it.1.tokens < FEW_TOKENS).map(lean).count()
}

/// Each weight gets them under its own name and under its name in GGUF.
pub fn statistics_of(observed: Vec<Observed>) -> Result<Statistics> {
    let mut statistics = Statistics::new();
    for Observed { group, members } in observed {
        let stacked = group[0].stacked;
        for (member, observer) in members {
            let inputs = Arc::new(Inputs::new(observer).ok_or_else(|| overflow(&group[0]))?);
            for name in group.iter().flat_map(|module| [module.name.clone(), module.gguf_name()]) {
                statistics.insert(
                    stacked.map_or(name.clone(), |_| member_name(&name, member)),
                    inputs.clone(),
                );
            }
        }
    }
    Ok(statistics)
}

pub fn overflow(Module { name, weights, .. }: &Module) -> Error {
    let problem = format!("the inputs of tensor '{name}' overflow as the model runs");
    Error::input(weights.source().path(), problem).in_tensor(name)
}
