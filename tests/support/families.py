"""A tiny model of each family, and the judge of a conversion: what the file computes."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch

import llama_cpp
import texts
from checkpoints import Json
from multimodal import text_model
from networks import LLAMA3, Network

TEXT = texts.text(600, seed=1)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 9 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
}
MULTIPLIERS = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN_EXPERTS = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "head_dim": 32,
    "full_attention_interval": 2,
}
GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "num_key_value_heads": 4,
}
DEEPSEEK_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 30.0,
}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": texts.VOCABULARY,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_EXPERTS = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
GPT_OSS = EXPERTS | {"head_dim": 32, "sliding_window": 40, "rope_parameters": YARN}
MINISTRAL3_YARN = YARN | {
    "original_max_position_embeddings": 64,
    "factor": 8.0,
    "rope_theta": 1e3,
    "beta_fast": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
OLMO3 = {
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": YARN | {"attention_factor": 1.1386294, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
    },
}
PHI3 = {"pad_token_id": 0, "original_max_position_embeddings": 128}
QWEN3_VIT = {"num_position_embeddings": 64, "deepstack_visual_indexes": [0, 2]}
GLM_OCR = {"head_dim": 32, "rope_parameters": {"partial_rotary_factor": 0.5}}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "norm_eps": 0.01}
LFM2_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_dense_layers": 1,
}
GRANITE4 = MULTIPLIERS | {
    "layer_types": ["full_attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 32,
    "num_local_experts": 0,
}
GRANITE4_H = GRANITE4 | {
    "layer_types": ["linear_attention", "full_attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
NEMOTRON_H = {
    "layers_block_type": ["linear_attention", "mlp", "full_attention"],
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 16,
}
LATENT_EXPERTS = {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "moe_latent_size": 32,
    "routed_scaling_factor": 1.5,
}

NETWORKS = {
    "llama": Network(),
    "llama3": Network(settings={"rope_parameters": LLAMA3}),
    "linear": Network(settings={"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "biases": Network(settings={"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "mistral": Network("mistral", {"sliding_window": None, "head_dim": 8}),
    "mixtral": Network("mixtral", EXPERTS),
    "ministral3": Network("ministral3", {"head_dim": 32, "rope_parameters": MINISTRAL3_YARN}),
    "smollm3": Network("smollm3", {"pad_token_id": 0}, layers=4, starts=False),
    "qwen2": Network("qwen2", {"rope_theta": 1e6}, starts=False),
    "yarn": Network("qwen2", {"rope_parameters": YARN}, starts=False),
    "qwen2_moe": Network("qwen2_moe", QWEN_EXPERTS | {"tie_word_embeddings": True}),
    "qwen3": Network("qwen3", {"head_dim": 32}, starts=False),
    "qwen3_moe": Network("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen2_5_vl": text_model("qwen2_5_vl", {}, [2, 3, 3], fullatt_block_indexes=[1]),
    "qwen3_vl": text_model("qwen3_vl", {"head_dim": 32}, [6, 5, 5], **QWEN3_VIT),
    "qwen3_vl_moe": text_model("qwen3_vl_moe", QWEN_EXPERTS, [3, 3, 2], **QWEN3_VIT),
    "qwen3_next": Network("qwen3_next", QWEN_EXPERTS | DELTA_NET),
    "qwen3_5": Network("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": Network("qwen3_5_moe_text", QWEN_EXPERTS | DELTA_NET),
    "gemma": Network("gemma", {"head_dim": 32}),
    "gemma2": Network("gemma2", GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": Network(
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 3, "rope_parameters": GEMMA3_ROPE},
        layers=3,
    ),
    "gemma4": Network("gemma4_text", GEMMA4_SMALL, layers=4),
    "gemma4_moe": Network("gemma4_text", GEMMA4_EXPERTS, layers=4),
    "phi3": Network("phi3", PHI3 | {"partial_rotary_factor": 0.75}),
    "long_rope": Network("phi3", PHI3 | {"rope_parameters": LONG_ROPE}),
    "short_rope": Network(
        "phi3", PHI3 | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 256}
    ),
    "granite": Network("granite", MULTIPLIERS),
    "granite_moe": Network("granitemoe", MULTIPLIERS | EXPERTS),
    "granite4": Network("granitemoehybrid", GRANITE4),
    "granite4_h": Network("granitemoehybrid", GRANITE4_H | EXPERTS),
    "nemotron_h": Network("nemotron_h", NEMOTRON_H, layers=3),
    "nemotron_h_moe": Network("nemotron_h", NEMOTRON_H | LATENT_EXPERTS, layers=3),
    "lfm2": Network("lfm2", LFM2),
    "lfm2_moe": Network("lfm2_moe", LFM2 | LFM2_EXPERTS),
    "olmo2": Network("olmo2", {"rope_theta": 5e5}, starts=False),
    "olmo3": Network("olmo3", OLMO3, starts=False),
    "cohere": Network("cohere", {"logit_scale": 0.8}),
    "deepseek_v2": Network("deepseek_v2", GROUPED_EXPERTS | LATENT),
    "deepseek_v2_lite": Network(
        "deepseek_v2",
        GROUPED_EXPERTS | LATENT | {"q_lora_rank": None, "rope_parameters": DEEPSEEK_YARN},
    ),
    "deepseek_v3": Network(
        "deepseek_v3", GROUPED_EXPERTS | LATENT | {"rope_parameters": DEEPSEEK_YARN}
    ),
    "glm4_moe": Network("glm4_moe", GROUPED_EXPERTS | {"use_qk_norm": True, "head_dim": 32}),
    "glm4_moe_air": Network("glm4_moe", GROUPED_EXPERTS | {"attention_bias": True, "n_group": 1}),
    "glm_ocr": text_model("glm_ocr", GLM_OCR, [2, 3, 3]),
    "minimax_m2": Network("minimax_m2", EXPERTS | {"head_dim": 32, "rotary_dim": 16}),
    "gpt_oss": Network("gpt_oss", GPT_OSS),
    "gpt2": Network("gpt2", {"tie_word_embeddings": False}, starts=False),
    "starcoder": Network("gpt_bigcode", {"n_inner": 96}, starts=False),
    "starcoder2": Network("starcoder2", {"norm_epsilon": 0.1}, starts=False),
    "bloom": Network("bloom", starts=False),
    "gpt_neox": Network("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}, starts=False),
    "sequential_neox": Network("gpt_neox", {"use_parallel_residual": False}, starts=False),
}
# These run as one of the above, and differ only in how their config is read.
VARIANTS = {
    "gemma4_unified": Network(
        "gemma4_unified_text",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        layers=4,
    ),
    "glm4_moe_lite": Network("glm4_moe_lite", GROUPED_EXPERTS | LATENT | {"n_group": 1}),
    "kimi_k2": Network(
        "deepseek_v3", GROUPED_EXPERTS | LATENT | {"n_group": 1}, saved_type="kimi_k2"
    ),
}


def changed(name: str, layers: int | None = None, **settings: object) -> Network:
    network = (NETWORKS | VARIANTS)[name]
    return dataclasses.replace(
        network, layers=layers or network.layers, settings=network.settings | settings
    )


def convert(requant: Any, arguments: str = "F32", output: str = "out.gguf") -> Json:
    report: Json = requant.quantize(None, arguments, paths=f"in {output}")
    return report


def distance(folder: Path, model: Any, name: str = "out.gguf") -> float:
    """Between llama.cpp's log-probabilities and the model's, as a share of their spread."""
    tokens, found = llama_cpp.predict(folder, name, TEXT)
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0, len(tokens) // 2 : -1]
    expected = logits.double().log_softmax(-1).numpy()
    cutoff = expected.max(1, keepdims=True) - 16
    assert (expected > cutoff).mean() > 0.5, "most tokens would not be compared"
    expected = np.maximum(expected, cutoff)
    spread = expected - expected.mean(1, keepdims=True)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(spread))


def assert_predicts_as(requant: Any, model: Any) -> None:
    assert distance(requant.folder, model) < 0.003


def refuse(requant: Any, arguments: str = "Q8_0") -> str:
    message: str = requant.refuse(arguments, paths="in out.gguf")
    return message
