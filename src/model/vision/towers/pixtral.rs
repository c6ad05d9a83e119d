//! Pixtral's ViT (Agrawal et al., 2024), as Mistral Small 3 and Ministral 3 have it: a Llama's blocks
//! with a 2-D RoPE, and a projector that merges patches.

use serde_json::json;

use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::vision::blueprint::{Activation, Blueprint, TowerFamily};
use crate::model::vision::entry::{CHANNELS, Entry, View};
use crate::model::vision::processor::Normalization;
use crate::model::vision::settings::{Settings, Sizes, size};

const ROPE_BASE: f64 = 10_000.0;
const EPSILON: f32 = 1e-5;

pub const MISTRAL3: TowerFamily = TowerFamily {
    name: "Mistral 3",
    model_types: &["mistral3"],
    projector_type: "pixtral",
    image_tokens: &["[IMG_END]"],
    normalization: Normalization::OPENAI_CLIP,
    // Mistral Small 3.2 is published without one, and Mistral's own format has none.
    needs_processor_config: false,
    stack: "transformer.layers",
    defaults: || {
        json!({
            "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
            "num_attention_heads": 16, "patch_size": 16, "image_size": 1024, "hidden_act": "gelu",
        })
    },
    built_in: || json!({ "num_channels": CHANNELS }),
    blueprint,
};

fn blueprint(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    settings.check_rope(sizes, ROPE_BASE)?;
    settings.check_projector_is_gelu()?;
    let config = settings.outer(json!({ "spatial_merge_size": 2 }));
    config.check_built_in(json!({ "vision_feature_layer": -1 }))?;
    let Sizes { width, ffn, blocks, patch, text_width, .. } = sizes;
    let merge = size(&config, "spatial_merge_size")?;
    let has_biases = config.is_on("multimodal_projector_bias")?;

    let permuted = View::Permuted { head_len: sizes.head_len() };
    let block = vec![
        Entry::rms_norm("attention_norm", "ln1", width),
        Entry::linear("attention.q_proj", "attn_q", [width, width]).viewed(permuted),
        Entry::linear("attention.k_proj", "attn_k", [width, width]).viewed(permuted),
        Entry::linear("attention.v_proj", "attn_v", [width, width]),
        Entry::linear("attention.o_proj", "attn_out", [width, width]),
        Entry::rms_norm("ffn_norm", "ln2", width),
        Entry::linear("feed_forward.gate_proj", "ffn_gate", [ffn, width]),
        Entry::linear("feed_forward.up_proj", "ffn_up", [ffn, width]),
        Entry::linear("feed_forward.down_proj", "ffn_down", [width, ffn]),
    ];
    let mut outer = vec![
        Entry::convolution("patch_conv", "v.patch_embd", &[width, CHANNELS, patch, patch]),
        Entry::rms_norm("ln_pre", "v.pre_ln", width),
    ];
    let projector = [
        Entry::rms_norm("norm", "input_norm", width),
        Entry::linear("patch_merger.merging_layer", "patch_merger", [width, sizes.merged(merge)]),
        Entry::linear("linear_1", "1", [text_width, width]).with_bias_if(has_biases),
        Entry::linear("linear_2", "2", [text_width, text_width]).with_bias_if(has_biases),
    ];
    outer.extend(projector.map(|entry| entry.within("multi_modal_projector", "mm")));

    // transformers has this token after each row of an image, and mtmd adds its embedding itself.
    let row_break = settings.text_model.id_of("[IMG_BREAK]")?;
    let row_break = settings.text_model.embedding.slice(row_break..row_break + 1);
    Ok(Blueprint {
        blocks,
        block,
        outer,
        from_text_model: vec![("v.token_embd.img_break", row_break)],
        image_size: size(&settings.vision, "image_size")?,
        epsilon: EPSILON,
        activation: Activation::named(settings.vision.need("hidden_act")?)?,
        keys: vec![("spatial_merge_size", Value::count(merge))],
        ..Blueprint::default()
    })
}
