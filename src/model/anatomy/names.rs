//! The names that models give their modules.

use crate::container::checkpoint::Tensor;

/// The linear layers that neither end in `_proj` nor are members of a [`Fusion`].
#[rustfmt::skip]
const LINEAR_NAMES: &[&str] = &[
    // Attention
    "query_key_value", "qkv", "Wqkv", "wqkv", "c_attn", "in_proj_qkvz", "wq_b",
    "o", "wo", "Wo", "wo_b", "out_lin", "to_add_out",
    // FFN
    "dense_h_to_4h", "dense_4h_to_h", "wi", "Wi", "w2", "fc1", "fc2", "fc_in", "fc_out", "c_fc",
    "lin1", "lin2", "linear_fc1", "linear_fc2", "input_linear", "output_linear",
    "intermediate_dense", "output_dense", "ffn", "ffn_output", "proj_mlp",
    // Attention or FFN
    "dense", "proj", "proj_out", "linear",
];

/// An `nn.Sequential` of linear layers, whose members have numbers for names, as in `to_out.0`.
const LINEAR_SEQUENCES: [&str; 3] = ["to_out", "net", "ffn"];

/// The names of towers: the image and audio encoders around a language model, and their projectors.
const TOWERS: [&str; 10] = [
    "vision",
    "visual",
    "image_tower",
    "video_tower",
    "audio_",
    "projector",
    "connector",
    "merger",
    "resampler",
    "qformer",
];

/// Sibling modules that read the same input, and so can run as one matmul.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fusion {
    pub members: &'static [&'static str],
    /// The usual name of the fused module.
    pub name: &'static str,
}

const FUSIONS: &[Fusion] = &[
    // Kimi's linear attention fuses the last two members along with Q, K and V.
    Fusion { name: "qkv_proj", members: &["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"] },
    Fusion { name: "qkv_proj", members: &["query", "key", "value"] },
    Fusion { name: "qkv_proj", members: &["wq", "wk", "wv"] },
    Fusion { name: "qkv_proj", members: &["q_lin", "k_lin", "v_lin"] },
    Fusion { name: "qkv", members: &["q", "k", "v"] },
    Fusion { name: "to_qkv", members: &["to_q", "to_k", "to_v"] },
    Fusion { name: "add_kv_proj", members: &["add_q_proj", "add_k_proj", "add_v_proj"] },
    Fusion { name: "fused_qkv_a_proj", members: &["q_a_proj", "kv_a_proj_with_mqa"] },
    Fusion { name: "fused_wqa_wkv", members: &["wq_a", "wkv"] },
    Fusion { name: "in_proj_qkvz", members: &["in_proj_qkv", "in_proj_z"] },
    Fusion { name: "gate_up_proj", members: &["gate_proj", "up_proj"] },
    Fusion { name: "gate_up_proj", members: &["w1", "w3"] },
    Fusion { name: "gate_up_proj", members: &["wi_0", "wi_1"] },
    Fusion { name: "gate_up_proj", members: &["c_fc_0", "c_fc_1"] },
    Fusion { name: "gate_up_proj", members: &["fc11", "fc12"] },
];

impl Fusion {
    /// Returns the fusion that this module is a member of, if any.
    pub fn of(module: &str) -> Option<&'static Self> {
        let leaf = leaf_of(module);
        FUSIONS.iter().find(|fusion| fusion.members.contains(&leaf))
    }
}

/// The name of the module whose `weight` this is.
pub fn module_of(tensor: &Tensor) -> Option<&str> {
    tensor.name.strip_suffix(".weight")
}

/// The last part of a dotted name.
pub fn leaf_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, leaf)| leaf)
}

/// All but the last part of a dotted name.
pub fn parent_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// Whether the last parts of a dotted name are one of these `endings`.
pub fn ends_with_any(name: &str, endings: &[&str]) -> bool {
    let mut starts = endings.iter().filter_map(|ending| name.strip_suffix(ending));
    starts.any(|start| start.ends_with('.'))
}

pub fn is_linear(module: &str) -> bool {
    let leaf = leaf_of(module);
    let is_in_sequence =
        leaf.parse::<u8>().is_ok() && LINEAR_SEQUENCES.contains(&leaf_of(parent_of(module)));
    leaf.ends_with("_proj")
        || LINEAR_NAMES.contains(&leaf)
        || Fusion::of(module).is_some()
        || is_in_sequence
}

pub fn is_embedding(module: &str) -> bool {
    let leaf = leaf_of(module);
    leaf.contains("emb") || matches!(leaf, "wte" | "wpe" | "shared" | "relative_attention_bias")
}

pub fn is_head(module: &str) -> bool {
    module.ends_with("head") || matches!(module, "output" | "score" | "classifier")
}

pub fn is_router(module: &str) -> bool {
    module.contains("router") || matches!(leaf_of(module), "gate" | "shared_expert_gate")
}

/// Whether one part of a dotted name stands for a tower. `mtp` holds the layers for multi-token
/// prediction, and `vpm` is MiniCPM-V's vision tower.
pub fn is_tower(part: &str) -> bool {
    matches!(part, "mtp" | "vpm") || TOWERS.iter().any(|tower| part.contains(tower))
}

/// Whether the tensor is the weight of a `Conv1D`, given that the model has such modules.
pub fn is_conv1d(tensor: &Tensor) -> bool {
    matches!(module_of(tensor).map(leaf_of), Some("c_attn" | "q_attn" | "c_proj" | "c_fc"))
}
