//! What a tensor is for, and what GGUF calls it for that.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    Positions,
    FinalNorm,
    /// Gives the logits.
    Output,
    AttentionNorm,
    /// Queries, keys and values in one matrix.
    Qkv,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    FfnNorm,
    Gate,
    Up,
    Down,
    /// A part that no family here has.
    Other,
}

impl Role {
    pub fn is_norm(self) -> bool {
        use Role::*;
        matches!(self, FinalNorm | AttentionNorm | QueryNorm | KeyNorm | FfnNorm)
    }

    /// The same in every architecture. `.weight` or `.bias` follows it.
    pub fn gguf_name(self, layer: Option<usize>) -> String {
        let name = match self {
            Self::Embedding => "token_embd",
            Self::Positions => "position_embd",
            Self::FinalNorm => "output_norm",
            Self::Output => "output",
            Self::AttentionNorm => "attn_norm",
            Self::Qkv => "attn_qkv",
            Self::Query => "attn_q",
            Self::Key => "attn_k",
            Self::Value => "attn_v",
            Self::QueryNorm => "attn_q_norm",
            Self::KeyNorm => "attn_k_norm",
            Self::AttentionOutput => "attn_output",
            Self::FfnNorm => "ffn_norm",
            Self::Gate => "ffn_gate",
            Self::Up => "ffn_up",
            Self::Down => "ffn_down",
            Self::Other => "",
        };
        layer.map_or(name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    /// How llama-quantize classes a GGUF tensor of any architecture: its `tensor_get_category`.
    /// A matrix that holds the values among other things counts as the values.
    pub fn of(name: &str) -> Self {
        const BY_SUBSTRING: [(&str, Role); 10] = [
            ("attn_qkv.weight", Role::Value),
            ("attn_qkv_gate.weight", Role::Value),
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
}
