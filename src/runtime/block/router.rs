//! Chooses the top-k experts of each token. That is done on the host, which then knows how much work
//! each expert has.

use super::layer::Layer;
use crate::backend::formula::Unary;
use crate::error::Result;
use crate::model::structure::Gating;
use crate::model::{ExpertGroups, Hyperparameters, Role};
use crate::runtime::rows::{CPU, Rows};

/// The tokens that go to one expert.
#[derive(Clone, Default)]
pub struct Share {
    pub tokens: Vec<usize>,
    /// For each token, the weight of this expert's output.
    pub weights: Vec<f32>,
}

/// Routes the tokens, and returns for each expert its tokens and their weights.
pub fn route(layer: Layer, x: &Rows) -> Result<Vec<Share>> {
    let Hyperparameters { router, experts_used, .. } = layer.hyperparameters();
    let logits = layer.linear(Role::Router, x)?;
    let experts = logits.width;
    let mut scores = logits.into_values()?;
    match router.gating {
        Gating::Sigmoid => CPU.map(Unary::Sigmoid, &mut scores),
        Gating::Softmax => {
            for row in scores.chunks_mut(experts) {
                CPU.softmax(row);
            }
        }
    }
    let biases = layer.vector(Role::RouterBias)?.unwrap_or(vec![0.0; experts]);
    let scales = layer.vector(Role::ExpertScale)?.unwrap_or(vec![1.0; experts]);

    let mut shares = vec![Share::default(); experts];
    for (token, scores) in scores.chunks(experts).enumerate() {
        let mut biased: Vec<_> =
            scores.iter().zip(&biases).map(|(score, bias)| score + bias).collect();
        if let Some(groups) = router.groups {
            keep_best_groups(&mut biased, groups);
        }
        let chosen = top_k(&biased, *experts_used);
        let total = if router.normalizes {
            chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20
        } else {
            1.0
        };
        for expert in chosen {
            shares[expert].tokens.push(token);
            shares[expert].weights.push(router.scale * scales[expert] * scores[expert] / total);
        }
    }
    Ok(shares)
}

/// Masks the experts outside the best groups. A group's score is the sum of its two best experts'.
fn keep_best_groups(scores: &mut [f32], groups: ExpertGroups) {
    let group_len = scores.len().div_ceil(groups.count);
    let score_of = |group: &[f32]| top_k(group, 2).into_iter().map(|expert| group[expert]).sum();
    let group_scores: Vec<f32> = scores.chunks(group_len).map(score_of).collect();
    let best = top_k(&group_scores, groups.used);
    for (index, group) in scores.chunks_mut(group_len).enumerate() {
        if !best.contains(&index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// The indices of the `k` largest values.
fn top_k(values: &[f32], k: usize) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..values.len());
    indices.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    indices.truncate(k);
    indices
}
