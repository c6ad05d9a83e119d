//! Plans a Hugging Face checkpoint: which weights are quantized, and the files that describe them.

mod calibrated;
mod copy;
mod files;
mod layout;
mod pipeline;
mod tensors;

use std::path::{Path, PathBuf};

use super::paths::{has_model_extension, output_name, with_type};
use super::{Export, Output};
use crate::container::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::method::Calibration;
use crate::model::anatomy::Anatomy;
use crate::model::source::check_is_float;
use crate::model::vocabulary::ChatTemplate;
use crate::recipe::Options;
use crate::recipe::catalog::Layout;
use crate::recipe::checkpoint::{Settings, Verdict, choose, judge, restate};

/// How many of the files that are left out a warning names.
const MOST_NAMED: usize = 20;

/// With `is_parent`, the new checkpoint goes inside `output` instead of being it.
pub fn plan(
    model: &Checkpoint,
    type_name: &str,
    output: Option<&Path>,
    is_parent: bool,
    options: &Options,
    calibration: Option<&Calibration>,
) -> Result<Export> {
    let settings = Settings::new(model, type_name, options)?;
    let path = output_folder(model, output, is_parent, settings.type_name)?;
    match &model.pipeline {
        Some(pipeline) => pipeline::plan(model, pipeline, &settings, path, calibration),
        None => plan_model(model, &settings, path, calibration),
    }
    .map(|mut export| {
        export.warnings.splice(0..0, settings.warnings());
        export.output.recipe = options.recipe.as_ref().map(|path| path.display().to_string());
        export
    })
}

fn plan_model(
    source: &Checkpoint,
    settings: &Settings,
    path: PathBuf,
    calibration: Option<&Calibration>,
) -> Result<Export> {
    let blame = |problem| Error::input(&source.path, problem);
    let side_files = source.side_files()?;
    check_is_float(source, &side_files.left_out).map_err(blame)?;
    source.folder.as_deref().map_or(Ok(()), ChatTemplate::check_all)?;
    let mut anatomy = Anatomy::of(source).map_err(blame)?;
    let restated = restate(&anatomy, settings);
    let model = restated.as_ref().unwrap_or(source);
    anatomy.model = model;

    let choices = choose(&anatomy, source, settings)?;
    let Verdict { loaders, mut warnings } =
        judge(&anatomy, &choices, settings.layout).map_err(blame)?;
    let needs = calibrated::Needs::new(model, &choices, calibration)?;
    let mut draft = layout::draft(&anatomy, settings, &choices, needs.steps)?;
    warnings.extend(draft.warnings.iter().chain(&needs.warnings).cloned());
    if model.config.is_empty() && settings.layout != Layout::Ascend {
        warnings.push(
            "the source has no config.json, so the new one holds only how it was quantized".into(),
        );
    }
    warnings.extend(warning_of_left_out(model.folder.as_deref(), &side_files.left_out, &path));
    let tensors: Vec<_> = draft
        .tensors
        .iter()
        .zip(choices)
        .map(|(stored, choice)| stored.describe(&choice))
        .collect();
    let mut work = files::work(model, &mut draft, &side_files.copied, &path)?;
    let steps = needs.take_steps(&mut draft.tensors);
    work.tasks.extend(files::tasks(draft.tensors)?);
    let output = Output {
        path,
        loaders: Some(loaders).filter(|_| tensors.iter().any(|it| it.quantized)),
        layout: Some(settings.layout.name()),
        scheme: Some(settings.base.scheme),
        ..Output::new(&work.files, settings.type_name.into(), tensors)
    };
    Ok(Export { work, steps, output, warnings })
}

/// An earlier run may have put `output` itself among them.
fn warning_of_left_out(root: Option<&Path>, left_out: &[PathBuf], output: &Path) -> Option<String> {
    let root = root?;
    let is_output =
        |name: &PathBuf| root.join(name).canonicalize().ok() == output.canonicalize().ok();
    let others = left_out.iter().filter(|name| !output.exists() || !is_output(name));
    let mut names: Vec<_> = others.map(|name| name.display().to_string()).collect();
    if names.len() > MOST_NAMED {
        let rest = names.split_off(MOST_NAMED);
        names.push(format!("and {} more", rest.len()));
    }
    (!names.is_empty()).then(|| {
        format!(
            "left out of the new checkpoint: {}; copy any that the model needs",
            names.join(", ")
        )
    })
}

fn output_folder(
    model: &Checkpoint,
    output: Option<&Path>,
    is_parent: bool,
    type_name: &str,
) -> Result<PathBuf> {
    let name = output_name(&model.name(), type_name);
    match output.map(|path| with_type(path, type_name)) {
        Some(parent) if is_parent => Ok(parent.join(name)),
        Some(path) if has_model_extension(&path) && !path.is_dir() => Err(Error::Usage(
            "a checkpoint is written as a folder, so the output has to name one".into(),
        )),
        Some(path) => Ok(path.components().collect()),
        None => Ok(model.absolute_path().with_file_name(name)),
    }
}
