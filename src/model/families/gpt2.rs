//! GPT-2, and StarCoder, which is GPT-2 with MQA.

use serde_json::json;

use super::common::{DECODER, GELU};
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{AttentionKind, Ffn, Norm, Positions, RowLayout};

const NAMES: ModuleNames = &[
    (Role::Embedding, "wte"),
    (Role::Positions, "wpe"),
    (Role::FinalNorm, "ln_f"),
    (Role::Output, "lm_head"),
    (Role::AttentionNorm, "ln_1"),
    (Role::Qkv, "attn.c_attn"),
    (Role::AttentionOutput, "attn.c_proj"),
    (Role::FfnNorm, "ln_2"),
    (Role::Up, "mlp.c_fc"),
    (Role::Down, "mlp.c_proj"),
];

pub const GPT2: Family = Family {
    name: "GPT-2",
    model_type: "gpt2",
    architecture: "gpt2",
    norm: Norm::Layer,
    positions: Positions::Learned,
    attention: AttentionKind::MultiHead,
    ffn: Ffn::Gelu,
    stack: "h",
    modules: &[NAMES],
    row_layouts: &[RowLayout::Conv1d],
    biases: Biases::Required(&[Role::Qkv, Role::AttentionOutput, Role::Up, Role::Down]),
    epsilon_key: "layer_norm_epsilon",
    defaults: || {
        json!({
            "num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": true,
        })
    },
    built_in: || {
        json!({
            "hidden_act": GELU, "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
            "multi_query": true,
        })
    },
    ..DECODER
};

pub const STARCODER: Family = Family {
    name: "StarCoder",
    model_type: "gpt_bigcode",
    architecture: "starcoder",
    attention: AttentionKind::MultiQuery,
    row_layouts: &[],
    ..GPT2
};
