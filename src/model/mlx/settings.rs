//! What mlx-lm's classes need to be told of a model, and what a model may lack that they need.

use serde_json::{Value, json};

use crate::model::hyperparameters::{Mixer, RopeScaling};
use crate::model::role::Role;
use crate::model::transformer::Transformer;

pub(super) fn lack_of_fixed_ffn(model: &Transformer) -> Option<&'static str> {
    let is_other = model.find(Role::Up)?.weights.rows != 4 * model.width();
    is_other.then_some("an FFN four times as wide as the model")
}

pub(super) fn lack_of_bias(model: &Transformer) -> Option<&'static str> {
    model.find(Role::AttentionOutput)?.bias.is_none().then_some("attention with biases")
}

pub(super) fn lack_of_no_bias(model: &Transformer) -> Option<&'static str> {
    model.find(Role::Query)?.bias.is_some().then_some("attention without biases")
}

/// mlx-lm always derives LongRoPE's factor on Q and K from the two context lengths.
pub(super) fn lack_of_usual_long_rope(model: &Transformer) -> Option<&'static str> {
    match model.hyperparameters.rope.as_ref()?.scaling {
        RopeScaling::None => None,
        RopeScaling::LongRope { original_context, attention_factor, .. } => {
            let original = original_context as f64;
            let stretch = (model.hyperparameters.context as f64 / original).max(1.0);
            let usual = (1.0 + stretch.ln() / original.ln()).sqrt();
            ((attention_factor - usual).abs() > 1e-3).then_some("LongRoPE's usual attention factor")
        }
        _ => Some("LongRoPE, or RoPE with no scaling"),
    }
}

/// The number of layers up to the first one with full attention.
pub(super) fn period_of(model: &Transformer) -> usize {
    let layers = model.hyperparameters.layers.iter();
    1 + layers.take_while(|layer| layer.mixer != Mixer::Full).count()
}

pub(super) fn layer_types<'a>(model: &Transformer, full: &'a str, other: &'a str) -> Vec<&'a str> {
    let layers = model.hyperparameters.layers.iter();
    layers.map(|layer| if layer.mixer == Mixer::Full { full } else { other }).collect()
}

pub(super) fn qwen_experts(model: &Transformer) -> Value {
    let layers = model.hyperparameters.layers.iter().enumerate();
    let dense = layers.filter(|(_, layer)| !layer.has_experts).map(|(index, _)| index);
    json!({
        "num_experts": model.find(Role::ExpertDown).and_then(|experts| experts.stacked),
        "norm_topk_prob": true,
        "decoder_sparse_step": 1,
        "mlp_only_layers": Vec::from_iter(dense),
    })
}
