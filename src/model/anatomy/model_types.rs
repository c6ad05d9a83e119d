//! Facts about a `model_type` that the names and shapes of its tensors do not show.

/// The model types whose linear layers are transformers' `Conv1D`, which stores
/// `[inputs, outputs]`.
pub const WITH_CONV1D: &[&str] =
    &["clvp", "decision_transformer", "gpt-sw3", "gpt2", "imagegpt", "openai-gpt"];

/// The model types whose separate experts are called `block_sparse_moe.experts.N.w1` and so on.
pub const WITH_MIXTRAL_EXPERTS: &[&str] =
    &["minimax", "minimax_m2", "minimax_m3_vl", "mixtral", "phimoe"];

/// The model types whose audio tower is called just `encoder`.
pub const WITH_ENCODER_TOWER: &[&str] = &["granite_speech", "granite_speech_plus"];

/// A part of a name as the file spells it, and as the model's class in transformers spells it.
pub type Rename = (&'static str, &'static str);

/// The renames that apply to every multimodal model with a text model inside.
pub const TEXT_MODEL_RENAMES: &[Rename] =
    &[("language_model.model", "language_model"), ("model.layers", "language_model.layers")];

/// The renames that transformers makes when it loads this type, in the order in which they apply.
pub fn renames(model_type: &str) -> &'static [Rename] {
    match model_type {
        "beit"
        | "deit"
        | "dinov2"
        | "dinov2_with_registers"
        | "ijepa"
        | "swin"
        | "vit"
        | "vit_mae"
        | "vit_msn" => &[
            ("attention.attention", "attention"),
            ("attention.self", "attention"),
            ("attention.output.dense", "attention.o_proj"),
            ("query", "q_proj"),
            ("key", "k_proj"),
            ("value", "v_proj"),
            ("intermediate.dense", "mlp.fc1"),
            ("output.dense", "mlp.fc2"),
        ],
        "axk2" | "minicpm5_moe" => &[("q_b_proj", "q_gate_proj"), ("q_proj", "q_gate_proj")],
        "cosmos3_omni" => &[
            ("to_q", "q_proj"),
            ("to_k", "k_proj"),
            ("to_v", "v_proj"),
            ("to_out", "o_proj"),
            ("blocks", "visual.blocks"),
        ],
        "deepseek_v4" => &[
            ("attn", "self_attn"),
            ("ffn", "mlp"),
            ("wkv", "kv_proj"),
            ("wo_a", "o_a_proj"),
            ("wo_b", "o_b_proj"),
            ("wq_a", "q_a_proj"),
            ("wq_b", "q_b_proj"),
            ("indexer.compressor", "indexer"),
            ("indexer", "compressor.indexer"),
            ("wgate", "gate_proj"),
            ("w1", "gate_proj"),
            ("w2", "down_proj"),
            ("w3", "up_proj"),
        ],
        "dory" => &[("g_proj", "gate_proj")],
        "ergo" => &[("attention", "self_attn"), ("wo", "o_proj"), ("wqkv", "qkv_proj")],
        "exaone" => &[
            ("attn.attention", "self_attn"),
            ("out_proj", "o_proj"),
            ("c_fc_0", "gate_proj"),
            ("c_fc_1", "up_proj"),
            ("c_proj", "down_proj"),
        ],
        "glm5_next" => {
            &[("f_a_proj", "forget_gate.f_a_proj"), ("f_b_proj", "forget_gate.f_b_proj")]
        }
        "gte" | "hrm_text" => &[("attention", "self_attn"), ("attn", "self_attn")],
        "hy_v3" | "laguna" => {
            &[("shared_mlp", "shared_experts"), ("shared_expert", "shared_experts")]
        }
        "hy_v4" => &[("linear_gate", "gate_proj")],
        "jina_embeddings_v3" => &[
            ("mixer.out_proj", "self_attn.o_proj"),
            ("attn.out_proj", "self_attn.o_proj"),
            ("fc11", "up_proj"),
            ("fc12", "gate_proj"),
        ],
        "kimi_linear" => &[
            ("f_a_proj", "forget_gate.f_a_proj"),
            ("f_b_proj", "forget_gate.f_b_proj"),
            ("block_sparse_moe", "mlp"),
        ],
        "lfm3" => &[("self_attn.gate_proj", "self_attn.g_proj")],
        "minicpmv4_6" | "minicpmv4_7" => &[("vision_tower", "vpm")],
        "minimax_m3_vl" => &[("block_sparse_moe", "mlp")],
        "nomic_bert" => &[
            ("mixer.out_proj", "self_attn.o_proj"),
            ("attn.out_proj", "self_attn.o_proj"),
            ("fc11", "up_proj"),
            ("fc12", "gate_proj"),
            ("fc2", "down_proj"),
        ],
        "ovis2_5" | "qianfan_ocr" | "unlimited_ocr" => &[
            ("visual_tokenizer", "vision_tower"),
            ("vision_model", "vision_tower"),
            ("sam_model", "vision_tower"),
            ("mlp1", "multi_modal_projector"),
        ],
        "param2moe" | "sarvam_moe" => &[("attention.dense", "self_attn.o_proj")],
        "phimoe" => &[("block_sparse_moe.gate", "mlp.router")],
        "t5gemma2" => &[("encoder.layers", "encoder.text_model.layers")],
        _ => &[],
    }
}

/// Whether a test has quantized a model of this type, and loaded the result.
pub fn is_tested_type(model_type: &str) -> bool {
    include_str!("model_types.txt").lines().any(|line| line == model_type)
}

/// A type such as `qwen3_vl_text` exists only inside its multimodal model, and is tested with that.
pub fn is_tested_text_model(model_type: &str) -> bool {
    is_tested_type(model_type) || model_type.contains("_text")
}
