//! What the names of a checkpoint's tensors say about their modules, in a model of any family.
//!
//! A checkpoint does not record which modules are linear layers, and a loader will decode only
//! those. So where no family tells, a weight counts as one only if its name is well known.

use std::path::PathBuf;

use super::families::Family;
use super::families::Layout;
use super::names::LayerName;
use crate::container::Problem;
use crate::container::checkpoint::setting::{Object, Setting};
use crate::container::checkpoint::{Checkpoint, Tensor, json};

/// Besides those that end in `_proj`.
#[rustfmt::skip]
const LINEAR_NAMES: [&str; 47] = [
    "query", "key", "value", "dense", "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "qkv", "Wqkv", "wqkv",
    "q", "k", "v", "o", "wq", "wk", "wv", "wo", "Wo", "wi", "Wi", "wi_0", "wi_1", "w1", "w2", "w3",
    "fc1", "fc2", "fc_in", "fc_out", "c_fc", "c_attn", "proj", "proj_out", "proj_mlp", "lin1", "lin2",
    "q_lin", "k_lin", "v_lin", "out_lin", "to_q", "to_k", "to_v", "to_add_out", "kv_a_proj_with_mqa", "linear",
];

/// Diffusers and others number the members of a sequence instead of naming them.
const LINEAR_SEQUENCES: [&str; 3] = ["to_out", "net", "ffn"];

/// Besides the families here, these store their weights transposed, in transformers' `Conv1D`.
const CONV1D_MODELS: [&str; 4] = ["openai-gpt", "imagegpt", "decision_transformer", "clvp"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Linear,
    Embedding,
    /// A matrix that may or may not be a linear layer, and why it is kept unless a user says so.
    Doubtful(&'static str),
    /// Why it is kept whatever a user says.
    Kept(&'static str),
    FusedExperts,
}

/// The name of the module whose weight this is.
pub fn module_of(tensor: &Tensor) -> Option<&str> {
    tensor.name.strip_suffix(".weight")
}

pub fn leaf_of(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

pub fn is_expert(name: &str) -> bool {
    name.split('.').any(|part| part == "experts")
}

pub fn kind_of(tensor: &Tensor) -> Kind {
    let name = &tensor.name;
    if tensor.dtype.precision().is_none() {
        return Kind::Kept("not F32, F16 or BF16");
    } else if tensor.shape.len() == 3 && (is_expert(name) || name.contains("moe")) {
        return Kind::FusedExperts;
    } else if tensor.shape.len() < 2 {
        return Kind::Kept("one dimension");
    }
    let Some(module) =
        module_of(tensor).filter(|_| tensor.shape.len() == 2 && !tensor.shape.contains(&0))
    else {
        return Kind::Kept("not the weight of a linear layer");
    };
    let (leaf, parent) = (leaf_of(module), module.rsplit('.').nth(1).unwrap_or_default());
    let is_known = leaf.ends_with("_proj")
        || LINEAR_NAMES.contains(&leaf)
        || (leaf.parse::<u8>().is_ok() && LINEAR_SEQUENCES.contains(&parent));
    if leaf.contains("emb") || matches!(leaf, "wte" | "wpe" | "shared" | "relative_attention_bias")
    {
        Kind::Embedding
    } else if leaf.ends_with("head") || matches!(module, "output" | "score" | "classifier") {
        Kind::Kept("the head")
    } else if matches!(leaf, "gate" | "shared_expert_gate") || module.contains("router") {
        Kind::Kept("a router")
    } else if LayerName::of(module).is_none() {
        Kind::Doubtful("outside the layers")
    } else if !is_known || leaf == "dt_proj" {
        Kind::Doubtful("not known to be a linear layer")
    } else {
        Kind::Linear
    }
}

/// Refuses a source that cannot be quantized into something that loads.
pub fn check_source(model: &Checkpoint, side_files: &[PathBuf]) -> Result<(), Problem> {
    let config: Option<&Object> = first_setting(model, &["quantization_config", "quantization"])?;
    let stated =
        config.map(|it| it.get("quant_method").and_then(json::text).unwrap_or("an unnamed method"));
    let is_ascend =
        side_files.iter().any(|name| name.to_string_lossy().starts_with("quant_model_description"));
    let by_tensors = model.tensors.iter().find_map(|tensor| match leaf_of(&tensor.name) {
        "qweight" => Some("GPTQ or AWQ"),
        "absmax" | "SCB" => Some("bitsandbytes"),
        "weight_packed" | "weight_scale" | "weight_scale_inv" => {
            Some("a tool that stores weight scales")
        }
        _ => None,
    });
    match stated.or(is_ascend.then_some("a tool for Ascend")).or(by_tensors) {
        Some(method) => {
            Err(format!("it is already quantized, by {method}; start from the original weights"))
        }
        None => Ok(()),
    }
}

/// The value of the first of these keys that the config has.
pub fn first_setting<'a, T: Setting<'a>>(
    model: &'a Checkpoint,
    keys: &[&str],
) -> Result<Option<T>, Problem> {
    let first = keys.iter().find_map(|key| model.setting(key).transpose());
    first.transpose().map_err(|problem| format!("it has {problem}"))
}

pub fn has_conv1d_weights(model: &Checkpoint) -> Result<bool, Problem> {
    // A layer that yields queries, keys and values has more outputs than inputs.
    let is_transposed = |it: &Tensor| {
        it.name.ends_with("c_attn.weight")
            && matches!(it.shape[..], [rows, columns] if rows < columns)
    };
    let model_type = first_setting(model, &["model_type"])?.unwrap_or_default();
    let guess = || CONV1D_MODELS.contains(&model_type) || model.tensors.iter().any(is_transposed);
    Ok(Family::of_checkpoint(model)
        .map_or_else(|_| guess(), |family| family.layout == Layout::Conv1d))
}

/// A name for the modules that a serving engine runs as one product, if this is among such.
pub fn fused_name(module: &str) -> String {
    let (parent, leaf) = module.rsplit_once('.').unwrap_or_default();
    match leaf {
        "k_proj" | "v_proj" => format!("{parent}.q_proj"),
        "up_proj" => format!("{parent}.gate_proj"),
        "w3" => format!("{parent}.w1"),
        "kv_a_proj_with_mqa" => format!("{parent}.q_a_proj"),
        _ => module.into(),
    }
}
