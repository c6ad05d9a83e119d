//! A Hugging Face checkpoint: a folder of safetensors files, with their config and tokenizer.

mod code;
pub mod json;
mod links;
pub mod local_paths;
mod model_files;
mod overlay;
mod pipeline;
pub mod safetensors;
pub mod setting;
mod side_files;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::{Fault, explain_non_model};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::names::strip_suffix;
pub use links::check_is_inside;
pub use model_files::is_side_file;
pub use overlay::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_CONFIG, Overlay};
use pipeline::PIPELINE_INDEX;
pub use pipeline::Pipeline;
pub use safetensors::{Dtype, Tensor};
pub use side_files::is_config;

pub const CONFIG: &str = "config.json";
const USUAL_NAME: &str = "model.safetensors";
const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";
const INDEX_SUFFIX: &str = ".safetensors.index.json";

#[derive(Clone)]
pub struct Checkpoint {
    /// The folder or the file that was opened.
    pub path: PathBuf,
    /// None for a single file with no `config.json` beside it.
    pub folder: Option<PathBuf>,
    pub config: Map<String, Value>,
    /// The name of the `*.safetensors.index.json` file, if there is one.
    pub index: Option<OsString>,
    /// Never empty.
    pub shards: Vec<Shard>,
    pub tensors: Vec<Tensor>,
    /// What surrounds it, if `path` is a pipeline of diffusers.
    pub pipeline: Option<Box<Pipeline>>,
    /// What merged adapters have changed besides the tensors and the config.
    pub overlay: Overlay,
    /// The indices of `tensors`, in the order of their names.
    by_name: Vec<usize>,
}

#[derive(Clone)]
pub struct Shard {
    /// The name under which a loader looks for it.
    pub name: OsString,
    pub file: Arc<Source>,
    pub metadata: Option<Value>,
}

impl Checkpoint {
    pub fn open_folder(folder: &Path) -> Result<Self> {
        let is_pipeline = folder.join(PIPELINE_INDEX).exists() && !has_config(folder);
        if is_pipeline { pipeline::open(folder) } else { Self::open_model(folder) }
    }

    fn open_model(folder: &Path) -> Result<Self> {
        let names = side_files::names_in(folder)?;
        let ending = |suffix: &str| -> Vec<_> {
            names.iter().filter(|it| it.as_encoded_bytes().ends_with(suffix.as_bytes())).collect()
        };
        let only = |suffix: &str| match ending(suffix)[..] {
            [name] => Some(name),
            // Beside these may be a variant, such as `.fp16.safetensors`.
            _ => ["model", DIFFUSERS_STEM]
                .iter()
                .find_map(|stem| names.get(OsStr::new(&format!("{stem}{suffix}")))),
        };
        let index = only(INDEX_SUFFIX).filter(|_| !names.contains(OsStr::new(USUAL_NAME)));
        let index = index.or(only(".safetensors.index.fp16.json")
            .or(only(".safetensors.index.bf16.json"))
            .filter(|_| only(".safetensors").is_none()));
        let (shards, listed) = match (index, only(".safetensors")) {
            (Some(index), _) => read_index(&folder.join(index))?,
            (None, Some(name)) => (BTreeSet::from([name.clone()]), Vec::new()),
            (None, None) => {
                let problem = if !ending(".safetensors").is_empty() {
                    "it has several safetensors files and no index; name one of them"
                } else if !ending(".bin").is_empty() {
                    "its weights are PyTorch pickles; save the model as safetensors"
                } else {
                    "it is a folder with no safetensors file"
                };
                return Err(Error::input(folder, problem));
            }
        };
        let files = shards.into_iter().map(|name| Ok((open_shard(&folder.join(&name))?, name)));
        let model =
            Self::read(folder, Some(folder), index.cloned(), files.collect::<Result<_>>()?)?;
        match listed.iter().find(|name| model.tensor(name).is_none()) {
            Some(name) => Err(Error::input(
                folder,
                format!("its index lists tensor '{name}', which no shard has"),
            )
            .in_tensor(name)),
            None => Ok(model),
        }
    }

    /// If a `config.json` is beside the file, the rest of that folder is part of the model.
    pub fn open_file(file: Arc<Source>) -> Result<Self> {
        let path = file.path().to_owned();
        let folder = path.with_file_name(".");
        let name = path.file_name().unwrap_or_default();
        if name.to_string_lossy().contains("-of-0") {
            return Err(Error::input(&path, "it is one shard of a checkpoint; name the folder"));
        }
        let is_for_diffusers = name.as_encoded_bytes().starts_with(DIFFUSERS_STEM.as_bytes());
        let name = if is_for_diffusers { name } else { USUAL_NAME.as_ref() };
        let folder = Some(&*folder).filter(|folder| has_config(folder));
        Self::read(&path, folder, None, vec![(file, name.into())])
    }

    fn read(
        path: &Path,
        folder: Option<&Path>,
        index: Option<OsString>,
        files: Vec<(Arc<Source>, OsString)>,
    ) -> Result<Self> {
        let config = folder.filter(|folder| has_config(folder)).map(|folder| folder.join(CONFIG));
        let config = config.map(|path| json::read(&path)).transpose()?.unwrap_or_default();
        let (mut shards, mut tensors) = (Vec::new(), Vec::new());
        for (file, name) in files {
            let (metadata, own) =
                safetensors::read(&file, shards.len()).map_err(|it| it.in_file(file.path()))?;
            tensors.extend(own);
            shards.push(Shard { name, file, metadata });
        }
        let by_name = in_order_of_names(&tensors);
        if let Some(pair) = by_name.windows(2).find(|it| tensors[it[0]].name == tensors[it[1]].name)
        {
            let Tensor { name, data, .. } = &tensors[pair[1]];
            return Err(
                Fault::of_tensor(name, "is in another shard too").in_file(data.source.path())
            );
        }
        Ok(Self {
            path: path.into(),
            folder: folder.map(Into::into),
            config,
            index,
            shards,
            tensors,
            pipeline: None,
            overlay: Overlay::default(),
            by_name,
        })
    }

    /// The path in a form that ends in a name, which `.` and `..` do not.
    pub fn absolute_path(&self) -> PathBuf {
        absolute(&self.path)
    }

    /// The same files and config, with other tensors.
    pub fn with_tensors(&self, tensors: Vec<Tensor>) -> Self {
        Self { by_name: in_order_of_names(&tensors), tensors, ..self.clone() }
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        let place = self.by_name.binary_search_by_key(&name, |&index| &self.tensors[index].name);
        place.ok().map(|place| &self.tensors[self.by_name[place]])
    }

    pub fn name(&self) -> OsString {
        self.overlay.name_after(self.base_name())
    }

    /// Its name without any adapter's.
    pub fn base_name(&self) -> OsString {
        name_of(&self.path)
    }
}

fn absolute(path: &Path) -> PathBuf {
    let absolute = match std::path::absolute(path) {
        Ok(path) if path.file_name().is_some() => Ok(path),
        // Only Unix leaves `..` in. So no `\\?\` of Windows gets into the output's name.
        _ => path.canonicalize(),
    };
    absolute.unwrap_or_else(|_| path.into())
}

/// Of a model or an adapter. In the Hugging Face cache, where folders are hashes, the repository's.
fn name_of(path: &Path) -> OsString {
    let path = absolute(path);
    let repository =
        |it: &OsStr| Some(it.to_str()?.strip_prefix("models--")?.rsplit("--").next()?.into());
    let own = path.iter().rfind(|part| *part != USUAL_NAME).unwrap_or_default();
    let cached = path.iter().rev().take(4).find_map(repository);
    cached.or(strip_suffix(own, ".safetensors")).unwrap_or(own.into())
}

fn in_order_of_names(tensors: &[Tensor]) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..tensors.len());
    indices.sort_by_key(|&index| &tensors[index].name);
    indices
}

/// The names of the shards, and those of the tensors.
pub fn read_index(index: &Path) -> Result<(BTreeSet<OsString>, Vec<String>)> {
    let json = json::read(index)?;
    let places = json.get("weight_map").and_then(Value::as_object).filter(|map| !map.is_empty());
    let places = places.ok_or_else(|| Error::input(index, "it has no weight_map"))?;
    let name = |place: &Value| match place.as_str() {
        Some(name) if Path::new(name).file_name() == Some(name.as_ref()) => Ok(name.into()),
        _ => {
            Err(Error::input(index, format!("it names {place}, which is not a file in its folder")))
        }
    };
    Ok((places.values().map(name).collect::<Result<_>>()?, places.keys().cloned().collect()))
}

fn open_shard(path: &Path) -> Result<Arc<Source>> {
    if !path.exists() {
        return Err(Error::input(path, "this shard of the model is missing; download it again"));
    }
    let file = Source::open(path)?;
    if safetensors::looks_like_safetensors(&file) {
        Ok(Arc::new(file))
    } else {
        Err(Error::input(path, explain_non_model(&file).unwrap_or("it is not a safetensors file")))
    }
}

/// A dangling link counts, so that an interrupted download is reported.
fn has_config(folder: &Path) -> bool {
    folder.join(CONFIG).symlink_metadata().is_ok()
}
