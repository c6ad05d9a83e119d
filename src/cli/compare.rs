//! `requant compare`.

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use requant::{Agreement, ComparedTensor, Error, HtmlFile, Model, Options, Wanted};
use serde_json::json;

use super::arguments::{Common, CompareArguments};
use super::hub_names::names_gguf;
use super::input::{self, Adapters, InputArgument};
use super::markup::{markdown_table, markdown_text};
use super::ranking::{
    BY_WEIGHTS, Compared, NO_TEXT, cells, labels, method, ranking, summary, title,
};
use super::terminal::Column::{Left, Right};
use super::terminal::{is_stdout, note, print_json, print_lines, table, warn};
use super::{Failure, page, progress, wildcards};

const WORST_TENSORS: usize = 10;

pub fn run(arguments: &CompareArguments, common: &Common) -> Result<(), Failure> {
    // Check every path first, so that a typo fails before the slow comparison.
    let html = arguments.html.as_ref().map(HtmlFile::new).transpose()?;
    arguments.html.iter().try_for_each(|path| common.check_stdout_is_free(path))?;
    let options = arguments.sample.options(None);
    if arguments.text.is_none() && options != Options::default() {
        return Err(Failure::usage(
            "--chunks, --context, --tokenizer and --parse-special apply only with --text",
        ));
    }
    if arguments.text.as_ref().is_some_and(|text| text.as_deref().is_some_and(names_gguf)) {
        return Err(Failure::usage(
            "--text has taken a model for its FILE; put it after the models",
        ));
    }
    let (sender, warnings) = mpsc::channel();
    let source = InputArgument::find(&arguments.source, common)?;
    let paths = models_among(wildcards::expand(&arguments.quantized), &arguments.source, common);
    let others = paths.iter().map(|path| InputArgument::find(path, common));
    let others = others.collect::<Result<Vec<_>, _>>()?;
    let imatrix = arguments.imatrix.as_ref().map(|path| input::fetch(path, Wanted::File, common));
    let imatrix = imatrix.transpose()?;
    let adapters = Adapters::fetch(&arguments.adapters, common)?;
    if source.is_pending() || others.iter().any(InputArgument::is_pending) {
        [&source].into_iter().chain(&others).try_for_each(InputArgument::check)?;
    }
    let source = adapters.add_to(common.configure(source.open()?, None));
    let source = source.with_warnings(move |warning| _ = sender.send(warning.to_owned()));
    let opened = others.iter().map(InputArgument::open).collect::<Result<Vec<_>, _>>()?;
    let text = arguments.text.as_ref().map(Option::as_deref);
    let outputs = text.map(|text| run_over(text, &source, &opened, &options, common));
    let warnings = Vec::from_iter(warnings.try_iter());
    warn(&warnings);
    let mut outputs = outputs.transpose()?.into_iter().flatten();
    let mut models = Vec::new();
    for (path, model) in paths.iter().zip(opened) {
        let comparison = source.compare(&model, imatrix.as_deref());
        progress::hide();
        models.push(Compared {
            path: path.display().to_string(),
            comparison: comparison?,
            outputs: outputs.next(),
        });
    }
    models.iter().for_each(|model| warn_of_skipped(model, common.verbose));

    let source = arguments.source.display().to_string();
    html.iter().try_for_each(|file| file.write(&page::render(&source, &models)))?;
    if common.json {
        return print_json(&json!({ "source": source, "models": models, "warnings": warnings }));
    } else if arguments.html.as_deref().is_some_and(is_stdout) {
        return Ok(());
    }
    let loss = |model: &Compared| model.outputs.map_or(0.0, |outputs| outputs.loss());
    models.sort_by(|a, b| loss(a).total_cmp(&loss(b)));
    if arguments.markdown {
        return print_lines(&markdown(&models, text.flatten()));
    }
    let shown = if common.verbose { usize::MAX } else { WORST_TENSORS };
    let mut sections = Vec::from_iter(arguments.text.is_none().then(|| vec![NO_TEXT.into()]));
    sections.extend(models.iter().map(|model| worst_tensors(model, shown)));
    sections.push(table(BY_WEIGHTS, models.iter().map(summary)));
    if let Some(outputs) = &models[0].outputs {
        let (columns, rows) = ranking(&models);
        sections.push([vec![title(outputs)], table(columns, rows)].concat());
    }
    print_lines(&sections.join(&String::new()))
}

fn markdown(models: &[Compared], text: Option<&Path>) -> Vec<String> {
    let (columns, mut rows) = ranking(models);
    for (([name, ..], model), own) in rows.iter_mut().zip(models).zip(labels(models)) {
        *name = markdown_text(&own);
        // The warnings do not go along to the card.
        if let skipped @ 1.. = model.comparison.skipped.len() {
            name.push_str(&format!(" (tensors not compared: {skipped})"));
        }
    }
    let method = match &models[0].outputs {
        Some(outputs) => method(outputs, text),
        None => "These are the errors of the weights against the source's; no text was run.".into(),
    };
    let table = markdown_table(&columns, rows.into_iter().map(Vec::from).collect());
    [table, vec![String::new(), method]].concat()
}

/// Runs the models over `text`, or else over the built-in one.
pub fn run_over(
    text: Option<&Path>,
    source: &Model,
    quantized: &[Model],
    options: &Options,
    common: &Common,
) -> Result<Vec<Agreement>, Error> {
    let hardware = common.hardware(None);
    let outputs = match text {
        Some(text) => source.compare_outputs(quantized, text, options, &hardware),
        None => source.compare_on_built_in_text(quantized, options, &hardware),
    };
    progress::hide();
    outputs
}

/// Leaves out what `out/*.gguf` matches beside the models, unless that would leave nothing.
fn models_among(paths: Vec<PathBuf>, source: &Path, common: &Common) -> Vec<PathBuf> {
    let own_kind = kind_of_side_file(source);
    let mut models = Vec::new();
    let mut remarks = Vec::new();
    let mut later_shards = Vec::new();
    for path in paths.iter() {
        if later_shards.contains(path) {
            continue;
        }
        match kind_of_side_file(path).filter(|&kind| Some(kind) != own_kind) {
            Some(kind) => remarks.push(format!("passing over {}, which is {kind}", path.display())),
            None => {
                let shards = Model::open(path).map(|model| model.paths()).unwrap_or_default();
                later_shards.extend(shards.into_iter().filter(|shard| shard != path));
                models.push(path.clone());
            }
        }
    }
    if models.is_empty() {
        return paths;
    }
    remarks.iter().filter(|_| !common.quiet).for_each(note);
    models
}

fn kind_of_side_file(path: &Path) -> Option<&'static str> {
    let name = path.file_name()?.to_string_lossy();
    let contents = Model::open(path).ok().filter(|_| path.is_file())?.inspect();
    let has = |key, value: &str| contents.metadata().any(|(own, json)| own == key && json == value);
    if has("general.type", r#""imatrix""#) {
        Some("an imatrix")
    } else if has("general.architecture", r#""clip""#) {
        Some("an mmproj")
    } else {
        // Only its name tells it from a model, for llama.cpp too.
        name.starts_with("mtp-").then_some("a draft layer")
    }
}

fn warn_of_skipped(Compared { path, comparison, .. }: &Compared, verbose: bool) {
    let shown = if verbose { usize::MAX } else { 3 };
    for tensor in comparison.skipped.iter().take(shown) {
        note(format_args!("warning: {path}: skipped '{}', as {}", tensor.name, tensor.reason));
    }
    if let more @ 1.. = comparison.skipped.len().saturating_sub(shown) {
        note(format_args!("warning: {path}: skipped {more} more, which --verbose lists"));
    }
}

fn worst_tensors(Compared { path, comparison, .. }: &Compared, shown: usize) -> Vec<String> {
    let row = |tensor: &ComparedTensor| {
        let [rms, weighted, largest, cosine] = cells(tensor.difference);
        let name = match &tensor.node {
            Some(node) if tensor.name.starts_with("onnx::") => format!("{} ({node})", tensor.name),
            _ => tensor.name.clone(),
        };
        [name, tensor.type_name.clone(), rms, weighted, largest, cosine]
    };
    let tensors = &comparison.tensors;
    let title =
        format!("{path}: the worst {} of {} tensors", shown.min(tensors.len()), tensors.len());
    let headings = [
        Left("tensor"),
        Left("type"),
        Right("RMS error"),
        Right("weighted"),
        Right("largest"),
        Right("weight cosine"),
    ];
    [vec![title], table(headings, tensors.iter().take(shown).map(row))].concat()
}
