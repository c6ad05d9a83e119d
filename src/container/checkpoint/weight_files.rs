//! The files that may hold a model's weights: what they are called, and how one is read.

use std::sync::Arc;

use super::json::Json;
use super::pytorch::{self, looks_like_pytorch};
use super::safetensors::{self, Tensor, looks_like_safetensors};
use crate::container::explain_non_model;
use crate::error::{Error, Result};
use crate::io::Source;

/// The file in which transformers saves a model that has one shard.
pub const USUAL_WEIGHTS: &str = "model.safetensors";
/// The same before transformers 4.35.
pub const PYTORCH_WEIGHTS: &str = "pytorch_model.bin";
/// What diffusers calls a model's weights, where transformers says `model`.
pub const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";
/// PEFT's files, in its order of preference.
pub const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// The config of Mistral's own format.
pub const MISTRAL_PARAMS: &str = "params.json";
pub const MISTRAL_STEM: &str = "consolidated";
pub const MISTRAL_WEIGHTS: &str = "consolidated.safetensors";

/// How the name of an index ends.
pub const INDEX_ENDING: &str = ".index.json";

/// Whether a safetensors file of this name, or its index, may be a model in transformers' layout.
/// Mistral's files are the same weights under other names.
pub fn may_be_for_transformers(name: &str) -> bool {
    !name.starts_with(MISTRAL_STEM) && !ADAPTER_WEIGHTS.contains(&name)
}

/// The weights or the index to take from a folder that has no safetensors for transformers. `has`
/// tells whether the folder has a file.
pub fn other_weights(has: impl Fn(&str) -> bool) -> Option<String> {
    let mistral = has(MISTRAL_PARAMS).then_some(MISTRAL_WEIGHTS);
    let diffusers = format!("{DIFFUSERS_STEM}.bin");
    let candidates = mistral.into_iter().chain([PYTORCH_WEIGHTS, &diffusers]);
    let mut names = candidates.flat_map(|name| [name.into(), format!("{name}{INDEX_ENDING}")]);
    names.find(|name| has(name))
}

/// What a safetensors file or a PyTorch file holds.
pub struct WeightFile {
    pub metadata: Option<Json>,
    /// In the order of their data.
    pub tensors: Vec<Tensor>,
}

impl WeightFile {
    /// Tells the format from the content. `shard` is the file's index among a checkpoint's.
    pub fn read(file: &Arc<Source>, shard: usize) -> Result<Self> {
        let read = if looks_like_safetensors(file) {
            safetensors::read(file, shard).map(|(metadata, tensors)| Self { metadata, tensors })
        } else if looks_like_pytorch(file) {
            pytorch::read(file, shard).map(|tensors| Self { metadata: None, tensors })
        } else {
            let problem = explain_non_model(file);
            let problem = problem.unwrap_or("it is not a safetensors file or a PyTorch file");
            return Err(Error::input(file.path(), problem));
        };
        read.map_err(|fault| fault.in_file(file.path()))
    }
}

/// The length at the start of a safetensors file may happen to look like the start of a pickle.
pub fn is_pytorch(bytes: &[u8]) -> bool {
    looks_like_pytorch(bytes) && !looks_like_safetensors(bytes)
}
