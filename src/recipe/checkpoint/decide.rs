//! Chooses the format of one tensor without regard to the others, from its kind, the user's
//! patterns and the rules of a recipe.

use super::choice::Choice;
use super::settings::{Preset, Settings};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::format::Format;
use crate::layout::Uptake;
use crate::loader::Quantized;
use crate::model::anatomy::{Anatomy, experts_of, fused_origin, module_of};
use crate::recipe::reason::Reason;

/// `tensor` belongs to the model that `anatomy` describes. That is `source`, or `source` with its
/// tensors restated for the layout.
pub fn decide<'a>(
    anatomy: &Anatomy,
    source: &Checkpoint,
    tensor: &'a Tensor,
    settings: &Settings,
) -> Choice<'a> {
    let keep = |reason| Choice { tensor, to: None, reason };
    let kind = anatomy.kind_of(tensor);
    let uptake = settings.layout.takes(kind);
    if uptake == Uptake::Never {
        return keep(Reason::NeverTaken(kind));
    }

    // A pattern selects an expert also if it matches the module that holds all experts, or the
    // fused tensor that the expert was split from.
    let module = module_of(tensor).unwrap_or_default();
    let experts = experts_of(tensor);
    let origin = experts.as_ref().and_then(|experts| fused_origin(source, experts, module));
    let mut names = vec![&*tensor.name, module];
    names.extend(experts.as_deref());
    names.extend(origin.map(|fused| &*fused.name));
    let selected = match settings.selection.choose(&names) {
        Ok(selected) => selected,
        Err(reason) => return keep(reason),
    };
    if let Some(obstacle) = settings.layout.obstacle(anatomy, tensor) {
        return keep(Reason::Obstacle(obstacle));
    }
    if uptake == Uptake::OnRequest && !selected.is_named_by_include {
        return keep(Reason::OnlyOnRequest(kind));
    }

    if !selected.is_named_by_include
        && let Some(kind) = settings.layout.reason_to_spare(anatomy, tensor)
    {
        return keep(Reason::Spared(kind));
    }

    let (preset, mut reason) = match selected.own_type {
        Some((preset, reason)) => (Some(preset), reason),
        None => settings
            .recipe
            .choose(&tensor.name, &tensor.shape)
            .unwrap_or((Some(settings.base), Reason::BaseType)),
    };
    let Some(mut to) = preset.and_then(|preset| quantized(tensor, preset, settings)) else {
        return keep(Reason::KeptBy(reason.into()));
    };
    if matches!(reason, Reason::BaseType)
        && let Some((scheme, kind)) = settings.layout.mix(anatomy, tensor, to)
        && let Some(format) = settings.layout.format(scheme, to.format.precision)
    {
        to = Quantized { scheme, format, ..to };
        reason = Reason::Mix(kind);
    }
    if settings.layout.leaves_misfit(tensor, to) {
        return keep(Reason::Misfit(Format::Rtn(to.format)));
    }
    Choice { tensor, to: Some(to), reason }
}

/// Returns the tensor's format under this type, or None if the type quantizes no weights.
pub fn quantized(tensor: &Tensor, preset: Preset, settings: &Settings) -> Option<Quantized> {
    let format = settings.layout.format(preset.scheme, tensor.dtype.precision()?)?;
    Some(Quantized { type_name: preset.name, scheme: preset.scheme, format })
}
