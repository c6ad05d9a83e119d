//! Plans a GGUF file as llama-quantize would write it.

mod calibrated;
pub mod convert;
mod files;
mod override_kv;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::paths::output_file;
use super::summary::PlannedTensor;
use super::{Export, Output};
use crate::container::gguf::{Gguf, MAGIC, Metadata, SPLIT_KEYS, Value};
use crate::error::terms::SAVE_RECIPE;
use crate::error::{Error, Result};
use crate::io::OutputFile;
use crate::io::names::{looks_like_absolute_path, without_folders};
use crate::method::Calibration;
use crate::progress::OnProgress;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::{GgufChoice, Importance, Pruning, Recipe, Target, names_of, sort_key};
use crate::recipe::{Options, RECIPE, Reason};
pub use convert::convert_tensors;

pub fn plan(
    model: &Gguf,
    type_name: &str,
    output: Option<&Path>,
    options: &Options,
    calibration: Option<&Calibration>,
    on_progress: OnProgress,
) -> Result<Export> {
    let file_type = FileType::from_name(type_name)?;
    let input = &model.path;
    let target = Target::new(file_type, options)?;
    let pruning = Pruning::new(model, &options.prune_layers)?;
    let mut metadata = metadata(model, file_type, options)?;
    let importance = Importance::open(model, &pruning, options, calibration)?;
    let mut tensors = pruning.tensors(&model.tensors);
    let mut recipe =
        Recipe::new(input, &metadata, &tensors, file_type, importance.is_some(), options)?;
    importance.iter().for_each(|importance| importance.record(&mut metadata));
    pruning
        .update(&mut metadata, &tensors)
        .map_err(|key| Error::input(input, format!("it has {key}")))?;

    if recipe.sorts_tensors() && !options.keep_split {
        tensors.sort_by_cached_key(sort_key);
    }
    if recipe.trims_shapes() {
        tensors.iter_mut().for_each(|tensor| tensor.shape.truncate(tensor.trimmed_shape().len()));
    }
    let mut choices = recipe.choose_all(&tensors, importance.as_ref(), options.has_target())?;
    let mut predicted_kld = None;
    if let Some(target) = &target {
        predicted_kld = target.meet(
            &mut choices,
            calibration.and_then(Calibration::text),
            on_progress,
            |choices| {
                let work = files::lay_out_files(model, &metadata, choices, input, options)?;
                Ok(work.files.iter().map(|file| file.len).sum())
            },
        )?;
    }
    if file_type == FileType::AUTO {
        label_by_main_format(&mut metadata, &choices, options);
    }
    if recipe.must_quantize()
        && file_type != FileType::AUTO
        && !choices.iter().any(|choice| choice.to.is_quantized())
    {
        let problem = format!(
            "it has no tensor that {} can quantize under the recipe {}",
            file_type.name(),
            recipe.name
        );
        return Err(Error::input(input, problem));
    }

    let path = match output {
        Some(output) => output_file(&model.name, output, &file_type.name(), "gguf"),
        None => {
            input.with_file_name(format!("ggml-model-{}.gguf", file_type.name_as_typed(type_name)))
        }
    };
    let mut work = files::lay_out_files(model, &metadata, &choices, &path, options)?;

    let mut warnings = warnings(model, &choices, file_type);
    let steps =
        calibration.map(|it| calibrated::take_steps(it, &choices, &mut work.tasks, &mut warnings));
    let steps = steps.transpose()?.unwrap_or_default();
    warnings.extend(importance.iter().flat_map(|importance| importance.warnings(&choices)));
    warnings.extend(recipe.warnings().chain(pruning.warning()));
    let tensors = choices.iter().map(describe).collect();
    let mut output = Output::new(&work.files, file_type.name(), tensors);
    warnings.extend(target.and_then(|target| target.warning(output.bytes, output.bits_per_weight)));
    if let Some(path) = &options.save_recipe {
        let saved = recipe.pinning(&choices)?;
        work.files.push(OutputFile::holding(path, saved.into()).of_kind(RECIPE));
        if !choices.iter().any(GgufChoice::is_conversion) {
            warnings.push("no tensor is converted, so the saved recipe chooses nothing".into());
        }
        let absolute = |path| std::path::absolute(path).ok();
        if work.files.iter().filter(|file| absolute(&file.path) == absolute(path)).count() > 1 {
            let problem = format!("{SAVE_RECIPE} names the model's own file; choose another");
            return Err(Error::Usage(problem));
        }
    }
    (output.recipe, output.predicted_kld) = (Some(recipe.name), predicted_kld);
    Ok(Export { work, steps, output, warnings })
}

/// The user's overrides come before the mix looks at the keys, since they may mend one it needs.
fn metadata(model: &Gguf, file_type: FileType, options: &Options) -> Result<Metadata> {
    let mut metadata = model.metadata.clone();
    shorten_paths(&mut metadata);
    SPLIT_KEYS.iter().for_each(|key| metadata.remove(key));
    metadata.set("general.quantization_version", Value::u32(2));
    let id = if file_type == FileType::COPY { own_file_type(model) } else { file_type.id() };
    metadata.set("general.file_type", Value::u32(id));
    for argument in &options.override_kv {
        let (key, value) = override_kv::parse(argument)?;
        metadata.set(key, value);
    }
    Ok(metadata)
}

/// Other tools record where they found a model or an imatrix.
fn shorten_paths(metadata: &mut Metadata) {
    for (key, value) in metadata.iter_mut() {
        if (key.starts_with("general.") || key.starts_with("quantize."))
            && value.array_len().is_none()
            && let Some(text) = value.to_text().map(String::from_utf8_lossy)
            && looks_like_absolute_path(&text)
        {
            *value = Value::text(without_folders(&text));
        }
    }
}

fn label_by_main_format(metadata: &mut Metadata, choices: &[GgufChoice], options: &Options) {
    let mut weights = BTreeMap::<_, usize>::new();
    for choice in choices {
        let id = FileType::around(choice.to).map_or(0, |it| it.id());
        *weights.entry(id).or_default() += choice.tensor.weights();
    }
    let main = weights.into_iter().max_by_key(|(_, weights)| *weights).map_or(0, |(id, _)| id);
    if !options.override_kv.iter().any(|argument| argument.starts_with("general.file_type=")) {
        metadata.set("general.file_type", Value::u32(main));
    }
}

/// What the model says it is. Failing that, llama.cpp goes by the first format to become the
/// commonest, and marks the result as a guess.
fn own_file_type(model: &Gguf) -> u32 {
    const GUESSED: u32 = 1024;
    let mut tensors: Vec<_> = model.tensors.iter().collect();
    tensors.sort_by_cached_key(|tensor| sort_key(tensor));
    let mut counts = HashMap::<_, usize>::new();
    let running_counts = tensors.iter().map(|it| {
        (*counts.entry(it.format()).and_modify(|count| *count += 1).or_default(), it.format())
    });
    let commonest = running_counts.min_by_key(|(count, _)| Reverse(*count));
    let guess = commonest.and_then(|(_, format)| FileType::from_name(&format.to_string()).ok());
    let stated = model.metadata.get("general.file_type").and_then(Value::to_count);
    stated.map_or(guess.map_or(0, |it| it.id()) | GUESSED, |id| id as u32)
}

fn warnings(model: &Gguf, choices: &[GgufChoice], file_type: FileType) -> Vec<String> {
    let mut fallbacks = BTreeMap::<_, usize>::new();
    for choice in choices {
        if let Reason::Fallback { columns, wanted, .. } = choice.reason {
            let formats = [choice.to, wanted].map(|format| format.to_string());
            *fallbacks.entry((columns, wanted.geometry().block_len, formats)).or_default() += 1;
        }
    }
    let fallbacks = fallbacks.into_iter().map(|((columns, block_len, [to, wanted]), count)| {
        let tensors = if count == 1 { "tensor uses" } else { "tensors use" };
        format!(
            "rows of {columns} weights do not divide into blocks of {block_len}, so {count} {tensors} {to} instead of {wanted}"
        )
    });
    let requantized = names_of(choices, |choice| choice.requantizes()).map(|names| {
        format!("{names} were quantized before; that loss stays, and any new loss adds to it")
    });
    let is_gguf_already = model.shards[0].starts_with(MAGIC);
    let unchanged = (is_gguf_already
        && file_type != FileType::COPY
        && !choices.iter().any(GgufChoice::is_conversion))
    .then(|| "every tensor already has the format that it would get, and is copied".into());
    fallbacks.chain(requantized).chain(unchanged).collect()
}

fn describe(choice: &GgufChoice) -> PlannedTensor {
    let format = choice.to;
    PlannedTensor {
        name: choice.tensor.name().into(),
        shape: choice.tensor.shape.clone(),
        from: choice.tensor.source_format().to_string(),
        to: format.to_string(),
        quantized: format.is_quantized(),
        bytes: choice.bytes(),
        reason: choice.reason.to_string(),
    }
}
