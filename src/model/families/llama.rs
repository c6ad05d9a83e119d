//! Llama 1 to 3 and the models that reuse its class, such as SmolLM; and Mistral and Mixtral, which
//! GGUF stores as Llama. Most other families build on these names.

use serde_json::json;

use super::{Activation, Family, Layout, Names, Norm, Positions};
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::{Hyperparameters, Pairs, Role};

pub const ENDS: Names =
    &[(Role::Embedding, "embed_tokens"), (Role::FinalNorm, "norm"), (Role::Output, "lm_head")];

pub const ATTENTION: Names = &[
    (Role::AttentionNorm, "input_layernorm"),
    (Role::Query, "self_attn.q_proj"),
    (Role::Key, "self_attn.k_proj"),
    (Role::Value, "self_attn.v_proj"),
    (Role::AttentionOutput, "self_attn.o_proj"),
];
pub const QK_NORMS: Names =
    &[(Role::QueryNorm, "self_attn.q_norm"), (Role::KeyNorm, "self_attn.k_norm")];

pub const FFN_NORM: Names = &[(Role::FfnNorm, "post_attention_layernorm")];
pub const POST_ATTENTION_NORM: Names = &[(Role::AttentionPostNorm, "post_attention_layernorm")];

pub const MLP: Names =
    &[(Role::Gate, "mlp.gate_proj"), (Role::Up, "mlp.up_proj"), (Role::Down, "mlp.down_proj")];

/// One module for each expert, or as transformers 5 holds them.
pub const EXPERTS: Names = &[
    (Role::Router, "mlp.gate"),
    (Role::ExpertGate, "mlp.experts.#.gate_proj"),
    (Role::ExpertUp, "mlp.experts.#.up_proj"),
    (Role::ExpertDown, "mlp.experts.#.down_proj"),
    (Role::ExpertGate, "mlp.experts.gate_up_proj"),
    (Role::ExpertUp, "mlp.experts.gate_up_proj"),
    (Role::ExpertDown, "mlp.experts.down_proj"),
];

const MIXTRAL_EXPERTS: Names = &[
    (Role::Router, "block_sparse_moe.gate"),
    (Role::ExpertGate, "block_sparse_moe.experts.#.w1"),
    (Role::ExpertUp, "block_sparse_moe.experts.#.w3"),
    (Role::ExpertDown, "block_sparse_moe.experts.#.w2"),
];

pub const LLAMA: Family = Family {
    name: "Llama",
    model_type: "llama",
    architecture: "llama",
    is_plain: true,

    norm: Norm::Rms,
    positions: Positions::Rope { in_checkpoint: Pairs::Halves, in_gguf: Pairs::Neighbours },
    activation: Activation::Silu,

    stack: "layers",
    modules: &[ENDS, ATTENTION, FFN_NORM, MLP],
    optional: &[],
    layout: Layout::Plain,

    biases: &[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::Gate,
        Role::Up,
        Role::Down,
    ],
    needs_biases: false,
    needs_output: false,
    ties_output: false,
    rope_types: &["llama3", "longrope"],

    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
        })
    },
    built_in: || json!({ "hidden_act": "silu", "partial_rotary_factor": 1 }),
    configure: |_, _| Ok(()),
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
    configure: slide_in_every_layer,
    ..LLAMA
};

pub const MIXTRAL: Family = Family {
    name: "Mixtral",
    model_type: "mixtral",
    is_plain: false,
    modules: &[ENDS, ATTENTION, FFN_NORM, MIXTRAL_EXPERTS, EXPERTS],
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_experts_per_tok": 2,
        })
    },
    configure: |config, model| {
        model.use_experts(0, config.need("num_experts_per_tok")?);
        slide_in_every_layer(config, model)
    },
    ..LLAMA
};

pub fn slide_in_every_layer(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.sliding_window = config.get("sliding_window")?;
    Ok(())
}
