//! The tensors that llama-quantize never converts: its `tensor_allows_quantization`.
//!
//! They are too small to be worth it, too sensitive, or not used in a matrix product.

use crate::container::gguf::GgufTensor;
use crate::model::NameParts;

/// The name parts of the tensors that llama.cpp's build 9222 never quantizes.
const PARTS: NameParts = NameParts::anywhere(&[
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
]);

/// The RWKV tensors that are never quantized. Each is called `time_mix_<part>.weight`.
const TIME_MIX_PARTS: &[&str] = &[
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

/// The name parts that builds after 9222 also keep unquantized, in every architecture.
const LATER_PARTS: NameParts = NameParts {
    anywhere: &[
        "ffn_gate_tid2eid.weight",
        "engram_gate.weight",
        "indexer.k_proj.weight",
        "indexer.q_proj.weight",
        "conv2d_spatial.weight",
        "conv_dw",
        "a.rvq.codebook",
        "mm.a.code_embd",
    ],
    at_start: &["a.conv1d.", "a.gen.wav.quant."],
};

/// The name parts that builds after 9222 keep unquantized in one architecture. Build 9222 has none
/// of these architectures.
fn parts_for(architecture: &str) -> NameParts {
    match architecture {
        "glm5-next" => NameParts::anywhere(&[
            "hc_",
            "indexer.attn_q_b",
            "indexer.attn_k",
            "indexer.proj",
            "indexer_compressor_gate",
            "indexer_compressor_ape",
            "ssm_f_a.weight",
            "ssm_f_b.weight",
            "ssm_g_a.weight",
            "ssm_g_b.weight",
            "ssm_beta.weight",
            "attn_kv_a_mqa.weight",
            "attn_k_b.weight",
            "attn_v_b.weight",
        ]),
        "hy_v4_flash" => NameParts::anywhere(&[
            "engram_kv_b.weight",
            "engram_hc_scale.weight",
            "indexer_compressor_ape.weight",
        ]),
        "inkling" => NameParts::anywhere(&["shortconv_", "attn_rel_proj.weight"]),
        "inkling2" | "inkling2-loop" => NameParts::anywhere(&[
            "_conv.weight",
            "_clip.weight",
            "_res_query.weight",
            "attn_rel_bias.weight",
            ".loop_",
        ]),
        "kimi-k31" => NameParts::anywhere(&["indexer.attn_q_b", "indexer.attn_k", "indexer.proj"]),
        "limite" => NameParts::anywhere(&["attn_gate.weight", "attn_ve_gate.weight", "mudd_"]),
        "metis16" => NameParts {
            anywhere: &["stream_embd", "attn_pass_lora", "ffn_exp_embd", "hc_"],
            at_start: &["depth_mem_", "cont_"],
        },
        "raon1-mini" => NameParts::anywhere(&[
            "hc_",
            "ssm_f_a.weight",
            "ssm_f_b.weight",
            "ssm_beta.weight",
            "ssm_rda.weight",
        ]),
        "vllm-decision2" => NameParts { anywhere: &[], at_start: &["decision."] },
        "xing4_0" => NameParts::anywhere(&["hc_"]),
        "zaya1" => NameParts::anywhere(&["ffn_router_", "cca_conv_grp"]),
        _ => NameParts::anywhere(&[]),
    }
}

pub fn has_kept_part(name: &str) -> bool {
    PARTS.occur_in(name)
}

/// Returns why the tensor is copied unchanged in every type, or None if it may be quantized.
pub fn reason_to_keep(architecture: &str, tensor: &GgufTensor) -> Option<&'static str> {
    let name = tensor.name();
    let is_kept_time_mix = |part| name.contains(&format!("time_mix_{part}.weight"));
    if tensor.trimmed_shape().len() < 2 {
        Some("one dimension")
    } else if !name.ends_with("weight") {
        Some("not a weight")
    } else if matches!(&*name, "position_embd.weight" | "token_types.weight")
        || [PARTS, LATER_PARTS, parts_for(architecture)].iter().any(|parts| parts.occur_in(&name))
        || (name.contains("time_mix_") && TIME_MIX_PARTS.iter().any(is_kept_time_mix))
    {
        Some("a kind that llama.cpp keeps")
    } else {
        None
    }
}
