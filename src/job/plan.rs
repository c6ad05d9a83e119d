//! A plan, and the running of it.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::chosen_name;
use super::outcome::Outcome;
use crate::backend::cpu::Cpu;
use crate::backend::effort::Effort;
use crate::backend::gpu::Gpu;
use crate::calibrate::{Calibration, Schedule, memory_need, run_layers};
use crate::container::Container;
use crate::engine::{Crew, Gpus, Hardware, ManagedGpu, MemoryNeed, Task, Work, thread_pool};
use crate::error::{Error, Result};
use crate::export::{Export, Output};
use crate::io::{Source, StagedFile};
use crate::progress::{Meter, OnProgress, Progress, Stage};
use crate::recipe::RECIPE;
use crate::report::measure_predictions;
use crate::runtime::{Predictions, Text, open_to_judge, product_speed};

/// Everything about a job except the encoding itself.
pub struct Plan {
    work: Work,
    schedule: Schedule,
    outputs: Vec<Output>,
    warnings: Vec<String>,
    /// An output whose name requant chose, and where another model is.
    taken: Option<PathBuf>,
}

impl Plan {
    /// With no output yet.
    pub(super) fn new(
        model: &Container,
        calibration: Option<Calibration>,
        effort: Effort,
        resume: bool,
    ) -> Self {
        let mut work = Work { sources: model.sources(), resume, ..Work::default() };
        let mut warnings = Vec::new();
        match &calibration {
            Some(Calibration::Text { text, .. }) => warnings.clone_from(&text.warnings),
            Some(Calibration::Recorded(recorded)) => work.sources.push(recorded.source.clone()),
            None => {}
        }
        let schedule = Schedule::new(calibration, effort);
        Self { work, schedule, outputs: Vec::new(), warnings, taken: None }
    }

    pub(super) fn add(&mut self, export: Export) {
        let Export { work, steps, mut output, mut warnings } = export;
        // A type may be in the list twice, under two of its names.
        if self.outputs.iter().any(|known| known.type_name == output.type_name) {
            return;
        }
        warnings.retain(|warning| !self.warnings.contains(warning));
        self.warnings.extend(warnings);
        if !steps.is_empty() {
            output.calibration_tokens = self.schedule.text().map(|text| text.tokens.fitted().len());
        }
        self.outputs.push(output);
        self.schedule.add(steps, self.work.files.len());
        self.work.absorb(work);
    }

    pub(super) fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    pub(super) fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        self.warnings.extend(warnings);
    }

    /// The run fails if this input changes, and never replaces it.
    pub(super) fn watch(&mut self, source: Arc<Source>) {
        self.work.inputs.push(source.path().into());
        self.work.sources.push(source);
    }

    /// Another model is at the `path` that requant chose for an output.
    pub(super) fn refuse_to_replace(&mut self, path: &Path) {
        self.taken = Some(path.into());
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
    /// may be the [paths](crate::Model::paths) of models that other plans read.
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
        let needs = [self.work.need(threads), memory_need(&self.schedule, threads)];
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

    /// Writes only the recipe that [`Options::save_recipe`](crate::Options::save_recipe) asks for, if
    /// it asks for one, which [`run`](Self::run) writes too. This keeps what the probes of a size
    /// target have found, where the plan is not run.
    pub fn save_recipe(&self) -> Result<()> {
        self.work.write_alone(RECIPE)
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
        let crew = Crew::new(hardware, &gpus);
        let threads = hardware.thread_count();
        let device = self.device_for_model(&gpus, threads)?;

        let Self { work, schedule, .. } = self;
        let staging = work.stage(self.fingerprint(device))?;
        let immediate_bytes: u64 = work.tasks.iter().map(Task::bytes_read).sum();
        let meter = Meter::new(&on_progress, immediate_bytes + schedule.source_bytes());
        let fill = || {
            let files = &staging.files;
            let mut run = crew.start();
            run.fill(&work.tasks, files, &|bytes| meter.advance(Stage::Encoding, bytes), 0.0)?;
            let mut warning = None;
            if !files.iter().all(StagedFile::is_finished) {
                let layers = |gpu: Option<&Gpu>| run_layers(schedule, &mut run, gpu, files, &meter);
                warning = gpus.attempt(device, layers)?;
            }
            let mut report = run.finish();
            report.warnings.extend(warning);
            Ok(report)
        };
        let filled = fill();
        let mut outcome = Outcome::of_run(work.commit(staging, filled)?);

        // The outputs are in place, so nothing that goes wrong from here on fails the run.
        if let Some(text) = schedule.text().filter(|text| text.tokens.held_out > 0) {
            let on_progress = |_| match meter.advance(Stage::Comparing, 0) {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            };
            for Output { path, .. } in &self.outputs {
                // What went to a stream cannot be read back.
                if !path.is_file() && !path.is_dir() {
                    outcome.held_out.push(None);
                    continue;
                }
                let measure = |gpu: Option<&Gpu>| {
                    thread_pool(threads)?.install(|| judge(text, path, gpu, &on_progress))
                };
                let measured = gpus.attempt(device.filter(|gpu| gpu.failure().is_none()), measure);
                if let Err(error) = &measured {
                    outcome.warnings.push(format!("{} was not measured: {error}", path.display()));
                }
                outcome.held_out.push(measured.ok());
            }
        }
        Ok(outcome)
    }

    /// None for the CPU.
    fn device_for_model<'a>(
        &self,
        gpus: &'a Gpus,
        threads: usize,
    ) -> Result<Option<&'a ManagedGpu>> {
        let Some(text) = self.schedule.text() else {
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
    let tokens = text.tokens.only_held_out();
    Ok(measure_predictions(&text.model, &tokens, &[model], gpu, on_progress)?[0])
}
