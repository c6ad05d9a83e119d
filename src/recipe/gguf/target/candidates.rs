//! The formats from which a size target chooses, and how much each tensor usually matters.

use std::collections::HashMap;

use crate::format::Format;
use crate::format::Format::*;
use crate::model::Role;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::choice::GgufChoice;
use crate::recipe::target::sensitivity_of_kind;

/// The formats that a size target chooses from. Each other format is no better for its size than
/// one of these, or is made for special models.
const CANDIDATES: [Format; 14] = [
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, Q4_K, Q5_K, Q6_K,
    Q8_0,
];

/// The candidates for a tensor whose row length is not a multiple of 256.
const NARROW_CANDIDATES: [Format; 5] = [IQ4_NL, Q4_1, Q5_0, Q5_1, Q8_0];

/// The formats that a tensor may take, from the smallest to the largest. If its format is already
/// fixed, that is the only one.
pub fn candidates(choice: &GgufChoice) -> Vec<Format> {
    if !is_open(choice) {
        return vec![choice.to];
    }
    let columns = choice.tensor.shape[0];
    let formats = if Q4_K.fits(columns) { &CANDIDATES[..] } else { &NARROW_CANDIDATES };
    let is_possible = |&format: &Format| {
        format.fits(columns)
            && (choice.entry.is_some() || !FileType::AUTO.needs_importance_for(format))
    };
    formats.iter().copied().filter(is_possible).collect()
}

pub fn is_open(choice: &GgufChoice) -> bool {
    choice.reason.is_open() && choice.tensor.weights() > 0
}

/// Estimates, without running the model, how much KL divergence each tensor adds for each unit of
/// its relative squared error. None for a tensor whose format is already fixed.
pub fn usual_sensitivities(choices: &[GgufChoice]) -> Vec<Option<f64>> {
    let role_of = |choice: &GgufChoice| Role::of(&choice.tensor.name());
    let is_tied = choices.iter().all(|choice| role_of(choice) != Role::Output);
    // Removing the digits from a name groups the matching tensors of all layers.
    let kind_of =
        |choice: &GgufChoice| choice.tensor.name().replace(|it: char| it.is_ascii_digit(), "");
    let mut counts = HashMap::<_, f64>::new();
    for choice in choices {
        *counts.entry(kind_of(choice)).or_default() += 1.0;
    }
    let of_tensor = |choice: &GgufChoice| {
        is_open(choice)
            .then(|| sensitivity_of_kind(role_of(choice), is_tied) / counts[&kind_of(choice)])
    };
    choices.iter().map(of_tensor).collect()
}
