"""What test_peers.py cannot say about Ascend files. Nothing here runs them: that takes an NPU."""

import stat

import numpy as np
import pytest

from ascend import by_definition, description
from checkpoints import Model, linear_modules, read

MODEL = Model(layers=2, biases=True, shards=2)


@pytest.mark.parametrize(
    ("scheme", "within"),
    [
        ("W8A16", 0.02),
        ("W8A8_DYNAMIC", 0.02),
        ("W4A16", 0.3),
        ("W4A4_DYNAMIC", 0.3),
        ("W8A8_MXFP8", 0.05),
        ("W4A4_MXFP4", 0.2),
        ("W4A4_MXFP4_DUALSCALE", 0.2),
    ],
)
def test_files_are_as_the_loader_wants_them(requant, scheme, within):
    requant.quantize(MODEL, f"{scheme} --layout ascend")
    (weights,) = requant.output.glob("*.safetensors*")
    assert weights.name == f"quant_model_weight_{scheme.lower()}.safetensors"
    modes = [stat.S_IMODE(path.stat().st_mode) for path in requant.output.glob("quant_model_*")]
    assert modes == [0o640] * 2

    source, stored, labels = MODEL.tensors(), read(weights), description(requant, scheme)
    modules = linear_modules(source)
    assert labels["model_quant_type"] == scheme
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        assert labels[name] == (scheme if module in modules and kind != "bias" else "FLOAT")
        assert module in modules or tensor == source[name]

    (result,) = requant.json("compare in out")["models"]
    assert not result["skipped"]
    largest = {tensor["name"]: tensor["largest"] for tensor in result["tensors"]}
    for module in modules:
        exact = source[f"{module}.weight"].values()
        error = by_definition(stored, module) - exact
        assert np.linalg.norm(error) <= within * np.linalg.norm(exact)
        # requant may round what it decodes to the model's type.
        slack = float(np.abs(exact).max()) / 256
        assert largest[f"{module}.weight"] == pytest.approx(np.abs(error).max(), abs=slack)


def test_each_layer_has_its_own_label(requant):
    flags = "--layout ascend --tensor-type down_proj=W8A8_MXFP8 --exclude q_proj"
    requant.quantize(MODEL, f"W8A8_DYNAMIC {flags}")
    labels = description(requant, "W8A8_DYNAMIC")
    modules = ["mlp.up_proj", "mlp.down_proj", "self_attn.q_proj"]
    found = [labels[f"model.layers.1.{module}.weight"] for module in modules]
    assert found == ["W8A8_DYNAMIC", "W8A8_MXFP8", "FLOAT"]


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "MXFP4_DYNAMIC"])
def test_attention_labels_change_no_weight_and_their_rotations_cancel(requant, scheme):
    requant.quantize(MODEL, f"{scheme} --layout ascend")
    stored, labels = read(requant.output), description(requant, scheme)
    for module in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        assert labels[f"{module}.quant_type"] == scheme
        q, k = (stored.pop(f"{module}.{name}").values() for name in ("q_rot", "k_rot"))
        np.testing.assert_allclose(q @ k.T, np.eye(MODEL.hidden // 4), atol=0.01)
        np.testing.assert_allclose(np.abs(q), len(q) ** -0.5, rtol=0.01)
    assert stored == MODEL.tensors()
