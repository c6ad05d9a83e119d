//! SigLIP (Zhai et al., 2023), a plain ViT with a table of positions, under three projectors.

use serde_json::{Value as Json, json};

use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::vision::blueprint::{Activation, Blueprint, TowerFamily};
use crate::model::vision::entry::{CHANNELS, Entry, Usage, View};
use crate::model::vision::processor::Normalization;
use crate::model::vision::settings::{Settings, Sizes, side, size};

/// The side of the square of patches that becomes one token.
const SCALE_FACTOR: &str = "projector.scale_factor";

const PATCHES: &str = "embeddings.patch_embedding";
const POSITIONS: &str = "embeddings.position_embedding";
const STACK: &str = "encoder.layers";

pub const GEMMA3: TowerFamily = TowerFamily {
    name: "Gemma 3",
    model_types: &["gemma3"],
    projector_type: "gemma3",
    image_tokens: &["<start_of_image>", "<end_of_image>"],
    normalization: Normalization::SIGLIP,
    needs_processor_config: true,
    stack: STACK,
    defaults: || defaults(768, 12, 16),
    built_in: || json!({ "num_channels": CHANNELS }),
    blueprint: gemma3,
};

pub const SMOLVLM: TowerFamily = TowerFamily {
    name: "SmolVLM",
    model_types: &["smolvlm", "idefics3"],
    projector_type: "idefics3",
    image_tokens: &["<fake_token_around_image>"],
    defaults: || defaults(1152, 16, 32),
    blueprint: smolvlm,
    ..GEMMA3
};

pub const LFM2_VL: TowerFamily = TowerFamily {
    name: "LFM2-VL",
    model_types: &["lfm2_vl"],
    projector_type: "lfm2",
    image_tokens: &["<|image_start|>", "<|image_end|>"],
    blueprint: lfm2_vl,
    ..GEMMA3
};

fn defaults(width: usize, heads: usize, patch: usize) -> Json {
    json!({
        "hidden_size": width, "num_attention_heads": heads, "patch_size": patch,
        "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "num_patches": 256,
        "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
    })
}

/// The blocks and the last norm, without the embeddings.
fn encoder(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    let Sizes { width, ffn, blocks, .. } = sizes;
    let block = vec![
        Entry::layer_norm("layer_norm1", "ln1", width),
        Entry::linear("self_attn.q_proj", "attn_q", [width, width]).with_bias(),
        Entry::linear("self_attn.k_proj", "attn_k", [width, width]).with_bias(),
        Entry::linear("self_attn.v_proj", "attn_v", [width, width]).with_bias(),
        Entry::linear("self_attn.out_proj", "attn_out", [width, width]).with_bias(),
        Entry::layer_norm("layer_norm2", "ln2", width),
        Entry::linear("mlp.fc1", "ffn_up", [ffn, width]).with_bias(),
        Entry::linear("mlp.fc2", "ffn_down", [width, ffn]).with_bias(),
    ];
    Ok(Blueprint {
        blocks,
        block,
        outer: vec![Entry::layer_norm("post_layernorm", "v.post_ln", width)],
        epsilon: settings.vision.scale("layer_norm_eps")?,
        activation: Activation::named(settings.vision.need("hidden_act")?)?,
        ..Blueprint::default()
    })
}

/// The first SigLIP, whose images are squares of one size.
fn of_fixed_size(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    sizes.check_up_differs_from_down()?;
    let Sizes { width, patch, .. } = sizes;
    let mut blueprint = encoder(settings, sizes)?;
    blueprint.image_size = size(&settings.vision, "image_size")?;
    let grid = blueprint.image_size / patch;
    blueprint.outer.extend([
        Entry::convolution(PATCHES, "v.patch_embd", &[width, CHANNELS, patch, patch]).with_bias(),
        Entry::positions(POSITIONS, [grid * grid, width]),
    ]);
    Ok(blueprint)
}

/// Averages squares of patches, and projects them.
fn gemma3(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    let Sizes { width, patch, text_width, .. } = sizes;
    let mut blueprint = of_fixed_size(settings, sizes)?;
    let grid = blueprint.image_size / patch;
    let config = settings.outer(json!({ "mm_tokens_per_image": 256 }));
    let tokens = side(&config, "mm_tokens_per_image")?;
    if grid < tokens || !grid.is_multiple_of(tokens) {
        return Err(format!(
            "its {grid} × {grid} patches do not pool to {tokens} × {tokens} tokens"
        ));
    }
    blueprint.keys.push((SCALE_FACTOR, Value::count(grid / tokens)));
    let projection = "multi_modal_projector.mm_input_projection_weight";
    blueprint.outer.extend([
        Entry::rms_norm("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm", width)
            .viewed(View::PlusOne),
        // It is stored as [inputs, outputs], and mtmd's graph transposes it.
        Entry::tensor(projection, "mm.input_projection.weight", &[width, text_width])
            .used_as(Usage::Kernel),
    ]);
    Ok(blueprint)
}

/// A pixel shuffle, which joins squares of patches, and one linear layer.
fn smolvlm(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    let mut blueprint = of_fixed_size(settings, sizes)?;
    let factor = size(&settings.outer(json!({ "scale_factor": 2 })), "scale_factor")?;
    blueprint.keys.push((SCALE_FACTOR, Value::count(factor)));
    if let Some(pixels) = settings.processor.longest_edge()? {
        blueprint.keys.push(("preproc_image_size", Value::count(pixels)));
    }
    let shape = [sizes.text_width, sizes.merged(factor)];
    blueprint.outer.push(Entry::linear("connector.modality_projection.proj", "mm.model.fc", shape));
    Ok(blueprint)
}

/// SigLIP 2's NaFlex, which resamples its positions to any size, then a pixel shuffle and an MLP.
fn lfm2_vl(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    settings.check_projector_is_gelu()?;
    let config = settings.outer(json!({
        "downsample_factor": 2, "projector_hidden_size": 2560, "projector_bias": true,
        "projector_use_layernorm": true,
    }));
    let Sizes { width, patch, text_width, .. } = sizes;
    let grid = side(&settings.vision, "num_patches")?;
    let factor = size(&config, "downsample_factor")?;
    let merged = sizes.merged(factor);
    let hidden = size(&config, "projector_hidden_size")?;
    let has_biases = config.is_on("projector_bias")?;

    let mut blueprint = encoder(settings, sizes)?;
    // The first models read the last block but one, and were published without the last.
    let last_block = format!("{STACK}.{}.layer_norm1.weight", sizes.blocks - 1);
    if config.get("vision_feature_layer")? == Some(-2.0) && !settings.has_tensor(&last_block) {
        blueprint.blocks -= 1;
    }
    blueprint.image_size = grid * patch;
    blueprint.keys.push((SCALE_FACTOR, Value::count(factor)));
    blueprint.outer.extend([
        Entry::flat_patches(PATCHES, width, patch).with_bias(),
        Entry::positions(POSITIONS, [grid * grid, width]),
        Entry::linear("multi_modal_projector.linear_1", "mm.1", [hidden, merged])
            .with_bias_if(has_biases),
        Entry::linear("multi_modal_projector.linear_2", "mm.2", [text_width, hidden])
            .with_bias_if(has_biases),
    ]);
    if config.is_on("projector_use_layernorm")? {
        let norm = Entry::layer_norm("multi_modal_projector.layer_norm", "mm.input_norm", merged);
        blueprint.outer.push(norm);
    }
    Ok(blueprint)
}
