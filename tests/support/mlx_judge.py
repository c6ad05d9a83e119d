"""mlx-lm as the judge of an MLX checkpoint, and as the peer that writes one."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

# PyTorch needs conda's C++ library, and MLX would load the system's older one first.
# isort: split
import mlx.core as mx
import mlx_lm

import texts
from checkpoints import Array, Tensors, read, read_json
from families import NETWORKS, VARIANTS
from networks import Network

TEXT = texts.text(400, seed=2)
# Widths that groups of 64 divide, in place of the odd ones that the GGUF tests have.
WIDTHS = {
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "shared_intermediate_size": 64,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 16,
    "n_inner": 128,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def widened(network: Network, **fields: Any) -> Network:
    wider = {key: width for key, width in WIDTHS.items() if network.settings.get(key)}
    settings = network.settings | wider | fields.pop("settings", {})
    return dataclasses.replace(
        network, intermediate=4 * network.hidden, settings=settings, **fields
    )


def network(name: str, **fields: Any) -> Network:
    return widened((NETWORKS | VARIANTS)[name], **fields)


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def predict(folder: Path, tokens: list[int]) -> Array:
    """Log-probabilities after each token. Loading fails on any missing or unexpected tensor."""
    model, _ = mlx_lm.load(str(folder))[:2]
    return log_softmax(np.array(model(mx.array([tokens]))[0].astype(mx.float32)))


def predict_in_transformers(model: Any, tokens: list[int]) -> Array:
    with torch.no_grad():
        return log_softmax(model(torch.tensor([tokens])).logits[0].float().numpy())


def distance(folder: Path, source: Network, length: int = 36) -> float:
    """Between mlx-lm's log-probabilities and the source's, as a share of their spread. It is the
    median over the tokens, since rounding may send one to another expert."""
    tokens = texts.chunks(TEXT, source.starts)[0][:length]
    expected = predict_in_transformers(source.model, tokens)
    errors = np.linalg.norm(predict(folder, tokens) - expected, axis=1)
    spreads = np.linalg.norm(expected - expected.mean(1, keepdims=True), axis=1)
    return float(np.median((errors / spreads)[length // 2 :]))


def kld(folder: Path, source: Network, text: str) -> float:
    """Over the second half of the text's first chunk, as `requant compare` takes it."""
    tokens = texts.chunks(text, source.starts)[0]
    scored = slice(len(tokens) // 2, -1)
    expected = predict_in_transformers(source.model, tokens)[scored]
    found = predict(folder, tokens)[scored]
    return float((np.exp(expected) * (expected - found)).sum(1).mean())


def converted(source: Path, config_of: Path | None = None, **options: Any) -> Tensors:
    """What `mlx_lm.convert` writes. It cannot read most configs of transformers 5, and so may take
    that of an output instead."""
    copy = Path(shutil.copytree(source, source.with_name("for-peer")))
    if config_of:
        config = read_json(config_of / "config.json")
        del config["quantization"], config["quantization_config"]
        (copy / "config.json").write_text(json.dumps(config))
    output = source.with_name("peer")
    mlx_lm.convert(str(copy), str(output), quantize=True, **options)
    return read(output)
