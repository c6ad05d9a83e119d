//! `requant compare`.

use std::sync::mpsc;

use requant::{ComparedTensor, HtmlFile, Options, Wanted};
use serde_json::json;

use super::arguments::{Common, CompareArguments};
use super::input::{self, Adapters, InputArgument};
use super::ranking::{BY_WEIGHTS, Compared, NO_TEXT, cells, labels, ranking, summary, title};
use super::terminal::Column::{Left, Right};
use super::terminal::{is_stdout, note, print_json, print_lines, table, warn};
use super::{Failure, page, progress};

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
    let (sender, warnings) = mpsc::channel();
    let source = InputArgument::find(&arguments.source, common)?;
    let others = arguments.quantized.iter().map(|path| InputArgument::find(path, common));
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
    let outputs = arguments
        .text
        .as_ref()
        .map(|text| source.compare_outputs(&opened, text, &options, &common.hardware(None)));
    progress::hide();
    let warnings = Vec::from_iter(warnings.try_iter());
    warn(&warnings);
    let mut outputs = outputs.transpose()?.into_iter().flatten();
    let mut models = Vec::new();
    for (path, model) in arguments.quantized.iter().zip(opened) {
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
        return print_lines(&markdown(&models));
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

fn markdown(models: &[Compared]) -> Vec<String> {
    let (columns, mut rows) = ranking(models);
    for (([name, ..], model), own) in rows.iter_mut().zip(models).zip(labels(models)) {
        // A name stays text.
        let escape = |letter: char| {
            if r"\`*_[]<>|&~$".contains(letter) { format!("\\{letter}") } else { letter.into() }
        };
        *name = own.chars().map(escape).collect();
        // The warnings do not go along to the card.
        if let skipped @ 1.. = model.comparison.skipped.len() {
            name.push_str(&format!(" (tensors not compared: {skipped})"));
        }
    }
    let rules =
        columns.map(|column| if matches!(column, Right(_)) { "---:" } else { "---" }.into());
    let headings = columns.map(|column| column.heading().into());
    let rows = [headings, rules].into_iter().chain(rows);
    rows.map(|cells: [String; 7]| format!("| {} |", cells.join(" | "))).collect()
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
