//! Llama 1 to 3 and the models that reuse its class, such as SmolLM; and Mistral and Mixtral, which
//! GGUF stores as Llama.

use serde_json::json;

use super::common::{self, ATTENTION, DECODER, EXPERTS, FFN_NORM, INPUT_NORM, OUTER};
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{Pairs, Positions, Routing, RowLayout};

pub const MIXTRAL_EXPERTS: ModuleNames = &[
    (Role::Router, "block_sparse_moe.gate"),
    (Role::ExpertGate, "block_sparse_moe.experts.#.w1"),
    (Role::ExpertUp, "block_sparse_moe.experts.#.w3"),
    (Role::ExpertDown, "block_sparse_moe.experts.#.w2"),
];

pub const LLAMA: Family = Family {
    name: "Llama",
    model_type: "llama",
    architecture: "llama",
    positions: Positions::Rope { in_checkpoint: Pairs::Halves, in_gguf: Pairs::Neighbours },
    biases: Biases::ByConfig(&[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::Gate,
        Role::Up,
        Role::Down,
    ]),
    rope_types: &["llama3", "longrope"],
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
        })
    },
    ..DECODER
};

pub const MISTRAL: Family = Family {
    name: "Mistral",
    model_type: "mistral",
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "sliding_window": 4096, "rms_norm_eps": 1e-6,
        })
    },
    configure: common::read_ignored_window,
    ..LLAMA
};

pub const MIXTRAL: Family = Family {
    name: "Mixtral",
    model_type: "mixtral",
    routing: Routing::NormalizedSoftmax,
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, MIXTRAL_EXPERTS, EXPERTS],
    row_layouts: &[RowLayout::GateThenUp],
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_experts_per_tok": 2,
        })
    },
    configure: |config, model| {
        common::read_experts(config, model)?;
        common::read_ignored_window(config, model)
    },
    ..LLAMA
};
