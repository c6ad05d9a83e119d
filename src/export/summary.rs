//! The description of a plan's outputs. These types are also the JSON that the command line prints.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::format::scheme::Scheme;
use crate::io::OutputFile;
use crate::loader::llama_cpp::RunMemory;

/// A model that a plan will write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Output {
    /// Where it goes. Of several files, this is the one that programs open.
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    /// Its type, under its usual name. A mix that is copied from a GGUF file has its publisher's name for it.
    #[serde(rename = "type")]
    pub type_name: String,
    /// What it is to the model beside it, if it is no model of its own: `mmproj`. Such outputs come
    /// after the models.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub companion: Option<&'static str>,
    /// The recipe that chose its formats, if the container has recipes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipe: Option<String>,
    /// The layout of a checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<&'static str>,
    /// What the type of a checkpoint means in that layout, and with these options.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheme: Option<Scheme>,
    /// The programs that load a quantized checkpoint: `transformers`, `vLLM`, `diffusers`,
    /// `MindIE-SD`, `mlx-lm` or `ComfyUI`. A warning may add a condition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loaders: Option<Vec<&'static str>>,
    /// How many tokens of text the model is run over to calibrate this output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration_tokens: Option<usize>,
    /// The KL divergence that a size target expects of its mix, if it has run the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_kld: Option<f64>,
    /// For an embedder, the cosine of its embeddings that a size target expects instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_cosine: Option<f64>,
    /// For a reranker, the correlation of its scores that a size target expects instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_correlation: Option<f64>,
    /// For a memory target: what llama.cpp needs besides the weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_memory: Option<RunMemory>,
    /// What it is run for, if it is a model of text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// The type of an earlier GGUF output of the same job that has the very same tensors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub same_as: Option<String>,
    /// What its user should know about it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// Its size on disk, over all its files.
    pub bytes: u64,
    /// The mean bits per weight over all its tensors, with scales included.
    pub bits_per_weight: f64,
    /// Its tensors, in the order of the file.
    pub tensors: Vec<PlannedTensor>,
    /// What becomes of its nodes, if the container has a graph.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<Nodes>,
}

/// What a model of text is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// A language model with a chat template.
    Chat,
    /// A language model with none, or a checkpoint of any language model.
    Completion,
    /// An embedder.
    Embedding,
    /// A reranker.
    Reranking,
}

/// What becomes of one tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// Its name, exactly as in the model. It may hold control characters, so escape it before
    /// showing it.
    pub name: String,
    /// Its dimensions, in the container's own order.
    pub shape: Vec<usize>,
    /// Its format in the source.
    pub from: String,
    /// Its format in the output.
    pub to: String,
    /// Whether its format in the output is a quantized one.
    pub quantized: bool,
    /// Its size in the output.
    pub bytes: u64,
    /// Why it has that format.
    pub reason: String,
}

/// What becomes of a graph.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Nodes {
    /// How many nodes of each operator the source has, subgraphs included.
    pub before: BTreeMap<String, usize>,
    /// How many nodes of each operator the output has, subgraphs included.
    pub after: BTreeMap<String, usize>,
    /// Nodes that have a weight, and yet stay as they are.
    pub left_alone: Vec<LeftAlone>,
}

/// A node that stays as it is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LeftAlone {
    /// Its name, which may be empty.
    pub name: String,
    /// Its operator.
    pub op: String,
    /// Why it stays.
    pub reason: String,
}

impl Output {
    pub(super) fn new(
        files: &[OutputFile],
        type_name: String,
        tensors: Vec<PlannedTensor>,
    ) -> Self {
        let path = files.last().map(|file| file.path.clone()).unwrap_or_default();
        let bytes = files.iter().map(|file| file.len).sum();
        let weights: usize =
            tensors.iter().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
        let tensor_bytes: u64 = tensors.iter().map(|tensor| tensor.bytes).sum();
        let bits_per_weight = 8.0 * tensor_bytes as f64 / weights.max(1) as f64;
        Self {
            path,
            type_name,
            companion: None,
            recipe: None,
            layout: None,
            scheme: None,
            loaders: None,
            calibration_tokens: None,
            predicted_kld: None,
            predicted_cosine: None,
            predicted_correlation: None,
            run_memory: None,
            task: None,
            same_as: None,
            notes: Vec::new(),
            bytes,
            bits_per_weight,
            tensors,
            nodes: None,
        }
    }

    /// For two outputs of one job. In GGUF a tensor's bytes then follow from its format alone.
    pub(crate) fn has_the_tensors_of(&self, other: &Self) -> bool {
        let is_gguf = |output: &Self| output.recipe.is_some() && output.layout.is_none();
        let is_same = |(own, other): (&PlannedTensor, &PlannedTensor)| {
            own.name == other.name && own.to == other.to
        };
        is_gguf(self)
            && is_gguf(other)
            && self.tensors.len() == other.tensors.len()
            && self.tensors.iter().zip(&other.tensors).all(is_same)
    }
}

/// Serializes a path lossily, so that one that is not UTF-8 does not fail a report.
fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
