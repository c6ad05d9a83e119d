//! What models predict over a text, scored as llama-perplexity scores it.

use std::ops::Range;

use rayon::prelude::*;
use serde::Serialize;

use super::operations::Operations;
use super::rows::{CPU, Rows};
use super::summary::{mean, quantile, standard_error};
use super::tokens::Tokens;
use crate::backend::buffer::{Buffer, Reuse};
use crate::backend::formula::Unary;
use crate::error::Result;

/// The logits are computed in tiles of `TILE_POSITIONS` positions by `TILE_VOCABULARY` token ids.
const TILE_POSITIONS: usize = 1024;
const TILE_VOCABULARY: usize = 2048;

/// How a model's predictions differ from its source's, over the second half of each chunk of a
/// text.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Predictions {
    /// The mean Kullback-Leibler divergence from the source, in nats for each token.
    pub kld: f64,
    /// The standard error of that mean.
    pub kld_standard_error: f64,
    /// The divergence that 99% of the tokens stay under.
    pub kld_p99: f64,
    /// The share of positions at which the model and its source have the same top token.
    pub top1: f64,
    /// The model's perplexity.
    pub perplexity: f64,
    /// The source's perplexity.
    pub source_perplexity: f64,
    /// How many tokens were scored.
    pub tokens: usize,
}

/// A model that has run over a text. Of a language model, the LM head is left to apply.
pub struct Predictor<'a> {
    pub(super) operations: Operations<'a>,
    /// The LM head's input at each scored position, or the embedding or score of each passage.
    pub(super) states: Rows,
}

impl Predictor<'_> {
    /// Computes the logits for a range of the `vocabulary`, with a row for each position.
    /// `positions` is a range of indices into the scored positions.
    fn logits(&self, positions: Range<usize>, vocabulary: Range<usize>) -> Result<Buffer> {
        let operations = &self.operations;
        let model = operations.model;
        let states = operations.place(self.states.gather(&Vec::from_iter(positions)));
        let states = operations.as_input_of(model.head(), &states);
        let mut logits = operations.linear(&model.head().outputs(vocabulary), &states)?;
        logits = logits.scaled(model.logit_scale());
        if let Some(cap) = model.hyperparameters.scales.logit_softcap {
            logits = logits.map(Unary::SoftCap(cap));
        }
        logits.into_values()
    }
}

/// The softmax over the vocabulary at one position, accumulated tile by tile.
#[derive(Clone, Copy)]
struct Distribution {
    /// The most likely token so far.
    top_token: usize,
    top_logit: f32,
    /// ln Σ exp(logit)
    log_sum: f64,
    /// The logit of the token that follows in the text.
    next_logit: f32,
    /// The mean of (the source's logit − this model's), weighted by the source's probabilities.
    gap: f64,
}

/// The comparison of a model with its source at one position.
struct Score {
    kld: f64,
    has_same_top_token: bool,
    /// The negative log-likelihood of the next token.
    nll: f64,
    source_nll: f64,
}

/// Compares each of the `predictors` with the first, which is the source, and also returns the KLD
/// at each position. `on_tokens` is called with the number of tokens done since its last call.
pub fn compare(
    predictors: &[&Predictor],
    tokens: &Tokens,
    on_tokens: &dyn Fn(usize) -> Result<()>,
) -> Result<Vec<(Predictions, Vec<f64>)>> {
    let _reuse = Reuse::begin();
    let sequence_len = tokens.sequence_len;
    let scored = tokens.scored();
    let next_tokens = tokens.ids.chunks(sequence_len).flat_map(|ids| &ids[scored.start + 1..]);
    let next_tokens: Vec<_> = next_tokens.map(|&id| id as usize).collect();
    let text_tokens = |positions: usize| positions * sequence_len / scored.len();

    let mut scores: Vec<Vec<Score>> = predictors[1..].iter().map(|_| Vec::new()).collect();
    for (tile, next_tokens) in next_tokens.chunks(TILE_POSITIONS).enumerate() {
        let first = tile * TILE_POSITIONS;
        let found = distributions(predictors, first, next_tokens)?;
        for (scores, of_model) in scores.iter_mut().zip(&found[1..]) {
            scores.extend(found[0].iter().zip(of_model).map(|(p, q)| Score::new(p, q)));
        }
        on_tokens(text_tokens(first + next_tokens.len()) - text_tokens(first))?;
    }
    let summarize = |scores: &Vec<Score>| {
        let klds: Vec<_> = scores.iter().map(|score| score.kld).collect();
        (Predictions::of(scores, &klds), klds)
    };
    Ok(scores.iter().map(summarize).collect())
}

/// Computes each model's distribution at the scored positions from `first` on. `next_tokens` has
/// the token that follows each of these positions in the text.
fn distributions(
    predictors: &[&Predictor],
    first: usize,
    next_tokens: &[usize],
) -> Result<Vec<Vec<Distribution>>> {
    let source = &predictors[0];
    let vocabulary_len = source.operations.model.head().weights.rows;
    let positions = first..first + next_tokens.len();
    let mut found = vec![vec![Distribution::EMPTY; positions.len()]; predictors.len()];
    for start in (0..vocabulary_len).step_by(TILE_VOCABULARY) {
        let ids = start..vocabulary_len.min(start + TILE_VOCABULARY);
        let row = |position: usize| position * ids.len()..(position + 1) * ids.len();

        let source_logits = source.logits(positions.clone(), ids.clone())?;
        let mut source_softmax = source_logits.clone();
        let of_source = found[0].par_iter_mut().zip(source_softmax.par_chunks_mut(ids.len()));
        let tile_shares = of_source.enumerate().map(|(position, (p, softmax))| {
            p.include(&ids, &source_logits[row(position)], softmax, next_tokens[position])
        });
        let tile_shares: Vec<_> = tile_shares.collect();

        for (predictor, of_model) in predictors[1..].iter().zip(&mut found[1..]) {
            let logits = predictor.logits(positions.clone(), ids.clone())?;
            of_model.par_iter_mut().enumerate().for_each(|(position, q)| {
                let logits = &logits[row(position)];
                q.include(&ids, logits, &mut logits.to_vec(), next_tokens[position]);
                let weights = &source_softmax[row(position)];
                let gap = CPU.mean_gap(weights, &source_logits[row(position)], logits);
                q.gap += tile_shares[position] * (f64::from(gap) - q.gap);
            });
        }
    }
    Ok(found)
}

impl Distribution {
    const EMPTY: Self =
        Self { top_token: 0, top_logit: f32::MIN, log_sum: f64::MIN, next_logit: 0.0, gap: 0.0 };

    /// Adds the logits of one more tile of `ids`, and returns that tile's share of the probability
    /// summed so far. `softmax` starts as a copy of the logits, and ends as their softmax within
    /// the tile.
    fn include(
        &mut self,
        ids: &Range<usize>,
        logits: &[f32],
        softmax: &mut [f32],
        next_token: usize,
    ) -> f64 {
        let [greatest, total] = CPU.softmax(softmax);
        if greatest > self.top_logit {
            let index = logits.iter().position(|&logit| logit == greatest).unwrap_or(0);
            self.top_token = ids.start + index;
            self.top_logit = greatest;
        }
        if ids.contains(&next_token) {
            self.next_logit = logits[next_token - ids.start];
        }
        let tile_log_sum = f64::from(greatest) + f64::from(total).ln();
        // ln(eᵃ + eᵇ) = max(a, b) + ln(1 + e^−|a − b|), which cannot overflow.
        let distance = (self.log_sum - tile_log_sum).abs();
        self.log_sum = self.log_sum.max(tile_log_sum) + (-distance).exp().ln_1p();
        (tile_log_sum - self.log_sum).exp()
    }

    fn nll(&self) -> f64 {
        self.log_sum - f64::from(self.next_logit)
    }
}

impl Score {
    /// KLD = Σ p · (ln p − ln q), where p is the source's distribution and q is the model's.
    fn new(p: &Distribution, q: &Distribution) -> Self {
        Self {
            kld: q.gap + (q.log_sum - p.log_sum),
            has_same_top_token: p.top_token == q.top_token,
            nll: q.nll(),
            source_nll: p.nll(),
        }
    }
}

impl Predictions {
    fn of(scores: &[Score], klds: &[f64]) -> Self {
        let mean_of = |term: fn(&Score) -> f64| mean(&Vec::from_iter(scores.iter().map(term)));
        Self {
            // Rounding can make the KLD slightly negative. `clamp` keeps a NaN, which `max` would
            // hide.
            kld: mean(klds).clamp(0.0, f64::INFINITY),
            kld_standard_error: standard_error(klds),
            kld_p99: quantile(klds, 0.99),
            top1: mean_of(|score| score.has_same_top_token.into()),
            perplexity: mean_of(|score| score.nll).exp(),
            source_perplexity: mean_of(|score| score.source_nll).exp(),
            tokens: scores.len(),
        }
    }
}
