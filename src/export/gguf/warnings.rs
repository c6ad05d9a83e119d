//! What a user is told about the chosen formats, where they differ from what one may expect.

use std::collections::{BTreeMap, BTreeSet};

use crate::container::gguf::{Gguf, MAGIC};
use crate::format::Format;
use crate::recipe::Reason;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::{GgufChoice, names_of};
use crate::tensor::Tile;

/// The weights that are looked at to tell whether a model is ternary already.
const SAMPLE_LEN: usize = 32;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Fallback {
    used: String,
    wanted: String,
}

/// No warning, since a model's width is nothing that its user could change.
pub fn note_of_fallbacks(choices: &[GgufChoice]) -> Option<String> {
    let mut widths = BTreeSet::new();
    let mut fallbacks = BTreeMap::<_, usize>::new();
    for choice in choices {
        if let Reason::Fallback { columns, wanted, .. } = choice.reason {
            widths.insert(columns);
            let fallback = Fallback { used: choice.to.to_string(), wanted: wanted.to_string() };
            *fallbacks.entry(fallback).or_default() += 1;
        }
    }
    let describe = |(Fallback { used, wanted }, count)| format!("{count} {used} for {wanted}");
    let fallbacks = Vec::from_iter(fallbacks.into_iter().map(describe)).join(", ");
    let widths = Vec::from_iter(widths.iter().map(usize::to_string)).join(" or ");
    (!widths.is_empty()).then(|| format!("fallback types in rows of {widths} weights: {fallbacks}"))
}

pub fn of_choices(model: &Gguf, choices: &[GgufChoice], file_type: FileType) -> Vec<String> {
    let mut warnings = Vec::from_iter(of_ternary(choices));
    if let Some(names) = names_of(choices, |choice| choice.requantizes()) {
        warnings.push(format!(
            "{names} were quantized before; that loss stays, and any new loss adds to it"
        ));
    }
    let is_gguf_already = model.shards[0].starts_with(MAGIC);
    let changes_nothing = !choices.iter().any(GgufChoice::is_conversion);
    if is_gguf_already && changes_nothing && file_type != FileType::COPY {
        warnings
            .push("every tensor already has the format that it would get, and is copied".into());
    }
    warnings
}

/// These formats round each weight to −d, 0 or d, which only a model that was trained so survives.
fn of_ternary(choices: &[GgufChoice]) -> Option<String> {
    use Format::{Q1_0, Q2_0, TQ1_0, TQ2_0};
    let mut conversions = choices.iter().filter(|choice| choice.is_conversion());
    let choice = conversions.find(|choice| matches!(choice.to, TQ1_0 | TQ2_0 | Q1_0 | Q2_0))?;
    let matrix = &choice.tensor.matrix;
    let first_row = Tile { rows: 0..matrix.rows.min(1), columns: 0..matrix.columns };
    let sample = matrix.read(&first_row).ok()?;
    let magnitudes = sample.iter().take(SAMPLE_LEN).map(|weight| weight.abs().to_bits());
    // A block of Q2_0 has the magnitudes 0, d and 2d.
    (BTreeSet::from_iter(magnitudes).len() > 3).then(|| {
        format!(
            "{} is for models that were trained with ternary or binary weights, and ruins this one; the smallest types that work are IQ1_M and IQ2_XXS",
            choice.to
        )
    })
}
