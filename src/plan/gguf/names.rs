//! What llama.cpp's tensor names say about their tensors.

use crate::container::gguf::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Output,
    Embedding,
    Value,
    Key,
    Query,
    AttentionOutput,
    Up,
    Gate,
    Down,
    Other,
}

impl Role {
    pub fn of(name: &str) -> Self {
        const BY_SUBSTRING: [(&str, Role); 9] = [
            ("attn_qkv.weight", Role::Value),
            ("attn_kv_b.weight", Role::Value),
            ("attn_v.weight", Role::Value),
            ("attn_k.weight", Role::Key),
            ("attn_q.weight", Role::Query),
            ("attn_output.weight", Role::AttentionOutput),
            ("ffn_up", Role::Up),
            ("ffn_gate", Role::Gate),
            ("ffn_down", Role::Down),
        ];
        match name {
            "output.weight" => Self::Output,
            "token_embd.weight" | "per_layer_token_embd.weight" => Self::Embedding,
            _ => BY_SUBSTRING
                .iter()
                .find(|(part, _)| name.contains(part))
                .map_or(Self::Other, |it| it.1),
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Output => "the mix: output layer",
            Self::Embedding => "the mix: embedding",
            Self::Value => "the mix: attention values",
            Self::Key | Self::Query => "the mix: attention keys and queries",
            Self::AttentionOutput => "the mix: attention output",
            Self::Up | Self::Gate => "the mix: feed-forward input",
            Self::Down => "the mix: feed-forward output",
            Self::Other => "the mix",
        }
    }
}

/// The number after the first `prefix`, wherever that is in the name.
pub fn layer_after(prefix: &str, name: &str) -> Option<usize> {
    name.split_once(prefix)?.1.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// The number in `blk.N.`.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// Weights that are too small to be worth it, too sensitive, or not used in a matrix product.
const KEPT_PARTS: [&str; 15] = [
    "_norm.weight",
    "ffn_gate_inp.weight",
    "altup",
    "laurel",
    "per_layer_model_proj",
    "ssm_conv1d",
    "shortconv.conv.weight",
    "attn_rel_b.weight",
    ".position_embd",
    "sam.pos_embd",
    "sam.neck.",
    "sam.net_",
    ".rel_pos",
    ".patch_embd",
    ".patch_merger",
];

/// The same for RWKV, as `time_mix_<part>.weight`.
const KEPT_TIME_MIX: [&str; 15] = [
    "first",
    "w0",
    "w1",
    "w2",
    "v0",
    "v1",
    "v2",
    "a0",
    "a1",
    "a2",
    "g1",
    "g2",
    "decay_w1",
    "decay_w2",
    "lerp_fused",
];

pub fn has_kept_part(name: &str) -> bool {
    KEPT_PARTS.iter().any(|part| name.contains(part))
}

/// Why a tensor is copied whatever the type, if it is.
pub fn reason_to_keep(tensor: &Tensor) -> Option<&'static str> {
    let name = tensor.name();
    let is_kept_time_mix = |part| name.contains(&format!("time_mix_{part}.weight"));
    if tensor.trimmed_shape().len() < 2 {
        Some("one dimension")
    } else if !name.ends_with("weight") {
        Some("not a weight")
    } else if matches!(&*name, "position_embd.weight" | "token_types.weight")
        || has_kept_part(&name)
        || (name.contains("time_mix_") && KEPT_TIME_MIX.iter().any(is_kept_time_mix))
    {
        Some("a kind that llama.cpp keeps")
    } else {
        None
    }
}
