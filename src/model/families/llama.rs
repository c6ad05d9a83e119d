//! Llama 1 to 3, and the many models that reuse its class, such as SmolLM and TinyLlama.

use serde_json::json;

use super::{Attention, Family, FeedForward, Norm, Positions, Window};
use crate::model::Pairs;
use crate::model::Role::*;

pub const LLAMA: Family = Family {
    name: "Llama",
    model_type: "llama",
    architecture: "llama",

    norm: Norm::Rms,
    positions: Positions::Rope { in_gguf: Pairs::Neighbours },
    attention: Attention::Separate,
    window: Window::Never,
    feed_forward: FeedForward::SwiGlu,
    biases: &[Query, Key, Value, AttentionOutput, Gate, Up, Down],
    has_rope_freqs: true,

    prefix: "model.",
    stack: "layers",
    outer_modules: &[(Embedding, "embed_tokens"), (FinalNorm, "norm"), (Output, "lm_head")],
    layer_modules: &[
        (AttentionNorm, "input_layernorm"),
        (Query, "self_attn.q_proj"),
        (Key, "self_attn.k_proj"),
        (Value, "self_attn.v_proj"),
        (QueryNorm, "self_attn.q_norm"),
        (KeyNorm, "self_attn.k_norm"),
        (AttentionOutput, "self_attn.o_proj"),
        (FfnNorm, "post_attention_layernorm"),
        (Gate, "mlp.gate_proj"),
        (Up, "mlp.up_proj"),
        (Down, "mlp.down_proj"),
    ],
    is_conv1d: false,

    own_keys: &[],
    defaults: || {
        json!({
            "hidden_size": 4096,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
        })
    },
    fixed: || json!({ "hidden_act": "silu" }),
};
