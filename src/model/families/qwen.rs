//! Qwen1.5 to Qwen3, dense and with experts.

use serde_json::json;

use super::llama::{ATTENTION, ENDS, EXPERTS, FFN_NORM, LLAMA, MLP, QK_NORMS};
use super::{Family, Names, Positions};
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::{Hyperparameters, Role};

pub const SHARED_EXPERT: Names = &[
    (Role::SharedRouter, "mlp.shared_expert_gate"),
    (Role::SharedGate, "mlp.shared_expert.gate_proj"),
    (Role::SharedUp, "mlp.shared_expert.up_proj"),
    (Role::SharedDown, "mlp.shared_expert.down_proj"),
];

pub const QWEN2: Family = Family {
    name: "Qwen2",
    model_type: "qwen2",
    architecture: "qwen2",
    positions: Positions::HALVES,
    biases: &[Role::Query, Role::Key, Role::Value],
    rope_types: &[],
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6,
        })
    },
    configure: slide_if_enabled,
    ..LLAMA
};

pub const QWEN2_MOE: Family = Family {
    name: "Qwen2-MoE",
    model_type: "qwen2_moe",
    architecture: "qwen2moe",
    is_plain: false,
    modules: &[ENDS, ATTENTION, FFN_NORM, EXPERTS, SHARED_EXPERT],
    needs_output: true,
    defaults: || {
        json!({
            "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "num_experts_per_tok": 4,
        })
    },
    built_in: || json!({ "hidden_act": "silu", "partial_rotary_factor": 1, "norm_topk_prob": false }),
    configure: with_experts,
    ..QWEN2
};

pub const QWEN3: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    architecture: "qwen3",
    modules: &[ENDS, ATTENTION, QK_NORMS, FFN_NORM, MLP],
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
    is_plain: false,
    modules: &[ENDS, ATTENTION, QK_NORMS, FFN_NORM, EXPERTS],
    defaults: || {
        json!({
            "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "num_experts_per_tok": 8,
            "norm_topk_prob": false,
        })
    },
    built_in: || json!({ "hidden_act": "silu", "partial_rotary_factor": 1, "norm_topk_prob": true }),
    configure: with_experts,
    ..QWEN2
};

/// A dense model slides only in the layers from `max_window_layers` on.
fn slide_if_enabled(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let types = config.get::<Vec<&str>>("layer_types")?.unwrap_or_default();
    let has_sliding_layers = model.experts_used > 0
        || types.contains(&"sliding_attention")
        || config.get("max_window_layers")?.unwrap_or(28) < model.layers.len();
    if config.is_on("use_sliding_window")? && has_sliding_layers {
        model.sliding_window = config.get("sliding_window")?.or(Some(4096));
    }
    Ok(())
}

fn with_experts(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.use_experts(0, config.need("num_experts_per_tok")?);
    slide_if_enabled(config, model)
}
