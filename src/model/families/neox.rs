//! BLOOM, and GPT-NeoX with Pythia. Both come from Megatron, and use its names for their modules.

use serde_json::json;

use super::common::{FFN_NORM, GELU, INPUT_NORM};
use super::gpt2::GPT2;
use crate::model::family::{Family, LmHead, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{NormPlacement, Positions, RowLayout};

const MEGATRON_MLP: ModuleNames =
    &[(Role::Up, "mlp.dense_h_to_4h"), (Role::Down, "mlp.dense_4h_to_h")];

const BLOOM_NAMES: ModuleNames = &[
    (Role::Embedding, "word_embeddings"),
    (Role::EmbeddingNorm, "word_embeddings_layernorm"),
    (Role::FinalNorm, "ln_f"),
    (Role::Output, "lm_head"),
    (Role::Qkv, "self_attention.query_key_value"),
    (Role::AttentionOutput, "self_attention.dense"),
];

const NEOX_NAMES: ModuleNames = &[
    (Role::Embedding, "embed_in"),
    (Role::FinalNorm, "final_layer_norm"),
    (Role::Output, "embed_out"),
    (Role::Output, "lm_head"),
    (Role::Qkv, "attention.query_key_value"),
    (Role::AttentionOutput, "attention.dense"),
];

pub const BLOOM: Family = Family {
    name: "BLOOM",
    model_type: "bloom",
    architecture: "bloom",
    positions: Positions::Alibi,
    modules: &[BLOOM_NAMES, INPUT_NORM, FFN_NORM, MEGATRON_MLP],
    row_layouts: &[RowLayout::QkvByHead],
    // BLOOM's config has no context length, and it was trained on 2,048 tokens.
    defaults: || {
        json!({
            "num_hidden_layers": 2, "num_attention_heads": 8, "max_position_embeddings": 2048,
            "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
        })
    },
    built_in: || json!({ "apply_residual_connection_post_layernorm": false }),
    ..GPT2
};

pub const GPT_NEOX: Family = Family {
    name: "GPT-NeoX",
    model_type: "gpt_neox",
    architecture: "gptneox",
    norm_placement: NormPlacement::PreOrParallel,
    positions: Positions::NEOX_ROPE,
    stack: "layers",
    modules: &[NEOX_NAMES, INPUT_NORM, FFN_NORM, MEGATRON_MLP],
    lm_head: LmHead::Required,
    epsilon_key: "layer_norm_eps",
    defaults: || {
        json!({
            "num_hidden_layers": 44, "num_attention_heads": 64, "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25, "use_parallel_residual": true,
        })
    },
    built_in: || json!({ "hidden_act": GELU }),
    configure: |config, model| {
        model.use_parallel_residual = config.is_on("use_parallel_residual")?;
        Ok(())
    },
    ..BLOOM
};
