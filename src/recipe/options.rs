//! What a user may ask of a plan.

use std::path::PathBuf;

use super::catalog::Kind;
use crate::backend::chunk::Search;
use crate::engine::Task;
use crate::error::{Error, Result};

/// What to make of a model, besides its type. Each field is the command-line flag of that name.
/// One that means nothing for the model's container is an error, so that it is never ignored.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Tensors or nodes that get another type. The first match wins.
    pub tensor_types: Vec<Override>,
    /// Keep progress beside the outputs, and go on from any that is there.
    pub resume: bool,

    /// How widely the scales of integer formats are searched.
    pub effort: Effort,
    /// GGUF and checkpoints: a text to run the model over, for error feedback and the like.
    pub calibration: Option<PathBuf>,
    /// With `calibration`: a tokenizer.json to use instead of the model's own vocabulary.
    pub tokenizer: Option<PathBuf>,
    /// With `calibration`: the most chunks of 512 tokens to run; by default 128.
    pub chunks: Option<usize>,
    /// GGUF and checkpoints: statistics of the layers' inputs, in place of `calibration`.
    pub stats: Option<PathBuf>,
    /// GGUF, and AWQ: an importance matrix from llama-imatrix, in either of its layouts.
    pub imatrix: Option<PathBuf>,
    /// GGUF: the base type for every tensor, instead of the mix.
    pub pure: bool,
    /// GGUF and checkpoints: a TOML file; or `llama.cpp`, `acestep` or `generic`, one of which is
    /// chosen for a GGUF model by default.
    pub recipe: Option<PathBuf>,
    /// GGUF: convert tensors that are already quantized.
    pub allow_requantize: bool,
    /// GGUF: keep `output.weight` as it is.
    pub leave_output_tensor: bool,
    /// GGUF: the format of `output.weight`.
    pub output_tensor_type: Option<String>,
    /// GGUF: the format of the token embedding.
    pub token_embedding_type: Option<String>,
    /// GGUF: use the imatrix only for tensors with this in their names.
    pub include_weights: Vec<String>,
    /// GGUF: use no imatrix for tensors with this in their names.
    pub exclude_weights: Vec<String>,
    /// GGUF: layers to drop.
    pub prune_layers: Vec<usize>,
    /// GGUF: write the same shards as the input has, instead of one file.
    pub keep_split: bool,
    /// GGUF: write shards of at most this many bytes.
    pub split_max_size: Option<u64>,
    /// GGUF: metadata to set, where TYPE is `int`, `float`, `bool` or `str`.
    pub override_kv: Vec<String>,
    /// GGUF, for the type `auto`: the most bytes that the output may have.
    pub target_size: Option<u64>,
    /// GGUF, for the type `auto`: the most bits per weight.
    pub target_bpw: Option<f64>,
    /// GGUF: also write a recipe that reproduces the choice of formats.
    pub save_recipe: Option<PathBuf>,

    /// ONNX and checkpoints: how many weights share a scale.
    pub block_size: Option<usize>,
    /// ONNX and checkpoints: only these nodes or weights, each an exact name or a regular expression.
    pub include: Vec<String>,
    /// ONNX and checkpoints: not these nodes or weights.
    pub exclude: Vec<String>,

    /// Checkpoints: `compressed-tensors`, `bitsandbytes` or `ascend`; by default the first that can
    /// hold the type.
    pub layout: Option<String>,
    /// Checkpoints: one scale for each output, instead of groups.
    pub per_channel: bool,
    /// Checkpoints: zero points.
    pub asymmetric: bool,

    /// ONNX: no zero points.
    pub symmetric: bool,
    /// ONNX: the attribute of MatMulNBits that lets it compute in less precision.
    pub accuracy_level: Option<u8>,
    /// ONNX: any of `matmul`, `gemm`, `gather`, `conv` and `all`; by default the first two.
    pub ops: Vec<String>,
    /// ONNX: one scale for each weight of `int8-dynamic`, instead of one for each channel.
    pub per_tensor: bool,
    /// ONNX: seven bits for the weights of `int8-dynamic`.
    pub reduce_range: bool,
    /// ONNX: int8 instead of uint8 for the weights of integer products, as `quantize_dynamic`
    /// writes them. On x86 without VNNI such products saturate.
    pub signed_weights: bool,
    /// ONNX: standard DequantizeLinear instead of Microsoft's operators.
    pub qdq: bool,
    /// ONNX: weights go to `<file name>.data` even if the model is under 2 GiB.
    pub external_data: bool,
}

/// How much work goes into the scales of a format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effort {
    /// The search of the replaced tool, and so its bytes.
    #[default]
    Reference,
    /// A wider search, for the formats where it makes a better model.
    High,
    /// A shorter search in integers, for about the quality of the reference at several times its
    /// speed. The output matrix, formats that only round, and the lattices stay as they are.
    Fast,
}

impl Effort {
    /// Tells whether that changes any of the tasks.
    pub(crate) fn apply_to(self, tasks: &mut [Task]) -> bool {
        let search = match self {
            Self::Fast => Search::Fast,
            Self::Reference => return false,
            Self::High => Search::High,
        };
        // The matrix that gives the logits can cause over half of a model's KL divergence, and any
        // other rounding of it, however good, moves that by several percent either way.
        let position = |name| tasks.iter().position(|task| task.name == name);
        let head = position("output.weight").or(position("token_embd.weight"));
        let is_spared = |index| self == Self::Fast && Some(index) == head;
        let open = tasks.iter_mut().enumerate().filter(|&(index, _)| !is_spared(index));
        open.fold(false, |so_far, (_, task)| task.prefer(search) | so_far)
    }

    /// As `--effort` spells it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fast => "fast",
            Self::Reference => "reference",
            Self::High => "high",
        }
    }
}

/// One `--tensor-type` or `--tensor-type-file`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Override {
    /// `REGEX=TYPE`.
    Item(String),
    /// A text file with such items between white space.
    File(PathBuf),
}

impl Override {
    fn file(&self) -> Option<&PathBuf> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

impl Options {
    pub(crate) fn has_target(&self) -> bool {
        self.target_size.is_some() || self.target_bpw.is_some()
    }

    pub(crate) fn checked_block_size(&self) -> Result<Option<usize>> {
        match self.block_size {
            None | Some(16 | 32 | 64 | 128 | 256) => Ok(self.block_size),
            Some(size) => {
                Err(Error::Usage(format!("--block-size is 16, 32, 64, 128 or 256, not {size}")))
            }
        }
    }

    /// The files that these options have a job read.
    pub(crate) fn files(&self) -> impl Iterator<Item = PathBuf> {
        let overrides = self.tensor_types.iter().filter_map(Override::file);
        let files = [&self.imatrix, &self.recipe, &self.calibration, &self.tokenizer, &self.stats];
        files.into_iter().flatten().chain(overrides).cloned()
    }

    pub(crate) fn check_for(&self, container: Kind) -> Result<()> {
        use Kind::*;
        let flags: &[(&[Kind], _, _)] = &[
            (&[Gguf, Checkpoint], "imatrix", self.imatrix.is_some()),
            (&[Gguf, Checkpoint], "calibration", self.calibration.is_some()),
            (&[Gguf, Checkpoint], "stats", self.stats.is_some()),
            (&[Gguf], "pure", self.pure),
            (&[Gguf, Checkpoint], "recipe", self.recipe.is_some()),
            (&[Gguf], "allow-requantize", self.allow_requantize),
            (&[Gguf], "leave-output-tensor", self.leave_output_tensor),
            (&[Gguf], "output-tensor-type", self.output_tensor_type.is_some()),
            (&[Gguf], "token-embedding-type", self.token_embedding_type.is_some()),
            (&[Gguf], "include-weights", !self.include_weights.is_empty()),
            (&[Gguf], "exclude-weights", !self.exclude_weights.is_empty()),
            (&[Gguf], "prune-layers", !self.prune_layers.is_empty()),
            (&[Gguf], "split-max-size", self.split_max_size.is_some()),
            (&[Gguf], "keep-split", self.keep_split),
            (&[Gguf], "override-kv", !self.override_kv.is_empty()),
            (&[Gguf], "target-size", self.target_size.is_some()),
            (&[Gguf], "target-bpw", self.target_bpw.is_some()),
            (&[Gguf], "save-recipe", self.save_recipe.is_some()),
            (&[Onnx, Checkpoint], "block-size", self.block_size.is_some()),
            (&[Checkpoint], "layout", self.layout.is_some()),
            (&[Checkpoint], "per-channel", self.per_channel),
            (&[Checkpoint], "asymmetric", self.asymmetric),
            (&[Onnx], "symmetric", self.symmetric),
            (&[Onnx], "accuracy-level", self.accuracy_level.is_some()),
            (&[Onnx], "ops", !self.ops.is_empty()),
            (&[Onnx, Checkpoint], "include", !self.include.is_empty()),
            (&[Onnx, Checkpoint], "exclude", !self.exclude.is_empty()),
            (&[Onnx], "per-tensor", self.per_tensor),
            (&[Onnx], "reduce-range", self.reduce_range),
            (&[Onnx], "signed-weights", self.signed_weights),
            (&[Onnx], "qdq", self.qdq),
            (&[Onnx], "external-data", self.external_data),
        ];
        let name = container.with_article();
        match flags.iter().find(|(owners, _, is_set)| *is_set && !owners.contains(&container)) {
            Some((_, flag, _)) => {
                Err(Error::Usage(format!("--{flag} does not apply to {name} model")))
            }
            None => Ok(()),
        }
    }
}
