//! Decides each tensor's format and place from headers alone, and finds every foreseeable refusal.

mod gguf;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::container::Container;
use crate::engine::{self, Hardware, Outcome, Progress, Work};
use crate::error::Result;

/// An open model whose header has been checked.
pub struct Model {
    container: Container,
}

/// What to make of a model, besides its type. The default is what the replaced tool does.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// An importance matrix from llama-imatrix, in either of its layouts.
    pub imatrix: Option<PathBuf>,
    /// Use the base type for every tensor instead of the mix.
    pub pure: bool,
}

/// Everything about a job except the encoding itself.
pub struct Plan {
    work: Work,
    outputs: Vec<Output>,
    warnings: Vec<String>,
}

/// A model that a plan will write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Output {
    /// Where it goes.
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    /// Its type, under its usual name.
    #[serde(rename = "type")]
    pub type_name: String,
    /// Its size on disk.
    pub bytes: u64,
    /// The mean over all its tensors, with scales included.
    pub bits_per_weight: f64,
    /// Its tensors, in the order of the file.
    pub tensors: Vec<PlannedTensor>,
}

/// What becomes of one tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// Its name, straight from the model: escape it for wherever it is shown.
    pub name: String,
    /// Its dimensions, in the container's own order.
    pub shape: Vec<usize>,
    /// Its format in the source.
    pub from: String,
    /// Its format in the output.
    pub to: String,
    /// Whether that is a quantized format.
    pub quantized: bool,
    /// Its size in the output.
    pub bytes: u64,
    /// Why it has that format.
    pub reason: String,
}

/// Whether some container has a type of this name, in any letter case.
pub fn is_type(name: &str) -> bool {
    gguf::FileType::from_name(name).is_ok()
}

impl Model {
    /// Opens a model, and tells its container from its content.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Container::open(path.as_ref()).map(|container| Self { container })
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        match &self.container {
            Container::Gguf(model) => model.file.len() as u64,
        }
    }

    /// Plans to write the model as `type_name`. An `output` that is a folder or ends in a slash
    /// receives `<name>-<TYPE>.<extension>`; with none, the name is the replaced tool's default.
    pub fn plan(&self, type_name: &str, output: Option<&Path>, options: &Options) -> Result<Plan> {
        match &self.container {
            Container::Gguf(model) => gguf::plan(model, type_name, output, options),
        }
    }
}

impl Plan {
    /// What it will write.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// What the user may not expect of it. Like errors, these may quote names from the model.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Writes the outputs, whole or not at all. Worker threads call `on_progress` after each
    /// chunk, and `Break` from it cancels the run.
    pub fn run(
        &self,
        hardware: &Hardware,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
    ) -> Result<Outcome> {
        engine::run(&self.work, hardware, &on_progress)
    }
}

impl Output {
    fn new(path: PathBuf, type_name: String, bytes: u64, tensors: Vec<PlannedTensor>) -> Self {
        let weights: usize =
            tensors.iter().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
        let tensor_bytes: u64 = tensors.iter().map(|tensor| tensor.bytes).sum();
        let bits_per_weight = 8.0 * tensor_bytes as f64 / weights.max(1) as f64;
        Self { path, type_name, bytes, bits_per_weight, tensors }
    }
}

/// The file that `output` means: itself, or one named after the input if it is a folder.
fn output_file(input: &Path, output: &Path, type_name: &str, extension: &str) -> PathBuf {
    if !output.is_dir() && !output.to_string_lossy().ends_with(std::path::is_separator) {
        return output.into();
    }
    let stem = input.file_stem().unwrap_or_default().to_string_lossy();
    let is_precision =
        |word: &str| ["bf16", "f16", "f32"].iter().any(|it| it.eq_ignore_ascii_case(word));
    let name = stem
        .rsplit_once(['-', '.'])
        .filter(|(_, last)| is_precision(last))
        .map_or(&*stem, |(name, _)| name);
    output.join(format!("{name}-{type_name}.{extension}"))
}

/// A path that is not UTF-8 is no reason to fail a report.
fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// Names a few of many things: "a, b, c and 4 more".
fn some_of(names: &[String]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}
