//! What a user may ask of a plan.

use std::path::PathBuf;

use super::catalog::ContainerKind;
use crate::backend::chunk::Search;
use crate::engine::Task;
use crate::error::terms::*;
use crate::error::{Error, Result};
use crate::runtime::Sample;

/// What to make of a model, besides its type. The command line has a flag for each field.
/// One that means nothing for the model's container is an error, so that it is never ignored.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Tensors or nodes that get another type. The first match wins.
    pub tensor_types: Vec<Override>,
    /// Keep progress beside the outputs, and go on from any that is there.
    pub resume: bool,

    /// How hard the scales of integer formats are searched for.
    pub effort: Effort,
    /// GGUF and checkpoints: a text to run the model over, for GPTQ, AWQ and the scales of
    /// activations.
    pub calibration: Option<PathBuf>,
    /// With `calibration`: a tokenizer.json to use instead of the model's own vocabulary.
    /// For a file from before GGUF: the model's tokenizer or its folder, for the merges.
    pub tokenizer: Option<PathBuf>,
    /// With `calibration`: the most sequences to run; by default 128.
    pub chunks: Option<usize>,
    /// With `calibration`: the tokens in each sequence; by default 512.
    pub context: Option<usize>,
    /// GGUF and checkpoints: statistics of the layers' inputs, in place of `calibration`.
    pub stats: Option<PathBuf>,
    /// GGUF, and AWQ: an importance matrix from llama-imatrix, in either of its layouts.
    pub imatrix: Option<PathBuf>,
    /// GGUF: the base type for every tensor, instead of the mix.
    pub pure: bool,
    /// GGUF and checkpoints: a TOML file; or `llama.cpp`, `acestep` or `generic`, one of which is
    /// chosen for a GGUF model by default.
    pub recipe: Option<PathBuf>,
    /// GGUF: convert tensors that are already quantized, in a GGUF file or in a checkpoint.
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
    /// GGUF: metadata to set, each as `KEY=TYPE:VALUE`, where TYPE is
    /// `int`, `float`, `bool` or `str`.
    pub override_kv: Vec<String>,
    /// GGUF, for the type `auto`: the most bytes that the output may have.
    pub target_size: Option<u64>,
    /// GGUF, for the type `auto`: the most bits per weight.
    pub target_bpw: Option<f64>,
    /// GGUF: also write a recipe that reproduces the choice of formats.
    pub save_recipe: Option<PathBuf>,
    /// Conversion to GGUF: llama.cpp's name for the rule that cuts a text into words, such as
    /// `llama-bpe`; by default the rule is recognised from the tokenizer.
    pub pre_tokenizer: Option<String>,
    /// Files from before GGUF: `llama`, `bloom`, `gptneox` or `starcoder`. A file of another family
    /// is refused; by default the family is told from the file's tensors.
    pub family: Option<String>,

    /// ONNX and checkpoints: how many weights share a scale.
    pub block_size: Option<usize>,
    /// ONNX and checkpoints: only these nodes or weights, each an exact name or a regular expression.
    pub include: Vec<String>,
    /// ONNX and checkpoints: not these nodes or weights.
    pub exclude: Vec<String>,

    /// Checkpoints, also on their way to GGUF: a folder with a PEFT adapter to merge into the weights.
    /// For several, see [`Model::with_lora`](crate::Model::with_lora).
    pub lora: Option<PathBuf>,

    /// Checkpoints: `compressed-tensors`, `bitsandbytes` or `ascend`; by default the first that can
    /// hold the type.
    pub layout: Option<String>,
    /// Checkpoints: one scale for each output, instead of groups.
    pub per_channel: bool,
    /// Checkpoints: zero points.
    pub asymmetric: bool,

    /// ONNX: no zero points.
    pub symmetric: bool,
    /// ONNX: the attribute of MatMulNBits that lets it compute in less precision. 0 leaves it out,
    /// and the default is 4 where the type would be slow without it.
    pub accuracy_level: Option<u8>,
    /// ONNX: any of `matmul`, `gemm`, `gather`, `conv`, `lstm`, `attention` and `all`; by default the first two.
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
    /// A longer search, for the formats where it makes a better model.
    High,
    /// A shorter search in integers, for about the quality of the reference at several times its
    /// speed. The output matrix, formats that only round, and the lattices stay as they are.
    Fast,
    /// Calibrates each layer on what the quantized layers before it give, for GGUF and the GPTQ types
    /// of checkpoints. Without [`Options::calibration`] it uses a built-in text.
    Best,
}

impl Effort {
    /// Tells whether that changes any of the tasks.
    pub(crate) fn apply_to(self, tasks: &mut [Task]) -> bool {
        let search = match self {
            Self::Fast => Search::Fast,
            Self::Reference => return false,
            Self::High | Self::Best => Search::High,
        };
        // The matrix that gives the logits can cause over half of a model's KL divergence, and any
        // other rounding of it, however good, moves that by several percent either way.
        let position = |name| tasks.iter().position(|task| task.name == name);
        let head = position("output.weight").or(position("token_embd.weight"));
        let is_spared = |index| self == Self::Fast && Some(index) == head;
        let open = tasks.iter_mut().enumerate().filter(|&(index, _)| !is_spared(index));
        open.fold(false, |so_far, (_, task)| task.prefer(search) | so_far)
    }

    /// For messages.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fast => "fast",
            Self::Reference => "reference",
            Self::High => "high",
            Self::Best => "best",
        }
    }
}

/// Gives another type to the tensors whose names match a pattern.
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
                Err(Error::Usage(format!("{BLOCK_SIZE} is 16, 32, 64, 128 or 256, not {size}")))
            }
        }
    }

    /// The files that these options have a job read.
    pub(crate) fn files(&self) -> impl Iterator<Item = PathBuf> {
        let overrides = self.tensor_types.iter().filter_map(Override::file);
        let files = [&self.imatrix, &self.recipe, &self.calibration, &self.tokenizer, &self.stats];
        files.into_iter().flatten().chain(overrides).cloned()
    }

    pub(crate) fn check_for(&self, container: ContainerKind) -> Result<()> {
        use ContainerKind::*;
        let options: &[(&[ContainerKind], _, _)] = &[
            (&[Gguf, Checkpoint], IMATRIX, self.imatrix.is_some()),
            (&[Gguf, Checkpoint], CALIBRATION, self.calibration.is_some()),
            (&[Gguf, Checkpoint], STATS, self.stats.is_some()),
            (&[Gguf], PURE, self.pure),
            (&[Gguf, Checkpoint], RECIPE, self.recipe.is_some()),
            (&[Gguf], ALLOW_REQUANTIZE, self.allow_requantize),
            (&[Gguf], LEAVE_OUTPUT_TENSOR, self.leave_output_tensor),
            (&[Gguf], OUTPUT_TENSOR_TYPE, self.output_tensor_type.is_some()),
            (&[Gguf], TOKEN_EMBEDDING_TYPE, self.token_embedding_type.is_some()),
            (&[Gguf], INCLUDE_WEIGHTS, !self.include_weights.is_empty()),
            (&[Gguf], EXCLUDE_WEIGHTS, !self.exclude_weights.is_empty()),
            (&[Gguf], PRUNE_LAYERS, !self.prune_layers.is_empty()),
            (&[Gguf], SPLIT_MAX_SIZE, self.split_max_size.is_some()),
            (&[Gguf], KEEP_SPLIT, self.keep_split),
            (&[Gguf], OVERRIDE_KV, !self.override_kv.is_empty()),
            (&[Gguf], TARGET_SIZE, self.target_size.is_some()),
            (&[Gguf], TARGET_BPW, self.target_bpw.is_some()),
            (&[Gguf], SAVE_RECIPE, self.save_recipe.is_some()),
            (&[Onnx, Checkpoint], BLOCK_SIZE, self.block_size.is_some()),
            (&[Checkpoint], LAYOUT, self.layout.is_some()),
            (&[Checkpoint], PER_CHANNEL, self.per_channel),
            (&[Checkpoint], ASYMMETRIC, self.asymmetric),
            (&[Onnx], SYMMETRIC, self.symmetric),
            (&[Onnx], ACCURACY_LEVEL, self.accuracy_level.is_some()),
            (&[Onnx], OPS, !self.ops.is_empty()),
            (&[Onnx, Checkpoint], INCLUDE, !self.include.is_empty()),
            (&[Onnx, Checkpoint], EXCLUDE, !self.exclude.is_empty()),
            (&[Onnx], PER_TENSOR, self.per_tensor),
            (&[Onnx], REDUCE_RANGE, self.reduce_range),
            (&[Onnx], SIGNED_WEIGHTS, self.signed_weights),
            (&[Onnx], QDQ, self.qdq),
            (&[Onnx], EXTERNAL_DATA, self.external_data),
        ];
        if container == Onnx && self.effort == Effort::Best {
            return Err(Error::Usage(format!(
                "requant does not run an ONNX model, so its best {EFFORT} is high"
            )));
        }
        let name = container.with_article();
        match options.iter().find(|(owners, _, is_set)| *is_set && !owners.contains(&container)) {
            Some((_, option, _)) => {
                Err(Error::Usage(format!("{option} does not apply to {name} model")))
            }
            None => Ok(()),
        }
    }
}

impl Options {
    pub(crate) fn sample(&self) -> Sample<'_> {
        Sample {
            tokenizer: self.tokenizer.as_deref(),
            sequences: self.chunks,
            sequence_len: self.context,
            holds_out: self.effort == Effort::Best,
        }
    }

    pub(crate) fn runs_model(&self) -> bool {
        self.calibration.is_some() || self.effort == Effort::Best
    }
}
