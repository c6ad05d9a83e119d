//! The steps of a release, in order. All that can refuse it comes before the model first runs.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{self, Path, PathBuf};
use std::sync::mpsc;
use std::time::Instant;

use requant::{Agreement, Error, GeneratedFile, Model, Options, Output, Plan, Provenance, Task};
use same_file::is_same_file;

use super::card::{CHART, Card, plain_name};
use super::files::{copy_into, model_name, paths_of, progress_of, remove, strangers};
use super::groups::{self, Group, Kind};
use super::journal::Journal;
use super::report::Report;
use super::shelf::{LeftOut, Measured};
use super::{claims, ollama};
use crate::arguments::{Common, ReleaseArguments};
use crate::compare::run_over;
use crate::failure::Failure;
use crate::hub_names::names_gguf;
use crate::input::{self, Adapters, InputArgument};
use crate::progress;
use crate::run_command::as_argument;
use crate::terminal::{note, warn};

struct Release<'a> {
    arguments: &'a ReleaseArguments,
    common: &'a Common,
    source: InputArgument<'a>,
    adapters: Adapters,
    /// How a text is cut into chunks, for the imatrix and for measuring.
    sampling: Options,
    left_out: Vec<LeftOut>,
    warnings: Vec<String>,
}

/// The files that describe the models.
struct Papers {
    card: GeneratedFile,
    chart: GeneratedFile,
    modelfile: GeneratedFile,
}

pub fn run(arguments: &ReleaseArguments, common: &Common) -> Result<(), Failure> {
    let started = Instant::now();
    let folder = &arguments.folder;
    let fetched = input::fetch_options(arguments.flags.options(), common)?;
    let options = &fetched.options;
    check_arguments(arguments, options)?;
    let mut groups = groups::of_types(&arguments.types, options)?;
    let papers = Papers {
        card: claims::generated_file(folder.join("README.md"))?,
        chart: claims::generated_file(folder.join(CHART))?,
        modelfile: claims::generated_file(folder.join("Modelfile"))?,
    };
    let mut release = Release {
        arguments,
        common,
        source: InputArgument::find(&arguments.input, common)?,
        adapters: Adapters::fetch(&arguments.flags.adapters, common)?,
        sampling: sampling_of(options),
        left_out: Vec::new(),
        warnings: Vec::new(),
    };

    let mut journal = Journal::open(folder)?;
    let mut outline = Vec::new();
    for group in &mut groups {
        outline.extend(release.outline(group, |path| claims::check(path, &papers.card, &journal))?);
    }
    let name = model_name(&outline[0]);
    let wants_imatrix = groups.iter().any(|group| group.wants_imatrix);
    let own_imatrix = wants_imatrix.then(|| folder.join(format!("{name}-imatrix.gguf")));
    if let Some(path) = &own_imatrix {
        claims::check(path, &papers.card, &journal).and_then(|()| claims::check_imatrix(path))?;
    }
    if arguments.flags.dry_run {
        return release.report().of_outline(&outline, own_imatrix.as_deref());
    }
    let provenance = release.provenance(&name)?;
    release.measure(&[])?;

    let settings = format!("{groups:?} {:?}", release.sampling);
    let names = outline.iter().map(|output| output.path.clone()).chain(own_imatrix.clone());
    journal.begin(&settings, &release.inputs(options)?, &Vec::from_iter(names))?;
    if let Some(path) = &own_imatrix {
        release.write_imatrix(path, &mut journal)?;
    }
    let mut outputs = Vec::new();
    for group in &groups {
        outputs.extend(release.write_group(group, own_imatrix.as_deref(), &mut journal)?);
    }
    // Two jobs may have written the same mmproj.
    let mut paths = HashSet::new();
    outputs.retain(|output| paths.insert(output.path.clone()));
    let models = release.measure_and_sift(&mut outputs)?;

    let for_ollama = ollama::model_for(&outputs);
    let card = Card {
        name: &name,
        source: &provenance,
        repository: arguments.repo.as_deref(),
        models: &models,
        outputs: &outputs,
        left_out: &release.left_out,
        imatrix: own_imatrix.as_deref().or(options.imatrix.as_deref()),
        text: arguments.text.as_deref(),
        has_modelfile: for_ollama.is_some(),
        has_adapters: !arguments.flags.adapters.lora.is_empty(),
        is_requantized: release.open()?.inspect().bits_per_weight < 15.0,
    };
    papers.chart.write(&[card.chart()])?;
    papers.card.write(&card.lines())?;
    let mut files = vec![papers.card.path().to_owned(), papers.chart.path().to_owned()];
    match &for_ollama {
        Some(model) => {
            let frame = Model::open(&model.path)?.chat_frame();
            if frame.is_none() && model.task == Some(Task::Chat) {
                release.warn(&["the chat template has no simple form for Ollama; see what `ollama show --template` gives, and add a TEMPLATE to the Modelfile if that is wrong".into()]);
            }
            papers.modelfile.write(&ollama::modelfile(model, &outputs, frame.as_ref()))?;
            files.push(papers.modelfile.path().into());
        }
        None => remove(papers.modelfile.path())?,
    }
    for terms in &provenance.terms {
        files.push(copy_into(folder, terms)?);
    }
    journal.finish()?;

    files.extend(outputs.iter().flat_map(paths_of).chain(own_imatrix));
    files.sort();
    files.dedup();
    release.warn_of_strangers(&files, options);
    release.report().of_release(
        &models,
        &files,
        &upload_command(arguments, &name, &groups),
        started,
    )
}

fn check_arguments(arguments: &ReleaseArguments, options: &Options) -> Result<(), Failure> {
    let folder = &arguments.folder;
    if !folder.is_dir() && (requant::is_type(&folder.to_string_lossy()) || names_gguf(folder)) {
        return Err(Failure::usage("FOLDER is missing; expected release INPUT FOLDER [TYPE,...]"));
    }
    let is_same = |(text, other): (&PathBuf, &PathBuf)| is_same_file(text, other).unwrap_or(false);
    if arguments.text.as_ref().zip(options.calibration.as_ref()).is_some_and(is_same) {
        let problem =
            "--text has to differ from --calibration, or the figures would flatter the files";
        return Err(Failure::usage(problem));
    }
    Ok(())
}

fn sampling_of(options: &Options) -> Options {
    let mut sampling = Options::default();
    sampling.chunks = options.chunks;
    sampling.context = options.context;
    sampling.parse_special = options.parse_special;
    sampling.tokenizer = options.tokenizer.clone();
    sampling
}

/// With no owner in the name, `hf` takes the user's own.
fn upload_command(arguments: &ReleaseArguments, name: &str, groups: &[Group]) -> Vec<String> {
    let are_all = |kind| groups.iter().all(|group| group.kind == kind);
    let suffix = match (are_all(Kind::Gguf), are_all(Kind::Mlx)) {
        (true, _) => "GGUF",
        (_, true) => "MLX",
        _ => "quantized",
    };
    let repository = arguments.repo.clone().unwrap_or(format!("{}-{suffix}", plain_name(name)));
    vec!["hf".into(), "upload".into(), repository, as_argument(&arguments.folder), ".".into()]
}

impl Release<'_> {
    fn open(&self) -> Result<Model, Error> {
        Ok(self.adapters.add_to(self.common.configure(self.source.open()?, None)))
    }

    fn say(&self, line: impl std::fmt::Display) {
        if !self.common.quiet {
            note(line);
        }
    }

    fn warn(&mut self, warnings: &[String]) {
        for warning in warnings {
            if !self.warnings.contains(warning) {
                warn(std::slice::from_ref(warning));
                self.warnings.push(warning.clone());
            }
        }
    }

    fn report(&self) -> Report<'_> {
        let Self { common, left_out, warnings, .. } = self;
        Report { common, folder: &self.arguments.folder, left_out, warnings }
    }

    fn plan(&self, model: Model, group: &Group, options: &Options) -> Result<Plan, Error> {
        let folder = &self.arguments.folder;
        let types = group.types.join(",");
        if !group.needs_ending() {
            return model.plan_into(&types, folder, options);
        }
        let name = model_name(&model.plan_into("Q8_0", folder, options)?.outputs()[0]);
        model.plan(&types, Some(&folder.join(format!("{name}-{{type}}.gguf"))), options)
    }

    /// Plans the group without running the model, and takes out each type that repeats another.
    fn outline(
        &mut self,
        group: &mut Group,
        check_is_free: impl Fn(&Path) -> Result<(), Failure>,
    ) -> Result<Vec<Output>, Failure> {
        let options = group.options_for_outline();
        let plan = |model| self.plan(self.adapters.add_to(model), group, &options);
        let seen = self.source.plan(self.arguments.flags.dry_run, true, None, plan)?;
        let (twins, outputs): (Vec<_>, Vec<_>) =
            seen.value.outputs().iter().cloned().partition(|output| output.same_as.is_some());
        outputs.iter().try_for_each(|output| check_is_free(&output.path))?;
        seen.value.check_outputs()?;
        if !twins.is_empty() {
            let models = outputs.iter().filter(|output| output.companion.is_none());
            group.types = models.map(|model| model.type_name.clone()).collect();
        }
        for Output { type_name, same_as, .. } in twins {
            let reason = format!("the same as {}", same_as.unwrap_or_default());
            self.left_out.push(LeftOut { type_name, reason });
        }
        Ok(outputs)
    }

    fn provenance(&mut self, name: &str) -> Result<Provenance, Error> {
        let mut provenance = self.open()?.provenance().unwrap_or_else(|error| {
            self.warn(&[format!("{error}; the card takes nothing from that file")]);
            Provenance::default()
        });
        if !self.arguments.flags.adapters.lora.is_empty() {
            // A merged model is no quantization of its base.
            provenance.repository = None;
        }
        provenance.repository = self.arguments.base_model.clone().or(provenance.repository);
        if provenance.repository.is_none() {
            self.warn(&["the card names no base model; pass --base-model OWNER/NAME".into()]);
        }
        if provenance.licenses.is_empty() {
            self.warn(&[
                "the source states no licence; add one to the card before you upload it".into()
            ]);
        }
        if ["mmproj", "imatrix"].iter().any(|word| name.contains(word)) {
            self.warn(&[format!(
                "`llama-cli -hf` passes over a file with mmproj or imatrix in its name, as {name} has; rename the source"
            )]);
        }
        Ok(provenance)
    }

    fn inputs(&self, options: &Options) -> Result<Vec<PathBuf>, Error> {
        let Options { imatrix, calibration, stats, recipe, tokenizer, .. } = options.clone();
        let named = [imatrix, calibration, stats, recipe, tokenizer].into_iter().flatten();
        let adapters = self.adapters.folders().iter().cloned();
        Ok(self.open()?.paths().into_iter().chain(named).chain(adapters).collect())
    }

    fn run(&mut self, plan: &Plan) -> Result<(), Error> {
        let outcome = plan.run(&self.common.hardware(None), self.common.progress_listener());
        progress::hide();
        self.warn(&outcome?.warnings);
        Ok(())
    }

    fn write_imatrix(&mut self, path: &Path, journal: &mut Journal) -> Result<(), Error> {
        let paths = [path.to_owned()];
        if journal.has(&paths) {
            self.say("the imatrix is there from an earlier run");
            return Ok(());
        }
        self.say("making the imatrix");
        let plan = self.open()?.plan_imatrix(path, &self.sampling)?;
        self.warn(plan.warnings());
        self.run(&plan)?;
        journal.add(&paths)
    }

    fn write_group(
        &mut self,
        group: &Group,
        own_imatrix: Option<&Path>,
        journal: &mut Journal,
    ) -> Result<Vec<Output>, Failure> {
        let mut options = group.options.clone();
        if group.wants_imatrix {
            options.imatrix = own_imatrix.map(Into::into);
        }
        // A file records only the last name of an absolute path, and so none of the user's folders.
        options.imatrix = options.imatrix.map(|path| path::absolute(&path).unwrap_or(path));
        let plan = self.plan(self.open()?, group, &options);
        progress::hide();
        let plan = plan?;
        self.warn(plan.warnings());

        let types = group.types.join(", ");
        let paths = || Vec::from_iter(plan.outputs().iter().flat_map(paths_of));
        if journal.has(&paths()) {
            self.say(format_args!("{types}: there from an earlier run"));
        } else {
            self.say(format_args!("writing {types}"));
            self.run(&plan)?;
            paths().iter().flat_map(|path| progress_of(path)).try_for_each(|path| remove(&path))?;
            journal.add(&paths())?;
        }
        Ok(plan.outputs().into())
    }

    fn measure(&mut self, models: &[Model]) -> Result<Vec<Agreement>, Error> {
        let (sender, warnings) = mpsc::channel();
        let source = self.open()?.with_warnings(move |warning| _ = sender.send(warning.to_owned()));
        let text = self.arguments.text.as_deref();
        let agreements = run_over(text, &source, models, &self.sampling, self.common);
        self.warn(&Vec::from_iter(warnings.try_iter()));
        agreements
    }

    /// Removes each model that another one beats, from the folder and from `outputs`. Returns the
    /// rest, the largest first.
    fn measure_and_sift(&mut self, outputs: &mut Vec<Output>) -> Result<Vec<Measured>, Failure> {
        self.say("measuring each file against the source");
        let models = outputs.iter().filter(|output| output.companion.is_none());
        let opened = models.clone().map(|model| Model::open(&model.path));
        let agreements = self.measure(&opened.collect::<Result<Vec<_>, _>>()?)?;
        let pairs = models.cloned().zip(agreements);
        let all = Vec::from_iter(pairs.map(|(output, agreement)| Measured { output, agreement }));

        let mut kept = Vec::new();
        for model in &all {
            let Some(winner) = model.beaten_by(&all).filter(|_| !self.arguments.keep_all) else {
                kept.push(model.clone());
                continue;
            };
            paths_of(&model.output).iter().try_for_each(|path| remove(path))?;
            outputs.retain(|output| output.path != model.output.path);
            self.left_out.push(LeftOut {
                type_name: model.output.type_name.clone(),
                reason: format!("no smaller than {winner}, and no better"),
            });
        }
        kept.sort_by_key(|model| Reverse(model.output.bytes));
        Ok(kept)
    }

    fn warn_of_strangers(&mut self, files: &[PathBuf], options: &Options) {
        let folder = &self.arguments.folder;
        let own = Vec::from_iter(files.iter().chain(&options.imatrix).cloned());
        let names = strangers(folder, &own);
        if !names.is_empty() {
            self.warn(&[format!(
                "{} also holds {}, which the upload would publish",
                folder.display(),
                names.join(", ")
            )]);
        }
    }
}
