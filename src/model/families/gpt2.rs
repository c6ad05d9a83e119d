//! GPT-2.

use serde_json::json;

use super::{Attention, Family, FeedForward, Norm, Positions, Window};
use crate::model::Role::{self, *};

pub const GPT2: Family = Family {
    name: "GPT-2",
    model_type: "gpt2",
    architecture: "gpt2",

    norm: Norm::Layer,
    positions: Positions::Learned,
    attention: Attention::Fused,
    window: Window::Never,
    feed_forward: FeedForward::Gelu,
    biases: &[FinalNorm, AttentionNorm, Qkv, AttentionOutput, FfnNorm, Up, Down],
    has_rope_freqs: false,

    prefix: "transformer.",
    stack: "h",
    outer_modules: &[
        (Embedding, "wte"),
        (Role::Positions, "wpe"),
        (FinalNorm, "ln_f"),
        (Output, "lm_head"),
    ],
    layer_modules: &[
        (AttentionNorm, "ln_1"),
        (Qkv, "attn.c_attn"),
        (AttentionOutput, "attn.c_proj"),
        (FfnNorm, "ln_2"),
        (Up, "mlp.c_fc"),
        (Down, "mlp.c_proj"),
    ],
    is_conv1d: true,

    own_keys: &[
        ("hidden_size", "n_embd"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
    ],
    defaults: || {
        json!({
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "n_positions": 1024,
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": true,
        })
    },
    fixed: || {
        json!({
            "activation_function": "gelu_new",
            "scale_attn_weights": true,
            "scale_attn_by_inverse_layer_idx": false,
        })
    },
};
