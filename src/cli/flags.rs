//! The flags of a quantization job, which the main command, `batch` and `release` share.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use requant::{Effort, Mtp, Options, Pooling};

use super::overrides::Overrides;

#[derive(Args)]
pub struct Flags {
    /// Save progress beside the outputs, and continue an interrupted --resume run
    #[arg(long)]
    resume: bool,
    /// Show the type and size that each tensor would get, and write only what --save-recipe
    /// asks for
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    overrides: Overrides,
    /// Choose tensor types by the rules in a TOML file, as another GGUF file of the same
    /// architecture has them, or by a built-in GGUF recipe: llama.cpp, acestep or generic. FILE may be
    /// hf:owner/name/file, and of a GGUF file only the header is fetched
    #[arg(long, value_name = "NAME|FILE")]
    pub recipe: Option<PathBuf>,
    #[command(flatten)]
    pub adapters: AdapterArguments,
    #[command(flatten)]
    quality: QualityArguments,
    #[command(flatten)]
    selection: SelectionArguments,
    #[command(flatten)]
    gguf: GgufArguments,
    #[command(flatten)]
    onnx: OnnxArguments,
    #[command(flatten)]
    checkpoint: CheckpointArguments,
}

#[derive(Args)]
pub struct AdapterArguments {
    /// Merge the PEFT LoRA adapter in this folder, or hf:owner/name, into the Hugging Face model first, with the
    /// tokenizer saved beside it. Repeat it to merge several in order
    #[arg(long, value_name = "FOLDER")]
    pub lora: Vec<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Quality")]
struct QualityArguments {
    /// How much work goes into the quality of the result
    #[arg(long, value_enum, ignore_case = true, default_value = "reference")]
    effort: EffortName,
    /// Use an importance matrix from llama-imatrix or `requant calibrate`, so that the weights that
    /// matter most are rounded most accurately; may be hf:owner/name/file
    #[arg(long, value_name = "FILE")]
    imatrix: Option<OsString>,
    /// Run the model over this text, or JSONL or JSON of chats, and quantize with the statistics of
    /// its activations: by GPTQ for GGUF, and as TYPE says (GPTQ, AWQ, static scales) for a checkpoint
    #[arg(long, value_name = "TEXT")]
    calibration: Option<PathBuf>,
    #[command(flatten)]
    sample: SampleArguments,
    /// Calibrate from a safetensors file of activation statistics instead of running the model;
    /// examples/collect_stats.py writes one with PyTorch
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum EffortName {
    /// A shorter search: about the quality of llama-quantize, several times faster
    Fast,
    /// The same bytes as llama-quantize (except IQ1 to IQ3), ONNX Runtime or llmcompressor
    Reference,
    /// A longer search: a more accurate model of the same size
    High,
    /// The best model of that size: runs the model over --calibration or a built-in text, and fits
    /// each layer to the quantized layers before it
    Best,
}

#[derive(Clone, Copy, ValueEnum)]
enum MtpName {
    /// In the model's own file
    Inside,
    /// In mtp-<Name>-<TYPE>.gguf, beside the model
    Separate,
    /// Nowhere
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum PoolingName {
    /// An output for each token, as from a language model
    None,
    /// An embedding: the mean over the tokens
    Mean,
    /// An embedding: that of the first token
    Cls,
    /// An embedding: that of the last token
    Last,
    /// A reranker's score for a query and a document
    Rank,
}

#[derive(Args)]
pub struct SampleArguments {
    /// Run at most this many chunks of the text [default: 128]
    #[arg(long, value_name = "N")]
    chunks: Option<usize>,
    /// The tokens in a chunk of the text [default: 512]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Take what looks like a control token in the text, such as <|im_start|>, for that token
    #[arg(long)]
    parse_special: bool,
    /// Tokenize the text with this tokenizer or its folder instead of the model's own;
    /// for a file from before GGUF, take the vocabulary from this tokenizer or its folder
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "ONNX and checkpoints")]
struct SelectionArguments {
    /// How many weights share a scale (the group size): 16, 32, 64, 128 or 256
    #[arg(long, value_name = "N")]
    block_size: Option<usize>,
    /// Quantize only the nodes or weights that match this name or regex; may be repeated
    #[arg(long, value_name = "NAME|REGEX")]
    include: Vec<String>,
    /// Do not quantize or convert the nodes or weights that match this name or regex; may be repeated
    #[arg(long, value_name = "NAME|REGEX")]
    exclude: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Checkpoints")]
struct CheckpointArguments {
    /// How to store the quantized weights: compressed-tensors, bitsandbytes, ascend, mlx or
    /// comfyui [default: the first of these that supports TYPE]
    #[arg(long)]
    layout: Option<String>,
    /// Use one scale per output channel instead of one per group of weights
    #[arg(long)]
    per_channel: bool,
    /// Quantize asymmetrically, with a zero point beside each scale
    #[arg(long)]
    asymmetric: bool,
}

#[derive(Args)]
#[command(next_help_heading = "GGUF")]
struct GgufArguments {
    /// Quantize every tensor to the preset's base type (Q4_K for Q4_K_M) instead of mixing types
    #[arg(long)]
    pure: bool,
    /// Allow requantizing tensors that are already quantized, which loses more than starting from
    /// 16 bits
    #[arg(long)]
    allow_requantize: bool,
    /// Do not quantize or requantize output.weight
    #[arg(long)]
    leave_output_tensor: bool,
    /// Use this tensor type for output.weight, such as Q8_0
    #[arg(long, value_name = "TYPE")]
    output_tensor_type: Option<String>,
    /// Use this tensor type for token_embd.weight, such as Q8_0
    #[arg(long, value_name = "TYPE")]
    token_embedding_type: Option<String>,
    /// Use the imatrix only for tensors whose names contain TEXT; may be repeated
    #[arg(long, value_name = "TEXT")]
    include_weights: Vec<String>,
    /// Do not use the imatrix for tensors whose names contain TEXT; may be repeated
    #[arg(long, value_name = "TEXT")]
    exclude_weights: Vec<String>,
    /// Remove these layers from the model, and renumber the rest
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    prune_layers: Vec<usize>,
    /// When converting a folder, use llama.cpp's pre-tokenizer of this name, such as llama-bpe
    /// [default: recognised from the tokenizer]
    #[arg(long, value_name = "NAME")]
    pre_tokenizer: Option<String>,
    /// When converting a multimodal folder, write its vision tower as this type, such as F16 or
    /// Q8_0, or not at all with none [default: the tower's own 16 bits, or TYPE if that is a float]
    #[arg(long, value_name = "TYPE")]
    mmproj: Option<String>,
    /// Where the layer for multi-token prediction goes, with which llama.cpp drafts tokens
    /// [default: inside, or separate where llama.cpp would not load that]
    #[arg(long, value_name = "PLACE")]
    mtp: Option<MtpName>,
    /// When converting a folder, what the file gives for a text [default: what the folder says]
    #[arg(long, value_name = "KIND")]
    pooling: Option<PoolingName>,
    /// The family of a ggml, ggmf or ggjt file from before GGUF: llama, bloom, gptneox or starcoder
    /// [default: recognised from its tensors]
    #[arg(long, value_name = "NAME")]
    family: Option<String>,
    /// Write the same shards as the input has, instead of one file
    #[arg(long)]
    keep_split: bool,
    /// Write shards of at most this size, such as 48G or 500MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    split_max_size: Option<u64>,
    /// Set a metadata key in the output, where TYPE is int, float, bool or str; may be repeated
    #[arg(long, value_name = "KEY=TYPE:VALUE")]
    override_kv: Vec<String>,
    /// With TYPE auto or mlx-auto, choose the best mix that fits this size, such as 700MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    target_size: Option<u64>,
    /// With TYPE auto, choose the best mix of tensor types that averages at most this many bits per
    /// weight
    #[arg(long, value_name = "BITS")]
    target_bpw: Option<f64>,
    /// With TYPE auto, choose the best mix with which llama.cpp runs in this much memory, such as
    /// 8GB, its KV cache and buffers included
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    target_memory: Option<u64>,
    /// The tokens of context that --target-memory leaves room for [default: 8192]
    #[arg(long, value_name = "N")]
    target_context: Option<usize>,
    /// Also write each tensor's type to a TOML file, for reuse with --recipe
    #[arg(long, value_name = "FILE")]
    save_recipe: Option<PathBuf>,
    /// Ignored; accepted so that llama-quantize scripts still run
    #[arg(long, value_name = "MiB")]
    max_buffer_size: Option<u64>,
}

#[derive(Args)]
#[command(next_help_heading = "ONNX")]
struct OnnxArguments {
    /// Quantize symmetrically, with no zero points
    #[arg(long)]
    symmetric: bool,
    /// Let MatMulNBits compute in f32 (1), f16 (2), bf16 (3) or int8 (4); 0 leaves the attribute out
    /// [default: 4 for int2, int8, q4 and q4f16]
    #[arg(long, value_name = "LEVEL")]
    accuracy_level: Option<u8>,
    /// The operators to quantize: any of matmul, gemm, gather, conv, lstm and attention, or all
    /// [default: matmul,gemm]
    #[arg(long, value_delimiter = ',', value_name = "OP,...")]
    ops: Vec<String>,
    /// For int8-dynamic, use one scale per tensor instead of one per channel
    #[arg(long)]
    per_tensor: bool,
    /// For int8-dynamic, use 7-bit weights, so that integer products cannot saturate
    #[arg(long)]
    reduce_range: bool,
    /// Store the weights of integer products as int8 instead of uint8, as quantize_dynamic does;
    /// the products can then saturate on x86 without VNNI
    #[arg(long)]
    signed_weights: bool,
    /// Write standard DequantizeLinear nodes instead of com.microsoft operators such as MatMulNBits
    #[arg(long)]
    qdq: bool,
    /// Put the weights in OUTPUT.data even if the model is under 2 GiB
    #[arg(long)]
    external_data: bool,
}

impl SampleArguments {
    pub fn options(&self, text: Option<PathBuf>) -> Options {
        let mut options = Options::default();
        options.calibration = text;
        options.chunks = self.chunks;
        options.context = self.context;
        options.parse_special = self.parse_special;
        options.tokenizer = self.tokenizer.clone();
        options
    }
}

impl Flags {
    pub fn options(&self) -> Options {
        let quality = &self.quality;
        let mut options = quality.sample.options(quality.calibration.clone());
        options.stats = quality.stats.clone();
        options.effort = match quality.effort {
            EffortName::Fast => Effort::Fast,
            EffortName::Reference => Effort::Reference,
            EffortName::High => Effort::High,
            EffortName::Best => Effort::Best,
        };
        options.tensor_types = self.overrides.0.clone();
        let gguf = &self.gguf;
        // As in llama-quantize, an empty path (a script's unset variable) means no imatrix.
        options.imatrix = quality.imatrix.as_ref().filter(|path| !path.is_empty()).map(Into::into);
        options.resume = self.resume;
        options.pre_tokenizer = gguf.pre_tokenizer.clone();
        options.mmproj = gguf.mmproj.clone();
        options.mtp = gguf.mtp.map(|name| match name {
            MtpName::Inside => Mtp::Inside,
            MtpName::Separate => Mtp::Separate,
            MtpName::None => Mtp::None,
        });
        options.pooling = gguf.pooling.map(|name| match name {
            PoolingName::None => Pooling::None,
            PoolingName::Mean => Pooling::Mean,
            PoolingName::Cls => Pooling::Cls,
            PoolingName::Last => Pooling::Last,
            PoolingName::Rank => Pooling::Rank,
        });
        options.family = gguf.family.clone();
        options.split_max_size = gguf.split_max_size;
        options.pure = gguf.pure;
        options.recipe = self.recipe.clone();
        options.allow_requantize = gguf.allow_requantize;
        options.leave_output_tensor = gguf.leave_output_tensor;
        options.output_tensor_type = gguf.output_tensor_type.clone();
        options.token_embedding_type = gguf.token_embedding_type.clone();
        options.include_weights = gguf.include_weights.clone();
        options.exclude_weights = gguf.exclude_weights.clone();
        options.prune_layers = gguf.prune_layers.clone();
        options.keep_split = gguf.keep_split;
        options.override_kv = gguf.override_kv.clone();
        options.target_size = gguf.target_size;
        options.target_bpw = gguf.target_bpw;
        options.target_memory = gguf.target_memory;
        options.target_context = gguf.target_context;
        options.save_recipe = gguf.save_recipe.clone();
        options.layout = self.checkpoint.layout.clone();
        options.per_channel = self.checkpoint.per_channel;
        options.asymmetric = self.checkpoint.asymmetric;
        let onnx = &self.onnx;
        options.block_size = self.selection.block_size;
        options.symmetric = onnx.symmetric;
        options.accuracy_level = onnx.accuracy_level;
        options.ops = onnx.ops.clone();
        options.include = self.selection.include.clone();
        options.exclude = self.selection.exclude.clone();
        options.per_tensor = onnx.per_tensor;
        options.reduce_range = onnx.reduce_range;
        options.signed_weights = onnx.signed_weights;
        options.qdq = onnx.qdq;
        options.external_data = onnx.external_data;
        options
    }
}

/// K, M, G and T are powers of 1,000, as in llama-gguf-split; Ki to Ti are powers of 1,024.
fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let malformed = "expected a size such as 48G or 500MiB";
    let number: f64 = number.trim().parse().map_err(|_| malformed)?;
    let bytes = number * base.powi(power.ok_or(malformed)? as i32);
    if bytes >= 1.0 { Ok(bytes as u64) } else { Err(malformed) }
}

/// Names a library item in a message as the user types it: `Options::block_size` is `--block-size`.
pub fn spell(path: &str) -> String {
    match path.split_once("::") {
        Some(("Model", "plan_imatrix")) => "`requant calibrate MODEL -o imatrix.gguf`".into(),
        Some((_, "tensor_types")) => "--tensor-type".into(),
        Some((_, field)) => format!("--{}", field.replace('_', "-")),
        None => format!("`requant {path}`"),
    }
}
