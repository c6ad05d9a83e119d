//! A plan, and the running of it.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::outcome::Outcome;
use super::schedule::Schedule;
use super::{Model, chosen_name};
use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::container::Container;
use crate::engine::{Crew, Gpus, Hardware, ManagedGpu, MemoryNeed, Task, Work, thread_pool};
use crate::error::{Error, Result};
use crate::export::{Export, Output};
use crate::io::StagedFile;
use crate::method::Calibration;
use crate::progress::{Meter, OnProgress, Progress, Stage};
use crate::recipe::Options;
use crate::report::measure_predictions;
use crate::runtime::{Predictions, Text, open_to_judge, product_speed};

/// Everything about a job except the encoding itself.
pub struct Plan {
    pub(super) work: Work,
    pub(super) schedule: Schedule,
    pub(super) outputs: Vec<Output>,
    pub(super) warnings: Vec<String>,
    /// An output whose name requant chose, and where another model is.
    pub(super) taken: Option<PathBuf>,
}

impl Plan {
    /// `container` is the model's own, or what has been made of that.
    pub(super) fn empty(
        model: &Model,
        container: &Container,
        options: &Options,
        runs_model: bool,
    ) -> Result<Self> {
        let schedule = Schedule::new(container, options, runs_model)?;
        let mut sources = container.sources();
        if let Some(Calibration::Recorded(recorded)) = schedule.calibration() {
            sources.push(recorded.source.clone());
        }
        let inputs = options.files().chain(model.paths()).collect();
        let work = Work { inputs, sources, resume: options.resume, ..Work::default() };
        let text = schedule.calibration().and_then(Calibration::text);
        let warnings = text.map_or(Vec::new(), |text| text.warnings.clone());
        Ok(Self { work, schedule, outputs: Vec::new(), warnings, taken: None })
    }

    pub(super) fn add(&mut self, mut export: Export) {
        // A type may be in the list twice, under two of its names.
        if self.outputs.iter().all(|known| known.type_name != export.output.type_name) {
            export.warnings.retain(|warning| !self.warnings.contains(warning));
            self.warnings.extend(export.warnings);
            if let Some(Calibration::Text(text)) =
                self.schedule.calibration().filter(|_| !export.steps.is_empty())
            {
                export.output.calibration_tokens = Some(text.tokens.parts()[0].len());
            }
            self.outputs.push(export.output);
            self.schedule.add(export.steps, self.work.files.len());
            self.work.absorb(export.work);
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
    /// bands of rows, and for calibration the activations, the Hessians and the vocabulary.
    pub fn memory(&self, hardware: &Hardware) -> u64 {
        self.need(hardware).bytes
    }

    fn need(&self, hardware: &Hardware) -> MemoryNeed {
        let threads = hardware.thread_count();
        let needs = [self.work.need(threads), self.schedule.need(threads)];
        needs.into_iter().max_by_key(|need| need.bytes).unwrap_or_default()
    }

    fn check_memory(&self, hardware: &Hardware) -> Result<()> {
        self.need(hardware).check(self.mapped_bytes())
    }

    fn mapped_bytes(&self) -> u64 {
        self.work.sources.iter().map(|source| source.len() as u64).sum()
    }

    /// Fails, as the run would at its start, if this process cannot have that much, or if an output
    /// may not replace what is at its path.
    pub fn check(&self, hardware: &Hardware) -> Result<()> {
        self.check_memory(hardware)?;
        self.work.outputs().check()?;
        self.check_names()
    }

    fn check_names(&self) -> Result<()> {
        let Some(path) = &self.taken else { return Ok(()) };
        // If it is an input, naming it is no way out.
        self.work.outputs().check()?;
        Err(chosen_name::refusal(path))
    }

    /// Writes the outputs, whole or not at all, and fails if an input has changed since it was
    /// opened. Worker threads call `on_progress` after each few megabytes, and `Break` from it cancels
    /// the run.
    pub fn run(
        &self,
        hardware: &Hardware,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
    ) -> Result<Outcome> {
        if self.work.sources.iter().any(|source| source.is_hollow()) {
            let problem = "a preview has no weights; plan again from the downloaded model";
            return Err(Error::Usage(problem.into()));
        }
        self.check_memory(hardware)?;
        self.check_names()?;
        let cpu = Cpu::detect();
        let need = self.need(hardware);
        let mapped = self.mapped_bytes();
        let gpus = Gpus::for_hardware(hardware, cpu, move || need.spare(mapped))?;
        let (Self { work, schedule, .. }, crew) = (self, Crew::new(hardware, &gpus));
        let device = self.device_for_model(&gpus, hardware.thread_count())?;
        let staging = work.stage(self.fingerprint(device))?;
        let planned_bytes: u64 = work.tasks.iter().map(Task::bytes_read).sum();
        let meter = Meter::new(&on_progress, planned_bytes + schedule.bytes());
        let fill = || {
            let (mut run, files) = (crew.start(), &staging.files);
            run.fill(&work.tasks, files, &|bytes| meter.advance(Stage::Encoding, bytes), 0.0)?;
            let is_finished = files.iter().all(StagedFile::is_finished);
            let layers = |gpu: Option<&Gpu>| schedule.run(&mut run, gpu, files, &meter);
            let warning = if is_finished { None } else { gpus.attempt(device, layers)? };
            let mut outcome = run.finish();
            outcome.warnings.extend(warning);
            Ok(outcome)
        };
        let filled = fill();
        let mut outcome = Outcome::of_run(work.commit(staging, filled)?);
        let Some(text) =
            schedule.calibration().and_then(Calibration::text).filter(|it| it.tokens.held_out > 0)
        else {
            return Ok(outcome);
        };
        // The outputs are in place, so nothing that goes wrong from here on fails the run.
        let judging = |_| {
            meter.advance(Stage::Comparing, 0).map_or(ControlFlow::Break(()), ControlFlow::Continue)
        };
        for output in &self.outputs {
            // What went to a stream cannot be read back.
            if !output.path.is_file() && !output.path.is_dir() {
                outcome.held_out.push(None);
                continue;
            }
            let judge = |gpu: Option<&Gpu>| {
                thread_pool(hardware.thread_count())?
                    .install(|| judge(text, &output.path, gpu, &judging))
            };
            let found = gpus.attempt(device.filter(|it| it.failure().is_none()), judge);
            let warning = |error| format!("{} was not measured: {error}", output.path.display());
            outcome.warnings.extend(found.as_ref().err().map(warning));
            outcome.held_out.push(found.ok());
        }
        Ok(outcome)
    }

    /// None for the CPU.
    fn device_for_model<'a>(
        &self,
        gpus: &'a Gpus,
        threads: usize,
    ) -> Result<Option<&'a ManagedGpu>> {
        let Some(text) = self.schedule.calibration().and_then(Calibration::text) else {
            return Ok(None);
        };
        let open = gpus.open_for_model(Cpu::detect(), text.seconds(threads))?;
        // A close race may end otherwise this time, which must not cost an earlier run's work.
        let mut choices = open.iter().copied().map(Some).chain(gpus.may_choose().then_some(None));
        match choices.find(|&device| self.work.would_resume(self.fingerprint(device))) {
            Some(earlier) => Ok(earlier),
            None => gpus.choose_for_model(&open, threads, product_speed),
        }
    }

    /// The last bits of calibration depend on what runs the model.
    fn fingerprint(&self, device: Option<&ManagedGpu>) -> Option<u64> {
        let arithmetic =
            device.and_then(ManagedGpu::gpu).map_or(Cpu::detect().name(), |gpu| gpu.name());
        self.schedule.fingerprint(arithmetic)
    }
}

/// Runs the very file that was written over the held-out chunks.
fn judge(
    text: &Text,
    output: &Path,
    gpu: Option<&Gpu>,
    on_progress: OnProgress,
) -> Result<Predictions> {
    let model = open_to_judge(&Container::open(output)?)?;
    Ok(measure_predictions(&text.model, &text.tokens.only_held_out(), &[model], gpu, on_progress)?
        [0])
}
