//! Qwen1.5 to Qwen3, dense and MoE.

use serde_json::json;

use super::common::{
    self, ATTENTION, DECODER, EXPERTS, FFN_NORM, INPUT_NORM, MLP, OUTER, QK_NORMS, QKV_BIASES,
};
use crate::container::Problem;
use crate::model::config::{Config, SLIDING_ATTENTION};
use crate::model::family::{Family, LmHead, ModuleNames};
use crate::model::hyperparameters::Hyperparameters;
use crate::model::role::Role;
use crate::model::structure::{Classifier, QkNorm, Routing, RowLayout};

pub const SHARED_EXPERT: ModuleNames = &[
    (Role::SharedRouter, "mlp.shared_expert_gate"),
    (Role::SharedGate, "mlp.shared_expert.gate_proj"),
    (Role::SharedUp, "mlp.shared_expert.up_proj"),
    (Role::SharedDown, "mlp.shared_expert.down_proj"),
];

/// The head of `Qwen3ForSequenceClassification`.
const CLASSIFIER: ModuleNames = &[(Role::ClassifierOutput, "score")];

/// transformers' defaults, for a config that has `use_sliding_window`.
const SLIDING_WINDOW: usize = 4096;
const MAX_WINDOW_LAYERS: usize = 28;

pub const QWEN2: Family = Family {
    name: "Qwen2",
    model_type: "qwen2",
    architecture: "qwen2",
    biases: QKV_BIASES,
    allows_any_head_dim: false,
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6,
        })
    },
    configure: configure_dense,
    ..DECODER
};

pub const QWEN2_MOE: Family = Family {
    name: "Qwen2-MoE",
    model_type: "qwen2_moe",
    architecture: "qwen2moe",
    routing: Routing::Softmax,
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, EXPERTS, SHARED_EXPERT],
    row_layouts: &[RowLayout::GateThenUp],
    lm_head: LmHead::Required,
    defaults: || {
        json!({
            "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "num_experts_per_tok": 4,
        })
    },
    built_in: || json!({ "hidden_act": "silu", "partial_rotary_factor": 1, "norm_topk_prob": false }),
    configure: configure_moe,
    ..QWEN2
};

pub const QWEN3: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    architecture: "qwen3",
    qk_norm: QkNorm::PerHead,
    classifier: Classifier::SoftmaxOfLast,
    modules: &[OUTER, INPUT_NORM, ATTENTION, QK_NORMS, FFN_NORM, MLP, CLASSIFIER],
    allows_any_head_dim: true,
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
            "head_dim": 128, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6,
        })
    },
    ..QWEN2
};

pub const QWEN3_MOE: Family = Family {
    name: "Qwen3-MoE",
    model_type: "qwen3_moe",
    architecture: "qwen3moe",
    routing: Routing::NormalizedSoftmax,
    classifier: Classifier::None,
    modules: &[OUTER, INPUT_NORM, ATTENTION, QK_NORMS, FFN_NORM, EXPERTS],
    row_layouts: &[RowLayout::GateThenUp],
    defaults: || {
        json!({
            "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "num_experts_per_tok": 8,
            "norm_topk_prob": false,
        })
    },
    built_in: || json!({ "hidden_act": "silu", "partial_rotary_factor": 1, "norm_topk_prob": true }),
    configure: configure_moe,
    ..QWEN3
};

/// Reads the sliding window of a dense Qwen, which applies only to the layers from
/// `max_window_layers` on.
fn configure_dense(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let layer_types = config.get::<Vec<&str>>("layer_types")?.unwrap_or_default();
    let full_layers = config.get("max_window_layers")?.unwrap_or(MAX_WINDOW_LAYERS);
    let window = enabled_window(config)?;
    if layer_types.contains(&SLIDING_ATTENTION) || full_layers < model.layers.len() {
        model.ignored_window = window;
    }
    Ok(())
}

fn configure_moe(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.ignored_window = enabled_window(config)?;
    common::read_experts(config, model)
}

fn enabled_window(config: &Config) -> Result<Option<usize>, Problem> {
    if !config.is_on("use_sliding_window")? {
        return Ok(None);
    }
    Ok(Some(config.get("sliding_window")?.unwrap_or(SLIDING_WINDOW)))
}
