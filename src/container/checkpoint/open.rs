//! Finds the weights in a model's folder, in a diffusers pipeline, or in one file.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{CONFIG, USUAL_WEIGHTS, is_present, names_in};
use super::index::Index;
use super::json;
use super::model::{Checkpoint, Denoiser, Pipeline};
use super::safetensors::looks_like_safetensors;
use super::side_files::SideFiles;
use crate::container::explain_non_model;
use crate::error::{Error, Result};
use crate::io::Source;

const PIPELINE_INDEX: &str = "model_index.json";

/// What diffusers calls a model's weights, where transformers says `model`.
const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";

pub fn open_folder(folder: &Path) -> Result<Checkpoint> {
    let is_pipeline = folder.join(PIPELINE_INDEX).exists() && !is_present(&folder.join(CONFIG));
    if is_pipeline { open_pipeline(folder) } else { open_model(folder) }
}

/// If a `config.json` is beside the file, the rest of that folder is part of the model.
pub fn open_file(file: Arc<Source>) -> Result<Checkpoint> {
    let path = file.path().to_owned();
    let own_name = path.file_name().unwrap_or_default();
    if own_name.to_string_lossy().contains("-of-0") {
        return Err(Error::input(&path, "it is one shard of a checkpoint; name the folder"));
    }
    let is_for_diffusers = own_name.as_encoded_bytes().starts_with(DIFFUSERS_STEM.as_bytes());
    let name = if is_for_diffusers { own_name } else { USUAL_WEIGHTS.as_ref() };
    let folder = path.with_file_name(".");
    let folder = is_present(&folder.join(CONFIG)).then_some(&*folder);
    Checkpoint::read(&path, folder, None, vec![(name.into(), file)])
}

fn open_model(folder: &Path) -> Result<Checkpoint> {
    let names = names_in(folder)?;
    let single_file = main_file(&names, ".safetensors");
    // transformers takes `model.safetensors` before any index.
    let mut index_name = main_file(&names, ".safetensors.index.json")
        .filter(|_| !names.contains(OsStr::new(USUAL_WEIGHTS)));
    if index_name.is_none() && single_file.is_none() {
        index_name = main_file(&names, ".safetensors.index.fp16.json")
            .or(main_file(&names, ".safetensors.index.bf16.json"));
    }
    let index = match (index_name, single_file) {
        (Some(name), _) => Index::read(&folder.join(name))?,
        (None, Some(name)) => Index { shards: [name.clone()].into(), tensors: Vec::new() },
        (None, None) => return Err(Error::input(folder, explain_no_weights(&names))),
    };

    let mut files = Vec::new();
    for name in index.shards {
        let file = open_shard(&folder.join(&name))?;
        files.push((name, file));
    }
    let model = Checkpoint::read(folder, Some(folder), index_name.cloned(), files)?;
    if let Some(name) = index.tensors.iter().find(|name| model.tensor(name).is_none()) {
        let problem = format!("its index lists tensor '{name}', which no shard has");
        return Err(Error::input(folder, problem).in_tensor(name));
    }
    Ok(model)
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

fn ends_with(name: &OsStr, suffix: &str) -> bool {
    name.as_encoded_bytes().ends_with(suffix.as_bytes())
}

fn explain_no_weights(names: &BTreeSet<OsString>) -> &'static str {
    let has = |suffix| names.iter().any(|name| ends_with(name, suffix));
    if has(".safetensors") {
        "it has several safetensors files and no index; name one of them"
    } else if has(".bin") {
        "its weights are PyTorch pickles; save the model as safetensors"
    } else {
        "it is a folder with no safetensors file"
    }
}

fn open_shard(path: &Path) -> Result<Arc<Source>> {
    if !path.exists() {
        return Err(Error::input(path, "this shard of the model is missing; download it again"));
    }
    let file = Source::open(path)?;
    if !looks_like_safetensors(&file) {
        let problem = explain_non_model(&file).unwrap_or("it is not a safetensors file");
        return Err(Error::input(path, problem));
    }
    Ok(Arc::new(file))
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
