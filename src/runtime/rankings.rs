//! Compares a reranker's scores, and the order that they put documents in, with its source's.

use serde::Serialize;

use super::rows::Rows;
use super::summary::{mean, standard_error, variance};

/// How a reranker's scores differ from its source's, over the queries and documents of a text.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Rankings {
    /// Pearson's correlation of the model's scores with the source's.
    pub correlation: f64,
    /// The standard error of that correlation.
    pub correlation_standard_error: f64,
    /// The root mean square of the difference between the two scores, in logits.
    pub score_error: f64,
    /// The share of two documents of one query that both models put in the same order: (1 + τ) / 2
    /// for Kendall's τ. It is NaN if no query has two documents.
    pub same_order: f64,
    /// The share of queries with several documents for which both models put the same one first.
    pub top1: f64,
    /// How many queries there were.
    pub queries: usize,
    /// How many pairs of a query and a document were scored.
    pub pairs: usize,
}

/// `source` and `other` have the score of each pair, and `queries` has the
/// number of its query. Also returns a loss for each pair, whose mean is 1 − the correlation.
pub fn compare(source: &Rows, other: &Rows, queries: &[usize]) -> (Rankings, Vec<f64>) {
    let [expected, found] = [source, other].map(scores);
    // For standardized scores, mean((z − ẑ)² / 2) = 1 − mean(z ẑ).
    let standardized = standardized(&expected).zip(standardized(&found));
    let losses: Vec<_> = standardized.map(|(a, b)| (a - b).powi(2) / 2.0).collect();
    let squares: Vec<_> = expected.iter().zip(&found).map(|(a, b)| (a - b).powi(2)).collect();

    let mut same_order = Share::default();
    let mut same_top = Share::default();
    let mut start = 0;
    let by_query = queries.chunk_by(|a, b| a == b);
    for documents in by_query.clone() {
        let [expected, found] = [&expected, &found].map(|all| &all[start..][..documents.len()]);
        start += documents.len();
        for a in 0..documents.len() {
            for b in 0..a {
                same_order.count((expected[a] > expected[b]) == (found[a] > found[b]));
            }
        }
        if documents.len() > 1 {
            same_top.count(best(expected) == best(found));
        }
    }
    let rankings = Rankings {
        correlation: 1.0 - mean(&losses),
        correlation_standard_error: standard_error(&losses),
        score_error: mean(&squares).sqrt(),
        same_order: same_order.value(),
        top1: same_top.value(),
        queries: by_query.count(),
        pairs: queries.len(),
    };
    (rankings, losses)
}

#[derive(Default)]
struct Share {
    hits: usize,
    all: usize,
}

impl Share {
    fn count(&mut self, is_hit: bool) {
        self.hits += usize::from(is_hit);
        self.all += 1;
    }

    fn value(&self) -> f64 {
        self.hits as f64 / self.all as f64
    }
}

fn scores(rows: &Rows) -> Vec<f64> {
    rows.host().iter().map(|&score| score.into()).collect()
}

/// Scores that are all equal become zeros.
fn standardized(scores: &[f64]) -> impl Iterator<Item = f64> {
    let mean = mean(scores);
    let deviation = variance(scores).sqrt().max(f64::MIN_POSITIVE);
    scores.iter().map(move |score| (score - mean) / deviation)
}

fn best(scores: &[f64]) -> Option<usize> {
    (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b]))
}
