//! From a GGUF model and a type to files and tasks.

use std::path::Path;

use super::files::{Placement, place};
use super::tasks::{Tasks, awaited};
use super::{memory_target, metadata, size_target, warnings};
use crate::calibrate::{Calibration, Measuring, Step, warning_of_few_tokens};
use crate::container::gguf::Gguf;
use crate::engine::Work;
use crate::error::terms::{self, SAVE_RECIPE};
use crate::error::{Error, Result};
use crate::export::paths::output_file;
use crate::export::planned::Export;
use crate::export::summary::{Output, PlannedTensor};
use crate::io::{OutputFile, Outputs};
use crate::model::Purpose;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::{
    CopiedMix, GgufChoice, Importance, Pruning, Recipe, Target, mtp_layers, sort_key,
};
use crate::recipe::{GgufOptions, RECIPE, Sharding};

/// Only a size target uses `measuring`.
pub fn plan(
    model: &Gguf,
    type_name: &str,
    output: Option<&Path>,
    options: &GgufOptions,
    calibration: Option<&Calibration>,
    measuring: Measuring,
) -> Result<Export> {
    let file_type = FileType::from_name(type_name)?;
    let input = &model.path;
    let mut target = Target::new(file_type, options)?;
    let mut dropped_layers = options.prune_layers.clone();
    if options.drops_mtp {
        dropped_layers.extend(mtp_layers(&model.tensors));
    }
    let pruning = Pruning::new(model, &dropped_layers)?;
    let mut warnings = Vec::new();
    let reserve = |(target, room)| {
        memory_target::reserve(target, model, room, &dropped_layers, &mut warnings)
    };
    let run_memory = target.as_mut().zip(options.room_to_run).map(reserve).transpose()?;
    let mut metadata = metadata::for_output(model, file_type, &options.override_kv)?;
    let awaited = calibration.map(|calibration| awaited(model, calibration)).transpose()?;
    let importance = Importance::open(model, &pruning, options, awaited)?;
    let mut tensors = pruning.tensors(&model.tensors);
    let copied = CopiedMix::open(options.recipe.as_deref(), model, &pruning)?;
    if copied.is_some() && file_type == FileType::COPY {
        let problem =
            format!("COPY converts nothing; for the types of a {}, take auto", terms::RECIPE);
        return Err(Error::Usage(problem));
    }
    let mut recipe =
        Recipe::new(input, &metadata, &tensors, file_type, importance.is_some(), options, copied)?;
    if let Some(importance) = &importance {
        importance.record(&mut metadata);
    }
    pruning
        .update(&mut metadata, &tensors)
        .map_err(|key| Error::input(input, format!("it has {key}")))?;

    // The format of each tensor.
    if recipe.sorts_tensors() && options.sharding != Sharding::AsInput {
        tensors.sort_by_cached_key(sort_key);
    }
    if recipe.trims_shapes() {
        for tensor in &mut tensors {
            tensor.shape.truncate(tensor.trimmed_shape().len());
        }
    }
    let mut choices = recipe.choose_all(&tensors, importance.as_ref(), target.is_some())?;
    let mut predicted = None;
    if let Some(target) = &target {
        let text = calibration.and_then(Calibration::text);
        // The probes take minutes, which a path that the recipe may not have must not cost.
        if let (Some(path), Some(_)) = (&options.save_recipe, text) {
            let files = &[OutputFile::holding(path, Vec::new()).of_kind(RECIPE)];
            Outputs { files, folders: &[], inputs: &[] }.check()?;
        }
        let mut offers = size_target::offers(&choices, text, measuring)?;
        for offers in offers.iter_mut().filter(|offers| offers.len() > 1) {
            offers.retain(|offer| recipe.allows(offer.format));
        }
        let file_bytes = |choices: &[GgufChoice]| {
            let placement = place(model, &metadata, choices, input, options.sharding)?;
            Ok(placement.files.iter().map(|file| file.len).sum())
        };
        let loss = target.meet(&mut choices, offers, file_bytes)?;
        // The loss has a meaning of its own only if it was measured by running the model.
        predicted = text.map(|text| (text.model.purpose(), loss));
    }
    let copied = recipe.copied.as_ref();
    if file_type == FileType::AUTO || copied.is_some() {
        let label = copied.and_then(|copied| copied.label);
        metadata::label_mix(&mut metadata, label, &choices, &options.override_kv);
    } else if recipe.must_quantize() && !choices.iter().any(|choice| choice.to.is_quantized()) {
        let type_name = file_type.name();
        let recipe = &recipe.name;
        let problem =
            format!("it has no tensor that {type_name} can quantize under the recipe {recipe}");
        return Err(Error::input(input, problem));
    }

    // The files, and what fills them.
    let (name, name_as_typed) = match copied {
        Some(copied) => {
            let name = copied.type_name.clone().unwrap_or_else(|| FileType::AUTO.name());
            (name.clone(), name)
        }
        None => (file_type.name(), file_type.name_as_typed(type_name)),
    };
    let path = match output {
        Some(output) => output_file(&model.name, output, &name, "gguf"),
        None => input.with_file_name(format!("ggml-model-{name_as_typed}.gguf")),
    };
    let Placement { mut files, destinations } =
        place(model, &metadata, &choices, &path, options.sharding)?;
    let mut tasks = Tasks::default();
    for (index, destination) in destinations {
        tasks.add(&choices[index], destination, calibration)?;
    }
    let mut output = Output::new(&files, name, choices.iter().map(describe).collect());
    match predicted {
        Some((Purpose::Generating, loss)) => output.predicted_kld = Some(loss),
        Some((Purpose::Embedding, loss)) => output.predicted_cosine = Some(1.0 - loss),
        Some((Purpose::Reranking, loss)) => output.predicted_correlation = Some(1.0 - loss),
        None => {}
    }

    output.run_memory = run_memory;
    output.task = metadata::task_of(&metadata);
    output.notes.extend(warnings::note_of_fallbacks(&choices));

    warnings.extend(warnings::of_choices(model, &choices, file_type));
    warnings.extend(warning_of_few_tokens(tasks.deferred.iter().flat_map(Step::demands)));
    warnings.extend(importance.iter().flat_map(|importance| importance.warnings(&choices)));
    warnings.extend(recipe.warnings().chain(pruning.warning()));
    // Memory that is left over is welcome.
    let target = target.filter(|_| run_memory.is_none());
    warnings.extend(target.and_then(|target| target.warning(output.bytes, output.bits_per_weight)));

    if let Some(path) = &options.save_recipe {
        let absolute = |path| std::path::absolute(path).ok();
        if files.iter().any(|file| absolute(&file.path) == absolute(path)) {
            let problem = format!("{SAVE_RECIPE} names the model's own file; choose another");
            return Err(Error::Usage(problem));
        }
        if !choices.iter().any(GgufChoice::is_conversion) {
            warnings.push("no tensor is converted, so the saved recipe chooses nothing".into());
        }
        files.push(OutputFile::holding(path, recipe.pinning(&choices)?.into()).of_kind(RECIPE));
    }
    output.recipe = Some(recipe.name);
    let inputs = recipe.copied.map(|copied| copied.paths).unwrap_or_default();
    let work = Work { inputs, files, tasks: tasks.immediate, ..Work::default() };
    Ok(Export { work, steps: tasks.deferred, output, warnings })
}

fn describe(choice: &GgufChoice) -> PlannedTensor {
    PlannedTensor {
        name: choice.tensor.name().into(),
        shape: choice.tensor.shape.clone(),
        from: choice.tensor.source_format().to_string(),
        to: choice.to.to_string(),
        quantized: choice.to.is_quantized(),
        bytes: choice.bytes(),
        reason: choice.reason.to_string(),
    }
}
