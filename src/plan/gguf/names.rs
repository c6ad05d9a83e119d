//! What llama.cpp's tensor names say about their tensors.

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

/// Whether the name contains one of the `parts`, which white space separates. One that starts with
/// `^` has to start the name.
pub fn has_part(name: &str, parts: &str) -> bool {
    parts.split_whitespace().any(|part| match part.strip_prefix('^') {
        Some(start) => name.starts_with(start),
        None => name.contains(part),
    })
}
