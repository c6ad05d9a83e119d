//! BigCode's StarCoder2: GPT-2's LayerNorm, GELU and biases, with RoPE and GQA.

use serde_json::json;

use super::common::{self, ATTENTION, DECODER, FFN_NORM, GELU, INPUT_NORM, OUTER};
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{Ffn, Norm};

const MLP: ModuleNames = &[(Role::Up, "mlp.c_fc"), (Role::Down, "mlp.c_proj")];

pub const STARCODER2: Family = Family {
    name: "StarCoder2",
    model_type: "starcoder2",
    architecture: "starcoder2",
    norm: Norm::Layer,
    ffn: Ffn::Gelu,
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, MLP],
    biases: Biases::Required(&[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::Up,
        Role::Down,
    ]),
    allows_any_head_dim: false,
    epsilon_key: "norm_epsilon",
    defaults: || {
        json!({
            "num_hidden_layers": 30, "num_attention_heads": 24, "num_key_value_heads": 2,
            "max_position_embeddings": 4096, "norm_epsilon": 1e-5, "tie_word_embeddings": true,
        })
    },
    built_in: || json!({ "hidden_act": GELU, "use_bias": true, "partial_rotary_factor": 1 }),
    configure: common::read_ignored_window,
    ..DECODER
};
