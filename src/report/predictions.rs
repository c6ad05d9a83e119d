//! Compares what models predict over a text, scored as llama-perplexity scores it.

use std::path::Path;

use rayon::prelude::*;
use serde::Serialize;

use crate::backend::cpu::Cpu;
use crate::container::Container;
use crate::engine::{Meter, OnProgress, Stage};
use crate::error::{Error, Result};
use crate::model::{Role, Transformer};
use crate::runtime::{Pass, Predictor, Sample, Text, open_model};

/// How many tokens have their logits in memory together.
const TOKEN_STEP: usize = 256;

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

/// What one model predicts after one token.
struct Distribution<'a> {
    logits: &'a [f32],
    probabilities: Vec<f32>,
    best: usize,
    /// ln Σ exp(logit)
    log_sum: f64,
}

/// For one token.
struct Score {
    kld: f64,
    agrees: bool,
    /// −ln p(the next token), by the source and by the model.
    surprise: [f64; 2],
}

/// The source runs once. Only the inputs of the heads are kept, and never the logits.
pub fn predictions(
    source: &Container,
    quantized: &[&Container],
    text: &Path,
    sample: Sample,
    on_progress: OnProgress,
) -> Result<Vec<Predictions>> {
    let Text { model: source, tokens, .. } = &Text::open(source, text, sample)?;
    let models = quantized.iter().map(|it| open_model(it)).collect::<Result<Vec<_>>>()?;
    let known = source.embedding().weights.rows;
    let positions = |it: &Transformer| it.outer.get(Role::Positions).map(|it| it.weights.rows);
    if let Some(other) = models
        .iter()
        .find(|it| it.embedding().weights.rows != known || positions(it) != positions(source))
    {
        return Err(Error::input(
            &other.path,
            format!("its vocabulary or its positions are not those of {}", source.path.display()),
        ));
    }
    let (len, all) = (tokens.sequence_len, || [source].into_iter().chain(&models));
    let scored = len / 2..len - 1;
    let meter = Meter::new(
        on_progress,
        all().map(|it| (it.layers.len() + 1) * tokens.ids.len()).sum::<usize>() as u64,
    );
    let advance = |tokens: usize| meter.advance(Stage::Comparing, tokens as u64);
    let read = |model| {
        Pass::new(model, tokens, None)?.finish(scored.clone(), &|batch| advance(batch.len()))
    };
    let predictors: Vec<Predictor> = all().map(read).collect::<Result<_>>()?;

    let mut scores: Vec<Vec<Score>> = models.iter().map(|_| Vec::new()).collect();
    for (sequence, ids) in tokens.ids.chunks(len).enumerate() {
        for first in (0..scored.len()).step_by(TOKEN_STEP) {
            let (rows, next) =
                (first..scored.len().min(first + TOKEN_STEP), &ids[scored.start + first + 1..]);
            let expected = predictors[0].logits(sequence, rows.clone())?.values;
            let expected: Vec<_> = expected.par_chunks(known).map(Distribution::new).collect();
            for (predictor, scores) in predictors[1..].iter().zip(&mut scores) {
                let found = predictor.logits(sequence, rows.clone())?.values;
                let pairs = found.par_chunks(known).zip(&expected).zip(next);
                scores.par_extend(pairs.map(|((found, expected), &next)| {
                    Score::new(expected, &Distribution::new(found), next as usize)
                }));
            }
        }
        advance(len * predictors.len())?;
    }
    let summarize = |(scores, model): (Vec<Score>, &Transformer)| {
        Some(Predictions::of(&scores)).filter(|it| it.kld.is_finite()).ok_or_else(|| {
            Error::input(&model.path, "its logits or the source's overflow as they run")
        })
    };
    scores.into_iter().zip(&models).map(summarize).collect()
}

impl<'a> Distribution<'a> {
    fn new(logits: &'a [f32]) -> Self {
        let mut probabilities = logits.to_vec();
        Cpu::detect().softmax(&mut probabilities);
        let best =
            (0..logits.len()).fold(0, |best, it| if logits[it] > logits[best] { it } else { best });
        let sum: f64 = probabilities.iter().map(|&it| f64::from(it)).sum();
        let log_sum = f64::from(logits[best]) - (f64::from(probabilities[best]) / sum).ln();
        Self { logits, probabilities, best, log_sum }
    }
}

impl Score {
    /// KLD = Σ p · (ln p − ln q)
    fn new(p: &Distribution, q: &Distribution, next: usize) -> Self {
        let shift = q.log_sum - p.log_sum;
        let terms = p.probabilities.iter().zip(p.logits.iter().zip(q.logits));
        let kld = terms.map(|(&p, (a, b))| f64::from(p) * (f64::from(a - b) + shift)).sum();
        let surprise = [p, q].map(|it| it.log_sum - f64::from(it.logits[next]));
        Self { kld, agrees: p.best == q.best, surprise }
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
            kld,
            kld_standard_error: (mean(&|it| (it.kld - kld).powi(2)) / (count - 1.0)).sqrt(),
            kld_p99: below + place.fract() * (above - below),
            top1: mean(&|it| it.agrees.into()),
            perplexity: mean(&|it| it.surprise[1]).exp(),
            source_perplexity: mean(&|it| it.surprise[0]).exp(),
            tokens: scores.len(),
        }
    }
}
