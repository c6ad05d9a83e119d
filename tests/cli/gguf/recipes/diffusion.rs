//! The `generic` recipe on diffusion models. What is kept is what ComfyUI-GGUF's `lcpp.patch` or
//! stable-diffusion.cpp's `tensor_should_be_converted` leaves alone, or ComfyUI cannot decode.

use super::{KnownWeights, model_of};
use crate::gguf::fixtures::file::{Gguf, Value};
use crate::gguf::fixtures::{folder_with, quantize};
use crate::gguf::plan::Plan;

const MATRIX: &[usize] = &[512, 8];
const PARAMETER: &str = "register_tokens";

/// An architecture, the matrices that are spared in it, and near misses that are not.
#[rustfmt::skip]
const NAMES: [(&str, &str, &str); 9] = [
    ("flux",
     "img_in.weight txt_in.weight time_in.in_layer.weight vector_in.out_layer.weight
      guidance_in.in_layer.weight final_layer.linear.weight final_layer.adaLN_modulation.1.weight",
     "double_blocks.0.img_mod.lin.weight single_transformer_blocks.0.proj_out.weight"),
    ("sdxl",
     "time_embed.0.weight label_emb.0.0.weight add_embedding.linear_1.weight conv_in.weight
      input_blocks.0.0.weight out.2.weight model.diffusion_model.out.2.weight",
     "input_blocks.1.0.emb_layers.1.weight input_blocks.4.1.proj_out.weight
      down_blocks.0.resnets.0.time_emb_proj.weight middle_block.1.attn1.to_out.2.weight"),
    ("sd3",
     "context_embedder.weight y_embedder.mlp.0.weight proj_out.weight",
     "joint_blocks.0.x_block.adaLN_modulation.1.weight"),
    ("aura",
     "register_tokens positional_encoding init_x_linear.weight cond_seq_linear.weight modF.1.weight
      final_linear.weight",
     "double_layers.3.modX.1.weight"),
    ("hyvid", "cond_type_embedding.weight", "double_blocks.0.img_attn.qkv.weight"),
    ("ltxv",
     "video_embeddings_connector.learnable_registers adaln_single.linear.weight patchify_proj.weight
      caption_projection.linear_1.weight",
     "transformer_blocks.0.ff.net.2.weight"),
    ("wan",
     "img_emb.emb_pos img_emb.proj.1.weight text_embedding.0.weight time_projection.1.weight
      head.head.weight",
     "blocks.0.cross_attn.k_img.weight context_refiner.0.attention.qkv.weight"),
    ("hidream",
     "double_stream_blocks.0.block.ff_i.gate.weight p_embedder.pooled_embedder.linear_1.weight",
     "double_stream_blocks.0.block.ff_i.experts.0.w1.weight"),
    ("lumina2",
     "cap_embedder.1.weight context_refiner.0.attention.qkv.weight attention.in_proj_weight",
     "layers.0.attention.qkv.weight"),
];

fn with_matrices<'a>(architecture: &str, names: impl IntoIterator<Item = &'a str>) -> Gguf {
    let weights = KnownWeights::new();
    model_of(architecture, names.into_iter().map(|name| weights.tensor(name, MATRIX)).collect())
}

fn layer_and_parameter() -> Gguf {
    with_matrices("aura", ["layers.0.w1.weight", PARAMETER])
}

#[test]
fn only_the_weights_of_inner_layers_are_quantized() {
    for (architecture, spared, layers) in NAMES {
        let layers: Vec<_> = layers.split_whitespace().collect();
        let model = with_matrices(architecture, spared.split_whitespace().chain(layers.clone()));
        let scratch = folder_with(&model);
        for job in ["Q8_0", "Q4_K_M --pure", "auto --target-bpw 15.9"] {
            let output = quantize(&scratch, job);
            let changed = output.tensors.iter().filter(|it| *it != model.tensor(&it.name));
            let changed: Vec<_> = changed.map(|tensor| tensor.name.as_str()).collect();
            assert!(changed.iter().all(|name| layers.contains(name)), "{changed:?} in {job}");
            assert!(changed == layers || job.starts_with("auto"), "{changed:?} in {job}");
        }
    }
}

#[test]
fn shapes_tell_a_router_from_a_gate_and_a_convolution_that_comfyui_decodes() {
    let weights = KnownWeights::new();
    let tensors = vec![
        weights.tensor("0.mlp.gate.weight", &[512, 8]),
        weights.tensor("1.mlp.gate.weight", &[32, 128]),
        weights.tensor("conv1d.weight", &[32, 8, 16]),
        weights.tensor("flat_conv2d.weight", &[256, 16]),
        weights.tensor("flat_conv3d.weight", &[256, 16]),
    ];
    let mut model = model_of("sd1", tensors);
    model.set("comfy.gguf.orig_shape.flat_conv2d.weight", Value::array([16, 16, 4, 4]));
    model.set("comfy.gguf.orig_shape.flat_conv3d.weight", Value::array([16, 16, 4, 2, 2]));
    let plan = Plan::of(&folder_with(&model), "Q8_0");
    assert_eq!(plan.names_in("Q8_0"), ["1.mlp.gate.weight", "flat_conv2d.weight"]);
}

#[test]
fn a_parameter_is_cast_only_to_a_float_that_comfyui_loads() {
    let scratch = folder_with(&quantize(&folder_with(&layer_and_parameter()), "F32"));
    for (file_type, expected) in [("F32", "F32"), ("F16", "F16"), ("BF16", "F32")] {
        let plan = Plan::of(&scratch, file_type);
        let types: Vec<_> = plan.tensors.iter().map(|choice| choice.to.as_str()).collect();
        assert_eq!(types, [file_type, expected]);
    }
}

#[test]
fn neither_a_rule_nor_a_flag_quantizes_what_the_reader_needs_as_floats() {
    let model = layer_and_parameter();
    let scratch = folder_with(&model);
    let rule = format!("[[rule]]\nname = '^{PARAMETER}$'\ntype = 'Q4_0'");
    scratch.write("recipe.toml", format!("version = 1\nbase = 'generic'\n{rule}"));
    let expected = model.tensor(PARAMETER);

    for job in ["Q8_0 --recipe recipe.toml", "Q8_0 --tensor-type register=q4_0"] {
        assert_eq!(quantize(&scratch, job).tensor(PARAMETER).difference(expected), None, "{job}");
        let warnings = Plan::of(&scratch, job).warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(PARAMETER)), "{warnings:?}");
    }
    assert_eq!(Plan::of(&scratch, "Q8_0 --tensor-type register=f16").warnings, [""; 0]);
}
