//! Decides each tensor's format and place from headers alone, and finds every foreseeable refusal.

mod catalog;
mod checkpoint;
mod gguf;
mod onnx;
mod options;
mod pattern;
mod recipe_file;
mod report;
mod selection;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::container::Container;
use crate::engine::{self, Hardware, Outcome, Progress, Work};
use crate::error::{Error, Result};
use crate::scheme::names::MEANINGS;
use crate::source::read_text;
pub use catalog::{TypeInfo, is_type, types};
use options::Kind;
pub use options::{Options, Override};
pub use report::{LeftAlone, Nodes, Output, PlannedTensor};

/// An open model whose header has been checked.
pub struct Model {
    pub(crate) path: PathBuf,
    pub(crate) container: Container,
}

/// Everything about a job except the encoding itself.
pub struct Plan {
    work: Work,
    outputs: Vec<Output>,
    warnings: Vec<String>,
}

impl Model {
    /// Opens a model, and tells its container from its content.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Container::open(path).map(|container| Self { path: path.into(), container })
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        match &self.container {
            Container::Gguf(model) => model.shards.iter().map(|shard| shard.len() as u64).sum(),
            Container::Checkpoint(model) => {
                model.shards.iter().map(|shard| shard.file.len() as u64).sum()
            }
            Container::Onnx(model) => {
                model.file.len() as u64 + model.data_files.iter().map(|it| it.1).sum::<u64>()
            }
        }
    }

    /// Plans to write the model as each of `types`, which are separated by commas, in one pass.
    ///
    /// `{type}` in `output` stands for the type's name. Otherwise a folder, which is also what a
    /// list of types or a final slash implies, receives `<name>-<TYPE>.<extension>`. With no
    /// `output` the name is the replaced tool's default.
    ///
    /// For one type of a checkpoint, `output` is the new checkpoint itself.
    ///
    /// Only a size target and a few types of checkpoint read any weights, on rayon's current
    /// thread pool.
    pub fn plan(&self, types: &str, output: Option<&Path>, options: &Options) -> Result<Plan> {
        let is_pattern = |path: &Path| path.to_string_lossy().contains(TYPE_PLACEHOLDER);
        match output.filter(|path| types.contains(',') && !is_pattern(path)) {
            Some(path) if has_model_extension(path) && !path.is_dir() => Err(Error::Usage(
                format!("for several types, OUTPUT is a folder or has {TYPE_PLACEHOLDER} in it"),
            )),
            Some(folder) => self.plan_into(types, folder, options),
            None => self.plan_all(types, output, false, options),
        }
    }

    /// The same, where each output is named after the model and put in `folder`.
    pub fn plan_into(&self, types: &str, folder: &Path, options: &Options) -> Result<Plan> {
        self.plan_all(types, Some(&folder.join("")), true, options)
    }

    fn plan_all(
        &self,
        types: &str,
        output: Option<&Path>,
        is_parent: bool,
        options: &Options,
    ) -> Result<Plan> {
        if types.contains(',') && (options.has_target() || options.save_recipe.is_some()) {
            return Err(Error::Usage("a size target and --save-recipe take one TYPE".into()));
        }
        let work =
            Work { inputs: options.files().collect(), resume: options.resume, ..Work::default() };
        let mut plan = Plan { work, outputs: Vec::new(), warnings: Vec::new() };
        for type_name in types.split(',') {
            let mut part = self.plan_one(type_name.trim(), output, is_parent, options)?;
            // A type may be in the list twice, under two of its names.
            if plan.outputs.iter().all(|known| known.type_name != part.outputs[0].type_name) {
                part.warnings.retain(|warning| !plan.warnings.contains(warning));
                plan.warnings.extend(part.warnings);
                plan.outputs.extend(part.outputs);
                plan.work.absorb(part.work);
            }
        }
        Ok(plan)
    }

    fn plan_one(
        &self,
        type_name: &str,
        output: Option<&Path>,
        is_parent: bool,
        options: &Options,
    ) -> Result<Plan> {
        if let Some(refusal) =
            MEANINGS.iter().find(|it| it.is_named(type_name)).and_then(|it| it.refusal())
        {
            return Err(Error::Usage(refusal));
        }
        match &self.container {
            Container::Checkpoint(model) => {
                options.check_for(Kind::Checkpoint)?;
                checkpoint::plan(model, type_name, output, is_parent, options)
            }
            Container::Gguf(model) => {
                options.check_for(Kind::Gguf)?;
                gguf::plan(model, type_name, output, options)
            }
            Container::Onnx(model) => {
                options.check_for(Kind::Onnx)?;
                onnx::plan(model, type_name, output, options)
            }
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

const TYPE_PLACEHOLDER: &str = "{type}";

fn has_model_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["gguf", "onnx", "safetensors"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

fn with_type(output: &Path, type_name: &str) -> PathBuf {
    output.to_str().map_or(output.into(), |text| text.replace(TYPE_PLACEHOLDER, type_name).into())
}

/// The model's name with this type in place of any precision at its end.
fn output_name(model: &str, type_name: &str) -> String {
    let is_precision =
        |word: &str| ["bf16", "f16", "f32"].iter().any(|it| it.eq_ignore_ascii_case(word));
    let stem = model
        .rsplit_once(['-', '.'])
        .filter(|(_, last)| is_precision(last))
        .map_or(model, |(stem, _)| stem);
    format!("{stem}-{type_name}")
}

/// The file that `output` means: itself, or one named after the input if it is a folder.
fn output_file(input: &Path, output: &Path, type_name: &str, extension: &str) -> PathBuf {
    let output = with_type(output, type_name);
    if !output.is_dir() && !output.to_string_lossy().ends_with(std::path::is_separator) {
        return output;
    }
    let stem = input.file_stem().unwrap_or_default().to_string_lossy();
    output.join(format!("{}.{extension}", output_name(&stem, type_name)))
}

/// Reads a file that a user has typed.
fn read_typed(path: &Path) -> Result<String> {
    read_text(path, 16 << 20)
}

/// The first part of a name that is a number, which is the layer in every naming scheme.
fn any_layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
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
