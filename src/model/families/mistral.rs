//! Llama with a sliding window. GGUF stores it as Llama.

use serde_json::json;

use super::llama::LLAMA;
use super::{Family, Window};

pub const MISTRAL: Family = Family {
    name: "Mistral",
    model_type: "mistral",
    window: Window::Always,
    defaults: || {
        json!({
            "hidden_size": 4096,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "rms_norm_eps": 1e-6,
        })
    },
    ..LLAMA
};
