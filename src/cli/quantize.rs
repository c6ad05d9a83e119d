//! The main command: plan, run with a progress bar, and print a summary.

use std::path::{Path, PathBuf};
use std::time::Instant;

use requant::{Model, Options, Outcome, Plan, Preview, Seconds};

use super::arguments::{Common, JobArguments, Positionals};
use super::flags::{AdapterArguments, Flags};
use super::hub_names::as_typed;
use super::input::{self, Adapters, InputArgument};
use super::summary::{Report, list_tensors, summarize};
use super::terminal::{note, print_json, print_lines, warn};
use super::{Failure, progress, run_command};

pub fn run(arguments: JobArguments, common: &Common) -> Result<(), Failure> {
    let report = PlannedJob::plan(arguments.words()?, &arguments.flags, common)?
        .run(arguments.flags.dry_run, common)?;
    if !common.quiet
        && !report.dry_run
        && let Some(advice) = run_command::advice(&report.outputs)
    {
        note(advice);
    }
    if common.json { print_json(&report) } else { Ok(()) }
}

pub fn calibrate(
    input: PathBuf,
    adapters: &AdapterArguments,
    output: &Path,
    options: &Options,
    common: &Common,
) -> Result<(), Failure> {
    let started = Instant::now();
    let source = InputArgument::find(&input, common)?;
    let adapters = Adapters::fetch(adapters, common)?;
    let plan = |model: Model| adapters.add_to(model).plan_imatrix(output, options);
    let seen = source.plan(false, false, None, plan)?;
    let report = PlannedJob {
        started,
        input,
        threads: None,
        input_bytes: seen.bytes,
        writes_models: false,
        save_recipe: None,
        plan: seen.value,
        _preview: seen.preview,
    }
    .run(false, common)?;
    if common.json { print_json(&report) } else { Ok(()) }
}

/// The planned job for one input model.
pub struct PlannedJob {
    started: Instant,
    input: PathBuf,
    threads: Option<usize>,
    input_bytes: u64,
    /// False for `requant calibrate`, which writes an imatrix.
    writes_models: bool,
    save_recipe: Option<PathBuf>,
    pub plan: Plan,
    /// What the plan of a dry run is made from, if the model has not been downloaded.
    _preview: Option<Preview>,
}

impl PlannedJob {
    pub fn plan(words: Positionals, flags: &Flags, common: &Common) -> Result<Self, Failure> {
        let started = Instant::now();
        let options = flags.options();
        options.save_recipe.iter().try_for_each(|path| common.check_stdout_is_free(path))?;
        let input = InputArgument::find(&words.input, common)?;
        if input.is_pending() {
            // A misspelt type needs not even the headers.
            for name in words.type_name.split(',').filter(|name| !requant::is_type(name)) {
                requant::types(Some(name.trim()))?;
            }
        }
        let fetched = input::fetch_options(options, common)?;
        let options = &fetched.options;
        let adapters = Adapters::fetch(&flags.adapters, common)?;
        let plan = |model: Model| {
            let model = adapters.add_to(model);
            match words.output.as_deref() {
                Some(folder) if words.is_parent => {
                    model.plan_into(&words.type_name, folder, options)
                }
                output => model.plan(&words.type_name, output, options),
            }
        };
        let seen = input.plan(flags.dry_run, options.resume, words.threads, plan)?;
        Ok(Self {
            started,
            input: words.input,
            threads: words.threads,
            input_bytes: seen.bytes,
            writes_models: true,
            save_recipe: options.save_recipe.clone(),
            plan: seen.value,
            _preview: seen.preview,
        })
    }

    pub fn run(self, dry_run: bool, common: &Common) -> Result<Report, Failure> {
        let plan = &self.plan;
        let listing = || plan.outputs().iter().flat_map(list_tensors).collect::<Vec<_>>();
        if dry_run && !common.json && !common.quiet {
            print_lines(&listing())?;
        } else if common.verbose {
            listing().iter().for_each(note);
        }
        let hardware = common.hardware(self.threads);
        let mut warnings = plan.warnings().to_vec();
        warn(&warnings);
        let mut estimated_seconds = None;
        let outcome = if dry_run {
            // A real run would plan again, which for a size target means its probes.
            let planning = self.started.elapsed().as_secs_f64();
            plan.save_recipe()?;
            let mut outcome = Outcome::default();
            match plan.check(&hardware).and_then(|()| plan.seconds(&hardware)) {
                Ok(seconds) => estimated_seconds = seconds.map(|seconds| planning + seconds),
                Err(error) => {
                    outcome.warnings.push(format!("a real run would be refused: {error}"))
                }
            }
            outcome
        } else {
            plan.outputs()
                .iter()
                .try_for_each(|output| common.check_stdout_is_free(&output.path))?;
            let outcome = plan.run(&hardware, common.progress_listener());
            progress::hide();
            outcome?
        };
        warnings.extend_from_slice(&outcome.warnings);
        warn(&outcome.warnings);

        let report = Report {
            input: self.input.display().to_string(),
            input_bytes: self.input_bytes,
            dry_run,
            memory_bytes: plan.memory(&hardware),
            estimated_seconds,
            backend: (!dry_run).then_some(outcome.backend),
            device: outcome.device,
            seconds: self.started.elapsed().as_secs_f64(),
            stages: outcome.stages,
            redone_on_cpu: outcome.redone_on_cpu,
            resumed_bytes: outcome.resumed_bytes,
            warnings: warnings.iter().map(|warning| as_typed(warning)).collect(),
            outputs: plan.outputs().into(),
            checks: outcome.checks,
        };
        if !common.quiet {
            summarize(&report, self.writes_models);
            if let Some(path) = &self.save_recipe {
                note(format_args!("saved the recipe as {}", path.display()));
            }
        }
        if common.verbose && !dry_run {
            let Seconds { read, upload, kernel, download, write, .. } = report.stages;
            note(format_args!(
                "summed over all threads: read {read:.2} s, upload {upload:.2} s, \
                 kernel {kernel:.2} s, download {download:.2} s, write {write:.2} s"
            ));
        }
        Ok(report)
    }
}
