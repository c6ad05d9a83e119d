//! The flags that say what to make of a model.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use requant::{Effort, Options};

use super::overrides::Overrides;

#[derive(Args)]
pub struct Flags {
    /// Keep progress beside the outputs, and go on from any that is there
    #[arg(long)]
    resume: bool,
    /// Show what each tensor would become, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    overrides: Overrides,
    /// Rules in a TOML file; or for GGUF llama.cpp, acestep or generic
    #[arg(long, value_name = "NAME|FILE")]
    recipe: Option<PathBuf>,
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
#[command(next_help_heading = "Quality")]
struct QualityArguments {
    /// How widely to search for the scales of integer formats
    #[arg(long, value_enum, ignore_case = true, default_value = "reference")]
    effort: EffortName,
    /// Weigh errors by an importance matrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<OsString>,
    /// Run the model over this text, and make up for each rounding error
    #[arg(long, value_name = "TEXT")]
    calibration: Option<PathBuf>,
    #[command(flatten)]
    sample: SampleArguments,
    /// The same from statistics that were collected elsewhere
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum EffortName {
    /// About the same quality as the reference, several times faster
    Fast,
    /// The bytes of the replaced tool
    Reference,
    /// A better model of the same size
    High,
}

#[derive(Args)]
pub struct SampleArguments {
    /// The most chunks of 512 tokens to run [default: 128]
    #[arg(long, value_name = "N")]
    chunks: Option<usize>,
    /// A tokenizer.json to use instead of the model's own vocabulary
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "ONNX and checkpoints")]
struct SelectionArguments {
    /// Weights that share a scale: 16, 32, 64, 128 or 256
    #[arg(long, value_name = "N")]
    block_size: Option<usize>,
    /// Only nodes or weights with this name, or that match it; may be repeated
    #[arg(long, value_name = "NAME|REGEX")]
    include: Vec<String>,
    /// Not nodes or weights with this name, or that match it; may be repeated
    #[arg(long, value_name = "NAME|REGEX")]
    exclude: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Checkpoints")]
struct CheckpointArguments {
    /// compressed-tensors, bitsandbytes or ascend [default: the first that can hold the type]
    #[arg(long)]
    layout: Option<String>,
    /// One scale for each output instead of each group
    #[arg(long)]
    per_channel: bool,
    /// Store zero points
    #[arg(long)]
    asymmetric: bool,
}

#[derive(Args)]
#[command(next_help_heading = "GGUF")]
struct GgufArguments {
    /// Give every tensor the base type instead of the mix
    #[arg(long)]
    pure: bool,
    /// Convert tensors that are already quantized
    #[arg(long)]
    allow_requantize: bool,
    /// Keep output.weight as it is
    #[arg(long)]
    leave_output_tensor: bool,
    /// The format of output.weight
    #[arg(long, value_name = "TYPE")]
    output_tensor_type: Option<String>,
    /// The format of the token embedding
    #[arg(long, value_name = "TYPE")]
    token_embedding_type: Option<String>,
    /// Use the imatrix only for tensors with this in their names
    #[arg(long, value_name = "TEXT")]
    include_weights: Vec<String>,
    /// Use no imatrix for tensors with this in their names
    #[arg(long, value_name = "TEXT")]
    exclude_weights: Vec<String>,
    /// Layers to drop
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    prune_layers: Vec<usize>,
    /// Write the same shards as the input has, instead of one file
    #[arg(long)]
    keep_split: bool,
    /// Write shards of at most this size, such as 48G or 500MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    split_max_size: Option<u64>,
    /// Metadata to set, where TYPE is int, float, bool or str
    #[arg(long, value_name = "KEY=TYPE:VALUE")]
    override_kv: Vec<String>,
    /// With the type auto: the best mix of at most this size, such as 700MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    target_size: Option<u64>,
    /// With the type auto: the best mix of at most this many bits per weight
    #[arg(long, value_name = "BITS")]
    target_bpw: Option<f64>,
    /// Also write a recipe that reproduces the choice of formats
    #[arg(long, value_name = "FILE")]
    save_recipe: Option<PathBuf>,
    /// Accepted for llama-quantize's sake, and ignored: requant's buffers are always small
    #[arg(long, value_name = "MiB")]
    max_buffer_size: Option<u64>,
}

#[derive(Args)]
#[command(next_help_heading = "ONNX")]
struct OnnxArguments {
    /// Store no zero points
    #[arg(long)]
    symmetric: bool,
    /// Let MatMulNBits compute in f32 (1), f16 (2), bf16 (3) or int8 (4)
    #[arg(long, value_name = "LEVEL")]
    accuracy_level: Option<u8>,
    /// Any of matmul, gemm, gather and conv, or all [default: matmul,gemm]
    #[arg(long, value_delimiter = ',', value_name = "OP,...")]
    ops: Vec<String>,
    /// int8-dynamic: one scale for each weight instead of each channel
    #[arg(long)]
    per_tensor: bool,
    /// int8-dynamic: seven-bit weights, whose products cannot saturate
    #[arg(long)]
    reduce_range: bool,
    /// Store 8-bit weights as int8, as quantize_dynamic does; their products saturate on x86 without VNNI
    #[arg(long)]
    signed_weights: bool,
    /// Use the standard DequantizeLinear instead of Microsoft's operators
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
        };
        options.tensor_types = self.overrides.0.clone();
        let gguf = &self.gguf;
        // A script may pass a variable that is not set, which llama-quantize takes for no imatrix.
        options.imatrix = quality.imatrix.as_ref().filter(|path| !path.is_empty()).map(Into::into);
        options.resume = self.resume;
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

/// K, M, G and T are powers of 1,000, as for llama-gguf-split; with an `i`, of 1,024.
fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or("expected a size such as 48G or 500MiB")
}

/// The flag or the command for a part of the library's API, such as `Options::block_size`.
pub fn spell(path: &str) -> String {
    match path.split_once("::") {
        Some(("Model", "plan_imatrix")) => "`requant calibrate MODEL TEXT -o FILE`".into(),
        Some((_, "tensor_types")) => "--tensor-type".into(),
        Some((_, field)) => format!("--{}", field.replace('_', "-")),
        None => format!("`requant {path}`"),
    }
}
