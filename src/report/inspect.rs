//! What a model holds, from its headers alone.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::weight::{Weight, bits_per_weight};
use super::{ggml, gguf, onnx, weights_of};
use crate::container::Container;
use crate::container::checkpoint::{CheckpointFormat, json};

/// What a model holds. Names and strings come straight from the file, so escape them before you
/// display them.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Contents {
    /// `gguf`, `onnx`, `safetensors` or `pytorch`; or `ggml`, `ggmf` or `ggjt` for a file from before GGUF.
    pub container: &'static str,
    /// Its size on disk, over all its files.
    pub bytes: u64,
    /// The mean over all its tensors, with scales included.
    pub bits_per_weight: f64,
    /// In the order of the file.
    metadata: Map<String, Value>,
    /// The type with the most bytes comes first.
    pub types: Vec<TypeTotal>,
    /// In the order of the file.
    pub tensors: Vec<StoredTensor>,
}

/// A tensor, together with any others that hold its scales and zero points.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StoredTensor {
    /// Its name.
    pub name: String,
    /// Its dimensions once decoded, in the container's own order.
    pub shape: Vec<usize>,
    /// Its format.
    #[serde(rename = "type")]
    pub type_name: String,
    /// Its size, with its scales and zero points.
    pub bytes: u64,
}

/// All the tensors of one format.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TypeTotal {
    /// The format.
    #[serde(rename = "type")]
    pub type_name: String,
    /// How many tensors have it.
    pub tensors: usize,
    /// How many weights they hold.
    pub weights: u64,
    /// Their size.
    pub bytes: u64,
}

impl Contents {
    /// Each key, with its value as JSON.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, String)> {
        self.metadata.iter().map(|(key, value)| (&**key, value.to_string()))
    }
}

pub fn inspect(model: &Container) -> Contents {
    let (container, metadata) = match model {
        Container::Gguf(model) => ("gguf", gguf::metadata(model)),
        Container::Ggml(model) => (model.magic, ggml::metadata(model)),
        Container::Onnx(model) => ("onnx", onnx::metadata(model)),
        Container::Checkpoint(model) => {
            let is_pytorch = model.format == CheckpointFormat::PyTorch;
            (if is_pytorch { "pytorch" } else { "safetensors" }, json::to_standard(&model.config))
        }
    };
    let weights = weights_of(model);
    let stored = |Weight { name, shape, type_name, bytes, .. }| StoredTensor {
        name,
        shape,
        type_name,
        bytes,
    };
    Contents {
        container,
        bytes: model.bytes(),
        bits_per_weight: bits_per_weight(&weights),
        metadata,
        types: totals(&weights),
        tensors: weights.into_iter().map(stored).collect(),
    }
}

fn totals(weights: &[Weight]) -> Vec<TypeTotal> {
    let mut by_name = BTreeMap::<_, TypeTotal>::new();
    for weight in weights {
        let total = by_name.entry(&weight.type_name).or_default();
        total.tensors += 1;
        total.weights = total.weights.saturating_add(weight.count() as u64);
        total.bytes += weight.bytes;
    }
    let named = |(name, total): (&String, _)| TypeTotal { type_name: name.clone(), ..total };
    let mut totals: Vec<_> = by_name.into_iter().map(named).collect();
    totals.sort_by_key(|total| Reverse(total.bytes));
    totals
}
