//! What a plan knows of the input of a linear module, before any of it is measured.

use crate::error::some_of;
use crate::model::{Group, InputId};
use crate::runtime::Text;

#[derive(Clone, Copy, Hash)]
pub struct Input {
    pub id: InputId,
    pub columns: usize,
    /// How many tokens it will have seen. For an expert of a model that is run, that is the mean.
    pub tokens: usize,
    pub has_hessian: bool,
    /// How many ranges each column has: none, one, or one for each timestep of a diffusion.
    pub timesteps: usize,
}

impl Input {
    /// What running the model over the `text` will tell of one input of the `group`.
    pub fn in_text(text: &Text, group: Group, id: InputId) -> Self {
        let mut tokens = text.tokens.fitted().len();
        if let Some(experts) = group.first().stacked.filter(|_| group.is_experts()) {
            tokens = tokens * text.model.hyperparameters.experts_used / experts;
        }
        // MLA's heads are too many to have a Hessian each.
        let has_hessian = id.member.is_none() || group.is_experts();
        Self { id, columns: group.columns(), tokens, has_hessian, timesteps: 1 }
    }
}

/// What a method has to know of an input. The mean squares come with any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Needs {
    MeanSquares,
    Ranges,
    Hessian,
}

/// What the step for a tensor asks of the statistics.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    /// For messages.
    pub tensor: &'a str,
    pub input: Input,
    pub needs: Needs,
}

/// A matrix, as the model's container calls it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightName<'a> {
    pub tensor: &'a str,
    /// Which matrix, if the tensor is a stack of experts or of heads.
    pub member: Option<usize>,
}

/// A Hessian from fewer tokens than it has columns is singular.
pub fn warning_of_few_tokens<'a>(demands: impl Iterator<Item = Demand<'a>>) -> Option<String> {
    let is_short = |demand: &Demand| {
        demand.needs == Needs::Hessian && demand.input.tokens < demand.input.columns
    };
    let short: Vec<_> = demands.filter(is_short).collect();
    let Input { tokens, columns, .. } =
        short.iter().max_by_key(|demand| demand.input.columns)?.input;
    let mut names: Vec<_> = short.iter().map(|demand| demand.tensor.to_owned()).collect();
    // The experts of a stack have one name.
    names.dedup();
    Some(format!(
        "{tokens} tokens are few for {}, which have up to {columns} inputs; GPTQ damps their Hessians more, and a longer text would give a better model",
        some_of(&names)
    ))
}
