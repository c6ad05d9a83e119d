//! The text model of GLM-OCR: a dense GLM-4, with a norm before and after each half of a layer and a
//! fused gate and up, and with M-RoPE.

use serde_json::json;

use super::common::{self, ATTENTION, DECODER, FFN_NORM, INPUT_NORM, OUTER, QKV_BIASES};
use crate::model::family::{Family, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{NormPlacement, Pairs, Positions};

const OWN: ModuleNames = &[
    (Role::AttentionPostNorm, "post_self_attn_layernorm"),
    (Role::GateUp, "mlp.gate_up_proj"),
    (Role::Down, "mlp.down_proj"),
    (Role::FfnPostNorm, "post_mlp_layernorm"),
];

pub const GLM_OCR: Family = Family {
    name: "GLM-OCR",
    model_type: "glm_ocr_text",
    architecture: "glm4",
    norm_placement: NormPlacement::Sandwich,
    // ggml's M-RoPE can pair only the halves of a head.
    positions: Positions::Rope { in_checkpoint: Pairs::Neighbours, in_gguf: Pairs::Halves },
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, OWN],
    biases: QKV_BIASES,
    defaults: || {
        json!({
            "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "mrope_section": [8, 12, 12],
        })
    },
    built_in: || json!({ "hidden_act": "silu" }),
    configure: common::read_mrope_sections,
    ..DECODER
};
