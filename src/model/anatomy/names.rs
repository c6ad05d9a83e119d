//! The names that models give their modules.

use crate::container::checkpoint::Tensor;

/// Besides those that end in `_proj`, and those that are [fused](FUSIONS).
const LINEAR_NAMES: &str = "
    dense query_key_value dense_h_to_4h dense_4h_to_h qkv Wqkv wqkv o wo Wo wi Wi w2 wo_b wq_b
    fc1 fc2 fc_in fc_out c_fc c_attn proj proj_out proj_mlp lin1 lin2 out_lin to_add_out linear
    in_proj_qkvz linear_fc1 linear_fc2 input_linear output_linear intermediate_dense output_dense
    ffn ffn_output";

/// Diffusers and others number the members of a sequence instead of naming them.
const LINEAR_SEQUENCES: [&str; 3] = ["to_out", "net", "ffn"];

/// What surrounds a language model: encoders of images and sound, and the projectors from those.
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

/// Modules that read the same input, which a serving engine runs as one product.
#[derive(PartialEq, Eq, Hash)]
pub struct Fusion {
    /// What vLLM calls the whole.
    pub name: &'static str,
    pub members: &'static [&'static str],
}

const FUSIONS: [Fusion; 15] = {
    const fn of(name: &'static str, members: &'static [&'static str]) -> Fusion {
        Fusion { name, members }
    }
    [
        // Kimi's linear attention adds the last two.
        of("qkv_proj", &["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"]),
        of("qkv_proj", &["query", "key", "value"]),
        of("qkv_proj", &["wq", "wk", "wv"]),
        of("qkv_proj", &["q_lin", "k_lin", "v_lin"]),
        of("qkv", &["q", "k", "v"]),
        of("to_qkv", &["to_q", "to_k", "to_v"]),
        of("add_kv_proj", &["add_q_proj", "add_k_proj", "add_v_proj"]),
        of("fused_qkv_a_proj", &["q_a_proj", "kv_a_proj_with_mqa"]),
        of("fused_wqa_wkv", &["wq_a", "wkv"]),
        of("in_proj_qkvz", &["in_proj_qkv", "in_proj_z"]),
        of("gate_up_proj", &["gate_proj", "up_proj"]),
        of("gate_up_proj", &["w1", "w3"]),
        of("gate_up_proj", &["wi_0", "wi_1"]),
        of("gate_up_proj", &["c_fc_0", "c_fc_1"]),
        of("gate_up_proj", &["fc11", "fc12"]),
    ]
};

impl Fusion {
    /// The module's parent, and the fusion there that it is a member of.
    pub fn of(module: &str) -> Option<(&str, &'static Self)> {
        let fusion = FUSIONS.iter().find(|it| it.members.contains(&leaf_of(module)))?;
        Some((parent_of(module), fusion))
    }
}

/// The name of the module whose weight this is.
pub fn module_of(tensor: &Tensor) -> Option<&str> {
    tensor.name.strip_suffix(".weight")
}

pub fn leaf_of(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

pub fn parent_of(module: &str) -> &str {
    module.rsplit_once('.').unwrap_or_default().0
}

pub fn has_linear_name(module: &str) -> bool {
    let leaf = leaf_of(module);
    leaf.ends_with("_proj")
        || LINEAR_NAMES.split_ascii_whitespace().any(|it| it == leaf)
        || Fusion::of(module).is_some()
        || (leaf.parse::<u8>().is_ok() && LINEAR_SEQUENCES.contains(&leaf_of(parent_of(module))))
}

/// For one part of a name. `mtp` is the layers for multi-token prediction, and `vpm` a vision tower.
pub fn is_tower(part: &str) -> bool {
    matches!(part, "mtp" | "vpm") || TOWERS.iter().any(|it| part.contains(it))
}

/// In a model that has such modules.
pub fn is_conv1d(tensor: &Tensor) -> bool {
    module_of(tensor)
        .is_some_and(|it| matches!(leaf_of(it), "c_attn" | "q_attn" | "c_proj" | "c_fc"))
}
