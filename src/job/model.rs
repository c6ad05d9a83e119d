//! An open model, and the plans and reports that are made from it.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};

use super::lora::{Merged, Purpose};
use super::options::Options;
use super::plan::Plan;
use super::request::Request;
use super::resolve::{check_for_imatrix, sampling_of};
use crate::calibrate::Calibration;
use crate::container::Container;
use crate::engine::{Backend, Hardware, thread_pool};
use crate::error::{Error, Result};
use crate::export::imatrix;
use crate::export::paths::{TYPE_PLACEHOLDER, has_model_extension};
use crate::io::hub_cache;
use crate::model::Arrangement;
use crate::progress::Progress;
use crate::report::{self, ChatFrame, Comparison, Contents, Provenance};
use crate::runtime::{Agreement, Predictions, Text, TextSource};

/// An open model whose header has been checked.
pub struct Model {
    container: Container,
    loras: Vec<PathBuf>,
    hardware: Hardware,
    on_progress: AssertUnwindSafe<Box<Listener>>,
    on_warning: AssertUnwindSafe<Box<WarningListener>>,
}

type Listener = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;
type WarningListener = dyn Fn(&str) + Send + Sync;

impl Model {
    /// Opens a model, and tells its container from its content. It never uses the network:
    /// [`download`](crate::download) does.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let on_progress =
            AssertUnwindSafe(Box::new(|_| ControlFlow::Continue(())) as Box<Listener>);
        let on_warning = AssertUnwindSafe(Box::new(|_: &str| ()) as Box<WarningListener>);
        Ok(Self {
            container: Container::open(path.as_ref())?,
            loras: Vec::new(),
            hardware: Hardware { backend: Backend::Cpu, ..Hardware::default() },
            on_progress,
            on_warning,
        })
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

    /// Has [`compare_predictions`](Self::compare_predictions) tell what it finds wrong with the
    /// text and the GPUs, as a run does in [`Outcome::warnings`](crate::Outcome::warnings).
    #[must_use]
    pub fn with_warnings(self, on_warning: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_warning: AssertUnwindSafe(Box::new(on_warning)), ..self }
    }

    /// Limits the threads on which [`plan`](Self::plan) and [`compare`](Self::compare) read
    /// weights, as [`Hardware::threads`](crate::Hardware::threads) does for a run. With no limit
    /// they use rayon's current thread pool.
    #[must_use]
    pub fn with_threads(mut self, threads: NonZeroUsize) -> Self {
        self.hardware.threads = Some(threads);
        self
    }

    /// Has [`plan`](Self::plan) run a size target's probes on this hardware, and not always on the
    /// CPU. Its `threads` replace those of [`with_threads`](Self::with_threads).
    #[must_use]
    pub fn with_hardware(self, hardware: Hardware) -> Self {
        Self { hardware, ..self }
    }

    /// Has every plan and comparison merge the PEFT adapter in `folder` into this checkpoint, after
    /// those of earlier calls and before that of [`Options::lora`]. The adapter is opened then.
    #[must_use]
    pub fn with_lora(mut self, folder: impl Into<PathBuf>) -> Self {
        self.loras.push(folder.into());
        self
    }

    /// The model's size on disk.
    pub fn bytes(&self) -> u64 {
        self.container.bytes()
    }

    /// The path that was opened, and every file that holds its tensors.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.container.paths()
    }

    /// Lists what the model holds, without reading its weights.
    pub fn inspect(&self) -> Contents {
        report::inspect(&self.container)
    }

    /// Reads what the model's card, or its GGUF metadata, says of its origin and its licence.
    pub fn provenance(&self) -> Result<Provenance> {
        report::provenance(&self.container)
    }

    /// Finds the fixed texts that a GGUF file's chat template puts around each turn. None if it has
    /// no template, or one that does more than that.
    pub fn chat_frame(&self) -> Option<ChatFrame> {
        report::chat_frame(&self.container)
    }

    /// Measures how far `quantized`, from any tool, is from this model.
    pub fn compare(&self, quantized: &Self, imatrix: Option<&Path>) -> Result<Comparison> {
        let source = self.to_measure(None)?;
        let other = quantized.to_measure(None)?;
        let comparison = self.reading(|| {
            let other = quantized.or_own(&other);
            report::compare(self.or_own(&source), other, imatrix, &*self.on_progress.0)
        });
        source.iter().chain(&other).try_for_each(Merged::check_unchanged)?;
        quantized.container.check_unchanged().and(comparison)
    }

    /// Like [`compare_outputs`](Self::compare_outputs), for a language model. It fails for an
    /// embedder or a reranker.
    pub fn compare_predictions(
        &self,
        quantized: &[Self],
        text: &Path,
        options: &Options,
        hardware: &Hardware,
    ) -> Result<Vec<Predictions>> {
        let problem = "it is an embedder or a reranker, which predicts no tokens";
        let predictions = |agreement: Agreement| {
            agreement.predictions().ok_or_else(|| Error::input(self.container.path(), problem))
        };
        self.compare_outputs(quantized, text, options, hardware)?
            .into_iter()
            .map(predictions)
            .collect()
    }

    /// Runs this model and each of the `quantized` over a text, and measures how far their
    /// predictions, embeddings or rankings are from its own. Of the options, `lora`, `tokenizer`,
    /// `chunks`, `context` and `parse_special` apply. With no `quantized` it only checks that this
    /// model could run over the text.
    pub fn compare_outputs(
        &self,
        quantized: &[Self],
        text: &Path,
        options: &Options,
        hardware: &Hardware,
    ) -> Result<Vec<Agreement>> {
        self.compare_on(quantized, TextSource::File(text), options, hardware)
    }

    /// Like [`compare_outputs`](Self::compare_outputs), on a built-in, model-written text of about
    /// 10,000 tokens. It has nothing in common with the built-in calibration text.
    pub fn compare_on_built_in_text(
        &self,
        quantized: &[Self],
        options: &Options,
        hardware: &Hardware,
    ) -> Result<Vec<Agreement>> {
        self.compare_on(quantized, TextSource::ForJudging, options, hardware)
    }

    fn compare_on(
        &self,
        quantized: &[Self],
        text: TextSource,
        options: &Options,
        hardware: &Hardware,
    ) -> Result<Vec<Agreement>> {
        let source = self.to_measure(options.lora.as_deref())?;
        let merged = quantized.iter().map(|model| model.to_measure(None));
        let merged = merged.collect::<Result<Vec<_>>>()?;
        let others: Vec<_> =
            quantized.iter().zip(&merged).map(|(model, merged)| model.or_own(merged)).collect();
        let measured = self.reading(|| {
            report::agreements(
                self.or_own(&source),
                &others,
                text,
                &sampling_of(options),
                hardware,
                &*self.on_progress.0,
                &*self.on_warning.0,
            )
        });
        source.iter().chain(merged.iter().flatten()).try_for_each(Merged::check_unchanged)?;
        others.iter().try_for_each(|it| it.check_unchanged()).and(measured)
    }

    /// Returns the model with its adapters and then `lora` merged in, or None if there is no
    /// adapter.
    fn to_measure(&self, lora: Option<&Path>) -> Result<Option<Merged>> {
        Merged::open(&self.container, &self.loras, lora, Purpose::Measuring)
    }

    fn or_own<'a>(&'a self, merged: &'a Option<Merged>) -> &'a Container {
        merged.as_ref().map_or(&self.container, |merged| &merged.container)
    }

    /// Calls `read`, which reads the model. If one of the model's files has changed meanwhile, that
    /// is reported as the error.
    fn reading<T: Send>(&self, read: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let result = match self.hardware.threads {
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
    /// A name that is chosen in this way never replaces the output of another model.
    ///
    /// Only a size target and a few types of checkpoint read more than a few rows of the weights.
    pub fn plan(&self, types: &str, output: Option<&Path>, options: &Options) -> Result<Plan> {
        let is_pattern = |path: &Path| path.to_string_lossy().contains(TYPE_PLACEHOLDER);
        let is_several = types.contains(',') || types.trim().eq_ignore_ascii_case("web");
        match output.filter(|path| is_several && !is_pattern(path)) {
            Some(path) if has_model_extension(path) && !path.is_dir() => {
                Err(Error::Usage(format!(
                    "for several types, the output must be a folder or have {TYPE_PLACEHOLDER} in it"
                )))
            }
            Some(folder) => self.plan_into(types, folder, options),
            None if output.is_none()
                && hub_cache::repository_of(self.container.path()).is_some() =>
            {
                self.plan_into(types, Path::new("."), options)
            }
            None => self.reading(|| self.request(types, output).plan(options)),
        }
    }

    /// Like [`plan`](Self::plan), but each output is named after the model and put in `folder`.
    pub fn plan_into(&self, types: &str, folder: &Path, options: &Options) -> Result<Plan> {
        let folder = folder.join("");
        let request = Request { is_parent: true, ..self.request(types, Some(&folder)) };
        self.reading(|| request.plan(options))
    }

    fn request<'a>(&'a self, types: &'a str, output: Option<&'a Path>) -> Request<'a> {
        Request {
            model: &self.container,
            loras: &self.loras,
            types,
            output,
            is_parent: false,
            hardware: &self.hardware,
            on_progress: &*self.on_progress.0,
        }
    }

    /// Plans to write an importance matrix to `output`, by running the model over the text in
    /// [`Options::calibration`], or else over a built-in one. Of the other options, only `lora`,
    /// `tokenizer`, `chunks`, `context` and `parse_special` apply.
    pub fn plan_imatrix(&self, output: &Path, options: &Options) -> Result<Plan> {
        check_for_imatrix(options)?;
        let merged = self.to_measure(options.lora.as_deref())?;
        let model = self.or_own(&merged);
        // An imatrix always describes the model's GGUF form, even if it is measured on a
        // checkpoint.
        let path = options.calibration.as_deref();
        let text =
            self.reading(|| Text::open(model, Arrangement::Gguf, path, &sampling_of(options)))?;
        let export = imatrix::plan(&text, output);

        let mut plan = Plan::for_imatrix(model, Calibration::over(text)?, export);
        plan.protect(self.paths());
        plan.protect(options.calibration.iter().chain(&options.tokenizer).cloned());
        if let Some(merged) = merged {
            merged.add_to(&mut plan);
        }
        Ok(plan)
    }
}
