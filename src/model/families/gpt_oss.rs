//! OpenAI's gpt-oss.

use serde_json::json;

use super::llama::{ATTENTION, ENDS, POST_ATTENTION_NORM};
use super::qwen::QWEN2;
use super::{Family, Layout, Names};
use crate::model::Role;

const OWN: Names = &[
    (Role::Sinks, "self_attn.sinks"),
    (Role::Router, "mlp.router"),
    (Role::ExpertGate, "mlp.experts.gate_up_proj"),
    (Role::ExpertUp, "mlp.experts.gate_up_proj"),
    (Role::ExpertDown, "mlp.experts.down_proj"),
];

pub const GPT_OSS: Family = Family {
    name: "gpt-oss",
    model_type: "gpt_oss",
    architecture: "gpt-oss",
    is_plain: false,
    modules: &[ENDS, ATTENTION, POST_ATTENTION_NORM, OWN],
    layout: Layout::InterleavedExperts,
    biases: &[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::Router,
        Role::ExpertGate,
        Role::ExpertUp,
        Role::ExpertDown,
    ],
    needs_biases: true,
    needs_output: true,
    defaults: || {
        json!({
            "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
            "head_dim": 64, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
            "sliding_window": 128, "num_experts_per_tok": 4, "rope_theta": 150_000,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
                "truncate": false,
            },
        })
    },
    built_in: || json!({ "swiglu_limit": 7, "swiglu_alpha": 1.702, "partial_rotary_factor": 1 }),
    configure: |config, model| {
        model.use_experts(0, config.need("num_experts_per_tok")?);
        super::gemma::alternate(config, model, 2)
    },
    ..QWEN2
};
