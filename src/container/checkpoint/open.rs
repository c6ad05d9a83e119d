//! Finds the weights in a model's folder, in a diffusers pipeline, or in one file.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{CONFIG, is_present, names_in};
use super::index::Index;
use super::model::{Checkpoint, CheckpointFormat, Denoiser, Pipeline};
use super::safetensors::Tensor;
use super::setting::setting_of;
use super::side_files::SideFiles;
use super::weight_files::{
    ADAPTER_WEIGHTS, DIFFUSERS_STEM, INDEX_ENDING, MISTRAL_PARAMS, MISTRAL_STEM, USUAL_WEIGHTS,
    may_be_for_transformers, other_weights,
};
use super::{json, mistral};
use crate::error::{Error, Result};
use crate::io::Source;

const PIPELINE_INDEX: &str = "model_index.json";

pub fn open_folder(folder: &Path) -> Result<Checkpoint> {
    let is_pipeline = folder.join(PIPELINE_INDEX).exists() && !is_present(&folder.join(CONFIG));
    if is_pipeline { open_pipeline(folder) } else { open_model(folder) }
}

/// If a `config.json` or Mistral's `params.json` is beside the file, the rest of that folder is part
/// of the model.
pub fn open_file(file: Arc<Source>) -> Result<Checkpoint> {
    let path = file.path().to_owned();
    let own_name = path.file_name().unwrap_or_default();
    if own_name.to_string_lossy().contains("-of-0") {
        return Err(Error::input(&path, "it is one shard of a checkpoint; name the folder"));
    }
    let name =
        if starts_with(own_name, DIFFUSERS_STEM) { own_name } else { USUAL_WEIGHTS.as_ref() };
    let folder = path.with_file_name(".");
    let is_in_folder = is_present(&folder.join(CONFIG)) || is_mistral(&folder, own_name);
    let folder = is_in_folder.then_some(&*folder);
    restated(Checkpoint::read(&path, folder, None, vec![(name.into(), file)])?, own_name)
}

fn open_model(folder: &Path) -> Result<Checkpoint> {
    let names = names_in(folder)?;
    let main =
        main_weights(&names).ok_or_else(|| Error::input(folder, explain_no_weights(&names)))?;
    let is_index = ends_with(&main, ".json");
    let index = if is_index {
        Index::read(&folder.join(&main))?
    } else {
        Index { shards: [main.clone()].into(), tensors: Vec::new() }
    };

    let mut files = Vec::new();
    for name in index.shards {
        let file = open_shard(&folder.join(&name))?;
        files.push((name, file));
    }
    let model = Checkpoint::read(folder, Some(folder), is_index.then(|| main.clone()), files)?;
    if let Some(name) = index.tensors.iter().find(|name| model.tensor(name).is_none()) {
        let problem = format!("its index lists tensor '{name}', which no shard has");
        return Err(Error::input(folder, problem).in_tensor(name));
    }
    restated(model, &main)
}

/// The file that holds a folder's weights, or the index of those that do.
fn main_weights(names: &BTreeSet<OsString>) -> Option<OsString> {
    let has = |name: &str| names.contains(OsStr::new(name));
    let mut for_transformers = names.clone();
    for_transformers.retain(|name| may_be_for_transformers(&name.to_string_lossy()));
    main_safetensors(&for_transformers)
        .or_else(|| other_weights(has).map(Into::into))
        .or_else(|| main_safetensors(names))
        .or_else(|| ADAPTER_WEIGHTS.into_iter().find(|name| has(name)).map(Into::into))
}

fn main_safetensors(names: &BTreeSet<OsString>) -> Option<OsString> {
    let suffixes = [
        ".safetensors.index.json",
        ".safetensors",
        ".safetensors.index.fp16.json",
        ".safetensors.index.bf16.json",
    ];
    let by_suffix = || suffixes.iter().find_map(|suffix| main_file(names, suffix));
    // transformers takes `model.safetensors` before any index.
    names.get(OsStr::new(USUAL_WEIGHTS)).or_else(by_suffix).cloned()
}

fn is_mistral(folder: &Path, main: &OsStr) -> bool {
    starts_with(main, MISTRAL_STEM)
        && main.to_string_lossy().contains(".safetensors")
        && is_present(&folder.join(MISTRAL_PARAMS))
}

/// Makes of a model in any format the one that transformers would save as safetensors. `main` is the
/// name of its weights or their index.
fn restated(mut model: Checkpoint, main: &OsStr) -> Result<Checkpoint> {
    if let Some(folder) = model.folder.clone().filter(|folder| is_mistral(folder, main)) {
        model = mistral::as_in_transformers(model, &folder)?;
    } else if model.format == CheckpointFormat::PyTorch {
        model = without_tied_head(model);
    } else if main.to_string_lossy().contains(".safetensors") {
        return Ok(model);
    }
    let stem = if starts_with(main, DIFFUSERS_STEM) { DIFFUSERS_STEM } else { "model" };
    let count = model.shards.len();
    for (shard, number) in model.shards.iter_mut().zip(1usize..) {
        shard.name = match model.index {
            Some(_) => format!("{stem}-{number:05}-of-{count:05}.safetensors").into(),
            None => format!("{stem}.safetensors").into(),
        };
    }
    if model.index.is_some() {
        model.new_index = Some(format!("{stem}.safetensors{INDEX_ENDING}").into());
    }
    Ok(model)
}

/// A PyTorch file lists a tied head as a second view of the embedding's storage. Keeping that would
/// put the embedding into every output twice.
fn without_tied_head(model: Checkpoint) -> Checkpoint {
    if setting_of(&model.config, "tie_word_embeddings") != Ok(Some(true)) {
        return model;
    }
    let is_head = |tensor: &Tensor| tensor.name.ends_with("lm_head.weight");
    let Some(head) = model.tensors.iter().position(is_head) else { return model };
    let values = model.tensors[head].matrix();
    let is_its_twin = |tensor: &Tensor| !is_head(tensor) && tensor.matrix() == values;
    if values.is_none() || !model.tensors.iter().any(is_its_twin) {
        return model;
    }
    let mut tensors = model.tensors.clone();
    tensors.remove(head);
    model.with_tensors(tensors)
}

/// The only name that ends in `suffix`, or else the usual one. The others are then variants, such
/// as `model.fp16.safetensors`.
fn main_file<'a>(names: &'a BTreeSet<OsString>, suffix: &str) -> Option<&'a OsString> {
    let matching: Vec<_> = names.iter().filter(|name| ends_with(name, suffix)).collect();
    if let [only] = matching[..] {
        return Some(only);
    }
    let usual = |stem| names.get(OsStr::new(&format!("{stem}{suffix}")));
    usual("model").or(usual(DIFFUSERS_STEM))
}

fn starts_with(name: &OsStr, prefix: &str) -> bool {
    name.as_encoded_bytes().starts_with(prefix.as_bytes())
}

fn ends_with(name: &OsStr, suffix: &str) -> bool {
    name.as_encoded_bytes().ends_with(suffix.as_bytes())
}

fn explain_no_weights(names: &BTreeSet<OsString>) -> &'static str {
    let has = |suffix| names.iter().any(|name| ends_with(name, suffix));
    if has(".safetensors") {
        "it has several safetensors files and no index; name one of them"
    } else if has(".bin") {
        "it has no safetensors file, no pytorch_model.bin and no index; name the file that has its weights"
    } else {
        "it is a folder with no safetensors file and no pytorch_model.bin"
    }
}

fn open_shard(path: &Path) -> Result<Arc<Source>> {
    if !path.exists() {
        return Err(Error::input(path, "this shard of the model is missing; download it again"));
    }
    Source::open(path).map(Arc::new)
}

/// Gives the first denoiser, with the pipeline's folder as its path.
fn open_pipeline(root: &Path) -> Result<Checkpoint> {
    let components = json::read(&root.join(PIPELINE_INDEX))?;
    let mut denoisers = Vec::new();
    let mut files = SideFiles::of(root)?;
    for entry in names_in(root)? {
        let name = entry.to_string_lossy();
        let path = root.join(&entry);
        if !path.is_dir() || !components.contains_key(&*name) {
            continue;
        }
        files.retain(|file| !file.starts_with(&entry));
        if name.starts_with("transformer") || name.starts_with("unet") {
            denoisers.push(Denoiser { name: name.into_owned(), model: open_model(&path)? });
        } else {
            add_component(&mut files, root, entry.as_ref())?;
        }
    }
    if denoisers.is_empty() {
        let problem =
            "it is a pipeline with no transformer or unet; name the folder of a component";
        return Err(Error::input(root, problem));
    }
    let Denoiser { name, mut model } = denoisers.remove(0);
    let size_of = |name: &PathBuf| root.join(name).metadata().map_or(0, |file| file.len());
    let bytes = files.copied.iter().map(size_of).sum();
    model.path = root.into();
    model.pipeline = Some(Box::new(Pipeline { name, later_denoisers: denoisers, files, bytes }));
    Ok(model)
}

/// A component that is no denoiser is copied with its weights. If it has them as safetensors, its
/// pickles are only the same weights again.
fn add_component(files: &mut SideFiles, root: &Path, component: &Path) -> Result<()> {
    let folder = root.join(component);
    let is_safetensors = |name: &OsString| name.to_string_lossy().contains(".safetensors");
    let extension =
        if names_in(&folder)?.iter().any(is_safetensors) { ".safetensors" } else { ".bin" };
    let SideFiles { copied, left_out } = SideFiles::of(&folder)?;
    files.copied.extend(copied.iter().map(|name| component.join(name)));
    for name in left_out {
        let text = name.to_string_lossy();
        let is_weights = text.contains(extension)
            && [DIFFUSERS_STEM, "model", "pytorch_model"].iter().any(|stem| text.starts_with(stem));
        // `model_index.json` may name a module in the component's folder for its class.
        if is_weights || text.ends_with(".py") {
            files.copied.push(component.join(name));
        } else {
            files.left_out.push(component.join(name));
        }
    }
    Ok(())
}
