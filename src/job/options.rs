//! What a user may ask of a plan.

use std::path::PathBuf;

use crate::backend::effort::Effort;
use crate::model::Pooling;
use crate::recipe::{Mtp, Override};

/// The settings of a job, besides its type. The command line has a flag for each field. Setting a
/// field that does not apply to the model's container is an error, so that none is silently
/// ignored.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Tensors or nodes that get another type. The first match wins.
    pub tensor_types: Vec<Override>,
    /// Keep progress beside the outputs, and go on from any that is there. A long job that runs the
    /// model does that unasked, until it is done.
    pub resume: bool,

    /// How hard the scales of integer formats are searched for.
    pub effort: Effort,
    /// GGUF and checkpoints: a text to run the model over, for GPTQ, AWQ and the scales of
    /// activations. It is plain text, or JSONL or JSON of chats or of `text` records.
    pub calibration: Option<PathBuf>,
    /// With `calibration`: a tokenizer or its folder, to use instead of the model's own.
    /// For a file from before GGUF: the model's tokenizer or its folder, for the merges.
    pub tokenizer: Option<PathBuf>,
    /// With `calibration`: the most sequences to run; by default 128.
    pub chunks: Option<usize>,
    /// With `calibration`: the tokens in each sequence; by default 512.
    pub context: Option<usize>,
    /// With `calibration`: what looks like a control token in the text, such as `<|im_start|>`, is
    /// one.
    pub parse_special: bool,
    /// GGUF and checkpoints: statistics of the layers' inputs, in place of `calibration`.
    pub stats: Option<PathBuf>,
    /// GGUF, and AWQ: an importance matrix from llama-imatrix, in either of its layouts.
    pub imatrix: Option<PathBuf>,
    /// GGUF: the base type for every tensor, instead of the mix.
    pub pure: bool,
    /// GGUF and checkpoints: a TOML file; or `llama.cpp`, `acestep` or `generic`, one of which is
    /// chosen for a GGUF model by default. For GGUF it may also be a GGUF file of the same
    /// architecture and size, whose tensors' types are copied.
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
    /// For the types `auto` and `mlx-auto`: the most bytes that the output may have.
    pub target_size: Option<u64>,
    /// For the types `auto` and `mlx-auto`: the most bits per weight.
    pub target_bpw: Option<f64>,
    /// GGUF, for the type `auto`: the most bytes that llama.cpp may take to run the output, with its
    /// KV cache and its buffers.
    pub target_memory: Option<u64>,
    /// With `target_memory`: the tokens of context to leave room for; by default 8,192, or the model's
    /// whole context if that is shorter.
    pub target_context: Option<usize>,
    /// GGUF: also write a recipe that reproduces the choice of formats.
    pub save_recipe: Option<PathBuf>,
    /// Conversion to GGUF: llama.cpp's name for the rule that cuts a text into words, such as
    /// `llama-bpe`; by default the rule is recognised from the tokenizer.
    pub pre_tokenizer: Option<String>,
    /// Conversion to GGUF: the type of the mmproj file, which holds the vision tower of a multimodal
    /// model, or `none`. By default it is written beside the model, in the tower's own 16 bits, or
    /// in the model's type if that is a float type.
    pub mmproj: Option<String>,
    /// GGUF: where the layer for multi-token prediction goes, if the model has one. By default a
    /// conversion puts it inside, or in a file of its own for a family that llama.cpp's build 9222
    /// would not load with it. A GGUF source takes only [`Mtp::None`].
    pub mtp: Option<Mtp>,
    /// Conversion of a checkpoint to GGUF: what the file gives for a text. By default that follows
    /// from the model's class, its modules of sentence-transformers and its name.
    pub pooling: Option<Pooling>,
    /// Files from before GGUF: `llama`, `bloom`, `gptneox` or `starcoder`. A file of another family
    /// is refused; by default the family is told from the file's tensors.
    pub family: Option<String>,

    /// ONNX and checkpoints: how many weights share a scale.
    pub block_size: Option<usize>,
    /// ONNX and checkpoints: only these nodes or weights, each an exact name or a regular
    /// expression.
    pub include: Vec<String>,
    /// ONNX and checkpoints: not these nodes or weights.
    pub exclude: Vec<String>,

    /// Checkpoints, also on their way to GGUF: a folder with a PEFT adapter to merge into the
    /// weights. For several, see [`Model::with_lora`](crate::Model::with_lora).
    pub lora: Option<PathBuf>,

    /// Checkpoints: `compressed-tensors`, `bitsandbytes`, `ascend`, `mlx` or `comfyui`; by default the
    /// first that can hold the type.
    pub layout: Option<String>,
    /// Checkpoints: one scale for each output, instead of groups.
    pub per_channel: bool,
    /// Checkpoints: asymmetric quantization, which stores a zero point with each scale.
    pub asymmetric: bool,

    /// ONNX: symmetric quantization, which stores no zero points.
    pub symmetric: bool,
    /// ONNX: the attribute of MatMulNBits that lets it compute in less precision. 0 leaves it out,
    /// and the default is 4 where the type would be slow without it.
    pub accuracy_level: Option<u8>,
    /// ONNX: any of `matmul`, `gemm`, `gather`, `conv`, `lstm`, `attention` and `all`; by default
    /// the first two.
    pub ops: Vec<String>,
    /// ONNX: one scale for each weight of `int8-dynamic`, instead of one for each channel.
    pub per_tensor: bool,
    /// ONNX: quantize the weights of `int8-dynamic` to seven bits instead of eight.
    pub reduce_range: bool,
    /// ONNX: int8 instead of uint8 for the weights of integer products, as `quantize_dynamic`
    /// writes them. On x86 without VNNI such products saturate.
    pub signed_weights: bool,
    /// ONNX: standard DequantizeLinear instead of Microsoft's operators.
    pub qdq: bool,
    /// ONNX: weights go to `<file name>.data` even if the model is under 2 GiB.
    pub external_data: bool,
}
