//! `requant compare`.

use indicatif::HumanBytes;
use requant::{ComparedTensor, Comparison, Difference, HtmlFile};
use serde::Serialize;
use serde_json::json;

use super::arguments::{Common, CompareArguments};
use super::terminal::{is_stdout, note, print_json, print_lines, table};
use super::{Failure, input, page, progress};

const WORST_TENSORS: usize = 10;

#[derive(Serialize)]
pub struct Compared {
    pub path: String,
    #[serde(flatten)]
    pub comparison: Comparison,
}

pub fn run(arguments: &CompareArguments, common: &Common) -> Result<(), Failure> {
    // Check every path first, so that a typo fails before the slow comparison.
    let html = arguments.html.as_ref().map(HtmlFile::new).transpose()?;
    arguments.html.iter().try_for_each(|path| common.check_stdout_is_free(path))?;
    let source = common.open(&arguments.source, None)?;
    let opened = arguments.quantized.iter().map(|path| input::open(path, common));
    let opened = opened.collect::<Result<Vec<_>, _>>()?;
    let mut models = Vec::new();
    for (path, model) in arguments.quantized.iter().zip(opened) {
        let comparison = source.compare(&model, arguments.imatrix.as_deref());
        progress::hide();
        models.push(Compared { path: path.display().to_string(), comparison: comparison? });
    }
    models.iter().for_each(|model| warn_of_skipped(model, common.verbose));

    let source = arguments.source.display().to_string();
    html.iter().try_for_each(|file| file.write(&page::render(&source, &models)))?;
    if common.json {
        return print_json(&json!({ "source": source, "models": models }));
    } else if arguments.html.as_deref().is_some_and(is_stdout) {
        return Ok(());
    }
    let shown = if common.verbose { usize::MAX } else { WORST_TENSORS };
    let mut sections: Vec<_> = models.iter().map(|model| worst_tensors(model, shown)).collect();
    let headings = ["model", ">size", ">bits", ">RMS error", ">weighted", ">largest", ">cosine"];
    sections.push(table(headings, models.iter().map(summary)));
    print_lines(&sections.join(&String::new()))
}

fn warn_of_skipped(Compared { path, comparison }: &Compared, verbose: bool) {
    let shown = if verbose { usize::MAX } else { 3 };
    for tensor in comparison.skipped.iter().take(shown) {
        note(format_args!("warning: {path}: skipped '{}', as {}", tensor.name, tensor.reason));
    }
    if let more @ 1.. = comparison.skipped.len().saturating_sub(shown) {
        note(format_args!("warning: {path}: skipped {more} more, which --verbose lists"));
    }
}

fn worst_tensors(Compared { path, comparison }: &Compared, shown: usize) -> Vec<String> {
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

pub fn summary(Compared { path, comparison }: &Compared) -> [String; 7] {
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
