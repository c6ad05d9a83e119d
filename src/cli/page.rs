//! The HTML report of `requant compare --html`. It is one file, with no scripts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use indicatif::HumanBytes;
use requant::{Agreement, ComparedTensor, Difference};

use super::ranking::{Compared, NO_TEXT, cells, labels, ranking};
use super::terminal::printable;

/// The errors at the two ends of the colour scale, as powers of ten.
const COOLEST: f64 = -2.5;
const HOTTEST: f64 = -0.5;

/// The width in pixels of one character of the chart's labels, whose font is monospaced.
const LETTER_WIDTH: f64 = 7.5;

pub fn render(source: &str, models: &[Compared]) -> String {
    // Reports get published, so leave out the local folder names.
    let source = escape(&Path::new(source).file_name().unwrap_or_default().to_string_lossy());
    let labelled = |(model, path): (&Compared, String)| Compared { path, ..model.clone() };
    let mut models: Vec<_> = models.iter().zip(labels(models)).map(labelled).collect();
    models.sort_by_key(|model| model.comparison.bytes);

    let style = include_str!("page.css");
    let chart = chart(&models);
    let totals = totals(&models);
    let (measure, caution) = match models[0].outputs {
        Some(Agreement::Predictions(_)) => ("KL divergence", ""),
        Some(Agreement::Embeddings(_)) => ("1 − the cosine of the embeddings", ""),
        Some(Agreement::Rankings(_)) => ("1 − the correlation of the scores", ""),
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

fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;")];
    entities.iter().fold(printable(text), |text, (raw, entity)| text.replace(raw, entity))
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

/// Round numbers from just under `least` to just past `largest`.
fn ticks(least: f64, largest: f64) -> Vec<f64> {
    // If the values are all but equal, the step is chosen by their size.
    let span = [largest - least, largest, 1.0].into_iter().find(|&span| span > largest / 100.0);
    let span = span.unwrap_or(1.0);
    let unit = 10f64.powf((span / 5.0).log10().floor());
    let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| 8.0 * factor * unit > span);
    let step = unit * factor.unwrap_or(10.0);
    let indices = (least / step) as u32..=(largest / step) as u32 + 1;
    indices.map(|index| f64::from(index) * step).collect()
}

/// Finds the free place nearest to a label's point. Returns its left edge and vertical centre.
fn place_label((x, y): (f64, f64), width: f64, taken: &mut Vec<[f64; 3]>) -> (f64, f64) {
    const LINE: f64 = 14.0;
    let heights = (0..400).flat_map(|step| [-1.0, 1.0].map(|sign| y + sign * f64::from(2 * step)));
    let mut places = heights.flat_map(|y| [(x + 10.0, y), (x - 10.0 - width, y)]);
    let is_free = |&(left, y): &(f64, f64)| {
        let hits = |&[from, to, middle]: &[f64; 3]| {
            left < to && from < left + width && (y - middle).abs() < LINE
        };
        left > 55.0 && (10.0..422.0).contains(&y) && !taken.iter().any(hits)
    };
    let (left, y) = places.find(is_free).unwrap_or((x + 10.0, y));
    taken.push([left, left + width, y]);
    (left, y)
}

fn chart(models: &[Compared]) -> String {
    let size = |model: &Compared| model.comparison.bytes as f64 / f64::from(1 << 20);
    let height = |model: &Compared| {
        model.outputs.map_or(100.0 * error(model.comparison.overall), |outputs| outputs.loss())
    };
    let unit = if models[0].outputs.is_some() { "" } else { "%" };
    let least = models.iter().map(size).fold(f64::MAX, f64::min);
    let sizes = ticks(least, models.iter().map(size).fold(0.0, f64::max));
    let errors = ticks(0.0, models.iter().map(height).fold(0.0, f64::max));
    let along =
        |ticks: &[f64], value: f64| (value - ticks[0]) / (ticks[ticks.len() - 1] - ticks[0]);
    let x = |size| (50.0 + 780.0 * along(&sizes, size)).round();
    let y = |error| (430.0 - 420.0 * along(&errors, error)).round();

    let columns = sizes.iter().map(|&size| {
let x = x(size);
let size = size as f32;
        format!(
            r#"<line x1="{x}" x2="{x}" y1="10" y2="430"/><text x="{x}" y="448" text-anchor="middle">{size} MiB</text>"#
        )
    });
    let rows = errors.iter().map(|&error| {
let y = y(error);
let error = error as f32;
        format!(
            r#"<line x1="50" x2="830" y1="{y}" y2="{y}"/><text x="44" y="{y}" dy="4" text-anchor="end">{error}{unit}</text>"#
        )
    });
    let places: Vec<_> = models.iter().map(|model| (x(size(model)), y(height(model)))).collect();
    let mut taken: Vec<_> = places.iter().map(|&(x, y)| [x - 6.0, x + 6.0, y]).collect();
    let prefix = shared_prefix(models.iter().map(|model| &*model.path), &['-']);
    let points = models.iter().zip(places).map(|(model, (x, y))| {
        let name = &model.path[prefix..];
        let name = name.strip_suffix(".gguf").or(name.strip_suffix(".onnx")).unwrap_or(name);
        let width = LETTER_WIDTH * name.chars().count() as f64;
        let (left, height) = place_label((x, y), width, &mut taken);
        let (near, anchor) = if left > x { (left, "start") } else { (left + width, "end") };
        format!(
            r#"<path d="M{x} {y}L{near} {height}"/><circle cx="{x}" cy="{y}" r="4"/><text class="label" x="{near}" y="{height}" dy="4" text-anchor="{anchor}">{}</text>"#,
            escape(name)
        )
    });
    let parts: String = columns.chain(rows).chain(points).collect();
    format!(
        r#"<svg viewBox="0 0 920 460" role="img" aria-label="Size against error">{parts}</svg>"#
    )
}

fn totals(models: &[Compared]) -> String {
    let (columns, rows) = ranking(models);
    let headings = columns.map(|column| column.heading()).join("<th>");
    let row =
        |cells: [String; 7]| format!("<tr><td>{}", cells.map(|cell| escape(&cell)).join("<td>"));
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
        let text = escape(text).replace('.', ".<wbr>");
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
        escape(path),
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
        escape(&details),
        escape(label),
        100.0 * error
    )
}
