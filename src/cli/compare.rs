//! `requant compare`.

use std::path::{Component, Path};
use std::sync::mpsc;

use indicatif::HumanBytes;
use requant::{ComparedTensor, Comparison, Difference, HtmlFile, Options, Predictions, Wanted};
use serde::Serialize;
use serde_json::json;

use super::arguments::{Common, CompareArguments};
use super::input::{self, Adapters, InputArgument};
use super::terminal::{is_stdout, note, print_json, print_lines, table, warn};
use super::{Failure, page, progress};

const WORST_TENSORS: usize = 10;

pub const NO_TEXT: &str = "Weight error cannot rank calibrated files: the best may show the most. \
                           --text FILE measures their predictions.";

#[derive(Clone, Serialize)]
pub struct Compared {
    pub path: String,
    #[serde(flatten)]
    pub comparison: Comparison,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predictions: Option<Predictions>,
}

pub fn run(arguments: &CompareArguments, common: &Common) -> Result<(), Failure> {
    // Check every path first, so that a typo fails before the slow comparison.
    let html = arguments.html.as_ref().map(HtmlFile::new).transpose()?;
    arguments.html.iter().try_for_each(|path| common.check_stdout_is_free(path))?;
    let options = arguments.sample.options(None);
    if arguments.text.is_none() && options != Options::default() {
        return Err(Failure::usage("--chunks, --context and --tokenizer apply only with --text"));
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
    let predictions = arguments
        .text
        .as_ref()
        .map(|text| source.compare_predictions(&opened, text, &options, &common.hardware(None)));
    progress::hide();
    let warnings = Vec::from_iter(warnings.try_iter());
    warn(&warnings);
    let (mut predictions, mut models) =
        (predictions.transpose()?.into_iter().flatten(), Vec::new());
    for (path, model) in arguments.quantized.iter().zip(opened) {
        let comparison = source.compare(&model, imatrix.as_deref());
        progress::hide();
        models.push(Compared {
            path: path.display().to_string(),
            comparison: comparison?,
            predictions: predictions.next(),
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
    let kld = |model: &Compared| model.predictions.map_or(0.0, |it| it.kld);
    models.sort_by(|a, b| kld(a).total_cmp(&kld(b)));
    if arguments.markdown {
        return print_lines(&markdown(&models));
    }
    let shown = if common.verbose { usize::MAX } else { WORST_TENSORS };
    let mut sections = Vec::from_iter(arguments.text.is_none().then(|| vec![NO_TEXT.into()]));
    sections.extend(models.iter().map(|model| worst_tensors(model, shown)));
    sections.push(table(BY_WEIGHTS, models.iter().map(summary)));
    sections.extend(models[0].predictions.map(|it| {
        let title = format!(
            "predictions over {} tokens, where the source's perplexity is {:.3}",
            it.tokens, it.source_perplexity
        );
        [vec![title], table(BY_PREDICTIONS, models.iter().filter_map(predicted))].concat()
    }));
    print_lines(&sections.join(&String::new()))
}

/// A `>` aligns a column to the right.
const BY_WEIGHTS: [&str; 7] =
    ["model", ">size", ">bits", ">RMS error", ">weighted", ">largest", ">cosine"];
const BY_PREDICTIONS: [&str; 7] =
    ["model", ">size", ">bits", ">KLD", ">99% KLD", ">same top token", ">perplexity"];

/// The headings and rows of the best summary that there is.
pub fn ranking(models: &[Compared]) -> ([&'static str; 7], Vec<[String; 7]>) {
    match models.iter().map(predicted).collect() {
        Some(rows) => (BY_PREDICTIONS, rows),
        None => (BY_WEIGHTS, models.iter().map(summary).collect()),
    }
}

fn predicted(model: &Compared) -> Option<[String; 7]> {
    let ([path, size, bits, ..], it) = (summary(model), model.predictions?);
    let kld = format!("{:.5} ± {:.5}", it.kld, it.kld_standard_error);
    Some([
        path,
        size,
        bits,
        kld,
        format!("{:.4}", it.kld_p99),
        format!("{:.1}%", 100.0 * it.top1),
        format!("{:.3}", it.perplexity),
    ])
}

/// For a report that gets published: each model's name, with only as many of its folders as tell it
/// from the others.
pub fn labels(models: &[Compared]) -> Vec<String> {
    let from_end = |model: &Compared| -> Vec<String> {
        let parts = Path::new(&model.path).components().rev();
        let names = parts.filter(|part| matches!(part, Component::Normal(_)));
        names.map(|name| name.as_os_str().to_string_lossy().into()).collect()
    };
    let paths: Vec<_> = models.iter().map(from_end).collect();
    let label = |own: &Vec<String>| {
        let shared =
            |other: &Vec<String>| own.iter().zip(other).take_while(|(a, b)| a == b).count();
        let most_shared = paths.iter().filter(|&other| other != own).map(shared).max();
        let kept = own.iter().take(most_shared.unwrap_or(0) + 1).rev();
        Vec::from_iter(kept.map(String::as_str)).join("/")
    };
    paths.iter().map(label).collect()
}

fn markdown(models: &[Compared]) -> Vec<String> {
    let (headings, mut rows) = ranking(models);
    for (([name, ..], model), own) in rows.iter_mut().zip(models).zip(labels(models)) {
        // A name stays text.
        let escape =
            |it: char| if r"\`*_[]<>|&~$".contains(it) { format!("\\{it}") } else { it.into() };
        *name = own.chars().map(escape).collect();
        // The warnings do not go along to the card.
        if let skipped @ 1.. = model.comparison.skipped.len() {
            name.push_str(&format!(" (tensors not compared: {skipped})"));
        }
    }
    let rules = headings.map(|it| if it.starts_with('>') { "---:" } else { "---" }.into());
    let rows =
        [headings.map(|it| it.trim_start_matches('>').into()), rules].into_iter().chain(rows);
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
    let headings = ["tensor", "type", ">RMS error", ">weighted", ">largest", ">cosine"];
    [vec![title], table(headings, tensors.iter().take(shown).map(row))].concat()
}

pub fn summary(Compared { path, comparison, .. }: &Compared) -> [String; 7] {
    let (size, bits) = (HumanBytes(comparison.bytes), comparison.bits_per_weight);
    let [rms, weighted, largest, cosine] = cells(comparison.overall);
    [path.clone(), size.to_string(), format!("{bits:.2}"), rms, weighted, largest, cosine]
}

pub fn cells(
    Difference { relative_rms, largest, cosine, weighted, .. }: Difference,
) -> [String; 4] {
    let percent = |error: f64| format!("{:.2}%", 100.0 * error);
    let weighted = weighted.map_or("-".into(), percent);
    let largest = match largest {
        0.0 | 1e-3..1e4 => format!("{largest:.4}"),
        _ => format!("{largest:.1e}"),
    };
    [percent(relative_rms), weighted, largest, format!("{cosine:.6}")]
}
