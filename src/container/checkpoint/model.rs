//! A checkpoint that is open: its tensors, its config, and the files around them.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{CONFIG, absolute, is_present, name_of};
use super::json::{self, Json, Object};
use super::links::check_is_inside;
use super::overlay::Overlay;
use super::safetensors::Tensor;
use super::setting::{Setting, setting_in_config};
use super::side_files::SideFiles;
use super::weight_files::{MISTRAL_PARAMS, WeightFile, is_pytorch};
use crate::container::{Fault, Problem};
use crate::error::Result;
use crate::io::Source;

/// The key in a file's header whose text is a JSON object, with a marker for each quantized module.
pub const COMFY_MARKERS_KEY: &str = "_quantization_metadata";

#[derive(Clone)]
pub struct Checkpoint {
    /// The folder or the file that was opened.
    pub path: PathBuf,
    /// None for a single file with no `config.json` beside it.
    pub folder: Option<PathBuf>,
    pub config: Object,
    pub format: CheckpointFormat,
    /// The name of its index, if it has one.
    pub index: Option<OsString>,
    /// The name of that index in a new checkpoint.
    pub new_index: Option<OsString>,
    /// Never empty.
    pub shards: Vec<Shard>,
    pub tensors: Vec<Tensor>,
    /// The other components, if `path` is a diffusers pipeline and this is its first denoiser.
    pub pipeline: Option<Box<Pipeline>>,
    /// What merged adapters have changed besides the tensors and the config.
    pub overlay: Overlay,
    /// For a quantized weight whose rows are stored in another order than transformers', by its name
    /// once it is decoded: which stored row each row is.
    pub row_orders: Arc<HashMap<String, Arc<[usize]>>>,
    /// The JSON files, by name, that transformers would need and that Mistral's format only implies.
    pub implied_files: Object,
    /// The indices of `tensors`, in the order of their names.
    by_name: Vec<usize>,
}

/// How a checkpoint is stored. Whichever it is, its config and its tensors are transformers'.
#[derive(Clone, PartialEq)]
pub enum CheckpointFormat {
    Safetensors,
    PyTorch,
    /// With an `obstacle`, it has no config and its tensors are as stored.
    Mistral {
        obstacle: Option<Problem>,
    },
}

#[derive(Clone)]
pub struct Shard {
    /// The name under which a loader looks for it in a new checkpoint.
    pub name: OsString,
    pub file: Arc<Source>,
    pub metadata: Option<Json>,
    /// How each module is quantized, if the header says so for ComfyUI. Null otherwise.
    pub comfy_markers: Arc<Json>,
}

/// All of a diffusers pipeline but its first denoiser. Each component has a subfolder.
#[derive(Clone)]
pub struct Pipeline {
    /// The subfolder of the first denoiser.
    pub name: String,
    pub later_denoisers: Vec<Denoiser>,
    /// The files outside the denoisers.
    pub files: SideFiles,
    /// The size of those that are copied.
    pub bytes: u64,
}

#[derive(Clone)]
pub struct Denoiser {
    /// Its subfolder.
    pub name: String,
    pub model: Checkpoint,
}

impl Checkpoint {
    /// Reads the config, and the header of each file. `files` has the name of each [`Shard`].
    pub fn read(
        path: &Path,
        folder: Option<&Path>,
        index: Option<OsString>,
        files: Vec<(OsString, Arc<Source>)>,
    ) -> Result<Self> {
        let config = match folder.map(|folder| folder.join(CONFIG)) {
            Some(path) if is_present(&path) => json::read(&path)?,
            _ => Object::default(),
        };
        let mut shards = Vec::new();
        let mut tensors = Vec::new();
        let mut format = CheckpointFormat::Safetensors;
        for (name, file) in files {
            let WeightFile { metadata, tensors: own_tensors } =
                WeightFile::read(&file, shards.len())?;
            if is_pytorch(&file) {
                format = CheckpointFormat::PyTorch;
            }
            tensors.extend(own_tensors);
            let markers = metadata.as_ref().and_then(|all| all.get(COMFY_MARKERS_KEY)?.as_str());
            let comfy_markers = markers.and_then(|text| json::parse(text).ok()).unwrap_or_default();
            shards.push(Shard { name, file, metadata, comfy_markers: comfy_markers.into() });
        }
        let by_name = in_order_of_names(&tensors);
        for &[earlier, later] in by_name.array_windows() {
            let Tensor { name, data, .. } = &tensors[later];
            if *name == tensors[earlier].name {
                let fault = Fault::of_tensor(name, "is in another shard too");
                return Err(fault.in_file(data.source.path()));
            }
        }
        Ok(Self {
            path: path.into(),
            folder: folder.map(Into::into),
            config,
            format,
            new_index: index.clone(),
            index,
            shards,
            tensors,
            pipeline: None,
            overlay: Overlay::default(),
            row_orders: Arc::default(),
            implied_files: Object::default(),
            by_name,
        })
    }

    /// The same files and config, with other tensors.
    pub fn with_tensors(&self, tensors: Vec<Tensor>) -> Self {
        Self { by_name: in_order_of_names(&tensors), tensors, ..self.clone() }
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        let place = self.by_name.binary_search_by_key(&name, |&index| &self.tensors[index].name);
        place.ok().map(|place| &self.tensors[self.by_name[place]])
    }

    pub fn has_tensor_starting_with(&self, start: &str) -> bool {
        let name_of = |&index: &usize| &*self.tensors[index].name;
        let first = self.by_name.partition_point(|index| name_of(index) < start);
        self.by_name.get(first).is_some_and(|index| name_of(index).starts_with(start))
    }

    /// The name of the file that its config comes from.
    pub fn config_file(&self) -> &'static str {
        if matches!(self.format, CheckpointFormat::Mistral { .. }) {
            MISTRAL_PARAMS
        } else {
            CONFIG
        }
    }

    /// Refuses a model in Mistral's format that has no equivalent in transformers.
    pub fn check_format(&self) -> Result<(), Problem> {
        match &self.format {
            CheckpointFormat::Mistral { obstacle: Some(obstacle) } => Err(obstacle.clone()),
            _ => Ok(()),
        }
    }

    /// A setting of its config. An absent or null key gives None.
    pub fn setting<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>, Problem> {
        setting_in_config(&self.config, key)
    }

    /// The value of the first of these keys that the config has.
    pub fn first_setting<'a, T: Setting<'a>>(
        &'a self,
        keys: &[&str],
    ) -> Result<Option<T>, Problem> {
        keys.iter().find_map(|key| self.setting(key).transpose()).transpose()
    }

    /// The path in a form that ends in a name, which `.` and `..` do not.
    pub fn absolute_path(&self) -> PathBuf {
        absolute(&self.path)
    }

    pub fn name(&self) -> OsString {
        self.overlay.name_after(self.base_name())
    }

    /// Its name without any adapter's.
    pub fn base_name(&self) -> OsString {
        name_of(&self.path)
    }

    /// The path of one of the small files beside the weights, if the model has it.
    pub fn side_file(&self, name: impl AsRef<Path>) -> Option<PathBuf> {
        self.overlay.locate(self.folder.as_deref(), name.as_ref())
    }

    /// The files in its folder, but for those that a new checkpoint writes anew or takes from an
    /// adapter.
    pub fn side_files(&self) -> Result<SideFiles> {
        let Some(folder) = &self.folder else { return Ok(SideFiles::default()) };
        let shards = self.shards.iter().filter_map(|shard| shard.file.path().file_name());
        let configs = [CONFIG.as_ref(), self.config_file().as_ref()];
        let rewritten: BTreeSet<_> = shards.chain(self.index.as_deref()).chain(configs).collect();
        let mut files = SideFiles::of(folder)?;
        files.retain(|name| {
            !rewritten.contains(name.as_os_str()) && !self.overlay.hides(folder, name)
        });
        Ok(files)
    }

    /// Gives the model the adapter's name and the files that were saved with it. Tells whether a
    /// tokenizer is among them.
    pub fn overlay_with(&mut self, adapter: &Path) -> Result<bool> {
        self.overlay.add(adapter, self.folder.as_deref())
    }

    /// Refuses a config, an index or a shard that is a link out of the model's folder. A file that
    /// the user has named may lead anywhere.
    pub fn check_links(&self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let root = if self.pipeline.is_some() { &self.path } else { folder };
        let index = self.index.iter().map(|name| folder.join(name));
        let shards = self.shards.iter().map(|shard| shard.file.path().to_path_buf());
        for path in index.chain(shards).chain([folder.join(self.config_file())]) {
            if path != self.path {
                check_is_inside(root, &path)?;
            }
        }
        for denoiser in self.pipeline.iter().flat_map(|pipeline| &pipeline.later_denoisers) {
            check_is_inside(root, &root.join(&denoiser.name))?;
            denoiser.model.check_links()?;
        }
        Ok(())
    }
}

fn in_order_of_names(tensors: &[Tensor]) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..tensors.len());
    indices.sort_by_key(|&index| &tensors[index].name);
    indices
}
