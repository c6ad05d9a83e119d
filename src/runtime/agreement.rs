//! How closely a model follows its source, by the measure that suits what the model is for.

use serde::Serialize;

use super::embeddings::{self, Embeddings};
use super::predictor::{self, Predictions, Predictor};
use super::rankings::{self, Rankings};
use super::tokens::Tokens;
use crate::error::Result;
use crate::model::Purpose;

/// How closely a model's outputs follow its source's over a text.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
pub enum Agreement {
    /// Of a language model.
    Predictions(Predictions),
    /// Of an embedder.
    Embeddings(Embeddings),
    /// Of a reranker.
    Rankings(Rankings),
}

impl Agreement {
    /// The figure by which models are ranked, which is 0 for the source itself: the KL divergence,
    /// 1 − the cosine of the embeddings, or 1 − the correlation of the scores.
    pub fn loss(&self) -> f64 {
        match self {
            Self::Predictions(predictions) => predictions.kld,
            Self::Embeddings(embeddings) => 1.0 - embeddings.cosine,
            Self::Rankings(rankings) => 1.0 - rankings.correlation,
        }
    }

    /// The figures of a language model, or None for any other.
    pub fn predictions(self) -> Option<Predictions> {
        if let Self::Predictions(predictions) = self { Some(predictions) } else { None }
    }
}

pub struct Scores {
    pub agreement: Agreement,
    /// The [loss](Agreement::loss) at each scored token or passage, so that two models can be
    /// compared one by one.
    pub losses: Vec<f64>,
}

/// Scores each of the `predictors` against the first, which is the source. `on_tokens` is called
/// with the number of tokens done since its last call.
pub fn score(
    predictors: &[&Predictor],
    tokens: &Tokens,
    on_tokens: &dyn Fn(usize) -> Result<()>,
) -> Result<Vec<Scores>> {
    let source = predictors[0];
    let model = source.operations.model;
    let mut scores = Vec::new();
    if model.purpose() == Purpose::Generating {
        for (predictions, losses) in predictor::compare(predictors, tokens, on_tokens)? {
            scores.push(Scores { agreement: Agreement::Predictions(predictions), losses });
        }
        return Ok(scores);
    }
    for other in &predictors[1..] {
        scores.push(if model.purpose() == Purpose::Reranking {
            let (rankings, losses) =
                rankings::compare(&source.states, &other.states, &tokens.queries);
            Scores { agreement: Agreement::Rankings(rankings), losses }
        } else {
            let (embeddings, losses) = embeddings::compare(&source.states, &other.states);
            Scores { agreement: Agreement::Embeddings(embeddings), losses }
        });
    }
    on_tokens(tokens.ids.len())?;
    Ok(scores)
}
