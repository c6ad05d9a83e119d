"""Decodes single modules of any shape, each by its layout's own library or by its definition."""

from pathlib import Path

import numpy as np
import torch
from bitsandbytes.functional import QuantState
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_targets
from safetensors.torch import load_file

import ascend
import bnb
from checkpoints import Array, Json, Tensors, read, read_json

Parts = dict[str, torch.Tensor]


def decode(folder: Path, modules: list[str]) -> dict[str, Array]:
    """The weight of each module, as float64."""
    config = read_json(folder / "config.json").get("quantization_config")
    if config is None:
        stored = read(folder)
        return {module: by_ascend(stored, module).astype(float) for module in modules}
    stored = load_file(folder / "model.safetensors")
    decoder = by_bitsandbytes if config["quant_method"] == "bitsandbytes" else by_compressed_tensors
    return {it: decoder(parts_of(stored, it), it, config).double().numpy() for it in modules}


def parts_of(stored: Parts, module: str) -> Parts:
    start = f"{module}."
    return {name.removeprefix(start): it for name, it in stored.items() if name.startswith(start)}


def by_compressed_tensors(parts: Parts, module: str, config: Json) -> torch.Tensor:
    groups = QuantizationConfig.model_validate(config).config_groups.values()
    schemes = {target: group for group in groups for target in group.targets}
    scheme = schemes[match_targets(module, torch.nn.Linear(1, 1), schemes)[0]]
    compressor = BaseCompressor.get_value_from_registry(
        getattr(scheme.format, "value", scheme.format)
    )
    return compressor.decompress(parts, scheme)["weight"]


def by_bitsandbytes(parts: Parts, module: str, config: Json) -> torch.Tensor:
    state = QuantState.from_dict(parts_of(parts, "weight"), torch.device("cpu"))
    return bnb.dequantize(parts["weight"], state)


def by_ascend(stored: Tensors, module: str) -> Array:
    def part(name: str) -> Array:
        return stored[f"{module}.{name}"].values()

    if f"{module}.weight_scale" not in stored:
        return np.asarray(part("weight") * (part("deq_scale") / part("input_scale"))[:, None])
    weight = ascend.by_definition(stored, module)
    if f"{module}.svd_lowrank_l1" in stored:
        return np.asarray(weight + part("svd_lowrank_l2") @ part("svd_lowrank_l1"))
    return weight
