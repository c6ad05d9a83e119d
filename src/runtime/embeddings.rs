//! Compares an embedder's vectors with its source's.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};
use rayon::prelude::*;
use serde::Serialize;

use super::rows::Rows;
use super::summary::{mean, quantile, standard_error};

/// A passage's nearest neighbour is sought in a run of at most this many passages, so that the work
/// does not grow with the square of the text.
const NEIGHBOURHOOD: usize = 1024;

/// How a model's embeddings differ from its source's, over the passages of a text.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Embeddings {
    /// The mean cosine between the model's embedding of a passage and the source's.
    pub cosine: f64,
    /// The standard error of that mean.
    pub cosine_standard_error: f64,
    /// The cosine that 99% of the passages stay above.
    pub cosine_p1: f64,
    /// The least cosine of any passage.
    pub least_cosine: f64,
    /// The share of passages to which both models find the same other passage the nearest.
    pub same_neighbour: f64,
    /// How many passages were embedded.
    pub passages: usize,
}

/// `source` and `other` have a row for each passage. Also returns 1 − the cosine of each.
pub fn compare(source: &Rows, other: &Rows) -> (Embeddings, Vec<f64>) {
    let pairs = source.host().chunks(source.width).zip(other.host().chunks(other.width));
    let cosines: Vec<_> = pairs.map(|(a, b)| cosine(a, b)).collect();
    let neighbours = nearest_neighbours(source).into_iter().zip(nearest_neighbours(other));
    let same_neighbours = neighbours.filter(|(expected, found)| expected == found).count();
    let embeddings = Embeddings {
        cosine: mean(&cosines),
        cosine_standard_error: standard_error(&cosines),
        cosine_p1: quantile(&cosines, 0.01),
        least_cosine: quantile(&cosines, 0.0),
        same_neighbour: same_neighbours as f64 / cosines.len() as f64,
        passages: cosines.len(),
    };
    (embeddings, cosines.iter().map(|cosine| 1.0 - cosine).collect())
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
    };
    (dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()).clamp(-1.0, 1.0)
}

/// For each embedding, the index within its run of the other one with the greatest cosine.
fn nearest_neighbours(embeddings: &Rows) -> Vec<Option<usize>> {
    let width = embeddings.width;
    let count = embeddings.tokens();
    // Runs of equal length leave no passage with only a few to choose from.
    let run_len = count.div_ceil(count.div_ceil(NEIGHBOURHOOD));
    let normalized = embeddings.clone().normalized();
    let within_run = |run: &[f32]| {
        let len = run.len() / width;
        let run = MatRef::from_row_major_slice(run, len, width);
        let mut products = Mat::<f32>::zeros(len, len);
        matmul(&mut products, Accum::Replace, run, run.transpose(), 1.0, Par::Seq);
        (0..len).map(move |own| {
            let others = (0..len).filter(|&other| other != own);
            others.max_by(|&a, &b| products[(a, own)].total_cmp(&products[(b, own)]))
        })
    };
    normalized.host().par_chunks(run_len * width).flat_map_iter(within_run).collect()
}
