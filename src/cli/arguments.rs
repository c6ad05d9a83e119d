//! The commands, their positional arguments, and the flags that all of them take.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use requant::{Backend, Error, Hardware, Model, Options, Progress};

use super::flags::{AdapterArguments, Flags, SampleArguments};
use super::hub_names::{names_gguf, parse_repository};
use super::terminal::{is_stdout, note};
use super::{Failure, progress};

const EXAMPLES: &str = "\
Examples:
  requant model-bf16.gguf model-q4.gguf Q4_K_M
  requant model-bf16.gguf out/ Q3_K_M --imatrix model.imatrix.gguf --backend gpu
  requant SmolLM2-135M/ smol.gguf Q4_K_M
  requant hf:HuggingFaceTB/SmolLM2-135M-Instruct Q4_K_M
  requant model.onnx model-int4.onnx int4 --ops all --accuracy-level 4
  requant SmolLM2-135M/ SmolLM2-w4/ W4A16 --block-size 64";

/// What `requant` alone prints.
pub const FIRST_SCREEN: &str = "\
requant quantizes models for llama.cpp, MLX, ComfyUI, vLLM and ONNX Runtime.

  requant hf:HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf Q4_K_M
  requant model/ best.gguf Q4_K_M --effort best      slower, and a better model
  requant model/ fit.gguf auto --target-memory 8GB   the best that fits
  requant model/ model-mlx/ mlx-4bit                 for MLX
  requant model/ model-w4/ W4A16                     for vLLM
  requant dit.safetensors int8-convrot               for ComfyUI
  requant model.onnx int4                            for ONNX Runtime

Usage: requant [OPTIONS] INPUT [OUTPUT] TYPE

  requant types                    every TYPE, and which to pick
  requant release INPUT FOLDER     a measured set of types, ready to upload
  requant compare SOURCE MODEL...  what a quantized model has lost
  requant inspect MODEL            what a model holds
  requant --help                   every command and option";

/// Quantizes model weights on a GPU or with CPU SIMD, to the same bytes as llama-quantize,
/// ONNX Runtime and llmcompressor
#[derive(Parser)]
#[command(
    version,
    override_usage = "requant [OPTIONS] INPUT [OUTPUT] TYPE [THREADS]\n       \
                      requant COMMAND [OPTIONS]",
    after_help = EXAMPLES,
    args_override_self = true
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub job: JobArguments,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Subcommand)]
pub enum Command {
    /// Quantize many models with the same options; one that fails does not stop the rest
    Batch(Box<BatchArguments>),
    /// Write a folder that is ready for `hf upload`: several types, measured, with a model card
    Release(Box<ReleaseArguments>),
    /// Show a model's metadata, tensors and types
    Inspect {
        /// A GGUF, ONNX, safetensors or PyTorch file, a Hugging Face folder, or hf:owner/name[/file]
        model: PathBuf,
    },
    /// Measure each tensor's error in quantized models, against their source
    Compare(CompareArguments),
    /// Run a model over a text and write an importance matrix, as llama-imatrix does
    Calibrate {
        /// A GGUF file, a Hugging Face folder, or hf:owner/name[/file]
        model: PathBuf,
        /// A text, or JSONL or JSON of chats, to run the model over [default: a built-in text]
        text: Option<PathBuf>,
        /// The importance matrix to write, in GGUF format
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        #[command(flatten)]
        adapters: AdapterArguments,
        #[command(flatten)]
        sample: SampleArguments,
    },
    /// List the quantization types with advice on which to pick, or explain one
    Types {
        /// A type to explain; or gguf, onnx or safetensors to list only that container's types
        name: Option<String>,
    },
    /// List the GPUs, and whether each passes the self-test
    Devices,
    /// Time each tensor type on the CPU and the GPU, and check that their bytes agree
    Bench {
        /// Time only these tensor types, such as Q4_K,Q6_K
        #[arg(long, value_delimiter = ',', value_name = "TYPE,...")]
        types: Vec<String>,
        /// How many synthetic weights to encode in each measurement
        #[arg(long, value_name = "N")]
        weights: Option<usize>,
    },
    /// Print a shell completion script
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
#[command(override_usage = "requant batch [OPTIONS] TYPE FOLDER INPUT...")]
pub struct BatchArguments {
    /// A preset such as Q4_K_M, or a list such as Q4_K_M,Q6_K
    #[arg(value_name = "TYPE")]
    pub type_name: String,
    /// The output folder (omit it if you pass -o), then the models to quantize
    #[arg(required = true, value_name = "FOLDER INPUT")]
    pub paths: Vec<PathBuf>,
    /// The output folder, instead of the FOLDER argument
    #[arg(short, long, value_name = "FOLDER")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
#[command(override_usage = "requant release [OPTIONS] INPUT FOLDER [TYPE,...]")]
pub struct ReleaseArguments {
    /// A GGUF file, a Hugging Face folder, or hf:owner/name[/file]
    pub input: PathBuf,
    /// The folder to write
    pub folder: PathBuf,
    /// GGUF types, MLX types or others of a checkpoint
    #[arg(
        value_name = "TYPE,...",
        default_value = "Q8_0,Q6_K,Q5_K_M,Q4_K_M,IQ4_XS,Q3_K_M,IQ3_XXS,IQ2_M"
    )]
    pub types: String,
    /// The repository that the folder will be uploaded to, for the commands in the card
    #[arg(long, value_name = "OWNER/NAME", value_parser = parse_repository)]
    pub repo: Option<String>,
    /// The source's repository, for the card [default: INPUT, if that is on the hub]
    #[arg(long, value_name = "OWNER/NAME", value_parser = parse_repository)]
    pub base_model: Option<String>,
    /// Measure the files on this text, or JSONL or JSON of chats [default: a built-in text]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Also keep a file that is larger than another and no better
    #[arg(long)]
    pub keep_all: bool,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub struct CompareArguments {
    /// The original model
    pub source: PathBuf,
    /// The quantized models, from requant or any other tool
    #[arg(required = true)]
    pub quantized: Vec<PathBuf>,
    #[command(flatten)]
    pub adapters: AdapterArguments,
    /// Also run the models over this text, or JSONL or JSON of chats, and rank them by the KL
    /// divergence of their predictions; with no FILE, over a built-in text
    #[arg(long, value_name = "FILE")]
    pub text: Option<Option<PathBuf>>,
    #[command(flatten)]
    pub sample: SampleArguments,
    /// Print only the summary, as a Markdown table for a model card
    #[arg(long, conflicts_with = "json")]
    pub markdown: bool,
    /// Also report the errors weighted by this importance matrix
    #[arg(long, value_name = "FILE")]
    pub imatrix: Option<PathBuf>,
    /// Also write an HTML report, with a chart of size against error and a heat map by layer
    #[arg(short = 'o', long, alias = "output", value_name = "FILE")]
    pub html: Option<PathBuf>,
}

#[derive(Args)]
pub struct JobArguments {
    /// INPUT is a GGUF, ONNX, safetensors or PyTorch file, a Hugging Face folder, or hf:owner/name[/file]
    /// to download one. OUTPUT is a file or a folder. TYPE is a preset such as Q4_K_M, or a list such
    /// as Q4_K_M,Q6_K. THREADS is the same as --threads. A Hugging Face model is converted to GGUF
    /// if OUTPUT ends in .gguf or a TYPE exists only in GGUF
    #[arg(value_name = "INPUT [OUTPUT] TYPE [THREADS]", allow_negative_numbers = true)]
    words: Vec<OsString>,
    /// The file or folder to write, instead of the OUTPUT argument
    #[arg(short, long)]
    output: Option<OsString>,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub struct Common {
    /// Where to quantize. Every backend writes the same bytes, except in jobs that run the model
    /// (--calibration), whose last bits depend on the backend and the processor
    #[arg(
        long,
        global = true,
        value_enum,
        ignore_case = true,
        default_value = "auto",
        help_heading = "Hardware"
    )]
    backend: BackendName,
    /// The GPUs to use, each by its index in `requant devices` or by part of its name
    #[arg(long, global = true, value_name = "DEVICE,...", help_heading = "Hardware")]
    device: Option<String>,
    /// The number of CPU threads [default: one per core]
    #[arg(long, global = true, value_name = "N", help_heading = "Hardware")]
    threads: Option<usize>,
    /// Print the report as one JSON document on standard output
    #[arg(long, global = true, help_heading = "Reporting")]
    pub json: bool,
    /// Show only warnings and errors
    #[arg(short, long, global = true, help_heading = "Reporting")]
    pub quiet: bool,
    /// List every tensor, and the time that each stage takes
    #[arg(short, long, global = true, conflicts_with = "quiet", help_heading = "Reporting")]
    pub verbose: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    Auto,
    Gpu,
    Cpu,
}

/// The positional arguments, parsed.
pub struct Positionals {
    pub input: PathBuf,
    pub output: Option<PathBuf>,
    /// `output` is the parent folder of the models, even where a model is a folder itself.
    pub is_parent: bool,
    pub type_name: String,
    pub threads: Option<usize>,
}

impl Arguments {
    /// `words` is argv, with the program's name. For --help and --version, prints and exits.
    pub fn read(words: &[OsString]) -> Result<Self, Failure> {
        if words.len() < 2 {
            return Err(Failure::NoArguments);
        }
        let is_switch =
            |word: &OsString| ["--json", "--quiet", "--verbose"].iter().any(|it| word == it);
        let first = words.iter().skip(1).find(|word| !is_switch(word));
        if let Some(problem) = first.and_then(|word| mistaken_command(word.to_str()?)) {
            return Err(Failure::usage(problem));
        }
        Self::try_parse_from(words).map_err(|error| {
            if error.use_stderr() { Failure::Arguments(error) } else { error.exit() }
        })
    }
}

/// The first word is a command or a model, so clap would take a misspelt command for a model.
fn mistaken_command(word: &str) -> Option<String> {
    if !word.chars().all(char::is_alphabetic) || Path::new(word).exists() {
        return None;
    } else if ["quantize", "quantise", "convert"].contains(&word) {
        return Some(format!("there is no command '{word}'; run `requant INPUT [OUTPUT] TYPE`"));
    }
    let program = Arguments::command();
    let commands =
        program.get_subcommands().map(clap::Command::get_name).chain(["help", "--version"]);
    let likeness = |command: &str| strsim::jaro(&word.to_lowercase(), command);
    let nearest = commands.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    (nearest != word && likeness(nearest) > 0.8).then(|| {
        format!("'{word}' is neither a file nor a command; did you mean `requant {nearest}`?")
    })
}

impl JobArguments {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
            && self.output.is_none()
            && !self.flags.dry_run
            && self.flags.options() == Options::default()
    }

    pub fn words(&self) -> Result<Positionals, Error> {
        let usage =
            |problem| Error::Usage(format!("{problem}; expected INPUT [OUTPUT] TYPE [THREADS]"));
        let number = |word: &OsString| {
            word.to_str()?.parse::<isize>().ok().map(|count| count.max(0) as usize)
        };
        let is_type = |word: &OsString| word.to_str().is_some_and(requant::is_type);
        // A word with a dot or a slash in it was meant as OUTPUT, not as a misspelt type.
        let is_path = |word: &OsString| word.to_string_lossy().contains(['.', '/']);
        let no_type = || usage("TYPE is missing, such as Q4_K_M or another from `requant types`");
        // A GGUF file as the recipe has all the types.
        let copies_types = self.flags.recipe.as_deref().is_some_and(names_gguf);
        let auto = &OsString::from("auto");
        let (input, output, type_name, threads) = match &self.words[..] {
            [input] if copies_types => (input, None, auto, None),
            [input, output] if copies_types && is_path(output) => (input, Some(output), auto, None),
            [_, word] if is_path(word) => return Err(no_type()),
            [] => return Err(usage("INPUT and TYPE are missing")),
            [_] => return Err(no_type()),
            [input, type_name] => (input, None, type_name, None),
            [input, type_name, threads] if is_type(type_name) => {
                (input, None, type_name, Some(threads))
            }
            [input, output, type_name] => {
                // As in llama-quantize, `Q4KM 8` means the OUTPUT `Q4KM` and type number 8.
                if !is_path(output) && number(type_name).is_some() {
                    note(format_args!(
                        "warning: '{}' is not a type, so it is taken as OUTPUT, and {} as TYPE",
                        output.display(),
                        type_name.display()
                    ));
                }
                (input, Some(output), type_name, None)
            }
            [input, output, type_name, threads] => (input, Some(output), type_name, Some(threads)),
            _ => return Err(usage("too many arguments")),
        };
        if output.is_some() && self.output.is_some() {
            return Err(Error::Usage("with -o, the arguments are INPUT TYPE [THREADS]".into()));
        }
        let not_a_number = |word: &OsString| {
            Error::Usage(format!("THREADS is '{}', not a number", word.display()))
        };
        Ok(Positionals {
            input: input.into(),
            output: output.or(self.output.as_ref()).map(Into::into),
            is_parent: false,
            type_name: type_name.to_string_lossy().into(),
            threads: threads
                .map(|word| number(word).ok_or_else(|| not_a_number(word)))
                .transpose()?,
        })
    }
}

impl Common {
    pub fn progress_listener(&self) -> impl Fn(Progress) -> ControlFlow<()> + use<> {
        progress::listener(self.quiet, self.verbose)
    }

    /// Gives a model a progress bar and the job's hardware, for planning and comparing.
    pub fn configure(&self, model: Model, positional_threads: Option<usize>) -> Model {
        let hardware = self.hardware(positional_threads);
        let threads = hardware.threads.unwrap_or(NonZeroUsize::MAX);
        model.with_progress(self.progress_listener()).with_hardware(hardware).with_threads(threads)
    }

    /// Refuses --json if the output at `path` also goes to standard output, as /dev/stdout does.
    pub fn check_stdout_is_free(&self, path: &Path) -> Result<(), Failure> {
        if self.json && is_stdout(path) {
            return Err(Failure::usage("--json and an output cannot both go to standard output"));
        }
        Ok(())
    }

    /// Zero threads means the default, as it does for llama-quantize.
    pub fn hardware(&self, positional_threads: Option<usize>) -> Hardware {
        let mut hardware = Hardware::default();
        hardware.backend = match self.backend {
            BackendName::Auto => Backend::Auto,
            BackendName::Gpu => Backend::Gpu,
            BackendName::Cpu => Backend::Cpu,
        };
        hardware.device = self.device.clone();
        hardware.threads = self.threads.or(positional_threads).and_then(NonZeroUsize::new);
        hardware
    }
}
