//! Chooses each tensor's scheme, and refuses choices that would not load.

mod formats;
mod settings;

use rayon::prelude::*;

use super::catalog::Layout;
use super::options::Effort;
use super::reason::Reason;
use crate::container::Fault;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::error::terms::{BLOCK_SIZE, EXCLUDE, INCLUDE, PER_CHANNEL};
use crate::error::{Error, Result};
use crate::format::scheme::{self, ActivationScale, Granularity, Method, Number, Scheme};
use crate::format::{Format, Rtn, Scaling};
use crate::method::{Trial, sample_rows};
use crate::model::guess::{self, Kind};
pub use formats::stored_format;
use formats::suits_experts;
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

pub fn choose<'a>(model: &'a Checkpoint, settings: &Settings) -> Result<Vec<Choice<'a>>> {
    let blame = |problem: String| Error::input(&model.path, problem);
    let mut choices = Vec::new();
    for tensor in &model.tensors {
        let (preset, reason) =
            match decide(tensor, settings).map_err(|fault| fault.in_file(&model.path))? {
                Ok((preset, reason)) => (Some(preset), reason),
                Err(reason) => (None, reason),
            };
        let quantized = preset.zip(tensor.dtype.precision()).and_then(|(preset, precision)| {
            let format = stored_format(preset.scheme, settings.layout, precision)?;
            Some(Quantized { type_name: preset.name, scheme: preset.scheme, format })
        });
        choices.push(Choice { tensor, to: quantized, reason, entry: None });
    }

    let is_any_quantized = choices.iter().any(|choice| choice.to.is_some());
    if is_any_quantized && guess::has_conv1d_weights(model).map_err(blame)? {
        return Err(blame(
            "its layers are Conv1D modules, whose quantized weights no loader reads; write it as GGUF, or export it to ONNX".into(),
        ));
    } else if !is_any_quantized && settings.presets().any(|it| it.scheme.weights().is_some()) {
        return Err(blame(format!(
            "there is nothing to quantize: no weight that is left is known to be a linear layer's; {INCLUDE} names some"
        )));
    }
    let Settings { layout, effort, .. } = *settings;
    check_groups(&choices, layout).map_err(|fault| fault.in_file(&model.path))?;
    choices.par_iter_mut().try_for_each(|choice| pick_by_error(choice, layout, effort))?;
    check_experts(&choices, layout).map_err(blame)?;
    Ok(choices)
}

/// The type and what chose it, or why the tensor is kept. The outer error ends the job.
fn decide(tensor: &Tensor, settings: &Settings) -> Result<Result<(Preset, Reason), Reason>, Fault> {
    let kind = guess::kind_of(tensor);
    match kind {
        Kind::Embedding => return Ok(Err(Reason::Kept("an embedding"))),
        Kind::Kept(what) => return Ok(Err(Reason::Kept(what))),
        _ => {}
    }
    let selected = match settings
        .selection
        .choose(&[&tensor.name, guess::module_of(tensor).unwrap_or_default()])
    {
        Ok(selected) => selected,
        Err(reason) => return Ok(Err(reason)),
    };
    if let (Kind::Doubtful(reason), false) = (kind, selected.is_named_by_include) {
        return Ok(Err(Reason::Doubtful(reason)));
    }
    let by_override = selected.own_type.map(|(preset, reason)| (Some(preset), reason));
    let chosen = by_override.or_else(|| settings.recipe.choose(&tensor.name, &tensor.shape));
    Ok(match chosen.unwrap_or((Some(settings.base), Reason::BaseType)) {
        (Some(preset), _) if kind == Kind::FusedExperts && preset.scheme.weights().is_some() => {
            return Err(Fault::of_tensor(
                &tensor.name,
                format!(
                    "holds fused experts, which no loader reads quantized; {EXCLUDE} experts quantizes the rest"
                ),
            ));
        }
        (Some(preset), reason) if preset.scheme.weights().is_some() => Ok((preset, reason)),
        (_, reason) => Err(Reason::KeptBy(reason.into())),
    })
}

/// What the length of a row has to be a multiple of.
fn row_unit(Quantized { scheme, format, .. }: Quantized) -> usize {
    match (format.scaling, scheme.activations().map(|it| it.scale)) {
        // MindIE-SD reads these scales in pairs.
        (Scaling::DualMx, _) => 64,
        (_, Some(ActivationScale::PerGroup(len))) => len,
        (Scaling::Tensor | Scaling::Row | Scaling::Block, _) => 1,
        _ => format.group_len(),
    }
}

fn check_groups(choices: &[Choice], layout: Layout) -> Result<(), Fault> {
    let quantized = || choices.iter().filter_map(|choice| Some((choice.tensor, choice.to?)));
    // The blocks of bitsandbytes run on from one row into the next.
    let length = |tensor: &Tensor| {
        tensor.shape[1] * if layout == Layout::BitsAndBytes { tensor.shape[0] } else { 1 }
    };
    let Some((tensor, misfit)) =
        quantized().find(|(tensor, it)| !length(tensor).is_multiple_of(row_unit(*it)))
    else {
        return Ok(());
    };
    let is_adjustable = |it: &Quantized| {
        layout == Layout::CompressedTensors && matches!(it.format.scaling, Scaling::Group(_))
    };
    let divides_all = |size: &usize| {
        quantized().filter(|it| is_adjustable(&it.1)).all(|it| it.0.shape[1].is_multiple_of(*size))
    };
    let remedy = match [128, 64, 32, 16].into_iter().find(divides_all) {
        _ if !is_adjustable(&misfit) => {
            format!("{EXCLUDE} it, or choose a type that scales per channel")
        }
        Some(size) => format!("{BLOCK_SIZE} {size} divides every layer"),
        None => format!("{PER_CHANNEL} fits every layer"),
    };
    let problem = format!(
        "groups of {} do not divide the {} {} of tensor '{}'; {remedy}",
        row_unit(misfit),
        length(tensor),
        if layout == Layout::BitsAndBytes { "weights" } else { "columns" },
        tensor.name
    );
    Err(Fault::naming(&tensor.name, problem))
}

fn pick_by_error(choice: &mut Choice, layout: Layout, effort: Effort) -> Result<()> {
    let has_rival = |it: &Quantized| {
        it.scheme.weights().is_some_and(|it| it.method == Method::BestOfIntAndFloat)
    };
    let (tensor, Some(mut integers)) = (choice.tensor, choice.to.filter(has_rival)) else {
        return Ok(());
    };
    integers.scheme = integers.scheme.with_weights(|weights| weights.method = Method::Rounding);
    let scheme = match integers.scheme.weights().map(|it| it.format) {
        Some(Number::Int(4)) => scheme::MXFP4,
        _ => scheme::weights(scheme::E4M3, Granularity::Channel),
    };
    let floats = stored_format(scheme, layout, integers.format.precision).map(|format| Quantized {
        scheme,
        format,
        ..integers
    });
    let rivals: Vec<_> = [integers]
        .into_iter()
        .chain(floats.filter(|it| tensor.shape[1].is_multiple_of(row_unit(*it))))
        .collect();

    let Some(matrix) = tensor.matrix() else { return Ok(()) };
    let sample = sample_rows(&tensor.name, &matrix)?;
    let trial = Trial {
        prefers_high_effort: effort == Effort::High,
        ..Trial::new(&sample, matrix.columns)
    };
    let errors = rivals.into_iter().map(|it| (it, trial.error(Format::Rtn(it.format))));
    choice.to = errors.min_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0);
    choice.reason = Reason::LeastError(choice.reason.clone().into());
    Ok(())
}

/// transformers fuses separate experts as it loads them, and gets only some formats right.
fn check_experts(choices: &[Choice], layout: Layout) -> Result<(), String> {
    let is_expert = |it: &&Choice| {
        guess::is_expert(&it.tensor.name) && guess::kind_of(it.tensor) == Kind::Linear
    };
    let mut formats = choices.iter().filter(is_expert).map(|choice| choice.to.map(|it| it.format));
    let Some(first) = formats.next().filter(|_| layout != Layout::Ascend) else { return Ok(()) };
    let problem = if !formats.all(|format| format == first) {
        "only if all have one format"
    } else if first.is_some_and(|format| !suits_experts(format)) {
        "only as symmetric W4A16 or W8A16, FP8 per channel, MXFP4 or MXFP6"
    } else {
        return Ok(());
    };
    Err(format!(
        "transformers loads quantized experts {problem}; {EXCLUDE} experts quantizes the rest"
    ))
}
