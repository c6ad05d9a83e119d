//! The `llama.cpp` recipe on models that are newer than the peer. The expected types are those of
//! `src/llama-quant.cpp` in llama.cpp 0.9.

use crate::gguf::fixtures::folder_with;
use crate::gguf::fixtures::models::{SHALLOW, Transformer};
use crate::gguf::fixtures::tensor::{F32, Tensor};
use crate::gguf::plan::Plan;
use crate::support::weights::Texture;

/// The type of each of these matrices, when they are added to a model.
fn types_of(architecture: &'static str, stems: &str, job: &str) -> Vec<String> {
    let names: Vec<_> = stems.split_whitespace().map(|stem| format!("{stem}.weight")).collect();
    let mut model = Transformer { architecture, ..SHALLOW }.build();
    let matrix = |name: &String| Tensor::random(name, &[256, 4], F32, Texture::Ordinary);
    model.tensors.extend(names.iter().map(matrix));
    let plan = Plan::of(&folder_with(&model), job);
    names.iter().map(|name| plan.tensor(name).to.clone()).collect()
}

#[track_caller]
fn assert_all(expected: &str, architecture: &'static str, stems: &str, job: &str) {
    let types = types_of(architecture, stems, job);
    assert!(types.iter().all(|it| it == expected), "{stems} in {architecture}, {job}: {types:?}");
}

#[test]
fn some_tensors_stay_float_in_any_architecture() {
    let stems = "blk.0.engram_gate blk.0.ffn_gate_tid2eid blk.0.indexer.k_proj blk.0.indexer.q_proj
        a.blk.0.conv_dw a.conv1d.1 a.rvq.codebook mm.a.code_embd";
    for job in ["Q4_0", "F16", "Q4_0 --tensor-type .=q8_0"] {
        assert_all("F32", "not-invented-yet", stems, job);
    }
    assert_all("Q4_0", "not-invented-yet", "blk.0.engram_kv mm.a.conv1d.1", "Q4_0");
}

#[test]
fn others_stay_float_only_in_their_own() {
    for (architecture, stems) in [
        ("glm5-next", "blk.0.hc_attn_fn blk.0.ssm_f_a blk.0.attn_k_b blk.0.indexer.attn_q_b"),
        ("hy_v4_flash", "blk.0.engram_hc_scale blk.0.indexer_compressor_ape"),
        ("inkling2", "blk.0.attn_k_conv blk.0.attn_q_clip output_res_query"),
        ("kimi-k31", "blk.0.indexer.proj"),
        ("limite", "blk.0.attn_gate blk.0.mudd_w1"),
        ("metis16", "depth_mem_key cont_hidden stream_embd"),
        ("raon1-mini", "blk.0.ssm_rda"),
        ("vllm-decision2", "decision.head"),
        ("xing4_0", "blk.0.hc_ffn_fn"),
        ("zaya1", "blk.0.ffn_router_down"),
    ] {
        assert_all("F32", architecture, stems, "Q4_0");
        assert_all("Q4_0", "deepseek2", stems, "Q4_0");
    }
}

#[test]
fn small_sensitive_projections_get_eight_bits() {
    for (architecture, stems) in [
        ("glm5-next", "blk.0.attn_q_a blk.0.attn_q_b blk.1.nextn.eh_proj"),
        ("muse-spark", "blk.0.ffn_latent_down blk.0.ffn_latent_up blk.0.attn_gate"),
    ] {
        assert_all("Q8_0", architecture, stems, "Q2_K");
        assert_all("Q2_K", architecture, stems, "Q2_K --pure");
        assert_all("Q2_K", "deepseek2", stems, "Q2_K");
    }
}

#[test]
fn a_gate_that_is_fused_with_the_values_counts_as_them() {
    assert_all("Q5_K", "not-invented-yet", "blk.0.attn_qkv_gate blk.0.attn_qkv", "Q3_K_L");
}
