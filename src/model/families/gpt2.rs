//! GPT-2, and StarCoder, which has its names but one head of keys and values.

use serde_json::json;

use super::{Activation, Family, Layout, Norm, Positions};
use crate::model::Role;

/// llama.cpp has only the tanh form, which is within 0.001 of the exact one.
pub const GELU: [&str; 4] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"];

pub const GPT2: Family = Family {
    name: "GPT-2",
    model_type: "gpt2",
    architecture: "gpt2",
    is_plain: true,

    norm: Norm::Layer,
    positions: Positions::Learned,
    activation: Activation::Gelu,

    stack: "h",
    modules: &[&[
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
    ]],
    optional: &[],
    layout: Layout::Conv1d,

    biases: &[Role::Qkv, Role::AttentionOutput, Role::Up, Role::Down],
    needs_biases: true,
    needs_output: false,
    ties_output: false,
    rope_types: &[],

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
    configure: |_, _| Ok(()),
};

pub const STARCODER: Family = Family {
    name: "StarCoder",
    model_type: "gpt_bigcode",
    architecture: "starcoder",
    is_plain: false,
    layout: Layout::Plain,
    configure: |_, model| {
        model.layers.iter_mut().for_each(|layer| layer.heads.keys = 1);
        Ok(())
    },
    ..GPT2
};
