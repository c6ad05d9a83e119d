//! Which files of a repository a job needs. Many hold the same weights several times over.

use std::collections::BTreeSet;

use super::repository::Repository;
use crate::container::Problem;
use crate::container::checkpoint::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, is_side_file};
use crate::container::gguf::shard_path;
use crate::error::some_of;
use crate::error::terms::LORA;

/// What a name on the hub stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wanted {
    /// A safetensors checkpoint, or a GGUF or ONNX file with its shards or external data.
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
    let folder = RemoteFolder::new(files, path.rsplit_once('/').map_or("", |(folder, _)| folder));
    let is_checkpoint = path.ends_with(".safetensors") && folder.names.contains(CONFIG);
    let mut side_files = if is_checkpoint { folder.side_files() } else { Vec::new() };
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
        self.names.iter().filter(|name| is_side_file(name)).map(|name| self.path(name)).collect()
    }

    fn has_adapter(&self) -> bool {
        self.names.contains(ADAPTER_CONFIG) && self.names.contains(ADAPTER_WEIGHTS)
    }

    fn adapter(&self) -> Result<Needed, Problem> {
        if !self.has_adapter() {
            let inner = self.names.iter().filter_map(|name| name.strip_suffix(ADAPTER_CONFIG));
            if let Some(folder) = inner.filter(|folder| folder.ends_with('/')).max() {
                let example = self.path(folder);
                return Err(format!(
                    "its adapters are in subfolders; name one of them, such as {example}"
                ));
            }
            return Err(format!(
                "it is not a PEFT adapter, which has {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
            ));
        }
        let mut side_files = self.side_files();
        side_files.push(self.path(ADAPTER_CONFIG));
        Ok(Needed { side_files, weights: vec![self.path(ADAPTER_WEIGHTS)], index: None })
    }

    /// A checkpoint's files, with the same choice among several sets of weights as opening the
    /// folder makes.
    fn checkpoint(&self, id: &str) -> Result<Needed, Problem> {
        // Mistral's `consolidated` files are the same weights under other names.
        let is_candidate = |name: &str| {
            !name.contains('/') && !name.starts_with("consolidated") && name != ADAPTER_WEIGHTS
        };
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
        match (index, only(".safetensors")) {
            (Some(index), _) => needed.index = Some(self.path(index)),
            (None, Some(name)) => needed.weights.push(self.path(name)),
            (None, None) => return Err(self.why_no_checkpoint(id)),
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
        let others = ending(&[".gguf", ".onnx"]);
        if self.has_adapter() {
            format!("it is an adapter; name its base model, and pass this to {LORA}")
        } else if !safetensors.is_empty() {
            format!(
                "its safetensors files are not one model in transformers' layout; name one of \
                 them or its folder: {}",
                some_of(&safetensors)
            )
        } else if !others.is_empty() {
            format!("it has no safetensors weights; name one of its files: {}", some_of(&others))
        } else if !ending(&[".bin"]).is_empty() {
            "it has no safetensors weights, only PyTorch pickles".into()
        } else {
            "it has no safetensors weights".into()
        }
    }
}
