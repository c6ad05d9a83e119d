"""Models and tokenizers in Mistral's own format."""

import base64
import functools
import json
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import regex
import torch
from safetensors.torch import load_file, save_file

import texts
from checkpoints import Json, read_json

WEIGHTS = "consolidated.safetensors"
SPECIAL_COUNT = 30
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# From transformers' names to Mistral's, applied in turn.
RENAMES = {
    r"^(language_model\.)?(model\.)?": "",
    r"embed_tokens": "tok_embeddings",
    r"lm_head": "output",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"(self_attn|attention)\.(.)_proj": r"attention.w\2",
    r"mlp|block_sparse_moe": "feed_forward",
    r"gate_proj": "w1",
    r"down_proj": "w2",
    r"up_proj": "w3",
    r"vision_tower": "vision_encoder",
    r"multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
    r"multi_modal_projector\.": "",
}


def words_of(text: str) -> list[list[bytes]]:
    return [[bytes([byte]) for byte in word.encode()] for word in regex.findall(PATTERN, text)]


def joined(parts: list[bytes], ranks: dict[bytes, int]) -> list[bytes]:
    """tiktoken's BPE: the neighbours that make the token of the lowest rank are joined first."""
    if b"".join(parts) in ranks:
        return [b"".join(parts)]
    while made := [
        (ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks
    ]:
        _, at = min(made)
        parts = [*parts[:at], parts[at] + parts[at + 1], *parts[at + 2 :]]
    return parts


@functools.cache
def ranks() -> dict[bytes, int]:
    """More tokens than the model has, as in Mistral's own file."""
    found = {bytes([byte]): byte for byte in range(256)}
    words = words_of(texts.text(1500))
    runs = Counter(
        b"".join(word[start:end])
        for word in words
        for start in range(len(word))
        for end in range(start + 2, min(len(word), start + 4) + 1)
    )
    for run, _ in runs.most_common(texts.VOCABULARY - 256):
        found[run] = len(found)
    assert len(found) == texts.VOCABULARY
    return found


def encode(text: str) -> list[int]:
    """What Tekken gives by its definition, with the BOS."""
    used = {run: rank for run, rank in ranks().items() if rank < texts.VOCABULARY - SPECIAL_COUNT}
    tokens = (token for word in words_of(text) for token in joined(word, used))
    return [1, *(SPECIAL_COUNT + used[token] for token in tokens)]


def save_tekken(folder: Path, **changes: object) -> None:
    """It takes the place of the folder's tokenizer."""
    for path in folder.glob("tokenizer*"):
        path.unlink()
    config = {
        "pattern": PATTERN,
        "num_vocab_tokens": len(ranks()),
        "default_vocab_size": texts.VOCABULARY,
        "default_num_special_tokens": SPECIAL_COUNT,
        "version": "v3",
    }
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(run).decode(), "token_str": None}
        for run, rank in ranks().items()
    ]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab} | changes))


def in_mistrals_order(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Mistral's RoPE turns neighbours, and transformers' the two halves of a head."""
    return weight.view(-1, 2, head_dim // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def save_native(source: Path, folder: Path, **more: Any) -> Path:
    """Writes the checkpoint in `source` as Mistral would. `more` is for params.json."""
    config = read_json(source / "config.json")
    text = config.get("text_config", config)
    head_dim = text["head_dim"] or text["hidden_size"] // text["num_attention_heads"]
    params: Json = {
        "dim": text["hidden_size"],
        "n_layers": text["num_hidden_layers"],
        "head_dim": head_dim,
        "hidden_dim": text["intermediate_size"],
        "n_heads": text["num_attention_heads"],
        "n_kv_heads": text["num_key_value_heads"],
        "norm_eps": text["rms_norm_eps"],
        "vocab_size": text["vocab_size"],
        "rope_theta": text["rope_parameters"]["rope_theta"],
        "max_position_embeddings": text["max_position_embeddings"],
    }
    tensors = {}
    for name, weight in load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            own = config["vision_config"]["head_dim"] if "vision_tower" in name else head_dim
            weight = in_mistrals_order(weight, own)
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = weight
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    (folder / "params.json").write_text(json.dumps(params | more))
    save_tekken(folder)
    return folder
