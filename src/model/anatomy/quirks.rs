//! Where a loader departs from what the names in a checkpoint suggest. "It" is transformers.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    /// Parts of names that change as it loads, each as `old>new`, in the order that they apply.
    Renames(&'static str),
    /// The ends of modules that it splits as it loads, or whose weight the model reads itself.
    Float(&'static str),
    /// The ends of modules that stay as they are under bitsandbytes, mostly to be kept in F32.
    NotReplaced(&'static str),
    /// The same for all the modules whose names start with this.
    NotReplacedBelow(&'static str),
    /// bitsandbytes replaces none of its layers, or they fail as it runs.
    NoBitsAndBytes,
    /// It reads the `weight` of its layers as it initialises them, and a packed layer has none.
    ReadsWeights,
    /// It joins float tensors as it loads, which fails if the first format is a packed one.
    JoinsFloats,
    /// It loads no compressed-tensors at all.
    OnlyBitsAndBytes,
    Conv1d,
    /// It cannot join experts that a file has apart.
    FusedExperts,
    /// In a quantized model each expert is a module, even if the experts stay float.
    SeparateExperts,
    /// Its experts are `block_sparse_moe.experts.N.w1` and so on.
    MixtralExperts,
    /// The start of the names in a tower that has no telling one.
    Tower(&'static str),
    /// vLLM reshapes every tensor of a module, so that it fails on a packed one's `weight_shape`.
    NotPackedInVllm,
    /// vLLM's layers have other names, and no pattern singles one out there.
    OtherLayersInVllm,
}

use Quirk::*;

/// Of every model that has a text model inside.
pub const NESTED: Quirk =
    Renames("language_model.model>language_model model.layers>language_model.layers");

/// The values of `model_type` that have each.
#[rustfmt::skip]
pub const QUIRKS: &[(&str, Quirk)] = &[
    ("beit dinov2 dinov2_with_registers deit ijepa swin vit vit_mae vit_msn", Renames(
        "attention.attention>attention attention.self>attention attention.output.dense>attention.o_proj
        query>q_proj key>k_proj value>v_proj intermediate.dense>mlp.fc1 output.dense>mlp.fc2")),
    ("axk2 minicpm5_moe", Renames("q_b_proj>q_gate_proj q_proj>q_gate_proj")),
    ("cosmos3_omni", Renames("to_q>q_proj to_k>k_proj to_v>v_proj to_out>o_proj blocks>visual.blocks")),
    ("deepseek_v4", Renames(
        "attn>self_attn ffn>mlp wkv>kv_proj wo_a>o_a_proj wo_b>o_b_proj wq_a>q_a_proj wq_b>q_b_proj
        indexer.compressor>indexer indexer>compressor.indexer wgate>gate_proj
        w1>gate_proj w2>down_proj w3>up_proj")),
    ("dory", Renames("g_proj>gate_proj")),
    ("ergo", Renames("attention>self_attn wo>o_proj wqkv>qkv_proj")),
    ("exaone", Renames(
        "attn.attention>self_attn out_proj>o_proj c_fc_0>gate_proj c_fc_1>up_proj c_proj>down_proj")),
    ("glm5_next kimi_linear", Renames("f_a_proj>forget_gate.f_a_proj f_b_proj>forget_gate.f_b_proj")),
    ("gte hrm_text", Renames("attention>self_attn attn>self_attn")),
    ("hy_v3 laguna", Renames("shared_mlp>shared_experts shared_expert>shared_experts")),
    ("hy_v4", Renames("linear_gate>gate_proj")),
    ("jina_embeddings_v3 nomic_bert", Renames(
        "mixer.out_proj>self_attn.o_proj attn.out_proj>self_attn.o_proj fc11>up_proj fc12>gate_proj")),
    ("kimi_linear minimax_m3_vl", Renames("block_sparse_moe>mlp")),
    ("lfm3", Renames("self_attn.gate_proj>self_attn.g_proj")),
    ("nomic_bert", Renames("fc2>down_proj")),
    ("ovis2_5 qianfan_ocr unlimited_ocr", Renames(
        "visual_tokenizer>vision_tower vision_model>vision_tower sam_model>vision_tower
        mlp1>multi_modal_projector")),
    ("param2moe sarvam_moe", Renames("attention.dense>self_attn.o_proj")),
    ("phimoe", Renames("block_sparse_moe.gate>mlp.router")),
    ("t5gemma2", Renames("encoder.layers>encoder.text_model.layers")),

    ("deepseek_v4", Float("wo_a compressor.wkv compressor.wgate")),
    ("gte", Float("qkv_proj up_gate_proj")),
    ("hrm_text", Float("gqkv_proj gate_up_proj")),
    ("ibert", Float("query key value dense")),
    ("jina_embeddings_v3 nomic_bert", Float("Wqkv")),
    ("lara_mini", Float("linear_attn.in_proj")),
    ("minimax_m3_vl", Float("shared_experts.gate_proj shared_experts.up_proj")),
    ("param2moe sarvam_moe", Float("query_key_value")),

    ("longt5 mt5 pop2piano switch_transformers t5 umt5", NotReplaced("wo")),
    ("blip-2", NotReplacedBelow("qformer.")),
    ("rwkv", NotReplaced("feed_forward.value")),
    ("wavlm", NotReplaced("q_proj k_proj v_proj out_proj")),
    ("falcon_mamba jamba mamba", NotReplaced("dt_proj")),
    ("WanTransformer3DModel", NotReplaced("time_embedder.linear_1 time_embedder.linear_2")),
    ("ergo falcon", NoBitsAndBytes),
    ("dinov3_vit falcon falcon_mamba gpt_bigcode ijepa longt5 mamba mamba2 modernbert modernbert-decoder
        modernvbert mt5 nanochat pop2piano pvt_v2 rwkv siglip siglip2 siglip_vision_model swiftformer
        switch_transformers t5 umt5 xlstm", ReadsWeights),
    ("glm5_next kimi_linear minimax_m3_vl olmo_hybrid ovis2_5", JoinsFloats),
    ("ctrl dinov2 dinov2_with_registers hrm_text hy_v4 qianfan_ocr", OnlyBitsAndBytes),
    ("clvp decision_transformer gpt-sw3 gpt2 imagegpt openai-gpt", Conv1d),

    ("gemma4_text granitemoe granitemoe_swa granitemoehybrid granitemoeshared hy_v4 inkling_text jetmoe
        lara_mini minimax_m3_vl_text mistral4 qwen3_vl_moe", FusedExperts),
    ("llama4_text", SeparateExperts),
    ("minimax minimax_m2 minimax_m3_vl mixtral phimoe", MixtralExperts),

    ("granite_speech granite_speech_plus", Tower("encoder.")),
    ("minicpmv4_6 minicpmv4_7", Renames("vision_tower>vpm")),
    ("bloom", NotPackedInVllm),
    ("bert camembert falcon_h1 lfm2_moe minimax_m2 roberta whisper xlm-roberta", OtherLayersInVllm),
];

/// None for a type that no test has loaded.
pub fn is_in_vllm(model_type: &str) -> Option<bool> {
    let mut rows =
        include_str!("model_types.txt").lines().map(|it| it.split_once(' ').unwrap_or((it, "")));
    rows.find(|row| row.0 == model_type).map(|row| row.1 == "vllm")
}

/// A type such as `qwen3_vl_text` exists only within its whole, and has been tested with that.
pub fn is_tested_text_model(model_type: &str) -> bool {
    is_in_vllm(model_type).is_some() || model_type.contains("_text")
}
