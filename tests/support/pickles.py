"""Checkpoints as transformers saved them before safetensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from checkpoints import Json, edit_json, read_json

LEGACY: Json = {"_use_new_zipfile_serialization": False}
StateDict = dict[str, torch.Tensor]


def as_pickles(
    folder: Path, model: Any, change: Callable[[StateDict], StateDict] | None = None, **how: Any
) -> Path:
    """Replaces the safetensors that `model` has saved, shard for shard. `how` is for torch.save."""
    state = change(model.state_dict()) if change else model.state_dict()
    for path in folder.glob("*.safetensors"):
        path.unlink()
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        torch.save(state, folder / "pytorch_model.bin", **how)
        return folder
    shard_of = {
        name: f"pytorch_{shard.removesuffix('.safetensors')}.bin"
        for name, shard in read_json(index)["weight_map"].items()
    }
    edit_json(index, weight_map=shard_of)
    index.rename(folder / "pytorch_model.bin.index.json")
    for shard in set(shard_of.values()):
        own = {name: state[name] for name in shard_of if shard_of[name] == shard}
        torch.save(own, folder / shard, **how)
    return folder
