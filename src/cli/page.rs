//! The page of `requant compare --html`. It has no script, and loads nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use indicatif::HumanBytes;
use requant::{ComparedTensor, Difference};

use super::compare::{Compared, cells, summary};
use super::terminal::printable;

pub const DOCTYPE: &str = "<!doctype html";

/// The errors at the two ends of the colour scale, as powers of ten.
const HEAT_SCALE: (f64, f64) = (-2.5, -0.5);

pub fn render(source: &str, models: &[Compared]) -> String {
    let (source, style) = (escape(source), include_str!("page.css"));
    let (chart, totals) = (chart(models), totals(models));
    let maps: String = models.iter().map(map).collect();
    let key = [0.3, 1.0, 3.0, 10.0, 30.0].map(|percent| {
        format!(
            r#"<span class="cell" style="--heat:{:.2}">{percent}%</span>"#,
            heat(percent / 100.0)
        )
    });
    let key = key.concat();
    format!(
        r#"{DOCTYPE}>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{source}: quantization error</title>
<style>{style}</style>
<h1>Quantization error against {source}</h1>
<p>Errors are root mean squares relative to the source's weights, weighed by the imatrix where there is one.
<h2>Size against error</h2>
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

fn error(difference: Difference) -> f64 {
    difference.weighted.unwrap_or(difference.relative_rms)
}

fn heat(error: f64) -> f64 {
    ((error.log10() - HEAT_SCALE.0) / (HEAT_SCALE.1 - HEAT_SCALE.0)).clamp(0.0, 1.0)
}

/// Round numbers from zero to just past `largest`.
fn ticks(largest: f64) -> Vec<f64> {
    let largest = if largest > 0.0 { largest } else { 1.0 };
    let unit = 10f64.powf((largest / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|it| 7.0 * it * unit > largest).unwrap_or(10.0);
    (0..=(largest / step / unit) as u32 + 1).map(|index| f64::from(index) * step * unit).collect()
}

fn chart(models: &[Compared]) -> String {
    let point = |Compared { comparison, .. }: &Compared| {
        (comparison.bytes as f64 / f64::from(1 << 20), 100.0 * error(comparison.overall))
    };
    let sizes = ticks(models.iter().map(|model| point(model).0).fold(0.0, f64::max));
    let errors = ticks(models.iter().map(|model| point(model).1).fold(0.0, f64::max));
    let x = |size: f64| (50.0 + 600.0 * size / sizes[sizes.len() - 1]).round();
    let y = |error: f64| (330.0 - 320.0 * error / errors[errors.len() - 1]).round();

    let columns = sizes.iter().map(|&size| {
        let (x, size) = (x(size), size as f32);
        format!(
            r#"<line x1="{x}" x2="{x}" y1="10" y2="330"/><text x="{x}" y="348" text-anchor="middle">{size} MiB</text>"#
        )
    });
    let rows = errors.iter().map(|&error| {
        let (y, error) = (y(error), error as f32);
        format!(
            r#"<line x1="50" x2="650" y1="{y}" y2="{y}"/><text x="44" y="{y}" dy="4" text-anchor="end">{error}%</text>"#
        )
    });
    let points = models.iter().map(|model| {
        let (x, y) = (x(point(model).0), y(point(model).1));
        let name =
            escape(&Path::new(&model.path).file_name().unwrap_or_default().to_string_lossy());
        format!(
            r#"<circle cx="{x}" cy="{y}" r="4"/><text x="{x}" y="{y}" dx="7" dy="-3">{name}</text>"#
        )
    });
    let parts: String = columns.chain(rows).chain(points).collect();
    format!(
        r#"<svg viewBox="0 0 760 360" role="img" aria-label="Size against error">{parts}</svg>"#
    )
}

fn totals(models: &[Compared]) -> String {
    let row = |model| format!("<tr><td>{}", summary(model).map(|cell| escape(&cell)).join("<td>"));
    format!(
        "<table><tr><th>Model<th>Size<th>Bits<th>RMS error<th>Weighted<th>Largest<th>Cosine{}</table>",
        models.iter().map(row).collect::<String>()
    )
}

/// The first part of a name that is a number, and what the name says besides.
fn layer_and_kind(name: &str) -> Option<(usize, String)> {
    let parts: Vec<_> = name.trim_end_matches(".weight").split(['.', '/']).collect();
    let (index, layer) =
        parts.iter().enumerate().find_map(|(index, part)| Some((index, part.parse().ok()?)))?;
    // A model may have several stacks of layers, so the prefix counts too.
    Some((layer, format!("{}.*.{}", parts[..index].join("."), parts[index + 1..].join("."))))
}

fn map(Compared { path, comparison }: &Compared) -> String {
    let (mut placed, mut others) = (BTreeMap::new(), String::new());
    for tensor in comparison.tensors.iter().filter(|tensor| tensor.shape.len() > 1) {
        match layer_and_kind(&tensor.name).filter(|place| !placed.contains_key(place)) {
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
        format!(r#"<b style="grid-area:{row}/{column}">{}</b>"#, escape(text))
    };
    let grid: String = (rows.iter().map(|(layer, &row)| heading(row, 1, &layer.to_string())))
        .chain(columns.iter().map(|(kind, &column)| heading(1, column, kind)))
        .chain(placed.iter().map(|((layer, kind), tensor)| {
            cell(tensor, &tensor.type_name, &format!("grid-area:{}/{}", rows[layer], columns[kind]))
        }))
        .collect();
    format!(
        r#"<details open><summary>{}, {}</summary><div class="row">{others}</div><div class="map">{grid}</div></details>"#,
        escape(path),
        HumanBytes(comparison.bytes)
    )
}

fn cell(tensor: &ComparedTensor, label: &str, place: &str) -> String {
    let ([rms, weighted, largest, cosine], error) =
        (cells(tensor.difference), error(tensor.difference));
    let details = format!(
        "{}: RMS {rms}, weighted {weighted}, largest {largest}, cosine {cosine}",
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
