//! The plan of a job, and the code that runs it.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::chosen_name;
use super::judge::{Findings, Judge};
use super::outcome::Outcome;
use super::timetable::{Timetable, Workload, is_brief, is_long};
use super::warnings::Warnings;
use super::written::OutputPlace;
use crate::backend::cpu::Cpu;
use crate::backend::effort::Effort;
use crate::backend::gpu::Gpu;
use crate::calibrate::{Calibration, Cost, Rates, Schedule, memory_need, run_layers};
use crate::container::Container;
use crate::engine::{Crew, Gpus, Hardware, ManagedGpu, MemoryNeed, Sink, Task, Work, thread_pool};
use crate::error::{Error, ErrorKind, Result};
use crate::export::{Export, Output};
use crate::io::{Keeping, Source, StagedFile};
use crate::progress::{Meter, OnProgress, Progress, Stage};
use crate::recipe::RECIPE;
use crate::runtime::product_speed;

/// Everything about a job except the encoding itself.
pub struct Plan {
    work: Work,
    schedule: Schedule,
    outputs: Vec<Output>,
    /// For each output, where to open it to check its quality before it is committed. None if the
    /// output is not checked.
    judged: Vec<Option<OutputPlace>>,
    resume: bool,
    /// Whether the output is an imatrix. Such a job has no model to check, and nothing to resume,
    /// since the text has to pass every layer anyway.
    is_imatrix: bool,
    warnings: Warnings,
    /// An output path that requant chose itself, and that already holds a different model.
    taken: Option<PathBuf>,
}

impl Plan {
    /// Starts a plan with no outputs.
    pub(super) fn new(
        model: &Container,
        calibration: Option<Calibration>,
        effort: Effort,
        resume: bool,
    ) -> Self {
        let mut work = Work { sources: model.sources(), ..Work::default() };
        let mut warnings = Warnings::default();
        match &calibration {
            Some(Calibration::Text { text, .. }) => warnings.add(text.warnings.clone()),
            Some(Calibration::Recorded(recorded)) => work.sources.push(recorded.source.clone()),
            None => {}
        }
        let schedule = Schedule::new(calibration, effort);
        Self {
            work,
            schedule,
            outputs: Vec::new(),
            judged: Vec::new(),
            resume,
            is_imatrix: false,
            warnings,
            taken: None,
        }
    }

    pub(super) fn for_imatrix(model: &Container, calibration: Calibration, export: Export) -> Self {
        let mut plan = Self::new(model, Some(calibration), Effort::Reference, false);
        plan.is_imatrix = true;
        plan.add(export);
        plan
    }

    pub(super) fn add(&mut self, export: Export) {
        let Export { work, steps, mut output, warnings } = export;
        // The user may have listed one type twice, under two of its names.
        let is_model = output.companion.is_none();
        if is_model && self.outputs.iter().any(|known| known.type_name == output.type_name) {
            return;
        }
        if is_model {
            self.warnings.add_model(&output.type_name, warnings);
            let twin = self.outputs.iter().find(|known| known.has_the_tensors_of(&output));
            output.same_as = twin.map(|twin| twin.type_name.clone());
        } else {
            self.warnings.add(warnings);
        }
        if let Some(twin) = &output.same_as {
            let name = &output.type_name;
            self.warn([format!("in this model {name} is the same as {twin}, so one is enough")]);
        }
        if !steps.is_empty() {
            output.calibration_tokens = self.schedule.text().map(|text| text.tokens.fitted().len());
        }
        let first_file = self.work.files.len();
        let holds_out = self.schedule.text().is_some_and(|text| text.tokens.held_out > 0);
        let is_judged =
            is_model && !self.is_imatrix && (holds_out || output.calibration_tokens.is_some());
        let files = first_file..first_file + work.files.len();
        self.judged.push(is_judged.then(|| OutputPlace { path: output.path.clone(), files }));
        self.outputs.push(output);
        self.schedule.add(steps, first_file);
        self.work.absorb(work);
    }

    pub(super) fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    pub(super) fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        self.warnings.add(warnings);
    }

    /// Registers an input, so that the run fails if that file changes, and never replaces it.
    pub(super) fn watch(&mut self, source: Arc<Source>) {
        self.work.inputs.push(source.path().into());
        self.work.sources.push(source);
    }

    /// Makes the run fail, because `path`, which requant chose for an output, holds a different
    /// model.
    pub(super) fn refuse_to_replace(&mut self, path: &Path) {
        self.taken = Some(path.into());
    }

    /// The outputs that the run will write.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// Warnings about what the plan will do. Like errors, they may quote names from the model.
    pub fn warnings(&self) -> &[String] {
        self.warnings.lines()
    }

    /// Makes the run refuse to replace these files and folders, just as it protects its own inputs.
    /// They may be the [paths](crate::Model::paths) of models that other plans read.
    pub fn protect(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.work.inputs.extend(paths);
    }

    /// Estimates the run's peak memory in bytes. It counts what grows with a layer's width: bands
    /// of rows and, for calibration, the activations, the Hessians and the vocabulary.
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

    /// Makes the checks that start a run. It fails if this process cannot get the
    /// [memory](Self::memory) it needs, or if an output may not replace what is at its path.
    pub fn check(&self, hardware: &Hardware) -> Result<()> {
        self.check_memory(hardware)?;
        self.check_outputs()
    }

    /// The part of [`check`](Self::check) that does not depend on the hardware.
    pub fn check_outputs(&self) -> Result<()> {
        self.work.outputs().check()?;
        self.check_names()
    }

    /// Writes only the recipe that [`Options::save_recipe`](crate::Options::save_recipe) asks for,
    /// if any. [`run`](Self::run) writes that recipe too, so this is for keeping the result of a
    /// size target's probes without running the plan.
    pub fn save_recipe(&self) -> Result<()> {
        self.work.write_alone(RECIPE)
    }

    fn check_names(&self) -> Result<()> {
        let Some(path) = &self.taken else { return Ok(()) };
        // If the path is an input, report that first, since naming it as the output would not help.
        self.work.outputs().check()?;
        let is_companion = |output: &Output| output.path == *path && output.companion.is_some();
        Err(chosen_name::refusal(path, self.outputs.iter().any(is_companion)))
    }

    /// Estimates the run's time in seconds, or returns None if it does not run the model over a
    /// text. This times the hardware for a fraction of a second, and fails if the requested GPU
    /// cannot be used.
    pub fn seconds(&self, hardware: &Hardware) -> Result<Option<f64>> {
        let (Some(text), Some(workload)) = (self.schedule.text(), self.workload(None)) else {
            return Ok(None);
        };
        let threads = hardware.thread_count();
        let gpus = self.gpus(hardware)?;
        let open = gpus.open_for_model(Cpu::detect(), text.seconds(threads))?;
        let device = gpus.choose_for_model(&open, threads, product_speed)?;
        let rates = measure_rates(&workload.total(), &gpus, device, threads)?;
        Ok(Some(workload.at(&rates).total()))
    }

    /// Writes the outputs, whole or not at all. It fails if an input has changed since it was
    /// opened, or if an output is clearly worse than it would be without calibration. Worker
    /// threads call `on_progress` after every few megabytes, and `Break` from it cancels the run.
    ///
    /// A run that calibrates for over a minute [keeps its progress](crate::kept_progress) if it is
    /// cancelled, and the same plan goes on from there.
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
        let gpus = self.gpus(hardware)?;
        let crew = Crew::new(hardware, &gpus);
        let threads = hardware.thread_count();
        let device = self.device_for_model(&gpus, threads)?;
        // Once the GPU has failed, the rest of the job runs on the CPU.
        let working = || device.filter(|gpu| gpu.failure().is_none());

        let mut rates = Rates::usual();
        let mut takes_long = false;
        if let Some(cost) = self.workload(None).map(|workload| workload.total())
            && !is_brief(&cost)
        {
            rates = measure_rates(&cost, &gpus, device, threads)?;
            takes_long = is_long(rates.seconds(&cost));
        }
        let fingerprint = self.fingerprint(working());
        let keeping = self.keeping(takes_long, fingerprint);

        let Self { work, schedule, .. } = self;
        let staging = work.stage(keeping, fingerprint)?;
        let files = &staging.files;
        let timetable = self.workload(Some(files)).map(|workload| workload.at(&rates));
        let expected_seconds = timetable.as_ref().map(Timetable::total).filter(|_| takes_long);
        let on_progress = |progress| on_progress(Progress { expected_seconds, ..progress });
        let meter = self.meter(&on_progress, timetable.as_ref());
        let timetable = timetable.unwrap_or_default();

        let mut findings = Findings::default();
        let mut fill = || {
            let mut run = crew.start();
            if takes_long {
                meter.advance(Stage::Encoding, 0)?;
            }
            run.fill(&work.tasks, files, &|bytes| meter.advance(Stage::Encoding, bytes), 0.0)?;
            let mut warning = None;
            if !files.iter().all(StagedFile::is_finished) {
                warning = gpus.attempt(working(), |gpu: Option<&Gpu>| {
                    run_layers(schedule, &mut run, gpu, files, &meter, &timetable.layers)
                })?;
            }
            if let Some(judge) = self.judge() {
                meter.begin_part(timetable.judging, judge.steps());
                let pool = thread_pool(threads)?;
                findings = gpus.attempt(working(), |gpu: Option<&Gpu>| {
                    pool.install(|| judge.run(&work.files, files, gpu, &meter))
                })?;
                meter.finish(if self.is_imatrix { Stage::Encoding } else { Stage::Comparing })?;
            }
            let mut report = run.finish();
            report.warnings.extend(warning);
            Ok(report)
        };
        let filled = fill();
        // After an error in an input, saved progress is discarded, since a rerun would fail the
        // same way.
        let is_hopeless =
            filled.as_ref().is_err_and(|error: &Error| error.kind() == ErrorKind::Input);
        if is_hopeless && schedule.text().is_some() {
            staging.discard_progress();
        }
        Ok(Outcome::of_run(work.commit(staging, filled)?, findings))
    }

    fn gpus(&self, hardware: &Hardware) -> Result<Gpus> {
        let need = self.need(hardware);
        let mapped = self.mapped_bytes();
        Gpus::for_hardware(hardware, Cpu::detect(), move || need.spare(mapped))
    }

    fn judge(&self) -> Option<Judge<'_>> {
        Some(Judge { schedule: &self.schedule, text: self.schedule.text()?, outputs: &self.judged })
    }

    /// Counts the work of the run, or returns None if it does not run the model. `earlier` holds
    /// what an earlier run has written.
    fn workload(&self, earlier: Option<&dyn Sink>) -> Option<Workload> {
        let judge = self.judge()?;
        Some(Workload {
            immediate: Cost::of_tasks(&self.work.tasks),
            layers: Cost::of_layers(&self.schedule, judge.text, earlier),
            judging: judge.cost(),
        })
    }

    /// Makes the progress meter. With a `timetable`, the meter starts in the first part, the
    /// tensors that need no calibration.
    fn meter<'a>(&self, on_progress: OnProgress<'a>, timetable: Option<&Timetable>) -> Meter<'a> {
        let immediate_bytes: u64 = self.work.tasks.iter().map(Task::bytes_read).sum();
        let bytes = immediate_bytes + self.schedule.source_bytes();
        let Some(timetable) = timetable else { return Meter::new(on_progress, bytes) };
        let meter = Meter::in_parts(on_progress, bytes, timetable.total());
        meter.begin_part(timetable.immediate, immediate_bytes);
        meter
    }

    /// Decides whether the run saves its progress. Progress that is already saved is kept even if
    /// the job is now timed as short, since an estimate near the limit varies between runs.
    fn keeping(&self, takes_long: bool, fingerprint: Option<u64>) -> Keeping {
        let calibrates = self.schedule.text().is_some() && !self.is_imatrix;
        if self.resume {
            Keeping::Asked
        } else if calibrates && (takes_long || self.work.can_resume(fingerprint)) {
            Keeping::Unasked
        } else {
            Keeping::Nothing
        }
    }

    /// Chooses the GPU that runs the model, or None for the CPU.
    fn device_for_model<'a>(
        &self,
        gpus: &'a Gpus,
        threads: usize,
    ) -> Result<Option<&'a ManagedGpu>> {
        let Some(text) = self.schedule.text() else {
            return Ok(None);
        };
        let open = gpus.open_for_model(Cpu::detect(), text.seconds(threads))?;
        // Prefer a device whose earlier run can be resumed, even if another would now time faster.
        let mut choices = open.iter().copied().map(Some).chain(gpus.may_choose().then_some(None));
        match choices.find(|&device| self.work.can_resume(self.fingerprint(device))) {
            Some(earlier) => Ok(earlier),
            None => gpus.choose_for_model(&open, threads, product_speed),
        }
    }

    /// Identifies the job for resuming. The device is part of it, because calibration's last bits
    /// depend on the device that runs the model.
    fn fingerprint(&self, device: Option<&ManagedGpu>) -> Option<u64> {
        let arithmetic =
            device.and_then(ManagedGpu::gpu).map_or(Cpu::detect().name(), |gpu| gpu.name());
        self.schedule.fingerprint(arithmetic)
    }
}

fn measure_rates(
    cost: &Cost,
    gpus: &Gpus,
    device: Option<&ManagedGpu>,
    threads: usize,
) -> Result<Rates> {
    let pool = thread_pool(threads)?;
    gpus.attempt(device, |gpu: Option<&Gpu>| pool.install(|| Rates::measure(cost, gpu)))
}
