//! Chooses each tensor's scheme, and refuses choices that would not load.

mod fit;
mod formats;
mod fused;
mod loaders;
mod settings;

use super::catalog::Layout;
use super::reason::Reason;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::error::terms::INCLUDE;
use crate::error::{Error, Result};
use crate::format::Rtn;
use crate::format::scheme::Scheme;
use crate::model::anatomy::{
    Anatomy, Kind, Quirk, UNREAD_EXPERTS, experts_of, fused_origin, leaf_of, module_of,
};
pub use formats::stored_format;
pub use loaders::{Verdict, judge, loaders_of};
use settings::Preset;
pub use settings::Settings;

/// A tensor that is not quantized stays in floating point, and may be [cast](Settings::cast_of).
pub type Choice<'a> = super::Choice<'a, Tensor, Option<Quantized>>;

#[derive(Clone, Copy)]
pub struct Quantized {
    pub type_name: &'static str,
    pub scheme: Scheme,
    pub format: Rtn,
}

/// The model in the form that its quantized weights need, if that is another.
pub fn restate(anatomy: &Anatomy, settings: &Settings) -> Option<Checkpoint> {
    if settings.presets().all(|it| it.scheme.weights().is_none()) {
        return None;
    } else if anatomy.is_conv1d {
        return Some(anatomy.transpose(|_| true));
    }
    let must_split = anatomy.has(Quirk::SeparateExperts) && settings.layout != Layout::Ascend;
    let mut fused =
        anatomy.model.tensors.iter().filter(|it| anatomy.kind_of(it) == Kind::FusedExperts);
    fused
        .any(|it| must_split || decide(anatomy, anatomy.model, it, settings).is_ok())
        .then(|| anatomy.split_experts())
}

/// `anatomy` is that of `source`, or of its [restated](restate) form.
pub fn choose<'a>(
    anatomy: &Anatomy<'a>,
    source: &'a Checkpoint,
    settings: &Settings,
) -> Result<Vec<Choice<'a>>> {
    let choose_for = |tensor: &'a Tensor| match decide(anatomy, source, tensor, settings) {
        Ok((preset, reason)) => {
            Choice { tensor, to: quantized(tensor, preset, settings), reason, entry: None }
        }
        // A weight that is kept is not transposed.
        Err(reason) => {
            let own = anatomy.is_conv1d.then(|| source.tensor(&tensor.name)).flatten();
            Choice { tensor: own.unwrap_or(tensor), to: None, reason, entry: None }
        }
    };
    let mut choices: Vec<_> = anatomy.model.tensors.iter().map(choose_for).collect();
    let Settings { layout, effort, .. } = *settings;
    if anatomy.is_diffusion && layout == Layout::BitsAndBytes {
        take_namesakes(&mut choices);
    }

    let is_wanted = settings.presets().any(|it| it.scheme.weights().is_some());
    if is_wanted && choices.iter().all(|choice| choice.to.is_none()) {
        let problem = match layout == Layout::BitsAndBytes && anatomy.has(Quirk::NoBitsAndBytes) {
            true => {
                "transformers does not run this type of model with bitsandbytes; choose FP8_DYNAMIC"
                    .into()
            }
            false => format!(
                "there is nothing to quantize: no weight that is left is known to be a linear layer's; {INCLUDE} names some"
            ),
        };
        return Err(Error::input(&source.path, problem));
    }
    fit::check_groups(anatomy, &choices, layout).map_err(|fault| fault.in_file(&source.path))?;
    if layout == Layout::CompressedTensors {
        fused::pick_by_error(&mut choices, effort)?;
        fused::check(&choices).map_err(|fault| fault.in_file(&source.path))?;
    }
    Ok(choices)
}

fn quantized(tensor: &Tensor, preset: Preset, settings: &Settings) -> Option<Quantized> {
    let format = stored_format(preset.scheme, settings.layout, tensor.dtype.precision()?)?;
    Some(Quantized { type_name: preset.name, scheme: preset.scheme, format })
}

/// The type and what chose it, or why the tensor is kept.
fn decide(
    anatomy: &Anatomy,
    source: &Checkpoint,
    tensor: &Tensor,
    settings: &Settings,
) -> Result<(Preset, Reason), Reason> {
    let kind = anatomy.kind_of(tensor);
    match kind {
        Kind::Embedding => return Err(Reason::Kept("an embedding")),
        Kind::Kept(what) if what != UNREAD_EXPERTS => return Err(Reason::Kept(what)),
        _ => {}
    }
    let (module, experts) = (module_of(tensor).unwrap_or_default(), experts_of(tensor));
    let fused =
        experts.as_ref().and_then(|it| fused_origin(source, it, module)).unwrap_or_default();
    let names = [&tensor.name, module, experts.as_deref().unwrap_or_default(), fused];
    let selected = settings.selection.choose(&names)?;
    let is_bitsandbytes = settings.layout == Layout::BitsAndBytes;
    let are_joined = experts.is_some() && !anatomy.has(Quirk::SeparateExperts);
    match kind {
        Kind::Kept(what) => return Err(Reason::Kept(what)),
        Kind::Doubtful(what) if !selected.is_named_by_include => {
            return Err(Reason::Doubtful(what));
        }
        _ if is_bitsandbytes && are_joined => return Err(Reason::Kept(UNREAD_EXPERTS)),
        _ if is_bitsandbytes && !anatomy.is_replaced(module) => {
            return Err(Reason::Kept("a module that bitsandbytes does not replace"));
        }
        _ => {}
    }
    let by_override = selected.own_type.map(|(preset, reason)| (Some(preset), reason));
    let chosen = by_override.or_else(|| settings.recipe.choose(&tensor.name, &tensor.shape));
    match chosen.unwrap_or((Some(settings.base), Reason::BaseType)) {
        (Some(preset), reason) if preset.scheme.weights().is_some() => Ok((preset, reason)),
        (_, reason) => Err(Reason::KeptBy(reason.into())),
    }
}

/// diffusers cannot skip FLUX's own `proj_out` without skipping that of every block too. So such a
/// module is quantized with its namesakes, as diffusers itself does it.
fn take_namesakes(choices: &mut [Choice]) {
    for index in 0..choices.len() {
        let (Reason::Doubtful(_), Some(name)) =
            (&choices[index].reason, module_of(choices[index].tensor))
        else {
            continue;
        };
        let is_namesake = |it: &&Choice| module_of(it.tensor).is_some_and(|it| leaf_of(it) == name);
        let namesake = choices.iter().filter(|it| it.to.is_some()).find(is_namesake);
        if let Some(Choice { to, reason, .. }) = namesake {
            (choices[index].to, choices[index].reason) = (*to, reason.clone());
        }
    }
}
