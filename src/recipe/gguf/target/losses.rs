//! The table from which a size target chooses: what each format would cost each tensor.

use std::collections::HashMap;

use rayon::prelude::*;

use crate::engine::{Meter, OnProgress, Stage};
use crate::error::Result;
use crate::format::Format;
use crate::format::Format::*;
use crate::method::{Trial, sample_rows};
use crate::model::Role;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::Choice;

/// The rest are no better for their size than one of these, or are made for special models.
const CANDIDATES: [Format; 14] = [
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, Q4_K, Q5_K, Q6_K,
    Q8_0,
];

/// For rows that are no multiple of 256.
const NARROW_CANDIDATES: [Format; 5] = [IQ4_NL, Q4_1, Q5_0, Q5_1, Q8_0];

/// For each tensor, the formats that it may take and the loss of each. Its own comes last.
pub fn measure(choices: &[Choice], on_progress: OnProgress) -> Result<Vec<Vec<(Format, f64)>>> {
    let mut kind_counts = HashMap::<_, f64>::new();
    choices.iter().for_each(|choice| *kind_counts.entry(kind(choice)).or_default() += 1.0);
    let is_tied = choices.iter().all(|choice| Role::of(&choice.tensor.name()) != Role::Output);

    let of_tensor = |choice: &Choice| {
        let tensor = choice.tensor;
        if !choice.reason.is_open() || tensor.weights() == 0 {
            return Ok(vec![(choice.to, 0.0)]);
        }
        let all = if Q4_K.fits(tensor.shape[0]) { &CANDIDATES[..] } else { &NARROW_CANDIDATES };
        let formats = all.iter().copied().filter(|&format| {
            let lacks_entry = FileType::AUTO.needs_importance_for(format) && choice.entry.is_none();
            format.fits(tensor.shape[0]) && !lacks_entry
        });
        let sample = sample_rows(&tensor.name(), &tensor.matrix)?;
        let importance = choice.entry.map(|entry| mean_over_experts(entry, tensor.shape[0]));
        let trial =
            Trial { importance: importance.as_deref(), ..Trial::new(&sample, tensor.shape[0]) };
        let factor = sensitivity(Role::of(&tensor.name()), is_tied) / kind_counts[&kind(choice)];
        let losses = formats.map(|format| (format, factor * trial.error(format)));
        Ok(losses.chain([(tensor.format(), 0.0)]).collect())
    };
    let bytes = |choice: &Choice| choice.tensor.matrix.bytes() as u64;
    let meter = Meter::new(on_progress, choices.iter().map(bytes).sum());
    let reported =
        |choice| meter.advance(Stage::TryingFormats, bytes(choice)).and(of_tensor(choice));
    choices.par_iter().map(reported).collect()
}

/// An entry has a row for each expert, and the sample has rows of them all.
fn mean_over_experts(entry: &[f32], columns: usize) -> Vec<f32> {
    let experts = (entry.len() / columns) as f32;
    let mean = |column| entry[column..].iter().step_by(columns).sum::<f32>() / experts;
    (0..columns).map(mean).collect()
}

/// What the tensors of all layers have in common.
fn kind(choice: &Choice) -> String {
    choice.tensor.name().replace(|it: char| it.is_ascii_digit(), "")
}

/// About how much KL divergence the tensors of one kind add, for each unit of their mean relative
/// squared error. The benchmarks page has the measurements.
fn sensitivity(role: Role, is_tied: bool) -> f64 {
    match role {
        Role::Embedding if is_tied => 50.0,
        Role::Output => 50.0,
        Role::Embedding | Role::AttentionOutput => 1.0,
        Role::Key | Role::Query => 1.4,
        Role::Value => 3.0,
        _ => 2.4,
    }
}
