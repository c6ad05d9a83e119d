//! Plans a Hugging Face checkpoint. The recipe chooses each tensor's format, the loaders judge that,
//! and the layout describes the parts. Here each part gets its place in a file, and its task.

mod calibrated;
mod drafter;
mod folder;
mod origins;
mod rescalings;
mod shard;
mod side_files;
mod size_target;
mod tensors;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use super::paths::{has_model_extension, output_file, output_name, with_type};
use super::planned::Export;
use super::summary::Output;
use super::summary::Task;
use crate::backend::effort::Effort;
use crate::calibrate::{Calibration, Measuring, Step, warning_of_few_tokens};
use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::{Checkpoint, Denoiser, Pipeline};
use crate::engine::apply_effort;
use crate::error::terms::LAYOUT;
use crate::error::{Error, Result};
use crate::loader::Verdict;
use crate::model::anatomy::Anatomy;
use crate::model::source::check_is_float;
use crate::model::vocabulary::ChatTemplate;
use crate::recipe::CheckpointOptions;
use crate::recipe::checkpoint::{Settings, choose, judge, restate};
use crate::recipe::target::warning_of_unused;
use calibrated::Calibrated;
use drafter::{Drafter, Placed};
use origins::Origins;
use size_target::SizeTarget;

/// Plans one checkpoint. With `is_parent`, its folder is made inside `output`; otherwise `output`
/// is its folder. Only a size target uses `measuring`.
pub fn plan(
    model: &Checkpoint,
    type_name: &str,
    output: Option<&Path>,
    is_parent: bool,
    options: &CheckpointOptions,
    calibration: Option<&Calibration>,
    measuring: Measuring,
) -> Result<Export> {
    let settings = Settings::new(model, type_name, options)?;
    let path = output_path(model, &settings, output, is_parent)?;
    let mut export = match &model.pipeline {
        Some(pipeline) if !settings.layout.is_one_file() => {
            plan_pipeline(model, pipeline, &settings, path, calibration, measuring)?
        }
        Some(pipeline) if !pipeline.later_denoisers.is_empty() => {
            let problem =
                "it has several denoisers, and the output is one file; name the folder of each";
            return Err(Error::input(&model.path, problem));
        }
        _ => plan_model(model, &settings, path, calibration, measuring)?,
    };
    export.warnings.splice(0..0, settings.warnings());
    export.output.recipe = options.recipe.as_ref().map(|path| path.display().to_string());
    Ok(export)
}

fn plan_model(
    source: &Checkpoint,
    settings: &Settings,
    path: PathBuf,
    calibration: Option<&Calibration>,
    measuring: Measuring,
) -> Result<Export> {
    let blame = |problem| Error::input(&source.path, problem);
    let layout = settings.layout;
    source.check_format().map_err(blame)?;
    let decoded = layout.decode(source).map_err(|fault| fault.in_file(&source.path))?;
    let source = decoded.as_ref().unwrap_or(source);
    let side_files = source.side_files()?;
    if decoded.is_none() {
        check_is_float(source, &side_files.left_out).map_err(blame)?;
    }
    if let Some(folder) = &source.folder {
        ChatTemplate::check_all(folder)?;
    }

    let source_anatomy = Anatomy::of(source).map_err(blame)?;
    let restated =
        restate(&source_anatomy, settings).map_err(|fault| fault.in_file(&source.path))?;
    let model = restated.as_ref().map_or(source, |restated| &restated.model);
    let splits = restated.as_ref().map_or(&[][..], |restated| &restated.origins);
    let anatomy = source_anatomy.clone().restated(model);
    let mut choices = choose(&anatomy, source, settings)?;
    let Verdict { loaders, mut warnings } = judge(&anatomy, &choices, settings).map_err(blame)?;
    warnings.extend(restated.iter().flat_map(|restated| restated.warnings.clone()));

    let drafter =
        Drafter { anatomy: &anatomy, settings, side_files: &side_files.copied, path: &path };
    let mut predicted_kld = None;
    if let Some(limit) = settings.size_limit {
        let origins = Origins::new(source, splits, &choices);
        let target = SizeTarget {
            limit,
            source: &source_anatomy,
            origins: &origins,
            calibration,
            measuring,
        };
        predicted_kld = target.meet(&mut choices, &drafter)?;
    }
    let calibrated = Calibrated::new(source, splits, &choices, layout, calibration, &mut warnings)?;
    let Placed { mut work, mut stored, planned, warnings: layout_warnings } =
        drafter.place(&choices, calibrated.timesteps)?;
    warnings.extend(layout_warnings);
    if let Some(folder) = model.folder.as_ref().filter(|_| !layout.is_one_file()) {
        warnings.extend(side_files::warning_of_left_out(&side_files.left_out, folder, &path));
    }
    let steps = calibrated.take_steps(&mut stored)?;
    warnings.extend(warning_of_few_tokens(steps.iter().flat_map(Step::demands)));
    work.tasks.extend(tensors::tasks(stored, layout)?);
    if layout.adapts_to_calibration() && !steps.is_empty() {
        // The weights that calibration has nothing for, such as an embedding.
        apply_effort(Effort::High, &mut work.tasks);
    }

    let is_quantized = planned.iter().any(|tensor| tensor.quantized);
    let output = Output {
        path,
        loaders: is_quantized.then_some(loaders),
        layout: Some(layout.name()),
        scheme: Some(settings.base.scheme),
        predicted_kld,
        task: is_language_model(model).then_some(Task::Completion),
        ..Output::new(&work.files, settings.base.name.into(), planned)
    };
    if let Some(limit) = settings.size_limit {
        warnings.extend(warning_of_unused(limit, output.bytes, output.bits_per_weight));
    }
    Ok(Export { work, steps, output, warnings })
}

fn is_language_model(model: &Checkpoint) -> bool {
    let classes = model.config.get("architectures").and_then(Json::as_array);
    let mut classes = classes.into_iter().flatten().filter_map(Json::as_str);
    classes.any(|class| class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel"))
}

/// Quantizes the denoisers of a diffusers pipeline, of which `model` is the first, and copies its
/// other components.
fn plan_pipeline(
    model: &Checkpoint,
    pipeline: &Pipeline,
    settings: &Settings,
    path: PathBuf,
    calibration: Option<&Calibration>,
    measuring: Measuring,
) -> Result<Export> {
    let Pipeline { name, later_denoisers, files, .. } = pipeline;
    if calibration.is_some() && !later_denoisers.is_empty() {
        let problem =
            "it has several denoisers, and statistics are for one; name the folder of each";
        return Err(Error::input(&model.path, problem));
    }
    let Export { mut work, steps, mut output, mut warnings } =
        plan_model(model, settings, path.join(name), calibration, measuring)?;
    for Denoiser { name, model } in later_denoisers {
        let later = plan_model(model, settings, path.join(name), None, measuring)?;
        for mut tensor in later.output.tensors {
            tensor.name = format!("{name}/{}", tensor.name);
            output.tensors.push(tensor);
        }
        work.absorb(later.work);
    }
    side_files::copy(&mut work, &files.copied, &model.path, &path)?;
    warnings.extend(side_files::warning_of_left_out(&files.left_out, &model.path, &path));
    work.folders = vec![path.clone()];

    let Output { bytes, bits_per_weight, tensors, .. } =
        Output::new(&work.files, String::new(), output.tensors);
    let output = Output { path, bytes, bits_per_weight, tensors, ..output };
    Ok(Export { work, steps, output, warnings })
}

fn output_path(
    model: &Checkpoint,
    settings: &Settings,
    output: Option<&Path>,
    is_parent: bool,
) -> Result<PathBuf> {
    let type_name = settings.base.name;
    if settings.layout.is_one_file() {
        let beside_input = model.absolute_path().with_file_name("");
        let output = output.unwrap_or(&beside_input);
        return Ok(output_file(&model.name(), output, type_name, "safetensors"));
    }
    let name = output_name(&model.name(), type_name);
    match output.map(|path| with_type(path, type_name)) {
        Some(parent) if is_parent => Ok(parent.join(name)),
        Some(path) if has_model_extension(&path) && !path.is_dir() => Err(Error::Usage(format!(
            "a checkpoint is written as a folder, so the output has to name one; for one file, take a type of {LAYOUT} comfyui"
        ))),
        Some(path) => Ok(path.components().collect()),
        None => Ok(model.absolute_path().with_file_name(name)),
    }
}
