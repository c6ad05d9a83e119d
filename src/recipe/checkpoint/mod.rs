//! Chooses the format of each tensor of a checkpoint, and refuses choices that would not load.

mod choice;
mod decide;
mod fit;
mod fused;
mod least_error;
mod settings;
mod target;

use super::reason::Reason;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::container::{Fault, Problem};
use crate::error::terms::INCLUDE;
use crate::error::{Error, Result, some_of};
use crate::loader::{self, Obstacle, QuantizedModel, Verdict};
use crate::model::anatomy::{Anatomy, Restated};
pub use choice::Choice;
use decide::decide;
pub use settings::Settings;
pub use target::Pool;

/// Returns the model with its tensors split or transposed as the layout needs them for quantizing,
/// or None if it needs no change.
pub fn restate<'a>(
    anatomy: &Anatomy<'a>,
    settings: &Settings,
) -> Result<Option<Restated<'a>>, Fault> {
    if !settings.quantizes_weights() {
        return Ok(None);
    }
    let is_quantized =
        |tensor: &Tensor| decide(anatomy, anatomy.model, tensor, settings).to.is_some();
    settings.layout.restate(anatomy, &is_quantized)
}

/// Chooses the format of every tensor. `anatomy` describes `source`, or the result of [`restate`]
/// on it.
pub fn choose<'a>(
    anatomy: &Anatomy<'a>,
    source: &'a Checkpoint,
    settings: &Settings,
) -> Result<Vec<Choice<'a>>> {
    let mut choices = Vec::with_capacity(anatomy.model.tensors.len());
    for tensor in &anatomy.model.tensors {
        let mut choice = decide(anatomy, source, tensor, settings);
        if choice.to.is_none() && !settings.layout.restates_floats() {
            // Only quantized Conv1D weights are transposed, so a weight that stays float is taken
            // from the source.
            choice.tensor = source.tensor(&tensor.name).unwrap_or(tensor);
        }
        choices.push(choice);
    }
    follow_leaders(anatomy, &mut choices, settings);

    let blame = |problem| Error::input(&source.path, problem);
    if settings.quantizes_weights() && choices.iter().all(|choice| choice.to.is_none()) {
        if let Some(misfits) = misfits(&choices) {
            return Err(blame(format!("there is nothing to quantize: {misfits}")));
        }
        return Err(blame(format!(
            "there is nothing to quantize: none of the remaining weights is known to belong to a \
             linear layer; name some with {INCLUDE}"
        )));
    }
    if let Err(misfit) = fit::check(&choices, settings.layout) {
        // If no program would load the output anyway, that error comes first, since another group
        // size would not help.
        judge(anatomy, &choices, settings).map_err(blame)?;
        return Err(misfit.in_file(&source.path));
    }
    least_error::choose(&mut choices, settings)?;
    fused::check(&choices, settings.layout).map_err(|fault| fault.in_file(&source.path))?;
    Ok(choices)
}

/// Quantizes any further weight that the layout's config cannot tell apart from a quantized one.
/// Both weights get the same format.
fn follow_leaders(anatomy: &Anatomy, choices: &mut [Choice], settings: &Settings) {
    let assignments = quantized_model(anatomy, choices, settings).assignments;
    for index in 0..choices.len() {
        if matches!(choices[index].reason, Reason::OnlyOnRequest(_))
            && let Some(leader) =
                settings.layout.leader_of(anatomy, choices[index].tensor, &assignments)
        {
            choices[index].to = choices[leader].to;
            choices[index].reason = choices[leader].reason.clone();
        }
    }
}

/// The choices as a layout and its loaders see them.
pub fn quantized_model<'a>(
    anatomy: &'a Anatomy,
    choices: &[Choice<'a>],
    settings: &Settings,
) -> QuantizedModel<'a> {
    let assign = |choice: &Choice<'a>| choice.assignment(settings.cast_of(choice.tensor));
    QuantizedModel {
        anatomy,
        type_name: settings.base.name,
        scheme: settings.base.scheme,
        assignments: choices.iter().map(assign).collect(),
    }
}

/// Finds which programs can load the output. It is an error if at least one program rejects the
/// output and none accepts it.
pub fn judge(
    anatomy: &Anatomy,
    choices: &[Choice],
    settings: &Settings,
) -> Result<Verdict, Problem> {
    let model = quantized_model(anatomy, choices, settings);
    let mut verdict = loader::judge(&model, settings.layout.loaders())?;
    let is_unread =
        |choice: &Choice| matches!(choice.reason, Reason::Obstacle(Obstacle::UnreadExperts));
    if model.quantized().next().is_some() && choices.iter().any(is_unread) {
        verdict.warnings.push(format!(
            "its experts stay float, since no program loads them quantized in the {} layout",
            settings.layout.name()
        ));
    }
    verdict.warnings.extend(misfits(choices));
    Ok(verdict)
}

/// Names the tensors that stay float because of their shapes, if there are any.
fn misfits(choices: &[Choice]) -> Option<String> {
    let mut names = Vec::new();
    let mut first = None;
    for Choice { tensor, reason, .. } in choices {
        if let Reason::Misfit(wanted) = reason {
            names.push(tensor.name.clone());
            first.get_or_insert((&tensor.shape, wanted));
        }
    }
    let (shape, wanted) = first?;
    Some(format!(
        "a shape such as {shape:?} does not fit {wanted}, which leaves {} in floating point",
        some_of(&names)
    ))
}
