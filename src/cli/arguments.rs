//! The commands, their words, and the flags that all of them take.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use requant::{Backend, Error, Hardware, Model, Options};

use super::flags::{Flags, SampleArguments};
use super::terminal::{is_stdout, note};
use super::{Failure, progress};

const EXAMPLES: &str = "\
Examples:
  requant model-bf16.gguf model-q4.gguf Q4_K_M
  requant model-bf16.gguf out/ Q3_K_M --imatrix model.imatrix.gguf --backend gpu
  requant model.onnx model-int4.onnx int4 --ops all --accuracy-level 4
  requant SmolLM2-135M/ SmolLM2-w4/ W4A16 --block-size 64";

/// Quantizes model weights on a GPU or with CPU SIMD, to the same bytes as llama-quantize,
/// ONNX Runtime and llmcompressor
#[derive(Parser)]
#[command(
    version,
    override_usage = "requant [OPTIONS] INPUT [OUTPUT] TYPE [THREADS]\n       requant COMMAND [OPTIONS]",
    after_help = EXAMPLES,
    arg_required_else_help = true,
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
    /// Write the same types of many models; one that fails does not stop the rest
    Batch(Box<BatchArguments>),
    /// Show a model's metadata, tensors and types
    Inspect { model: PathBuf },
    /// Measure the error of each tensor of quantized models
    Compare(CompareArguments),
    /// Run a model over a text, and write an importance matrix
    Calibrate {
        model: PathBuf,
        text: PathBuf,
        /// Where the importance matrix goes
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        #[command(flatten)]
        sample: SampleArguments,
    },
    /// List the types and which to pick, or explain one
    Types {
        /// A type; or gguf, onnx or safetensors for the types of such models
        name: Option<String>,
    },
    /// List the GPUs, and whether each passes the self-test
    Devices,
    /// Time each type on each backend, and check that their bytes agree
    Bench {
        /// Only these tensor types
        #[arg(long, value_delimiter = ',', value_name = "TYPE,...")]
        types: Vec<String>,
        /// How many weights to generate
        #[arg(long, value_name = "N")]
        weights: Option<usize>,
    },
    /// Print a script that completes requant's commands and flags
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
#[command(override_usage = "requant batch [OPTIONS] TYPE FOLDER INPUT...")]
pub struct BatchArguments {
    #[arg(value_name = "TYPE")]
    pub type_name: String,
    /// The folder to write to, unless -o names it, and then the models
    #[arg(required = true, value_name = "FOLDER INPUT")]
    pub paths: Vec<PathBuf>,
    /// The folder to write to
    #[arg(short, long, value_name = "FOLDER")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub struct CompareArguments {
    pub source: PathBuf,
    #[arg(required = true)]
    pub quantized: Vec<PathBuf>,
    /// Also weigh the errors by an importance matrix
    #[arg(long, value_name = "FILE")]
    pub imatrix: Option<PathBuf>,
    /// Also write a page with a chart, and a map of the layers
    #[arg(short = 'o', long, alias = "output", value_name = "FILE")]
    pub html: Option<PathBuf>,
}

#[derive(Args)]
pub struct JobArguments {
    /// The model, a file or folder to write, types such as Q4_K_M,Q6_K, and a number of threads
    #[arg(value_name = "INPUT [OUTPUT] TYPE [THREADS]", allow_negative_numbers = true)]
    words: Vec<OsString>,
    /// The file or folder to write, in place of the word OUTPUT
    #[arg(short, long)]
    output: Option<OsString>,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Args)]
pub struct Common {
    /// Where to encode; the bytes are the same everywhere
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
    /// CPU threads [default: one for each core]
    #[arg(long, global = true, value_name = "N", help_heading = "Hardware")]
    threads: Option<usize>,
    /// Report as one JSON document on standard output
    #[arg(long, global = true, help_heading = "Reporting")]
    pub json: bool,
    /// Show only warnings and errors
    #[arg(short, long, global = true, help_heading = "Reporting")]
    pub quiet: bool,
    /// List every tensor, and the time of each stage
    #[arg(short, long, global = true, conflicts_with = "quiet", help_heading = "Reporting")]
    pub verbose: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    Auto,
    Gpu,
    Cpu,
}

/// The positional words, each in its place.
pub struct Words {
    pub input: PathBuf,
    pub output: Option<PathBuf>,
    /// The output is a folder to put models in, even if they are folders themselves.
    pub is_parent: bool,
    pub type_name: String,
    pub threads: Option<usize>,
}

impl Arguments {
    /// `words` start with the program's name. Exits after printing any help that they ask for.
    pub fn read(words: &[OsString]) -> Result<Self, Failure> {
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

    pub fn words(&self) -> Result<Words, Error> {
        let usage =
            |problem| Error::Usage(format!("{problem}; expected INPUT [OUTPUT] TYPE [THREADS]"));
        let number = |word: &OsString| {
            word.to_str()?.parse::<isize>().ok().map(|count| count.max(0) as usize)
        };
        let is_type = |word: &OsString| word.to_str().is_some_and(requant::is_type);
        // A word with a dot or a slash in it was meant as OUTPUT, not as a misspelt type.
        let is_path = |word: &OsString| word.to_string_lossy().contains(['.', '/']);
        let no_type = || usage("TYPE is missing, such as Q4_K_M or another from `requant types`");
        let (input, output, type_name, threads) = match &self.words[..] {
            [_, word] if is_path(word) => return Err(no_type()),
            [] => return Err(usage("INPUT and TYPE are missing")),
            [_] => return Err(no_type()),
            [input, type_name] => (input, None, type_name, None),
            [input, type_name, threads] if is_type(type_name) => {
                (input, None, type_name, Some(threads))
            }
            [input, output, type_name] => {
                // `Q4KM 8` is OUTPUT and the number of a type, as it is for llama-quantize.
                if !is_path(output) && number(type_name).is_some() {
                    note(format_args!(
                        "warning: '{}' is no type, so it is taken as OUTPUT, and {} as TYPE",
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
            return Err(Error::Usage("with -o, the words are INPUT TYPE [THREADS]".into()));
        }
        let not_a_number = |word: &OsString| {
            Error::Usage(format!("THREADS is '{}', not a number", word.display()))
        };
        Ok(Words {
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
    /// Opens a model that will be measured with a progress bar, on as many threads as a run gets.
    pub fn open(&self, path: &Path, positional_threads: Option<usize>) -> Result<Model, Error> {
        let threads = self.hardware(positional_threads).threads.unwrap_or(NonZeroUsize::MAX);
        Ok(Model::open(path)?.with_progress(progress::listener(self)).with_threads(threads))
    }

    /// For an output at `path`, which may be /dev/stdout.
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
