//! An open model, and the plans and reports that are made from it.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};

use super::layers::thread_pool;
use super::plan::Plan;
use super::schedule::Schedule;
use crate::container::Container;
use crate::engine::{Progress, Work};
use crate::error::terms::{CALIBRATION, CHUNKS, EFFORT, SAVE_RECIPE, TOKENIZER};
use crate::error::{Error, Result};
use crate::export::gguf::convert::{Conversion, convert};
use crate::export::paths::{TYPE_PLACEHOLDER, has_model_extension};
use crate::export::{checkpoint, gguf, imatrix, onnx};
use crate::hub;
use crate::method::Calibration;
use crate::recipe::catalog::{Kind, Type, listing};
use crate::recipe::{Effort, Options};
use crate::report::{self, Comparison, Contents};

/// An open model whose header has been checked.
pub struct Model {
    container: Container,
    threads: Option<NonZeroUsize>,
    on_progress: AssertUnwindSafe<Box<Listener>>,
}

type Listener = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;

impl Model {
    /// Opens a model, and tells its container from its content. It never uses the network:
    /// [`download`](crate::download) does.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let on_progress =
            AssertUnwindSafe(Box::new(|_| ControlFlow::Continue(())) as Box<Listener>);
        Ok(Self { container: Container::open(path.as_ref())?, threads: None, on_progress })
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

    /// Limits the threads on which [`plan`](Self::plan) and [`compare`](Self::compare) read weights,
    /// as [`Hardware::threads`](crate::Hardware::threads) does for a run. With no limit they use
    /// rayon's current thread pool.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.container.bytes()
    }

    /// The path that was opened, and every file that holds its tensors.
    pub fn paths(&self) -> Vec<PathBuf> {
        let sources = self.container.sources();
        let others = sources
            .iter()
            .map(|source| source.path())
            .filter(|path| *path != self.container.path());
        [self.container.path()].into_iter().chain(others).map(Into::into).collect()
    }

    /// Lists what the model holds, without reading its weights.
    pub fn inspect(&self) -> Contents {
        report::inspect(&self.container)
    }

    /// Measures how far `quantized`, from any tool, is from this model.
    pub fn compare(&self, quantized: &Self, imatrix: Option<&Path>) -> Result<Comparison> {
        let compare = || {
            report::compare(&self.container, &quantized.container, imatrix, &*self.on_progress.0)
        };
        let comparison = self.reading(compare);
        quantized.container.check_unchanged().and(comparison)
    }

    /// Does something that reads the model. If a file of it has changed, that is the error.
    fn reading<T: Send>(&self, read: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let result = match self.threads {
            Some(threads) => thread_pool(threads.get())?.install(read),
            None => read(),
        };
        self.container.check_unchanged().and(result)
    }

    /// Plans to write the model as each of `types`, which are separated by commas, in one pass.
    ///
    /// `{type}` in `output` stands for the type's name. Otherwise a folder, which is also what a
    /// list of types or a final slash implies, receives `<name>-<TYPE>.<extension>`. With no
    /// `output` the name is the replaced tool's default, and a model in the Hugging Face cache is
    /// written to the current folder.
    ///
    /// A checkpoint becomes GGUF if `output` ends in `.gguf`, or if one of the types exists only in
    /// GGUF. For one type that leaves it a checkpoint, `output` is the new checkpoint itself.
    ///
    /// Only a size target and a few types of checkpoint read any weights.
    pub fn plan(&self, types: &str, output: Option<&Path>, options: &Options) -> Result<Plan> {
        let is_pattern = |path: &Path| path.to_string_lossy().contains(TYPE_PLACEHOLDER);
        match output.filter(|path| types.contains(',') && !is_pattern(path)) {
            Some(path) if has_model_extension(path) && !path.is_dir() => {
                Err(Error::Usage(format!(
                    "for several types, the output is a folder or has {TYPE_PLACEHOLDER} in it"
                )))
            }
            Some(folder) => self.plan_into(types, folder, options),
            None if output.is_none() && hub::repository_of(self.container.path()).is_some() => {
                self.plan_into(types, Path::new("."), options)
            }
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
            Error::Usage(format!("an imatrix takes only {CALIBRATION}, {TOKENIZER} and {CHUNKS}"))
        };
        if *options != (Options { calibration, tokenizer, chunks, ..Options::default() }) {
            return Err(misused());
        }
        let mut plan = self.reading(|| self.empty_plan(&self.container, options))?;
        let Some(Calibration::Text(text)) = plan.schedule.calibration() else {
            return Err(misused());
        };
        plan.add(imatrix::plan(text, output));
        plan.schedule.check_is_used("a model with no layers")?;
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
            return Err(Error::Usage(format!("a size target and {SAVE_RECIPE} take one type")));
        }
        let checkpoint = match &self.container {
            Container::Checkpoint(checkpoint) if becomes_gguf(types, output) => checkpoint,
            container => return self.plan_from(container, types, output, is_parent, options),
        };
        options.check_for(Kind::Gguf)?;
        let Conversion { model, inputs, warnings } = convert(checkpoint)?;
        let path = std::path::absolute(&model.path).map_err(Error::read(&model.path))?;
        let beside = path.with_file_name("./");
        let output = output.or(Some(&beside));
        let mut plan =
            self.plan_from(&Container::Gguf(model), types, output, is_parent, options)?;
        plan.protect(inputs);
        plan.warnings.extend(warnings);
        Ok(plan)
    }

    /// `container` is the model's own, or its conversion.
    fn plan_from(
        &self,
        container: &Container,
        types: &str,
        output: Option<&Path>,
        is_parent: bool,
        options: &Options,
    ) -> Result<Plan> {
        let kind = match container {
            Container::Gguf(_) => Kind::Gguf,
            Container::Onnx(_) => Kind::Onnx,
            Container::Checkpoint(_) => Kind::Checkpoint,
        };
        options.check_for(kind)?;
        let mut plan = self.empty_plan(container, options)?;
        for type_name in types.split(',').map(str::trim) {
            if let Some(refusal) = Type::named(type_name).find_map(Type::refusal) {
                return Err(Error::Usage(refusal));
            }
            let calibration = plan.schedule.calibration();
            let mut export = match container {
                Container::Gguf(model) => {
                    gguf::plan(model, type_name, output, options, calibration, &*self.on_progress.0)
                }
                Container::Onnx(model) => onnx::plan(model, type_name, output, options),
                Container::Checkpoint(model) => {
                    checkpoint::plan(model, type_name, output, is_parent, options, calibration)
                }
            }
            .map_err(|error| {
                listing::type_of_another_container(type_name, kind).unwrap_or(error)
            })?;
            let has_effect = options.effort.apply_to(&mut export.work.tasks);
            if options.effort != Effort::Reference && !has_effect && export.steps.is_empty() {
                let (effort, name) = (options.effort.name(), &export.output.type_name);
                export.warnings.push(format!("{EFFORT} {effort} changes nothing in {name}"));
            }
            plan.add(export);
        }
        plan.schedule.check_is_used(types)?;
        Ok(plan)
    }

    fn empty_plan(&self, container: &Container, options: &Options) -> Result<Plan> {
        let schedule = Schedule::new(container, options)?;
        let mut sources = container.sources();
        if let Some(Calibration::Recorded(recorded)) = schedule.calibration() {
            sources.push(recorded.source.clone());
        }
        let inputs = options.files().chain(self.paths()).collect();
        let work = Work { inputs, sources, resume: options.resume, ..Work::default() };
        Ok(Plan { work, schedule, outputs: Vec::new(), warnings: Vec::new() })
    }
}

/// A checkpoint is written as GGUF if the output's name or one of the types asks for that.
fn becomes_gguf(types: &str, output: Option<&Path>) -> bool {
    let is_gguf_file = |path: &Path| {
        path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) && !path.is_dir()
    };
    let is_only_for_gguf = |name: &str| {
        let has = |container| Type::named(name).any(|it| it.container() == Some(container));
        has(Kind::Gguf) && !has(Kind::Checkpoint)
    };
    output.is_some_and(is_gguf_file) || types.split(',').map(str::trim).any(is_only_for_gguf)
}
