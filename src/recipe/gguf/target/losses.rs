//! The table from which a size target chooses: what each format would cost each tensor.

use std::collections::HashMap;

use rayon::prelude::*;

use crate::engine::MemoryNeed;
use crate::error::Result;
use crate::error::terms::IMATRIX;
use crate::format::Format;
use crate::format::Format::*;
use crate::method::{Trial, sample_rows, sensitivity};
use crate::model::Role;
use crate::progress::{Meter, OnProgress, Stage};
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::GgufChoice;
use crate::runtime::Text;

/// The rest are no better for their size than one of these, or are made for special models.
const CANDIDATES: [Format; 14] = [
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, Q4_K, Q5_K, Q6_K,
    Q8_0,
];

/// For rows that are no multiple of 256.
const NARROW_CANDIDATES: [Format; 5] = [IQ4_NL, Q4_1, Q5_0, Q5_1, Q8_0];

/// For each tensor, the formats that it may take and the loss of each. Its own comes last.
pub fn measure(
    choices: &[GgufChoice],
    text: Option<&Text>,
    on_progress: OnProgress,
) -> Result<Vec<Vec<(Format, f64)>>> {
    let predicted =
        text.map(|it| predict(choices, it, on_progress)).transpose()?.unwrap_or_default();
    let mut kind_counts = HashMap::<_, f64>::new();
    choices.iter().for_each(|choice| *kind_counts.entry(kind(choice)).or_default() += 1.0);
    let is_tied = choices.iter().all(|choice| Role::of(&choice.tensor.name()) != Role::Output);

    let of_tensor = |choice: &GgufChoice| {
        let tensor = choice.tensor;
        let own = choice.reason.is_open().then_some((tensor.format(), 0.0));
        if let Some(losses) = predicted.get(&*tensor.name()) {
            return Ok(candidates(choice)
                .into_iter()
                .zip(losses.iter().copied())
                .chain(own)
                .collect());
        } else if !choice.reason.is_open() || tensor.weights() == 0 {
            return Ok(vec![(choice.to, 0.0)]);
        }
        let sample = sample_rows(&tensor.name(), &tensor.matrix)?;
        let importance = choice.entry.map(|entry| mean_over_experts(entry, tensor.shape[0]));
        let trial =
            Trial { importance: importance.as_deref(), ..Trial::new(&sample, tensor.shape[0]) };
        let factor =
            usual_sensitivity(Role::of(&tensor.name()), is_tied) / kind_counts[&kind(choice)];
        let losses =
            candidates(choice).into_iter().map(|format| (format, factor * trial.error(format)));
        Ok(losses.chain(own).collect())
    };
    if text.is_some() {
        return choices.par_iter().map(of_tensor).collect();
    }
    let bytes = |choice: &GgufChoice| choice.tensor.matrix.bytes() as u64;
    let meter = Meter::new(on_progress, choices.iter().map(bytes).sum());
    let reported =
        |choice| meter.advance(Stage::TryingFormats, bytes(choice)).and(of_tensor(choice));
    choices.par_iter().map(reported).collect()
}

fn candidates(choice: &GgufChoice) -> Vec<Format> {
    let columns = choice.tensor.shape[0];
    let all = match choice.reason.is_open() {
        false => return vec![choice.to],
        true if Q4_K.fits(columns) => &CANDIDATES[..],
        true => &NARROW_CANDIDATES,
    };
    let lacks_entry =
        |format| FileType::AUTO.needs_importance_for(format) && choice.entry.is_none();
    all.iter().copied().filter(|&it| it.fits(columns) && !lacks_entry(it)).collect()
}

/// The KL divergences that the model's own run predicts, by tensor.
fn predict(
    choices: &[GgufChoice],
    text: &Text,
    on_progress: OnProgress,
) -> Result<HashMap<String, Vec<f64>>> {
    let bytes = choices.iter().map(|it| it.tensor.matrix.bytes() as u64).sum();
    let remedy = format!("with an {IMATRIX} and no text, a size target does not run the model");
    MemoryNeed { bytes: sensitivity::bytes(text), tensor: None, remedy }.check(bytes)?;
    let names: Vec<_> = choices.iter().map(|it| it.tensor.name()).collect();
    let has_gptq =
        |(_, formats): &(_, Vec<Format>)| formats.first().is_some_and(|it| it.has_gptq());
    let open = names.iter().map(|it| &**it).zip(choices.iter().map(candidates)).filter(has_gptq);
    let meter = Meter::new(on_progress, bytes);
    sensitivity::predict(text, &open.collect(), &|share| {
        meter.advance(Stage::Probing, (share * bytes as f64) as u64)
    })
}

/// An entry has a row for each expert, and the sample has rows of them all.
fn mean_over_experts(entry: &[f32], columns: usize) -> Vec<f32> {
    let experts = (entry.len() / columns) as f32;
    let mean = |column| entry[column..].iter().step_by(columns).sum::<f32>() / experts;
    (0..columns).map(mean).collect()
}

/// What the tensors of all layers have in common.
fn kind(choice: &GgufChoice) -> String {
    choice.tensor.name().replace(|it: char| it.is_ascii_digit(), "")
}

/// About how much KL divergence the tensors of one kind add, for each unit of their mean relative
/// squared error, for a model that is not run. The benchmarks page has the measurements.
fn usual_sensitivity(role: Role, is_tied: bool) -> f64 {
    match role {
        Role::Embedding if is_tied => 50.0,
        Role::Output => 50.0,
        Role::Embedding | Role::AttentionOutput => 1.0,
        Role::Key | Role::Query => 1.4,
        Role::Value => 3.0,
        _ => 2.4,
    }
}
