//! What a plan knows of the input of a linear module, before any of it is measured.

use crate::error::some_of;
use crate::model::{Group, InputId, Purpose};
use crate::runtime::Text;

#[derive(Clone, Copy, Hash)]
pub struct Input {
    pub id: InputId,
    pub columns: usize,
    /// How many tokens the statistics will come from. For an expert of a model that is yet to be
    /// run, it is the mean over the experts.
    pub tokens: usize,
    pub has_hessian: bool,
    /// How many ranges each column has: none, one, or one for each timestep of a diffusion.
    pub timesteps: usize,
}

impl Input {
    /// Describes the statistics that running the model over `text` will give for one input of the
    /// `group`.
    pub fn in_text(text: &Text, group: Group, id: InputId) -> Self {
        let mut tokens = text.tokens.fitted().len();
        if let Some(experts) = group.first().stacked.filter(|_| group.is_experts()) {
            tokens = tokens * text.model.hyperparameters.experts_used / experts;
        }
        // The heads of MLA's `attn_k_b` and `attn_v_b` get no Hessians, since there are too many of
        // them.
        let mut has_hessian = id.member.is_none() || group.is_experts();
        if group.half.is_none() && text.model.purpose() != Purpose::Generating {
            // A module after the pooling has one input for each passage, which may be too few.
            tokens = text.tokens.fitted_sequences();
            has_hessian = tokens >= group.columns();
        }
        Self { id, columns: group.columns(), tokens, has_hessian, timesteps: 1 }
    }
}

/// The statistics that a method needs for an input. Ranges and Hessians both come with the mean
/// squares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Needs {
    MeanSquares,
    Ranges,
    Hessian,
}

/// The statistics that one tensor's step needs.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    /// The tensor's name, for messages.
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

/// Returns a warning if some Hessians come from fewer tokens than they have columns, which makes
/// them singular.
pub fn warning_of_few_tokens<'a>(demands: impl Iterator<Item = Demand<'a>>) -> Option<String> {
    let is_short = |demand: &Demand| {
        demand.needs == Needs::Hessian && demand.input.tokens < demand.input.columns
    };
    let short: Vec<_> = demands.filter(is_short).collect();
    // An expert gets only its share of the tokens.
    let tokens = short.iter().map(|demand| demand.input.tokens).max()?;
    let columns = short.iter().map(|demand| demand.input.columns).max()?;
    let mut names: Vec<_> = short.iter().map(|demand| demand.tensor.to_owned()).collect();
    // All the experts of a stack have the same tensor name, which is listed once.
    names.dedup();
    Some(format!(
        "{tokens} tokens are few for {}, which have up to {columns} inputs; GPTQ damps their Hessians more, and a longer text would give a better model",
        some_of(&names)
    ))
}
