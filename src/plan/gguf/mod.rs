//! Plans a GGUF file as llama-quantize would write it.

mod calibrated;
mod choice;
pub mod convert;
pub mod file_type;
mod files;
mod importance;
mod override_kv;
mod prune;
mod recipe;
mod target;
pub mod typical;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::recipe_file::RECIPE;
use super::{Options, Output, Part, output_file, some_of};
use crate::container::gguf::{Gguf, MAGIC, Metadata, SPLIT_KEYS, Tensor, Value};
use crate::engine::OnProgress;
use crate::error::{Error, Result};
use crate::io::OutputFile;
use crate::method::Calibration;
use crate::model::LayerName;
use choice::Choice;
pub use convert::convert_tensors;
use file_type::FileType;
use importance::Importance;
use prune::Pruning;
use recipe::Recipe;
use target::Target;

pub fn plan(
    model: &Gguf,
    type_name: &str,
    output: Option<&Path>,
    options: &Options,
    calibration: Option<&Calibration>,
    on_progress: OnProgress,
) -> Result<Part> {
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
    let mut choices = choose(&tensors, &mut recipe, importance.as_ref(), file_type, options)?;
    if let Some(target) = &target {
        target.meet(&mut choices, on_progress, |choices| {
            let work = files::lay_out_files(model, &metadata, choices, input, options)?;
            Ok(work.files.iter().map(|file| file.len).sum())
        })?;
    }
    if file_type == FileType::AUTO {
        label_by_main_format(&mut metadata, &choices, options);
    }
    if recipe.must_quantize()
        && file_type != FileType::AUTO
        && !choices.iter().any(|choice| choice.decision.format.is_quantized())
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
    let tensors = choices.iter().map(Choice::describe).collect();
    let mut output = Output::new(&work.files, file_type.name(), tensors);
    warnings.extend(target.and_then(|target| target.warning(&output)));
    if let Some(path) = &options.save_recipe {
        let saved = recipe.pinning(&choices)?;
        work.files.push(OutputFile::holding(path, saved.into()).of_kind(RECIPE));
        if !choices.iter().any(Choice::is_conversion) {
            warnings.push("no tensor is converted, so the saved recipe chooses nothing".into());
        }
        let absolute = |path| std::path::absolute(path).ok();
        if work.files.iter().filter(|file| absolute(&file.path) == absolute(path)).count() > 1 {
            let problem = "--save-recipe names the model's own file; choose another";
            return Err(Error::Usage(problem.into()));
        }
    }
    output.recipe = Some(recipe.name);
    Ok(Part { work, steps, output, warnings })
}

/// The user's overrides come before the mix looks at the keys, since they may mend one it needs.
fn metadata(model: &Gguf, file_type: FileType, options: &Options) -> Result<Metadata> {
    let mut metadata = model.metadata.clone();
    SPLIT_KEYS.iter().for_each(|key| metadata.remove(key));
    metadata.set("general.quantization_version", Value::u32(2));
    let id = if file_type == FileType::COPY { own_file_type(model) } else { file_type.entry().id };
    metadata.set("general.file_type", Value::u32(id));
    for argument in &options.override_kv {
        let (key, value) = override_kv::parse(argument)?;
        metadata.set(key, value);
    }
    Ok(metadata)
}

fn label_by_main_format(metadata: &mut Metadata, choices: &[Choice], options: &Options) {
    let mut weights = BTreeMap::<_, usize>::new();
    for choice in choices {
        let id = FileType::around(choice.decision.format).map_or(0, |it| it.entry().id);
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
    stated.map_or(guess.map_or(0, |it| it.entry().id) | GUESSED, |id| id as u32)
}

/// llama.cpp orders tensors by layer, and by name within one.
fn sort_key(tensor: &Tensor) -> (Option<usize>, Vec<u8>) {
    (LayerName::in_gguf(&tensor.name()), tensor.raw_name.clone())
}

fn choose<'a>(
    tensors: &'a [Tensor],
    recipe: &mut Recipe,
    importance: Option<&'a Importance>,
    file_type: FileType,
    options: &Options,
) -> Result<Vec<Choice<'a>>> {
    let choose = |tensor: &'a Tensor| {
        let shape = if recipe.trims_shapes() { tensor.trimmed_shape() } else { &tensor.shape };
        let mut choice = Choice { tensor, shape, decision: recipe.decide(tensor), entry: None };
        if choice.is_conversion() || (choice.decision.is_open && options.has_target()) {
            choice.entry = importance.map(|it| it.of(tensor)).transpose()?.flatten();
            if importance.is_none() && choice.lacks_importance(file_type) {
                return Err(needs_imatrix(file_type, &choice));
            }
            choice.check(file_type, options.allow_requantize, recipe.ignores_overrides())?;
        }
        Ok(choice)
    };
    tensors.iter().map(choose).collect()
}

fn needs_imatrix(file_type: FileType, Choice { tensor, decision, .. }: &Choice) -> Error {
    let name = tensor.name();
    let needer = match file_type.needs_imatrix() {
        true => file_type.name(),
        false => format!("{} for tensor '{name}'", decision.format),
    };
    let problem = format!(
        "{needer} needs an imatrix; make one with `requant calibrate MODEL TEXT -o imatrix.gguf` and add --imatrix imatrix.gguf, or do both at once with --calibration TEXT"
    );
    Error::input(tensor.path(), problem).in_tensor(&name)
}

/// A few names of the tensors that pass a test, if any do.
fn names_of(choices: &[Choice], test: impl Fn(&Choice) -> bool) -> Option<String> {
    let names: Vec<_> = choices
        .iter()
        .filter(|choice| test(choice))
        .map(|choice| choice.tensor.name().into())
        .collect();
    (!names.is_empty()).then(|| some_of(&names))
}

fn warnings(model: &Gguf, choices: &[Choice], file_type: FileType) -> Vec<String> {
    let fallbacks = names_of(choices, |choice| choice.decision.is_fallback).map(|names| {
        format!("the rows of {names} are no whole number of blocks, so they take more bits")
    });
    let requantized = names_of(choices, |choice| choice.requantizes()).map(|names| {
        format!("{names} were quantized before; that loss stays, and any new loss adds to it")
    });
    let is_gguf_already = model.shards[0].starts_with(MAGIC);
    let unchanged = (is_gguf_already
        && file_type != FileType::COPY
        && !choices.iter().any(Choice::is_conversion))
    .then(|| "every tensor already has the format that it would get, and is copied".into());
    [fallbacks, requantized, unchanged].into_iter().flatten().collect()
}
