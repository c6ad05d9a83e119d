"""Ascend files, read by their definition."""

import numpy as np

from checkpoints import Array, Json, Tensors, read_json
from program import Requant

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)])


def description(requant: Requant, scheme: str) -> Json:
    return read_json(requant.output / f"quant_model_description_{scheme.lower()}.json")


def by_definition(stored: Tensors, module: str) -> Array:
    codes, scale = stored[f"{module}.weight"], stored[f"{module}.weight_scale"].values()
    if codes.dtype == "I8":
        return np.asarray(codes.values() * scale)
    data = np.frombuffer(codes.data, np.uint8).reshape(codes.shape)
    if codes.dtype == "U8":
        values = np.r_[E2M1, -E2M1][np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)]
    else:
        values = np.r_[E4M3, -E4M3][data]
    values *= np.exp2(scale.astype(float) - 127).repeat(32, 1)
    if dual := stored.get(f"{module}.weight_dual_scale"):
        values *= dual.values()[..., 0].repeat(512, 1)[:, : values.shape[1]]
    return np.asarray(values)
