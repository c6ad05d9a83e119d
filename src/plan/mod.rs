//! Decides each tensor's format and place, and finds every foreseeable refusal.

mod catalog;
mod checkpoint;
mod gguf;
mod imatrix;
mod onnx;
mod options;
mod pattern;
mod recipe_file;
mod report;
mod schedule;
mod selection;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::calibrate::Calibration;
use crate::container::Container;
use crate::engine::{self, Hardware, Outcome, Progress, Work};
use crate::error::{Error, Result};
use crate::scheme::names::MEANINGS;
use crate::source::read_text;
pub use catalog::{TypeInfo, is_type, types};
use options::Kind;
pub use options::{Effort, Options, Override};
pub use report::{LeftAlone, Nodes, Output, PlannedTensor};
use schedule::{Schedule, Step};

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

/// The plan for one output.
struct Part {
    work: Work,
    steps: Vec<Step>,
    output: Output,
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

    /// Plans to write an importance matrix to `output`, by running the model over the text in
    /// [`Options::calibration`]. Of the other options, only `tokenizer` and `chunks` apply.
    pub fn plan_imatrix(&self, output: &Path, options: &Options) -> Result<Plan> {
        let Options { calibration, tokenizer, chunks, .. } = options.clone();
        let misused = || {
            Error::Usage(
                "an imatrix takes a text, a tokenizer and a number of chunks, and nothing else"
                    .into(),
            )
        };
        if *options != (Options { calibration, tokenizer, chunks, ..Options::default() }) {
            return Err(misused());
        }
        let mut schedule = Schedule::new(&self.container, options)?;
        let Some(Calibration::Text(text)) = schedule.calibration() else { return Err(misused()) };
        let (mut plan, part) = (self.empty_plan(options), imatrix::plan(text, output)?);
        plan.add(part, &mut schedule);
        schedule.attach_to(&mut plan.work, "a model with no blocks")?;
        Ok(plan)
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
        options.check_for(match self.container {
            Container::Gguf(_) => Kind::Gguf,
            Container::Onnx(_) => Kind::Onnx,
            Container::Checkpoint(_) => Kind::Checkpoint,
        })?;
        let (mut plan, mut schedule) =
            (self.empty_plan(options), Schedule::new(&self.container, options)?);
        for type_name in types.split(',').map(str::trim) {
            if let Some(refusal) =
                MEANINGS.iter().find(|it| it.is_named(type_name)).and_then(|it| it.refusal())
            {
                return Err(Error::Usage(refusal));
            }
            let calibration = schedule.calibration();
            let mut part = match &self.container {
                Container::Gguf(model) => {
                    gguf::plan(model, type_name, output, options, calibration)
                }
                Container::Onnx(model) => onnx::plan(model, type_name, output, options),
                Container::Checkpoint(model) => {
                    checkpoint::plan(model, type_name, output, is_parent, options, calibration)
                }
            }?;
            let has_effect = options.effort.apply_to(&mut part.work.tasks);
            if options.effort != Effort::Reference && !has_effect && part.steps.is_empty() {
                let (effort, name) = (options.effort.name(), &part.output.type_name);
                part.warnings.push(format!("--effort {effort} changes nothing in {name}"));
            }
            plan.add(part, &mut schedule);
        }
        schedule.attach_to(&mut plan.work, types)?;
        Ok(plan)
    }

    fn empty_plan(&self, options: &Options) -> Plan {
        let own_files: Vec<PathBuf> = match &self.container {
            Container::Gguf(model) => {
                model.shards.iter().map(|shard| shard.path().into()).collect()
            }
            Container::Checkpoint(model) => {
                model.shards.iter().map(|shard| shard.file.path().into()).collect()
            }
            Container::Onnx(_) => Vec::new(),
        };
        let work = Work {
            inputs: options.files().chain(own_files).collect(),
            resume: options.resume,
            ..Work::default()
        };
        Plan { work, outputs: Vec::new(), warnings: Vec::new() }
    }
}

impl Plan {
    fn add(&mut self, mut part: Part, schedule: &mut Schedule) {
        // A type may be in the list twice, under two of its names.
        if self.outputs.iter().all(|known| known.type_name != part.output.type_name) {
            part.warnings.retain(|warning| !self.warnings.contains(warning));
            self.warnings.extend(part.warnings);
            if let Some(Calibration::Text(text)) =
                schedule.calibration().filter(|_| !part.steps.is_empty())
            {
                part.output.calibration_tokens = Some(text.tokens.ids.len());
            }
            self.outputs.push(part.output);
            schedule.add(part.steps, self.work.files.len());
            self.work.absorb(part.work);
        }
    }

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
