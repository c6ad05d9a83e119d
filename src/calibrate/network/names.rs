//! What each container calls the modules of a transformer.

pub struct Names {
    pub embedding: &'static str,
    pub positions: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
    /// The rest follow this and the number of their block.
    pub blocks: &'static str,
    pub attention_norm: &'static str,
    pub qkv: &'static str,
    pub q_k_v: [&'static str; 3],
    pub head_norms: [&'static str; 2],
    pub attention_output: &'static str,
    pub ffn_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

pub const GGUF: Names = Names {
    embedding: "token_embd",
    positions: "position_embd",
    final_norm: "output_norm",
    head: "output",
    blocks: "blk",
    attention_norm: "attn_norm",
    qkv: "attn_qkv",
    q_k_v: ["attn_q", "attn_k", "attn_v"],
    head_norms: ["attn_q_norm", "attn_k_norm"],
    attention_output: "attn_output",
    ffn_norm: "ffn_norm",
    gate: "ffn_gate",
    up: "ffn_up",
    down: "ffn_down",
};

pub const LLAMA: Names = Names {
    embedding: "model.embed_tokens",
    final_norm: "model.norm",
    head: "lm_head",
    blocks: "model.layers",
    attention_norm: "input_layernorm",
    q_k_v: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    attention_output: "self_attn.o_proj",
    ffn_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
    ..GGUF
};

pub const GPT2: Names = Names {
    embedding: "wte",
    positions: "wpe",
    final_norm: "ln_f",
    head: "lm_head",
    blocks: "h",
    attention_norm: "ln_1",
    qkv: "attn.c_attn",
    attention_output: "attn.c_proj",
    ffn_norm: "ln_2",
    up: "mlp.c_fc",
    down: "mlp.c_proj",
    ..GGUF
};

impl Names {
    fn linear_layers(&self) -> [&'static str; 8] {
        let [q, k, v] = self.q_k_v;
        [self.qkv, q, k, v, self.attention_output, self.gate, self.up, self.down]
    }
}

/// What an imatrix calls the weight of a linear layer in a block, from any container.
pub fn imatrix_name(weight: &str) -> Option<String> {
    [GGUF, LLAMA, GPT2].iter().find_map(|names| {
        let (block, part) =
            weight.strip_prefix(names.blocks)?.strip_prefix('.')?.split_once('.')?;
        let index = names
            .linear_layers()
            .iter()
            .position(|it| Some(*it) == part.strip_suffix(".weight"))?;
        Some(format!("{}.{block}.{}.weight", GGUF.blocks, GGUF.linear_layers()[index]))
    })
}
