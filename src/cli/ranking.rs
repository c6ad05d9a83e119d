//! The figures of a comparison, as the terminal, Markdown and the HTML page all show them.

use std::path::{Component, Path};

use indicatif::HumanBytes;
use requant::{Comparison, Difference, Predictions};
use serde::Serialize;

use super::terminal::Column::{self, Left, Right};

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

pub const BY_WEIGHTS: [Column; 7] = [
    Left("model"),
    Right("size"),
    Right("bits"),
    Right("RMS error"),
    Right("weighted"),
    Right("largest"),
    Right("cosine"),
];

pub const BY_PREDICTIONS: [Column; 7] = [
    Left("model"),
    Right("size"),
    Right("bits"),
    Right("KLD"),
    Right("99% KLD"),
    Right("same top token"),
    Right("perplexity"),
];

/// The headings and rows of the best summary that there is.
pub fn ranking(models: &[Compared]) -> ([Column; 7], Vec<[String; 7]>) {
    match models.iter().map(predicted).collect() {
        Some(rows) => (BY_PREDICTIONS, rows),
        None => (BY_WEIGHTS, models.iter().map(summary).collect()),
    }
}

pub fn predicted(model: &Compared) -> Option<[String; 7]> {
    let [path, size, bits, ..] = summary(model);
    let predictions = model.predictions?;
    let kld = format!("{:.5} ± {:.5}", predictions.kld, predictions.kld_standard_error);
    Some([
        path,
        size,
        bits,
        kld,
        format!("{:.4}", predictions.kld_p99),
        format!("{:.1}%", 100.0 * predictions.top1),
        format!("{:.3}", predictions.perplexity),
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

pub fn summary(Compared { path, comparison, .. }: &Compared) -> [String; 7] {
    let size = HumanBytes(comparison.bytes);
    let bits = comparison.bits_per_weight;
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
