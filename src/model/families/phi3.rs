//! Phi-3, Phi-3.5 and Phi-4: Llama with a fused QKV, and a fused gate and up.

use serde_json::json;

use super::common::{self, DECODER, FFN_NORM, INPUT_NORM, OUTER};
use crate::model::family::{Family, ModuleNames};
use crate::model::role::Role;

const FUSED: ModuleNames = &[
    (Role::Qkv, "self_attn.qkv_proj"),
    (Role::AttentionOutput, "self_attn.o_proj"),
    (Role::GateUp, "mlp.gate_up_proj"),
    (Role::Down, "mlp.down_proj"),
];

pub const PHI3: Family = Family {
    name: "Phi-3",
    model_type: "phi3",
    architecture: "phi3",
    modules: &[OUTER, INPUT_NORM, FFN_NORM, FUSED],
    allows_any_head_dim: false,
    rope_types: &["longrope"],
    strips_after_special_tokens: true,
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        })
    },
    built_in: || json!({ "hidden_act": "silu" }),
    configure: common::read_ignored_window,
    ..DECODER
};
