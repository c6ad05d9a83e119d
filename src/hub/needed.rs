//! Which files of a repository a job needs. Many hold the same weights several times over.

use std::collections::BTreeSet;

use super::repository::Repository;
use crate::container::Problem;
use crate::container::checkpoint::weight_files::{
    INDEX_ENDING, MISTRAL_PARAMS, MISTRAL_STEM, MISTRAL_WEIGHTS, PYTORCH_WEIGHTS, USUAL_WEIGHTS,
    may_be_for_transformers, other_weights,
};
use crate::container::checkpoint::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, is_pickle_of_module, is_side_file,
};
use crate::container::gguf::shard_path;
use crate::error::some_of;
use crate::error::terms::LORA;

/// What a name on the hub stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wanted {
    /// A checkpoint, or a GGUF or ONNX file with its shards or external data.
    Model,
    /// The folder of a PEFT adapter, with the tokenizer and the template that were saved there.
    Adapter,
    /// One file, such as an imatrix or a recipe.
    File,
}

/// Paths in the repository.
#[derive(Default)]
pub struct Needed {
    pub side_files: Vec<String>,
    pub weights: Vec<String>,
    /// Names the weights, if they are the shards of a checkpoint.
    pub index: Option<String>,
}

pub fn select(
    files: &BTreeSet<&str>,
    repository: &Repository,
    wanted: Wanted,
) -> Result<Needed, Problem> {
    let path = &*repository.path;
    if files.contains(path) {
        return match wanted {
            Wanted::Model => model_file(files, path),
            Wanted::Adapter => Err("it is a file; name the adapter's folder".into()),
            Wanted::File => Ok(Needed { weights: vec![path.into()], ..Needed::default() }),
        };
    }
    let folder = RemoteFolder::new(files, path);
    if folder.names.is_empty() && !path.is_empty() {
        let nearest = files.iter().min_by_key(|file| strsim::osa_distance(path, file));
        let hint = nearest.map(|file| format!("; the nearest is {file}")).unwrap_or_default();
        return Err(format!("the repository has no such file{hint}"));
    }
    match wanted {
        Wanted::Model => folder.checkpoint(&repository.id),
        Wanted::Adapter => {
            let mut needed = folder.adapter()?;
            // PEFT puts a named adapter in a subfolder, and its card and tokenizer stay above it.
            if !path.is_empty()
                && !folder.names.contains("README.md")
                && !folder.names.contains("tokenizer_config.json")
            {
                let above =
                    RemoteFolder::new(files, path.rsplit_once('/').map_or("", |(above, _)| above));
                needed.side_files.extend(above.side_files());
            }
            Ok(needed)
        }
        Wanted::File => {
            Err(format!("it is a folder; name a file, as in hf:{}/FILE", repository.id))
        }
    }
}

fn model_file(files: &BTreeSet<&str>, path: &str) -> Result<Needed, Problem> {
    let weights = gguf_shards(path).unwrap_or_else(|| vec![path.into()]);
    if let Some(missing) = weights.iter().find(|shard| !files.contains(shard.as_str())) {
        return Err(format!("the repository lacks its shard {missing}"));
    }
    let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
    let folder = RemoteFolder::new(files, folder);
    let is_mistral = name == MISTRAL_WEIGHTS && folder.names.contains(MISTRAL_PARAMS);
    let is_checkpoint = (name.ends_with(".safetensors") || name.ends_with(PYTORCH_WEIGHTS))
        && folder.names.contains(CONFIG);
    let mut side_files = if is_checkpoint || is_mistral { folder.side_files() } else { Vec::new() };
    if is_mistral {
        side_files.push(folder.path(MISTRAL_PARAMS));
    }
    side_files.retain(|name| name != path);
    Ok(Needed { side_files, weights, index: None })
}

/// All shards, if `path` ends as `-00001-of-00003.gguf` does.
fn gguf_shards(path: &str) -> Option<Vec<String>> {
    let (numbered, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, _) = numbered.rsplit_once('-')?;
    let count = usize::from(count.parse::<u16>().ok()?);
    let name = |shard| shard_path(stem.as_ref(), shard, count).to_string_lossy().into_owned();
    let shards: Vec<_> = (0..count).map(name).collect();
    shards.iter().any(|shard| shard == path).then_some(shards)
}

struct RemoteFolder<'a> {
    /// Empty, or with a final slash.
    prefix: String,
    /// The names of all files below it, without the prefix.
    names: BTreeSet<&'a str>,
}

impl<'a> RemoteFolder<'a> {
    fn new(files: &BTreeSet<&'a str>, path: &str) -> Self {
        let prefix = if path.is_empty() { String::new() } else { format!("{path}/") };
        let names = files.iter().filter_map(|file| file.strip_prefix(&*prefix)).collect();
        Self { prefix, names }
    }

    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn side_files(&self) -> Vec<String> {
        let is_only_a_pickle = |name: &str| {
            is_pickle_of_module(name)
                && !self.names.contains(&*name.replace(PYTORCH_WEIGHTS, USUAL_WEIGHTS))
        };
        let names = self.names.iter().filter(|name| is_side_file(name) || is_only_a_pickle(name));
        names.map(|name| self.path(name)).collect()
    }

    /// None unless it has an adapter.
    fn adapter_weights(&self) -> Option<&'static str> {
        let weights = ADAPTER_WEIGHTS.into_iter().find(|name| self.names.contains(name));
        weights.filter(|_| self.names.contains(ADAPTER_CONFIG))
    }

    fn adapter(&self) -> Result<Needed, Problem> {
        let Some(weights) = self.adapter_weights() else {
            let inner = self.names.iter().filter_map(|name| name.strip_suffix(ADAPTER_CONFIG));
            if let Some(folder) = inner.filter(|folder| folder.ends_with('/')).max() {
                let example = self.path(folder);
                return Err(format!(
                    "its adapters are in subfolders; name one of them, such as {example}"
                ));
            }
            let weights = ADAPTER_WEIGHTS.join(" or ");
            return Err(format!(
                "it is not a PEFT adapter, which has {ADAPTER_CONFIG} and {weights}"
            ));
        };
        let mut side_files = self.side_files();
        side_files.push(self.path(ADAPTER_CONFIG));
        Ok(Needed { side_files, weights: vec![self.path(weights)], index: None })
    }

    /// A checkpoint's files, with the same choice among several sets of weights as opening the
    /// folder makes.
    fn checkpoint(&self, id: &str) -> Result<Needed, Problem> {
        let is_candidate = |name: &str| !name.contains('/') && may_be_for_transformers(name);
        let usual = |suffix: &str| self.names.get(&*format!("model{suffix}")).copied();
        let only = |suffix: &str| {
            let names = self.names.iter().copied();
            match names
                .filter(|name| is_candidate(name) && name.ends_with(suffix))
                .collect::<Vec<_>>()[..]
            {
                [name] => Some(name),
                _ => usual(suffix),
            }
        };
        // An adapter in a model's folder is part of the model.
        let mut needed = self
            .adapter()
            .unwrap_or_else(|_| Needed { side_files: self.side_files(), ..Needed::default() });
        let index = only(".safetensors.index.json").filter(|_| usual(".safetensors").is_none());
        let main = index.or(only(".safetensors")).map(String::from);
        let main = main.or_else(|| other_weights(|name| self.names.contains(name)));
        let main = main.ok_or_else(|| self.why_no_checkpoint(id))?;
        if main.starts_with(MISTRAL_STEM) {
            needed.side_files.push(self.path(MISTRAL_PARAMS));
        }
        if main.ends_with(INDEX_ENDING) {
            needed.index = Some(self.path(&main));
        } else {
            needed.weights.push(self.path(&main));
        }
        Ok(needed)
    }

    fn why_no_checkpoint(&self, id: &str) -> Problem {
        let ending = |suffixes: &[&str]| -> Vec<_> {
            let has_suffix = |name: &&&str| suffixes.iter().any(|suffix| name.ends_with(suffix));
            let names = self.names.iter().filter(has_suffix);
            names.map(|name| format!("hf:{id}/{}", self.path(name))).collect()
        };
        let safetensors = ending(&[".safetensors"]);
        let others = ending(&[".gguf", ".onnx", ".pt", ".pth"]);
        if self.adapter_weights().is_some() {
            format!("it is an adapter; name its base model, and pass this to {LORA}")
        } else if !safetensors.is_empty() {
            format!(
                "its safetensors files are not one model in transformers' layout; name one of \
                 them or its folder: {}",
                some_of(&safetensors)
            )
        } else if !others.is_empty() {
            format!("it has no safetensors weights; name one of its files: {}", some_of(&others))
        } else {
            format!("it has no safetensors weights, and no {PYTORCH_WEIGHTS}")
        }
    }
}
