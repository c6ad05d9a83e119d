//! Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices.

use serde_json::json;

use super::llama::{ENDS, FFN_NORM, LLAMA};
use super::{Family, Names, Positions};
use crate::model::Role;

const FUSED: Names = &[
    (Role::AttentionNorm, "input_layernorm"),
    (Role::Qkv, "self_attn.qkv_proj"),
    (Role::AttentionOutput, "self_attn.o_proj"),
    (Role::GateUp, "mlp.gate_up_proj"),
    (Role::Down, "mlp.down_proj"),
];

pub const PHI3: Family = Family {
    name: "Phi-3",
    model_type: "phi3",
    architecture: "phi3",
    is_plain: false,
    positions: Positions::HALVES,
    modules: &[ENDS, FUSED, FFN_NORM],
    biases: &[],
    rope_types: &["longrope"],
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        })
    },
    built_in: || json!({ "hidden_act": "silu" }),
    configure: super::llama::slide_in_every_layer,
    ..LLAMA
};
