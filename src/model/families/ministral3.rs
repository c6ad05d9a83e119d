//! Ministral 3 and Devstral 2: Mistral with YaRN, and with Llama 4's attention temperature.

use serde_json::json;

use super::llama::MISTRAL;
use crate::model::family::Family;
use crate::model::structure::ForwardScaling;

pub const MINISTRAL3: Family = Family {
    name: "Ministral 3",
    model_type: "ministral3",
    architecture: "mistral3",
    scaling: ForwardScaling { has_temperature: true, ..ForwardScaling::USUAL },
    reads_yarn_keys: true,
    defaults: || {
        json!({
            "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
            "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
                "original_max_position_embeddings": 16_384, "mscale": 1, "mscale_all_dim": 1,
                "llama_4_scaling_beta": 0.1,
            },
        })
    },
    ..MISTRAL
};
