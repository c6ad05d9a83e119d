//! Qwen's ViTs, which take images of any size, have a 2-D RoPE, and merge 2 × 2 patches into a token.

use serde_json::{Value as Json, json};

use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::families::DEEPSTACK_BLOCKS;
use crate::model::vision::blueprint::{Activation, Blueprint, TowerFamily};
use crate::model::vision::entry::{CHANNELS, Entry, FRAMES, View};
use crate::model::vision::processor::Normalization;
use crate::model::vision::settings::{Settings, Sizes, side};

/// `spatial_merge_size`, which mtmd's graphs have built in.
pub const MERGE: usize = 2;
pub const ROPE_BASE: f64 = 10_000.0;
const EPSILON: f32 = 1e-6;

pub const QWEN3_VL: TowerFamily = TowerFamily {
    name: "Qwen3-VL",
    model_types: &["qwen3_vl", "qwen3_vl_moe"],
    projector_type: "qwen3vl_merger",
    image_tokens: &["<|vision_start|>", "<|vision_end|>"],
    normalization: Normalization::OPENAI_CLIP,
    needs_processor_config: true,
    stack: "blocks",
    defaults: || {
        json!({
            "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
            "patch_size": 16, "out_hidden_size": 3584, "hidden_act": "gelu_pytorch_tanh",
            "num_position_embeddings": 2304, "deepstack_visual_indexes": DEEPSTACK_BLOCKS,
        })
    },
    built_in,
    blueprint: |settings, sizes| {
        let mut blueprint = qwen3(settings, sizes)?;
        add_deepstack(&mut blueprint, settings, sizes)?;
        Ok(blueprint)
    },
};

/// Qwen3-VL's tower without DeepStack.
pub const QWEN3_5: TowerFamily = TowerFamily {
    name: "Qwen3.5",
    model_types: &["qwen3_5", "qwen3_5_moe"],
    blueprint: qwen3,
    ..QWEN3_VL
};

pub const QWEN2_5_VL: TowerFamily = TowerFamily {
    name: "Qwen2.5-VL",
    model_types: &["qwen2_5_vl"],
    projector_type: "qwen2.5vl_merger",
    defaults: || {
        json!({
            "depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16,
            "patch_size": 14, "out_hidden_size": 3584, "hidden_act": "silu",
            "fullatt_block_indexes": [7, 15, 23, 31],
        })
    },
    built_in: || {
        let mut settings = built_in();
        settings["window_size"] = json!(112);
        settings
    },
    blueprint: qwen2_5,
    ..QWEN3_VL
};

pub fn built_in() -> Json {
    json!({ "in_channels": CHANNELS, "temporal_patch_size": FRAMES, "spatial_merge_size": MERGE })
}

fn qwen3(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    settings.check_out_hidden_size(sizes)?;
    settings.check_rope(sizes, ROPE_BASE)?;
    let Sizes { width, ffn, blocks, patch, text_width, .. } = sizes;
    let merged = sizes.merged(MERGE);
    let grid = side(&settings.vision, "num_position_embeddings")?;

    let block = vec![
        Entry::layer_norm("norm1", "ln1", width),
        Entry::linear("attn.qkv", "attn_qkv", [3 * width, width]).with_bias(),
        Entry::linear("attn.proj", "attn_out", [width, width]).with_bias(),
        Entry::layer_norm("norm2", "ln2", width),
        Entry::linear("mlp.linear_fc1", "ffn_up", [ffn, width]).with_bias(),
        Entry::linear("mlp.linear_fc2", "ffn_down", [width, ffn]).with_bias(),
    ];
    let mut outer = Vec::from(Entry::video_patches(width, patch, true));
    outer.extend([
        Entry::positions("pos_embed", [grid * grid, width]),
        Entry::layer_norm("merger.norm", "v.post_ln", width),
        Entry::linear("merger.linear_fc1", "mm.0", [merged, merged]).with_bias(),
        Entry::linear("merger.linear_fc2", "mm.2", [text_width, merged]).with_bias(),
    ]);
    Ok(Blueprint {
        blocks,
        block,
        outer,
        image_size: grid * patch,
        epsilon: EPSILON,
        activation: Activation::named(settings.vision.need("hidden_act")?)?,
        keys: vec![("spatial_merge_size", Value::count(MERGE))],
        ..Blueprint::default()
    })
}

/// DeepStack (Meng et al., 2024): a few blocks have mergers of their own, whose outputs are added to
/// the first layers of the text model. A checkpoint numbers those mergers from 0, and mtmd by their
/// blocks.
fn add_deepstack(
    blueprint: &mut Blueprint,
    settings: &Settings,
    sizes: Sizes,
) -> Result<(), Problem> {
    let tapped: Vec<usize> = settings.vision.need("deepstack_visual_indexes")?;
    if !tapped.is_sorted_by(|a, b| a < b) || tapped.last() >= Some(&sizes.blocks) {
        return Err("its deepstack_visual_indexes are not numbers of its blocks, in order".into());
    }
    let merged = sizes.merged(MERGE);
    let merger = [
        Entry::layer_norm("norm", "norm", merged),
        Entry::linear("linear_fc1", "fc1", [merged, merged]).with_bias(),
        Entry::linear("linear_fc2", "fc2", [sizes.text_width, merged]).with_bias(),
    ];
    for (index, block) in tapped.iter().enumerate() {
        let source = format!("deepstack_merger_list.{index}");
        let target = format!("v.deepstack.{block}");
        blueprint.outer.extend(merger.iter().map(|entry| entry.within(&source, &target)));
    }
    let flags = (0..sizes.blocks).map(|block| tapped.contains(&block));
    blueprint.keys.push(("is_deepstack_layers", Value::bools(flags)));
    Ok(())
}

fn qwen2_5(settings: &Settings, sizes: Sizes) -> Result<Blueprint, Problem> {
    /// mtmd needs the key, though the tower takes any size.
    const IMAGE_SIZE: usize = 560;
    settings.check_out_hidden_size(sizes)?;
    settings.check_rope(sizes, ROPE_BASE)?;
    sizes.check_up_differs_from_down()?;
    let Sizes { width, ffn, blocks, patch, text_width, .. } = sizes;
    let merged = sizes.merged(MERGE);

    let qkv = |target| Entry::linear("attn.qkv", target, [3 * width, width]).with_bias();
    let block = vec![
        Entry::rms_norm("norm1", "ln1", width),
        qkv("attn_q").viewed(View::Third(0)),
        qkv("attn_k").viewed(View::Third(1)),
        qkv("attn_v").viewed(View::Third(2)),
        Entry::linear("attn.proj", "attn_out", [width, width]).with_bias(),
        Entry::rms_norm("norm2", "ln2", width),
        Entry::linear("mlp.gate_proj", "ffn_gate", [ffn, width]).with_bias(),
        Entry::linear("mlp.up_proj", "ffn_up", [ffn, width]).with_bias(),
        Entry::linear("mlp.down_proj", "ffn_down", [width, ffn]).with_bias(),
    ];
    let mut outer = Vec::from(Entry::video_patches(width, patch, false));
    outer.extend([
        Entry::rms_norm("merger.ln_q", "v.post_ln", width),
        Entry::linear("merger.mlp.0", "mm.0", [merged, merged]).with_bias(),
        Entry::linear("merger.mlp.2", "mm.2", [text_width, merged]).with_bias(),
    ]);
    Ok(Blueprint {
        blocks,
        block,
        outer,
        image_size: IMAGE_SIZE,
        epsilon: EPSILON,
        activation: Activation::named(settings.vision.need("hidden_act")?)?,
        keys: vec![("n_wa_pattern", Value::count(full_attention_period(settings, blocks)?))],
        ..Blueprint::default()
    })
}

/// Most blocks attend within windows. mtmd gives every n-th block full attention.
fn full_attention_period(settings: &Settings, blocks: usize) -> Result<usize, Problem> {
    let mut full: Vec<usize> = settings.vision.need("fullatt_block_indexes")?;
    full.retain(|&block| block < blocks);
    let period = full.first().unwrap_or(&blocks) + 1;
    if full.into_iter().eq((period - 1..blocks).step_by(period)) {
        Ok(period)
    } else {
        Err("its fullatt_block_indexes are not evenly spaced, as llama.cpp needs".into())
    }
}
