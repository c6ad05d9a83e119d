//! Gemma 4's ViT, whose blocks are those of a Gemma decoder, with a 2-D RoPE and a table of positions
//! for each axis.

use serde_json::json;

use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::vision::blueprint::{Activation, Blueprint, TowerFamily};
use crate::model::vision::entry::Entry;
use crate::model::vision::processor::Normalization;
use crate::model::vision::settings::{Settings, Sizes, size};

const ROPE_BASE: f64 = 100.0;

/// mtmd needs the key, though the tower takes any size.
const IMAGE_SIZE: usize = 224;

/// With `use_clipped_linears`, each linear layer clamps its input and its output to these scalars.
const BOUNDS: [&str; 4] = ["input_min", "input_max", "output_min", "output_max"];

pub const GEMMA4: TowerFamily = TowerFamily {
    name: "Gemma 4",
    model_types: &["gemma4"],
    projector_type: "gemma4v",
    image_tokens: &["<|image>", "<image|>"],
    // The tower itself maps pixels to 2x − 1.
    normalization: Normalization::NONE,
    needs_processor_config: true,
    stack: "encoder.layers",
    defaults: || {
        json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
            "num_attention_heads": 12, "patch_size": 16, "rms_norm_eps": 1e-6,
            "hidden_activation": "gelu_pytorch_tanh", "pooling_kernel_size": 3,
            "position_embedding_size": 10_240,
        })
    },
    built_in: || json!({}),
    blueprint,
};

fn blueprint(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    let config = &settings.vision;
    let Sizes { width, ffn, blocks, heads, patch, text_width } = sizes;
    let head_len = sizes.head_len();
    config.check_built_in(json!({ "num_key_value_heads": heads, "head_dim": head_len }))?;
    settings.check_rope(sizes, ROPE_BASE)?;

    let mut block = vec![
        Entry::rms_norm("input_layernorm", "ln1", width),
        Entry::rms_norm("self_attn.q_norm", "attn_q_norm", head_len),
        Entry::rms_norm("self_attn.k_norm", "attn_k_norm", head_len),
        Entry::rms_norm("post_attention_layernorm", "attn_post_norm", width),
        Entry::rms_norm("pre_feedforward_layernorm", "ln2", width),
        Entry::rms_norm("post_feedforward_layernorm", "ffn_post_norm", width),
    ];
    let linears = [
        ("self_attn.q_proj", "attn_q", [width, width]),
        ("self_attn.k_proj", "attn_k", [width, width]),
        ("self_attn.v_proj", "attn_v", [width, width]),
        ("self_attn.o_proj", "attn_out", [width, width]),
        ("mlp.gate_proj", "ffn_gate", [ffn, width]),
        ("mlp.up_proj", "ffn_up", [ffn, width]),
        ("mlp.down_proj", "ffn_down", [width, ffn]),
    ];
    for (source, target, shape) in linears {
        block.push(Entry::linear(&format!("{source}.linear"), target, shape));
        if config.is_on("use_clipped_linears")? {
            block.extend(
                BOUNDS.map(|bound| Entry::tensor(bound, bound, &[]).within(source, target)),
            );
        }
    }

    let positions = [2, size(config, "position_embedding_size")?, width];
    let projection = [text_width, width];
    let mut outer = vec![
        Entry::flat_patches("patch_embedder.input_proj", width, patch),
        Entry::tensor(
            "patch_embedder.position_embedding_table",
            "v.position_embd.weight",
            &positions,
        ),
        Entry::linear("embed_vision.embedding_projection", "mm.input_projection", projection),
    ];
    if config.is_on("standardize")? {
        outer.push(Entry::tensor("std_bias", "v.std_bias", &[width]));
        outer.push(Entry::tensor("std_scale", "v.std_scale", &[width]));
    }
    Ok(Blueprint {
        blocks,
        block,
        outer,
        image_size: IMAGE_SIZE,
        epsilon: config.scale("rms_norm_eps")?,
        activation: Activation::named(config.need("hidden_activation")?)?,
        keys: vec![("projector.scale_factor", Value::count(size(config, "pooling_kernel_size")?))],
        ..Blueprint::default()
    })
}
