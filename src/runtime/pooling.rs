//! What follows the layers of an embedder or a reranker: pooling, and then Dense modules or a
//! classifier.

use super::operations::Operations;
use super::rows::{Rows, Sequences};
use crate::backend::formula::Unary;
use crate::error::Result;
use crate::model::structure::Classifier;
use crate::model::{Pooling, Role, Transformer};

const TANH: Unary = Unary::SoftCap(1.0);

/// Turns the final `states` of the tokens into one row for each sequence: its embedding, or its
/// score. With `until`, it stops at the input of the module with that role.
pub fn read_out(
    operations: &Operations,
    states: Rows,
    sequences: Sequences,
    until: Option<Role>,
) -> Result<Rows> {
    let model = operations.model;
    let mut x = pool(operations, states, sequences)?;
    for module in model.modules_after_pooling() {
        if until == Some(module.role) {
            return Ok(x);
        }
        x = operations.linear(module, &x)?;
        if module.role == Role::ClassifierDense {
            x = x.map(if model.family.classifier == Classifier::GeluOfMean {
                Unary::Gelu
            } else {
                TANH
            });
            if let Some(norm) = model.outer.get(Role::ClassifierNorm) {
                x = operations.normalize(norm, x)?;
            }
        }
    }
    Ok(if model.hyperparameters.pooling == Pooling::Rank { score(model, x) } else { x })
}

/// llama-server ranks by the first output. Where that is a softmax over yes and no, the score is its
/// logit, yes − no, which does not saturate.
fn score(model: &Transformer, logits: Rows) -> Rows {
    let first = logits.columns(0..1);
    if model.family.classifier == Classifier::SoftmaxOfLast && logits.width > 1 {
        return first.minus(&logits.columns(1..2));
    }
    first
}

fn pool(operations: &Operations, states: Rows, sequences: Sequences) -> Result<Rows> {
    let ranges = sequences.ranges();
    Ok(match operations.model.pooled_tokens() {
        Pooling::Cls => states.gather(&Vec::from_iter(ranges.map(|rows| rows.start))),
        Pooling::Last => states.gather(&Vec::from_iter(ranges.map(|rows| rows.end - 1))),
        _ => operations.place(means(states, sequences)?),
    })
}

fn means(states: Rows, sequences: Sequences) -> Result<Rows> {
    let width = states.width;
    let values = states.into_values()?;
    let mut means = vec![0.0; sequences.0.len() * width];
    for (mean, tokens) in means.chunks_mut(width).zip(sequences.ranges()) {
        for row in values[tokens.start * width..tokens.end * width].chunks(width) {
            for (mean, value) in mean.iter_mut().zip(row) {
                *mean += value / tokens.len() as f32;
            }
        }
    }
    Ok(Rows::new(means, width))
}
