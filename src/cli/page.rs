//! The HTML report of `requant compare --html`. It is one file, with no scripts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use indicatif::HumanBytes;
use requant::{ComparedTensor, Difference};

use super::chart::{self, ErrorAxis, Point};
use super::markup::xml_text;
use super::ranking::{Compared, NO_TEXT, cells, labels, name_of_loss, ranking};

/// The errors at the two ends of the colour scale, as powers of ten.
const COOLEST: f64 = -2.5;
const HOTTEST: f64 = -0.5;

pub fn render(source: &str, models: &[Compared]) -> String {
    // Reports get published, so leave out the local folder names.
    let source = xml_text(&Path::new(source).file_name().unwrap_or_default().to_string_lossy());
    let labelled = |(model, path): (&Compared, String)| Compared { path, ..model.clone() };
    let mut models: Vec<_> = models.iter().zip(labels(models)).map(labelled).collect();
    models.sort_by_key(|model| model.comparison.bytes);

    let style = include_str!("page.css");
    let chart = chart(&models);
    let totals = totals(&models);
    let (measure, caution) = match &models[0].outputs {
        Some(outputs) => (name_of_loss(outputs), ""),
        None => ("error", NO_TEXT),
    };
    let maps: String = models.iter().map(map).collect();
    let key = [0.3, 1.0, 3.0, 10.0, 30.0].map(|percent| {
        format!(
            r#"<span class="cell" style="--heat:{:.2}">{percent}%</span>"#,
            heat(percent / 100.0)
        )
    });
    let key = key.concat();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{source}: quantization error</title>
<style>{style}</style>
<h1>Quantization error against {source}</h1>
<p><strong>{caution}</strong>
<p>Each error is the RMS error divided by the RMS of the source's weights, weighted by the imatrix
where there is one.
<h2>Size against {measure}</h2>
{chart}
{totals}
<h2>Types and errors by layer</h2>
<div class="row">{key}</div>
{maps}
</html>
"#
    )
}

/// The length of the longest common prefix of the names that ends in a separator.
fn shared_prefix<'a>(names: impl Iterator<Item = &'a str> + Clone, separators: &[char]) -> usize {
    let first = names.clone().next().unwrap_or_default();
    let mut ends = first.rmatch_indices(separators).map(|(index, _)| index + 1);
    ends.find(|&end| names.clone().all(|name| name.starts_with(&first[..end]))).unwrap_or(0)
}

fn error(difference: Difference) -> f64 {
    difference.weighted.unwrap_or(difference.relative_rms)
}

fn heat(error: f64) -> f64 {
    ((error.log10() - COOLEST) / (HOTTEST - COOLEST)).clamp(0.0, 1.0)
}

fn chart(models: &[Compared]) -> String {
    let prefix = shared_prefix(models.iter().map(|model| &*model.path), &['-']);
    let point = |model: &Compared| {
        let name = &model.path[prefix..];
        let name = name.strip_suffix(".gguf").or(name.strip_suffix(".onnx")).unwrap_or(name);
        Point {
            label: name.into(),
            bytes: model.comparison.bytes,
            error: model.outputs.map_or(error(model.comparison.overall), |outputs| outputs.loss()),
        }
    };
    let axis =
        if models[0].outputs.is_some() { ErrorAxis::Logarithmic } else { ErrorAxis::Percent };
    chart::render(&Vec::from_iter(models.iter().map(point)), axis)
}

fn totals(models: &[Compared]) -> String {
    let (columns, rows) = ranking(models);
    let headings = columns.map(|column| column.heading()).join("<th>");
    let row =
        |cells: [String; 7]| format!("<tr><td>{}", cells.map(|cell| xml_text(&cell)).join("<td>"));
    format!("<table><tr><th>{headings}{}</table>", rows.into_iter().map(row).collect::<String>())
}

fn map(Compared { path, comparison, .. }: &Compared) -> String {
    let mut placed = BTreeMap::new();
    let mut others = String::new();
    for tensor in comparison.tensors.iter().filter(|tensor| tensor.shape.len() > 1) {
        let place = tensor.layer().zip(tensor.kind());
        match place.filter(|place| !placed.contains_key(place)) {
            Some(place) => _ = placed.insert(place, tensor),
            None => others += &cell(tensor, &format!("{} {}", tensor.name, tensor.type_name), ""),
        }
    }
    // The grid's first row and column hold the headings.
    let layers: BTreeSet<_> = placed.keys().map(|(layer, _)| layer).collect();
    let kinds: BTreeSet<_> = placed.keys().map(|(_, kind)| kind).collect();
    let rows: BTreeMap<_, _> = layers.into_iter().zip(2..).collect();
    let columns: BTreeMap<_, _> = kinds.into_iter().zip(2..).collect();

    let heading = |row, column, text: &str| {
        let text = xml_text(text).replace('.', ".<wbr>");
        format!(r#"<b style="grid-area:{row}/{column}">{text}</b>"#)
    };
    let grid: String = (rows.iter().map(|(layer, &row)| heading(row, 1, &layer.to_string())))
        .chain(columns.iter().map(|(kind, &column)| heading(1, column, kind)))
        .chain(placed.iter().map(|((layer, kind), tensor)| {
            cell(tensor, &tensor.type_name, &format!("grid-area:{}/{}", rows[layer], columns[kind]))
        }))
        .collect();
    let skipped = match comparison.skipped.len() {
        0 => String::new(),
        count => format!(" (tensors that could not be compared: {count})"),
    };
    format!(
        r#"<details open><summary>{}, {}{skipped}</summary><div class="row">{others}</div><div class="map">{grid}</div></details>"#,
        xml_text(path),
        HumanBytes(comparison.bytes)
    )
}

fn cell(tensor: &ComparedTensor, label: &str, place: &str) -> String {
    let [rms, weighted, largest, cosine] = cells(tensor.difference);
    let error = error(tensor.difference);
    let details = format!(
        "{}: RMS {rms}, weighted {weighted}, largest {largest}, weight cosine {cosine}",
        tensor.name
    );
    format!(
        r#"<span class="cell" style="--heat:{:.2};{place}" title="{}"><span>{}</span><span>{:.1}%</span></span>"#,
        heat(error),
        xml_text(&details),
        xml_text(label),
        100.0 * error
    )
}
