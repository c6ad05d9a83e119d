//! What is known of the inputs of a linear layer.

use std::collections::HashMap;
use std::sync::Arc;

use super::gptq;
use crate::backend::gptq::GptqFactors;
use crate::error::{Error, Result};
use crate::model::Module;
use crate::runtime::Observer;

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
    pub mean_squares: Arc<[f32]>,
    /// The least value of each column, step after step.
    pub least: Vec<f32>,
    pub greatest: Vec<f32>,
    /// Only where it was asked for.
    pub gptq: Option<Arc<GptqFactors>>,
}

impl Inputs {
    /// Factors the Hessian, if there is one. None if the values were too large to sum.
    fn new(Observer { tokens, squares, least, greatest, hessian }: Observer) -> Option<Self> {
        let mean_squares: Arc<[f32]> =
            squares.iter().map(|sum| (sum / tokens as f64) as f32).collect();
        let gptq =
            if hessian.is_empty() { None } else { Some(gptq::factor(hessian, tokens)?.into()) };
        let is_finite = mean_squares.iter().all(|it| it.is_finite());
        is_finite.then_some(Self { mean_squares, least, greatest, gptq })
    }
}

/// From the observer of each group of modules that share their input.
pub fn statistics_of(observed: Vec<(&[Module], Observer)>) -> Result<Statistics> {
    let mut statistics = Statistics::new();
    for (group, observer) in observed {
        let Module { name, weights, .. } = &group[0];
        let overflow = || {
            let problem = format!("the inputs of tensor '{name}' overflow as the model runs");
            Error::input(weights.source().path(), problem).in_tensor(name)
        };
        let inputs = Arc::new(Inputs::new(observer).ok_or_else(overflow)?);
        statistics.extend(group.iter().map(|module| (module.name.clone(), inputs.clone())));
    }
    Ok(statistics)
}
