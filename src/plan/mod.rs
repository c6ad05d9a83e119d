//! Decides each tensor's format and place, and finds every foreseeable refusal.

mod catalog;
mod checkpoint;
mod gguf;
mod imatrix;
mod onnx;
mod options;
mod paths;
mod pattern;
mod recipe_file;
mod report;
mod schedule;
mod selection;

use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};

use crate::container::Container;
use crate::engine::{self, Hardware, Outcome, Progress, Work};
use crate::error::{Error, Result};
use crate::io::read_text;
use crate::method::Calibration;
use crate::scheme::names::PRESETS;
pub use catalog::{TypeInfo, is_type, types};
use gguf::convert::{Conversion, convert};
pub use gguf::convert_tensors;
use options::Kind;
pub use options::{Effort, Options, Override};
use paths::{TYPE_PLACEHOLDER, has_model_extension, output_file};
pub use report::{LeftAlone, Nodes, Output, PlannedTensor};
use schedule::{Schedule, Step};

/// An open model whose header has been checked.
pub struct Model {
    pub(crate) path: PathBuf,
    pub(crate) container: Container,
    pub(crate) on_progress: AssertUnwindSafe<Box<Listener>>,
}

type Listener = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;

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
        let on_progress =
            AssertUnwindSafe(Box::new(|_| ControlFlow::Continue(())) as Box<Listener>);
        Ok(Self { path: path.into(), container: Container::open(path)?, on_progress })
    }

    /// Has [`plan`](Self::plan) and [`compare`](Self::compare) report as they measure weights.
    /// Any thread may call `on_progress`, and `Break` from it cancels the measuring.
    #[must_use]
    pub fn with_progress(
        self,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self { on_progress: AssertUnwindSafe(Box::new(on_progress)), ..self }
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.container.sources().iter().map(|source| source.len() as u64).sum()
    }

    /// The path that was opened, and every file that holds its tensors.
    pub fn paths(&self) -> Vec<PathBuf> {
        let sources = self.container.sources();
        let others = sources.iter().map(|source| source.path()).filter(|path| *path != self.path);
        [&*self.path].into_iter().chain(others).map(Into::into).collect()
    }

    /// Does something that reads the model. If a file of it has changed, that is the error.
    pub(crate) fn reading<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = read();
        self.container.sources().iter().try_for_each(|source| source.check())?;
        result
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
            None => self.reading(|| self.plan_all(types, output, false, options)),
        }
    }

    /// The same, where each output is named after the model and put in `folder`.
    pub fn plan_into(&self, types: &str, folder: &Path, options: &Options) -> Result<Plan> {
        self.reading(|| self.plan_all(types, Some(&folder.join("")), true, options))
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
        let (mut plan, part) = (self.empty_plan(options), imatrix::plan(text, output));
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
        let mut plan = self.empty_plan(options);
        let (converted, beside);
        let (container, output) = match &self.container {
            Container::Checkpoint(model) if becomes_gguf(types, output) => {
                options.check_for(Kind::Gguf)?;
                let Conversion { model, inputs, warnings } = convert(model)?;
                plan.work.inputs.extend(inputs);
                plan.warnings = warnings;
                beside = std::path::absolute(&self.path)
                    .map_err(Error::read(&self.path))?
                    .with_file_name("./");
                converted = Container::Gguf(model);
                (&converted, output.or(Some(&beside)))
            }
            container => (container, output),
        };
        let kind = match container {
            Container::Gguf(_) => Kind::Gguf,
            Container::Onnx(_) => Kind::Onnx,
            Container::Checkpoint(_) => Kind::Checkpoint,
        };
        options.check_for(kind)?;
        let mut schedule = Schedule::new(container, options)?;
        for type_name in types.split(',').map(str::trim) {
            if let Some(refusal) =
                PRESETS.iter().find(|it| it.is_named(type_name)).and_then(|it| it.refusal())
            {
                return Err(Error::Usage(refusal));
            }
            let calibration = schedule.calibration();
            let mut part = match container {
                Container::Gguf(model) => {
                    gguf::plan(model, type_name, output, options, calibration, &*self.on_progress.0)
                }
                Container::Onnx(model) => onnx::plan(model, type_name, output, options),
                Container::Checkpoint(model) => {
                    checkpoint::plan(model, type_name, output, is_parent, options, calibration)
                }
            }
            .map_err(|error| {
                catalog::type_of_another_container(type_name, kind).unwrap_or(error)
            })?;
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
        let work = Work {
            inputs: options.files().chain(self.paths()).collect(),
            sources: self.container.sources(),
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

    /// Makes the run refuse to replace these files and folders, as it does its own inputs. They
    /// may be the [paths](Model::paths) of models that other plans read.
    pub fn protect(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.work.inputs.extend(paths);
    }

    /// About the most bytes of memory that the run will hold for what grows with a layer's width:
    /// bands of rows, and for calibration the activations and Hessians.
    pub fn memory(&self, hardware: &Hardware) -> u64 {
        self.work.demand(hardware.thread_count()).bytes
    }

    /// Fails, as the run would at its start, if this process cannot have that much, or if an output
    /// may not replace what is at its path.
    pub fn check(&self, hardware: &Hardware) -> Result<()> {
        self.work.check_memory(hardware.thread_count())?;
        self.work.outputs().check()
    }

    /// Writes the outputs, whole or not at all, and fails if an input has changed since it was
    /// opened. Worker threads call `on_progress` after each chunk, and `Break` from it cancels
    /// the run.
    pub fn run(
        &self,
        hardware: &Hardware,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
    ) -> Result<Outcome> {
        engine::run(&self.work, hardware, &on_progress)
    }
}

/// Reads a file that a user has typed.
fn read_typed(path: &Path) -> Result<String> {
    read_text(path, 16 << 20)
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

/// A checkpoint is written as GGUF if the output's name or one of the types asks for that.
fn becomes_gguf(types: &str, output: Option<&Path>) -> bool {
    let is_gguf_file = |path: &Path| {
        path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) && !path.is_dir()
    };
    let is_only_for_gguf = |name: &str| {
        gguf::file_type::FileType::from_name(name).is_ok()
            && !PRESETS.iter().any(|it| it.is_named(name))
    };
    output.is_some_and(is_gguf_file) || types.split(',').map(str::trim).any(is_only_for_gguf)
}
