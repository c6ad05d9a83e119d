//! Qwen1.5 to Qwen2.5: Llama with biases on the queries, keys and values.

use serde_json::json;

use super::llama::LLAMA;
use super::{Family, Positions, Window};
use crate::model::{Pairs, Role};

pub const QWEN2: Family = Family {
    name: "Qwen2",
    model_type: "qwen2",
    architecture: "qwen2",
    positions: Positions::Rope { in_gguf: Pairs::Halves },
    window: Window::InLaterLayers,
    biases: &[Role::Query, Role::Key, Role::Value],
    has_rope_freqs: false,
    defaults: || {
        json!({
            "hidden_size": 4096,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "max_position_embeddings": 32_768,
            "sliding_window": 4096,
            "max_window_layers": 28,
            "rms_norm_eps": 1e-6,
        })
    },
    ..LLAMA
};
