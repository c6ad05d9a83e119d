//! Finds the matrices of an mmproj that can be quantized: those that llama.cpp's mtmd uses only in
//! `ggml_mul_mat`.
//!
//! Other tensors may be called `weight` too, but mtmd transposes, slices or adds them, which needs
//! floats.

use crate::container::gguf::GgufTensor;

/// The layers of a transformer block, in any of the encoders and projectors.
const BLOCK_LAYERS: &[&str] = &[
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_qkv",
    "attn_out",
    "ffn_up",
    "ffn_gate",
    "ffn_down",
    "ffn_up_1",
    "ffn_down_1",
];

const EXPERTS: &[&str] = &["ffn_up_exps", "ffn_gate_exps", "ffn_down_exps"];

/// The full names of the projectors' linear layers, with N for a number.
const PROJECTOR_LAYERS: &[&str] = &[
    "mm.N",
    "mm.up",
    "mm.gate",
    "mm.down",
    "mm.model.fc",
    "mm.model.mlp.N",
    "mm.a.fc",
    "mm.a.mlp.N",
    "v.deepstack.N.fc1",
    "v.deepstack.N.fc2",
];

pub fn reason_to_keep(tensor: &GgufTensor) -> Option<&'static str> {
    let name = tensor.name();
    let Some(module) = name.strip_suffix(".weight") else { return Some("not a layer's weight") };
    let parts: Vec<_> =
        module.split('.').map(|part| part.parse::<u32>().map_or(part, |_| "N")).collect();
    let layer = parts[parts.len() - 1];
    let path = parts.join(".");
    let is_multiplied = match tensor.trimmed_shape().len() {
        2 => BLOCK_LAYERS.contains(&layer) || PROJECTOR_LAYERS.contains(&&*path),
        3 => EXPERTS.contains(&layer),
        _ => false,
    };
    (!is_multiplied).then_some("mtmd may need it as floats")
}
