"""Adapters that PEFT saves, and ways to hold a merge against what PEFT makes of them."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import llama_cpp
from checkpoints import Json
from families import NETWORKS, convert
from networks import Network, normal
from program import Requant

# PEFT warns of the odd settings that the tests choose on purpose.
QUIET_PEFT = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

LLAMA = NETWORKS["llama"]
WIDE = Network(hidden=128, intermediate=256)
CONFIG = "adapter/adapter_config.json"
WEIGHTS = "adapter/adapter_model.safetensors"
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def train(model: Any, folder: Path, tokens: int | None = None, **settings: object) -> Any:
    """Saves an adapter whose every trainable parameter has changed. `tokens` resizes the model."""
    model = copy.deepcopy(model)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    tuned = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if parameter.requires_grad:
                if ".lora_" in name and "magnitude" not in name:
                    parameter.zero_()
                parameter += torch.from_numpy(0.1 * normal(folder.name + name, *parameter.shape))
    # PEFT notices a new size by itself only if it can find the base model's config.
    tuned.save_pretrained(folder, save_embedding_layers=True if tokens else "auto")
    return tuned.eval()


def prepare(requant: Requant, network: Network, **settings: Any) -> Any:
    network.save(requant.source)
    return train(network.model, requant.folder / "adapter", **settings)


def edit_weights(path: Path, change: Callable[[Json], Json]) -> None:
    save_file(change(load_file(path)), path, {"format": "pt"})


def assert_converts_as(requant: Requant, merged: Any, arguments: str = "--lora adapter") -> None:
    """The merge gives the GGUF tensors that the model gives which PEFT has merged."""
    merged.save_pretrained(requant.folder / "merged")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(requant.source / name, requant.folder / "merged")
    requant.quantize(None, "F32", paths="merged peer.gguf")
    convert(requant, f"F32 {arguments}")
    ours, peer = (llama_cpp.decoded(requant.folder / it) for it in ("out.gguf", "peer.gguf"))
    assert set(ours) == set(peer)
    for name, expected in peer.items():
        np.testing.assert_allclose(ours[name], expected, atol=2e-6, rtol=1e-5, err_msg=name)


def load(folder: Path, kind: Any = transformers.AutoModelForCausalLM) -> Any:
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def assert_has_weights_of(model: Any, expected: Any) -> None:
    """Up to the rounding to F16."""
    torch.testing.assert_close(
        model.state_dict(), expected.float().state_dict(), atol=1e-6, rtol=1e-3
    )
