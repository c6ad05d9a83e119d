//! The figures of a comparison, as the terminal, Markdown and the HTML page all show them.

use std::path::{Component, Path};

use indicatif::HumanBytes;
use requant::{Agreement, Comparison, Difference, Embeddings, Predictions, Rankings};
use serde::{Serialize, Serializer};

use super::markup::markdown_text;
use super::terminal::Column::{self, Left, Right};

pub const NO_TEXT: &str = "These figures are of the weights, and cannot rank calibrated files: the \
                           best may show the most error. --text measures a model's \
                           predictions, embeddings or rankings.";

#[derive(Clone, Serialize)]
pub struct Compared {
    pub path: String,
    #[serde(flatten)]
    pub comparison: Comparison,
    /// What `--text` has measured.
    #[serde(flatten, serialize_with = "under_its_kind")]
    pub outputs: Option<Agreement>,
}

fn under_its_kind<S: Serializer>(outputs: &Option<Agreement>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(outputs.map(|outputs| (key_of(&outputs), outputs)))
}

/// The field of a JSON report that holds these figures.
pub fn key_of(outputs: &Agreement) -> &'static str {
    match outputs {
        Agreement::Predictions(_) => "predictions",
        Agreement::Embeddings(_) => "embeddings",
        Agreement::Rankings(_) => "rankings",
    }
}

pub const BY_WEIGHTS: [Column; 7] = [
    Left("model"),
    Right("size"),
    Right("bits"),
    Right("RMS error"),
    Right("weighted"),
    Right("largest"),
    Right("weight cosine"),
];

/// The headings and rows of the best summary that there is.
pub fn ranking(models: &[Compared]) -> ([Column; 7], Vec<[String; 7]>) {
    let mut columns = BY_WEIGHTS;
    let mut rows = Vec::new();
    for model in models {
        let mut row = summary(model);
        if let Some(outputs) = &model.outputs {
            // The name, the size and the bits stay.
            for (index, (heading, cell)) in (3..).zip(figures(outputs)) {
                columns[index] = Right(heading);
                row[index] = cell;
            }
        }
        rows.push(row);
    }
    (columns, rows)
}

/// The heading and the cell of each figure.
pub fn figures(outputs: &Agreement) -> [(&'static str, String); 4] {
    let with_error = |mean: f64, error: f64| format!("{mean:.5} ± {error:.5}");
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    match outputs {
        Agreement::Predictions(found) => [
            ("KLD", with_error(found.kld, found.kld_standard_error)),
            ("99% KLD", format!("{:.4}", found.kld_p99)),
            ("same top token", percent(found.top1)),
            ("perplexity", format!("{:.3}", found.perplexity)),
        ],
        Agreement::Embeddings(found) => [
            ("embedding cosine", with_error(found.cosine, found.cosine_standard_error)),
            ("1% cosine", format!("{:.4}", found.cosine_p1)),
            ("least cosine", format!("{:.4}", found.least_cosine)),
            ("same neighbour", percent(found.same_neighbour)),
        ],
        Agreement::Rankings(found) => [
            ("score correlation", with_error(found.correlation, found.correlation_standard_error)),
            ("score error", format!("{:.4}", found.score_error)),
            ("same order", percent(found.same_order)),
            ("same top document", percent(found.top1)),
        ],
    }
}

/// Says what the figures of `--text` were measured on.
pub fn title(outputs: &Agreement) -> String {
    match outputs {
        Agreement::Predictions(Predictions { tokens, source_perplexity, .. }) => format!(
            "predictions over {tokens} tokens, where the source's perplexity is {source_perplexity:.3}"
        ),
        Agreement::Embeddings(Embeddings { passages, .. }) => {
            format!("embeddings of {passages} passages")
        }
        Agreement::Rankings(Rankings { pairs, queries, .. }) => {
            format!("rankings of {pairs} documents for {queries} queries")
        }
    }
}

pub fn name_of_loss(outputs: &Agreement) -> &'static str {
    match outputs {
        Agreement::Predictions(_) => "KL divergence",
        Agreement::Embeddings(_) => "1 − the cosine of the embeddings",
        Agreement::Rankings(_) => "1 − the correlation of the scores",
    }
}

/// Says in Markdown what was measured, for a reader who has only the table. `text` is None for the
/// built-in one.
pub fn method(outputs: &Agreement, text: Option<&Path>) -> String {
    let text = match text.and_then(Path::file_name) {
        Some(name) => markdown_text(&name.to_string_lossy()),
        None => "requant's built-in judging text, which is model-written and is not used for calibration".into(),
    };
    match outputs {
        Agreement::Predictions(Predictions { tokens, source_perplexity, .. }) => format!(
            "KLD is the mean KL divergence from the source's predictions, and lower is better. It is measured over {tokens} tokens of {text}. There the source's perplexity is {source_perplexity:.3}."
        ),
        Agreement::Embeddings(Embeddings { passages, .. }) => format!(
            "The cosine is that with the source's embeddings, over {passages} passages of {text}."
        ),
        Agreement::Rankings(Rankings { pairs, queries, .. }) => format!(
            "The correlation is that with the source's scores, over {pairs} documents for {queries} queries from {text}."
        ),
    }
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
