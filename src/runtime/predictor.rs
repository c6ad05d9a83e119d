//! What models predict over a text, scored as llama-perplexity scores it.

use std::ops::Range;

use rayon::prelude::*;
use serde::Serialize;

use super::operations::Operations;
use super::rows::Rows;
use super::tokens::Tokens;
use crate::backend::cpu::Cpu;
use crate::backend::formula::Unary;
use crate::error::Result;

/// How many tokens, and how many words of the vocabulary, have their logits in memory together.
const TILE: [usize; 2] = [1024, 2048];

/// How a model's predictions differ from its source's, over the second half of each chunk of a text.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Predictions {
    /// The mean Kullback-Leibler divergence from the source, in nats for each token.
    pub kld: f64,
    /// The standard error of that mean.
    pub kld_standard_error: f64,
    /// The divergence that 99% of the tokens stay under.
    pub kld_p99: f64,
    /// The share of the tokens after which both find the same token the most likely.
    pub top1: f64,
    /// The model's perplexity.
    pub perplexity: f64,
    /// The source's perplexity.
    pub source_perplexity: f64,
    /// How many tokens were scored.
    pub tokens: usize,
}

/// A model that has read a text.
pub struct Predictor<'a> {
    pub(super) operations: Operations<'a>,
    /// The head's input at the positions that were kept.
    pub(super) states: Rows,
}

impl Predictor<'_> {
    /// A row for each of the `tokens`, which count among the positions that were kept.
    fn logits(&self, tokens: Range<usize>, vocabulary: Range<usize>) -> Result<Vec<f32>> {
        let operations = &self.operations;
        let model = operations.model;
        let states = operations.place(self.states.gather(&Vec::from_iter(tokens)));
        let states = operations.as_input_of(model.head(), &states);
        let mut logits = operations.linear(&model.head().outputs(vocabulary), &states)?;
        logits = logits.scaled(model.logit_scale());
        if let Some(cap) = model.hyperparameters.scales.logit_softcap {
            logits = logits.map(Unary::SoftCap(cap));
        }
        logits.into_values()
    }
}

/// What one model predicts after one token, summed over the words so far.
#[derive(Clone, Copy)]
struct Distribution {
    /// The most likely word, and its logit.
    best: (usize, f32),
    /// ln Σ exp(logit)
    log_sum: f64,
    /// The logit of the word that follows in the text.
    of_next: f32,
    /// The mean of the source's logit minus its own, under the source's probabilities.
    gap: f64,
}

/// For one token.
struct Score {
    kld: f64,
    agrees: bool,
    /// −ln p(the next token), by the source and by the model.
    surprise: [f64; 2],
}

/// The positions of a sequence after which a prediction is scored.
pub(super) fn scored(sequence_len: usize) -> Range<usize> {
    sequence_len / 2..sequence_len - 1
}

/// Scores each of the `predictors` after the first against that one. `on_tokens` is told how many more
/// tokens of the text are done.
pub fn score(
    predictors: &[Predictor],
    tokens: &Tokens,
    on_tokens: &dyn Fn(usize) -> Result<()>,
) -> Result<Vec<Predictions>> {
    let (len, scored) = (tokens.sequence_len, scored(tokens.sequence_len));
    let known = predictors[0].operations.model.head().weights.rows;
    let following = tokens.ids.chunks(len).flat_map(|ids| &ids[scored.start + 1..]);
    let following: Vec<_> = following.map(|&it| it as usize).collect();
    let mut scores: Vec<Vec<Score>> = predictors[1..].iter().map(|_| Vec::new()).collect();
    for (first, next) in (0..).step_by(TILE[0]).zip(following.chunks(TILE[0])) {
        let found = distributions(predictors, first, next, known)?;
        for (scores, own) in scores.iter_mut().zip(&found[1..]) {
            scores.extend(found[0].iter().zip(own).map(|(p, q)| Score::new(p, q)));
        }
        let [before, after] = [first, first + next.len()].map(|it| it * len / scored.len());
        on_tokens(after - before)?;
    }
    Ok(scores.iter().map(|it| Predictions::of(it)).collect())
}

/// For each model, and each of the scored tokens from `first` on, which the words in `next` follow.
fn distributions(
    predictors: &[Predictor],
    first: usize,
    next: &[usize],
    known: usize,
) -> Result<Vec<Vec<Distribution>>> {
    let (cpu, tokens) = (Cpu::detect(), first..first + next.len());
    let mut found = vec![vec![Distribution::EMPTY; next.len()]; predictors.len()];
    for start in (0..known).step_by(TILE[1]) {
        let words = start..known.min(start + TILE[1]);
        let (len, logits_of) =
            (words.len(), |it: &Predictor| it.logits(tokens.clone(), words.clone()));
        let expected = logits_of(&predictors[0])?;
        let mut probabilities = expected.clone();
        let rows = found[0]
            .par_iter_mut()
            .zip(expected.par_chunks(len))
            .zip(probabilities.par_chunks_mut(len));
        let shares: Vec<_> = rows
            .zip(next)
            .map(|(((p, logits), softmax), &next)| p.include(cpu, &words, logits, softmax, next))
            .collect();

        for (predictor, found) in predictors[1..].iter().zip(&mut found[1..]) {
            let logits = logits_of(predictor)?;
            found.par_iter_mut().enumerate().for_each(|(token, q)| {
                let [p, a, b] =
                    [&probabilities, &expected, &logits].map(|it| &it[token * len..][..len]);
                q.include(cpu, &words, b, &mut b.to_vec(), next[token]);
                q.gap += shares[token] * (f64::from(cpu.mean_gap(p, a, b)) - q.gap);
            });
        }
    }
    Ok(found)
}

impl Distribution {
    const EMPTY: Self = Self { best: (0, f32::MIN), log_sum: f64::MIN, of_next: 0.0, gap: 0.0 };

    /// Takes in some more words, and returns their share of the probability so far. `softmax` is a copy
    /// of their logits, and becomes their probabilities among themselves.
    fn include(
        &mut self,
        cpu: Cpu,
        words: &Range<usize>,
        logits: &[f32],
        softmax: &mut [f32],
        next: usize,
    ) -> f64 {
        let [greatest, total] = cpu.softmax(softmax);
        if greatest > self.best.1 {
            self.best =
                (words.start + logits.iter().position(|&it| it == greatest).unwrap_or(0), greatest);
        }
        if words.contains(&next) {
            self.of_next = logits[next - words.start];
        }
        let own = f64::from(greatest) + f64::from(total).ln();
        self.log_sum = self.log_sum.max(own) + (-(self.log_sum - own).abs()).exp().ln_1p();
        (own - self.log_sum).exp()
    }
}

impl Score {
    /// KLD = Σ p · (ln p − ln q)
    fn new(p: &Distribution, q: &Distribution) -> Self {
        let surprise = [p, q].map(|it| it.log_sum - f64::from(it.of_next));
        Self { kld: q.gap + (q.log_sum - p.log_sum), agrees: p.best.0 == q.best.0, surprise }
    }
}

impl Predictions {
    fn of(scores: &[Score]) -> Self {
        let count = scores.len() as f64;
        let mean = |term: &dyn Fn(&Score) -> f64| scores.iter().map(term).sum::<f64>() / count;
        let kld = mean(&|it| it.kld);
        let mut sorted: Vec<_> = scores.iter().map(|it| it.kld).collect();
        sorted.sort_by(f64::total_cmp);
        let place = 0.99 * (count - 1.0);
        let [below, above] = [place.floor(), place.ceil()].map(|it| sorted[it as usize]);
        Self {
            // Rounding can take it below zero. Unlike `max`, this keeps a NaN.
            kld: kld.clamp(0.0, f64::INFINITY),
            kld_standard_error: (mean(&|it| (it.kld - kld).powi(2)) / (count - 1.0)).sqrt(),
            kld_p99: below + place.fract() * (above - below),
            top1: mean(&|it| it.agrees.into()),
            perplexity: mean(&|it| it.surprise[1]).exp(),
            source_perplexity: mean(&|it| it.surprise[0]).exp(),
            tokens: scores.len(),
        }
    }
}
