"""A tiny model of any of transformers' model types, made by shrinking its default config."""

import inspect
import re
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from checkpoints import Json

WIDTH, TOKENS, LAYERS = 128, 256, 2
MOST_WEIGHTS = 12_000_000

# The first that has a model type gives its class.
TASKS = {
    "ForImageTextToText": "FOR_IMAGE_TEXT_TO_TEXT_",
    "ForSpeechSeq2Seq": "FOR_SPEECH_SEQ_2_SEQ_",
    "ForSeq2SeqLM": "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
    "ForMaskedLM": "FOR_MASKED_LM_",
    "ForCausalLM": "FOR_CAUSAL_LM_",
    "ForCTC": "FOR_CTC_",
    "ForImageClassification": "FOR_IMAGE_CLASSIFICATION_",
    "": "",
}
SIZES = {
    WIDTH: """hidden_size d_model n_embd dim embed_dim embedding_size emb_dim out_hidden_size
        intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim d_inner
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size lru_width
        intermediate_size_mlp word_embed_proj_dim pooler_hidden_size projection_dim ffn_hidden_size
        q_lora_rank kv_lora_rank attention_hidden_size output_hidden_size vision_output_dim
        moe_shared_expert_intermediate_size dense_intermediate_size mamba_d_ssm""",
    TOKENS: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    LAYERS: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers num_experts_per_tok top_k_experts moe_topk moe_k""",
    4: """num_attention_heads num_key_value_heads num_heads n_head n_heads num_kv_heads
        encoder_attention_heads decoder_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads""",
    32: """head_dim d_kv v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim
        linear_value_head_dim global_head_dim""",
    16: "rotary_dim mamba_d_state state_size ssm_state_size",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
}
OFTEN_NONE = "head_dim num_key_value_heads num_experts_per_tok"
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}


def shrunk(config: Any) -> Json:
    """The changes to a config. Nested configs are shrunk too."""
    changes: Json = {}
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in config.to_dict().items():
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            changes[key] = {"model_type": inner.model_type} | shrunk(inner)
        elif key in SIZE_OF and ((type(value) is int and value > 0) or key in OFTEN_NONE.split()):
            changes[key] = SIZE_OF[key]
        elif key.endswith(("token_id", "token_index")) and type(value) is int and value >= TOKENS:
            changes[key] = TOKENS - 1 - len(changes)
        elif isinstance(value, list) and len(value) == layers and re.search("layer|types", key):
            kinds = list(dict.fromkeys(value)) if key.endswith("types") else []
            changes[key] = kinds if len(kinds) == LAYERS else value[-LAYERS:]
    return changes | OWN_SETTINGS.get(config.model_type, {})


def auto_class(model_type: str) -> Any:
    tasks = TASKS.items()
    names = (
        task for task, it in tasks if model_type in vars(modeling_auto)[f"MODEL_{it}MAPPING_NAMES"]
    )
    return getattr(transformers, f"AutoModel{next(names)}")


def build(model_type: str, **own: object) -> Any:
    """In bfloat16, with layers that keep the size of their input."""
    defaults = transformers.AutoConfig.for_model(model_type)
    settings = shrunk(defaults) | own
    if "Classification" in auto_class(model_type).__name__:
        settings["num_labels"] = 64
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        assert auto_class(model_type).from_config(config).num_parameters() < MOST_WEIGHTS
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config, dtype=torch.bfloat16)
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.dim() in (2, 3) and not any(it in name for it in ("A_log", "emb", "conv")):
            weight.normal_(0, 0.05)
    return model.eval()


def run(model: Any) -> torch.Tensor:
    """Its first output, for a fixed input. A model of images and text gets only text."""
    config, seed = model.config, torch.manual_seed(0)
    takes, tokens = inspect.signature(model.forward).parameters, torch.arange(5, 53, 2)[None]

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, generator=seed).bfloat16()

    inputs: Json = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        inputs["input_features"] = noise(config.num_mel_bins, 2 * config.max_source_positions)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = noise(2000)
    elif "input_ids" in takes:
        inputs["input_ids"] = tokens
    if not inputs or ("pixel_values" in takes and takes["pixel_values"].default is not None):
        size = getattr(config, "vision_config", config).image_size
        inputs["pixel_values"] = noise(3, *(size if isinstance(size, list | tuple) else [size] * 2))
    with torch.no_grad():
        output: torch.Tensor = model(**inputs)[0].float()
    return output


MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_chunk_size": 8}
M_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
SPEECH = {"conv_dim": [32] * 7}
OWN_SETTINGS: dict[str, Json] = {
    "mamba": {"intermediate_size": 256},
    "falcon_mamba": {"intermediate_size": 256},
    "mamba2": {"num_heads": 8, "chunk_size": 8},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": MAMBA2 | {"mamba_n_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 32, "chunk_size": 8},
    "whisper": {"max_source_positions": 16, "begin_suppress_tokens": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "qwen2_vl_text": M_ROPE,
    "qwen2_5_vl_text": M_ROPE,
    "qwen2_5_omni_text": M_ROPE,
    "glm4v_text": M_ROPE,
    "gemma4_text": {
        "global_head_dim": 32,
        "hidden_size_per_layer_input": WIDTH,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": WIDTH,
    },
    "llama4_vision_model": {"projector_input_dim": WIDTH, "projector_output_dim": WIDTH},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "mistral4": {"head_dim": 64},
    "kimi_linear": {"num_experts_per_token": 2},
    "swin": {"embed_dim": WIDTH, "depths": [1, 1], "num_heads": [4, 4], "image_size": 56},
    "blip-2": {"image_token_index": TOKENS - 1, "num_query_tokens": 4},
    "blip_2_qformer": {"encoder_hidden_size": WIDTH},
    "esm": {"vocab_size": TOKENS, "pad_token_id": 1},
    **dict.fromkeys(["wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech"], SPEECH),
}
