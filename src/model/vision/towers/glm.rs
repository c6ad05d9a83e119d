//! GLM-OCR's ViT: Qwen's patches and RoPE, with norms on Q and K, and a convolution that merges.

use serde_json::json;

use super::qwen::{self, MERGE, ROPE_BASE};
use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::vision::blueprint::{Activation, Blueprint, TowerFamily};
use crate::model::vision::entry::{CHANNELS, Entry};
use crate::model::vision::processor::Normalization;
use crate::model::vision::settings::{Settings, Sizes, size};

pub const GLM_OCR: TowerFamily = TowerFamily {
    name: "GLM-OCR",
    model_types: &["glm_ocr"],
    projector_type: "glm4v",
    image_tokens: &["<|begin_of_image|>", "<|end_of_image|>"],
    normalization: Normalization::OPENAI_CLIP,
    needs_processor_config: true,
    stack: "blocks",
    defaults: || {
        json!({
            "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16,
            "patch_size": 14, "image_size": 336, "out_hidden_size": 1536, "hidden_act": "silu",
            "rms_norm_eps": 1e-5, "attention_bias": true,
        })
    },
    built_in: qwen::built_in,
    blueprint,
};

const CAVEAT: &str = "llama.cpp's build 9222 normalizes GLM-OCR's patches and transformers does not, so their image embeddings differ";

fn blueprint(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    settings.check_out_hidden_size(sizes)?;
    settings.check_rope(sizes, ROPE_BASE)?;
    let config = &settings.vision;
    let Sizes { width, ffn, blocks, patch, text_width, .. } = sizes;
    // transformers makes the merger's FFN `in_channels` times as wide as its output.
    let merger_ffn = CHANNELS * text_width;

    let has_biases = config.is_on("attention_bias")?;
    let linear =
        |source, target, shape| Entry::linear(source, target, shape).with_bias_if(has_biases);
    let block = vec![
        Entry::rms_norm("norm1", "ln1", width),
        linear("attn.qkv", "attn_qkv", [3 * width, width]),
        Entry::rms_norm("attn.q_norm", "attn_q_norm", sizes.head_len()),
        Entry::rms_norm("attn.k_norm", "attn_k_norm", sizes.head_len()),
        linear("attn.proj", "attn_out", [width, width]),
        Entry::rms_norm("norm2", "ln2", width),
        linear("mlp.gate_proj", "ffn_gate", [ffn, width]),
        linear("mlp.up_proj", "ffn_up", [ffn, width]),
        linear("mlp.down_proj", "ffn_down", [width, ffn]),
    ];
    let downsample = [text_width, width, MERGE, MERGE];
    let mut outer = Vec::from(Entry::video_patches(width, patch, true));
    outer.extend([
        Entry::rms_norm("post_layernorm", "v.post_ln", width),
        Entry::convolution("downsample", "mm.patch_merger", &downsample).with_bias(),
        Entry::linear("merger.proj", "mm.model.fc", [text_width, text_width]),
        Entry::layer_norm("merger.post_projection_norm", "mm.post_norm", text_width),
        Entry::linear("merger.gate_proj", "mm.gate", [merger_ffn, text_width]),
        Entry::linear("merger.up_proj", "mm.up", [merger_ffn, text_width]),
        Entry::linear("merger.down_proj", "mm.down", [text_width, merger_ffn]),
    ]);
    Ok(Blueprint {
        blocks,
        block,
        outer,
        image_size: size(config, "image_size")?,
        epsilon: config.scale("rms_norm_eps")?,
        activation: Activation::named(config.need("hidden_act")?)?,
        keys: vec![("spatial_merge_size", Value::count(MERGE))],
        caveat: Some(CAVEAT),
        ..Blueprint::default()
    })
}
