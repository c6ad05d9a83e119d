//! The text models of Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 with M-RoPE, which gives an image's
//! tokens a position in time, height and width. On text it is plain RoPE.

use serde_json::json;

use super::common;
use super::qwen::{QWEN2, QWEN3, QWEN3_MOE};
use crate::container::Problem;
use crate::container::checkpoint::setting::setting_of;
use crate::model::config::Config;
use crate::model::family::Family;
use crate::model::hyperparameters::Hyperparameters;
use crate::model::structure::RowLayout;

/// transformers' default for the tower's `deepstack_visual_indexes`.
pub const DEEPSTACK_BLOCKS: [usize; 3] = [8, 16, 24];

pub const QWEN2_5_VL: Family = Family {
    name: "Qwen2.5-VL",
    model_type: "qwen2_5_vl_text",
    architecture: "qwen2vl",
    // The hub's configs have this name for a RoPE with sections and no scaling.
    rope_types: &["mrope"],
    defaults: || {
        json!({
            "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "max_window_layers": 80, "mrope_section": [16, 24, 24],
        })
    },
    configure: |config, model| {
        (QWEN2.configure)(config, model)?;
        common::read_mrope_sections(config, model)
    },
    ..QWEN2
};

pub const QWEN3_VL: Family = Family {
    name: "Qwen3-VL",
    model_type: "qwen3_vl_text",
    architecture: "qwen3vl",
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
            "head_dim": 128, "max_position_embeddings": 128_000, "rms_norm_eps": 1e-6,
            "rope_theta": 5e5, "mrope_section": [24, 20, 20],
        })
    },
    configure: configure_qwen3_vl,
    ..QWEN3
};

pub const QWEN3_VL_MOE: Family = Family {
    name: "Qwen3-VL-MoE",
    model_type: "qwen3_vl_moe_text",
    architecture: "qwen3vlmoe",
    row_layouts: &[RowLayout::ExpertsEitherWay, RowLayout::GateThenUp],
    defaults: || {
        json!({
            "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
            "max_position_embeddings": 128_000, "rms_norm_eps": 1e-6, "num_experts_per_tok": 4,
            "rope_theta": 5e5, "mrope_section": [24, 20, 20],
        })
    },
    // Its router always normalizes, whatever `norm_topk_prob` says.
    built_in: QWEN3.built_in,
    configure: |config, model| {
        configure_qwen3_vl(config, model)?;
        common::read_experts(config, model)
    },
    ..QWEN3_MOE
};

fn configure_qwen3_vl(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let tapped_blocks = match config.get("vision_config")? {
        Some(tower) => setting_of(tower, "deepstack_visual_indexes")?,
        None => None,
    };
    let tapped_blocks: Vec<usize> = tapped_blocks.unwrap_or(DEEPSTACK_BLOCKS.into());
    model.deepstack_layers = Some(tapped_blocks.len());
    common::read_mrope_sections(config, model)
}
