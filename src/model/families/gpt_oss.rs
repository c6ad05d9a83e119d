//! OpenAI's gpt-oss: MoE, with attention sinks and a sliding window in every other layer.

use serde_json::json;

use super::common::{
    self, ATTENTION, DECODER, INPUT_NORM, OUTER, POST_ATTENTION_NORM, PRE_WITH_POST_ATTENTION_NORM,
};
use crate::model::family::{Biases, Family, LmHead, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{Ffn, LayerPattern, Routing, RowLayout};

const SINKS_AND_EXPERTS: ModuleNames = &[
    (Role::Sinks, "self_attn.sinks"),
    (Role::Router, "mlp.router"),
    (Role::ExpertGate, "mlp.experts.gate_up_proj"),
    (Role::ExpertUp, "mlp.experts.gate_up_proj"),
    (Role::ExpertDown, "mlp.experts.down_proj"),
];

const PERIOD: usize = 2;

pub const GPT_OSS: Family = Family {
    name: "gpt-oss",
    model_type: "gpt_oss",
    architecture: "gpt-oss",
    norm_placement: PRE_WITH_POST_ATTENTION_NORM,
    layer_pattern: LayerPattern::Sliding { period: PERIOD, has_own_rope: false },
    ffn: Ffn::ClampedSwiGlu,
    routing: Routing::NormalizedSoftmax,
    modules: &[OUTER, INPUT_NORM, ATTENTION, POST_ATTENTION_NORM, SINKS_AND_EXPERTS],
    row_layouts: &[RowLayout::TransposedExperts, RowLayout::InterleavedGateUp],
    biases: Biases::Required(&[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::Router,
        Role::ExpertGate,
        Role::ExpertUp,
        Role::ExpertDown,
    ]),
    lm_head: LmHead::Required,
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
        common::read_experts(config, model)?;
        common::read_periodic_sliding_layers(config, model, PERIOD)
    },
    ..DECODER
};
