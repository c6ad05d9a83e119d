"""Static and low-rank Ascend layers, computed here as an NPU is defined to compute them."""

import copy
import json

import numpy as np
import pytest
import torch

import texts
from ascend import by_definition, description
from checkpoints import Tensor, read, write
from collect_stats import Collector
from networks import Network, normal

NETWORK = Network("qwen2", hidden=128, intermediate=256, outliers=True)
TEXT = texts.text(300, seed=1)
SHAPES = {"blocks.0.attn.to_q": (96, 128), "blocks.0.ff.proj": (160, 192)}
STEPS = 3


def integer_layer(stored, module, x, step=None):
    def constant(name):
        tensor = stored[f"{module}.{name}"]
        return tensor.values() if step is None else tensor.values()[step]

    codes = np.clip(np.round(x / constant("input_scale") + constant("input_offset")), -128, 127)
    sums = codes.astype(np.int64) @ stored[f"{module}.weight"].values().astype(np.int64).T
    return (sums + constant("quant_bias")) * constant("deq_scale")


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def inputs_at(module, step):
    """Off centre, so that the offset matters, and four times as large at each step."""
    return (normal(f"{module}{step}", 64, SHAPES[module][1]) + 1.5) * 4.0**step


def save_denoiser(requant, dtype, steps=STEPS):
    """Layers of no known architecture, of which one has a bias, and their statistics."""
    tensors, model = {}, torch.nn.Module()
    for module, (n, k) in SHAPES.items():
        # Singular values that fall off, as those of trained weights do.
        weight = normal(module, n, n) * 0.95 ** np.arange(n) @ normal("right", n, k) / k
        tensors[f"{module}.weight"] = Tensor.of(weight, dtype)
        parent = model
        for part in module.split(".")[:-1]:
            parent.add_module(part, getattr(parent, part, torch.nn.Module()))
            parent = getattr(parent, part)
        model.set_submodule(module, torch.nn.Linear(k, n))
    tensors["blocks.0.ff.proj.bias"] = Tensor.of(normal("bias", 160), dtype)
    requant.source.mkdir()
    write(requant.source / "diffusion_pytorch_model.safetensors", tensors)
    (requant.source / "config.json").write_text(json.dumps({"_class_name": "Denoiser"}))

    collector = Collector(model)
    for step in range(steps):
        collector.step = step
        for module in SHAPES:
            for batch in torch.from_numpy(inputs_at(module, step)).float().chunk(2):
                model.get_submodule(module)(batch)
    collector.save(requant.folder / "stats")
    return tensors


def exact_layer(tensors, module, x):
    bias = tensors.get(f"{module}.bias")
    return x @ tensors[f"{module}.weight"].values().T + (bias.values() if bias else 0)


@pytest.mark.parametrize(
    ("name", "dtype", "steps"),
    [("W8A8", "BF16", 1), ("W8A8", "F16", STEPS), ("W8A8_PER_TENSOR", "F32", 1)],
)
def test_integers_reproduce_a_static_layer(requant, name, dtype, steps):
    source = save_denoiser(requant, dtype, steps)
    requant.quantize(None, f"{name} --layout ascend --stats stats")
    stored = read(requant.output)
    for module, (n, k) in SHAPES.items():
        parts = {
            "weight": ("I8", (n, k)),
            "input_scale": ("F32", (1,)),
            "input_offset": ("F32", (1,)),
            "deq_scale": ("F32", (n,)),
            "quant_bias": ("I32", (n,)),
        }
        for part, expected in parts.items():
            tensor = stored[f"{module}.{part}"]
            assert (tensor.dtype, tensor.shape) == expected, part
        x = np.concatenate([inputs_at(module, step) for step in range(steps)])
        scale = stored[f"{module}.input_scale"].values()
        np.testing.assert_allclose(scale, np.ptp(x) / 255, rtol=2**-8)
        assert (
            relative_error(integer_layer(stored, module, x), exact_layer(source, module, x)) < 0.02
        )


def test_a_row_of_zeros_keeps_its_bias(requant):
    source, module = save_denoiser(requant, "BF16", 1), "blocks.0.ff.proj"
    weights = source[f"{module}.weight"].values()
    weights[5] = 0
    source[f"{module}.weight"] = Tensor.of(weights, "BF16")
    write(requant.source / "diffusion_pytorch_model.safetensors", source)
    requant.quantize(None, "W8A8 --layout ascend --stats stats")
    ours = integer_layer(read(requant.output), module, inputs_at(module, 0))
    np.testing.assert_allclose(ours[:, 5], source[f"{module}.bias"].values()[5], rtol=0.02)


def test_each_step_has_its_own_range(requant):
    source = save_denoiser(requant, "BF16")
    requant.quantize(None, "W8A8_TIMESTEP --stats stats")
    stored, labels = read(requant.output), description(requant, "W8A8_TIMESTEP")
    for module, (n, _) in SHAPES.items():
        assert labels[f"{module}.weight"] == "W8A8_TIMESTEP"
        parts = ("input_scale", "input_offset", "deq_scale", "quant_bias")
        shapes = [stored[f"{module}.{part}"].shape for part in parts]
        assert shapes == [(STEPS, 1), (STEPS, 1), (STEPS, n), (STEPS, n)]
        weights = source[f"{module}.weight"].values()
        assert relative_error(by_definition(stored, module), weights) < 0.01
        for step in range(STEPS):
            x = inputs_at(module, step)
            ours = integer_layer(stored, module, x, step)
            assert relative_error(ours, exact_layer(source, module, x)) < 0.02


@pytest.mark.parametrize("name", ["W8A8", "W4A4_MXFP4_SVD"])
def test_a_smoothed_model_computes_what_its_source_does(requant, name):
    NETWORK.save(requant.source)
    (requant.folder / "text").write_bytes(TEXT.encode())
    requant.quantize(None, f"{name} --layout ascend --calibration text")
    stored, model = read(requant.output), copy.deepcopy(NETWORK.model)
    for module, layer in model.named_modules():
        if module.endswith("layernorm"):
            gains = torch.from_numpy(stored[f"{module}.weight"].values())
            assert not gains.equal(layer.weight)
            layer.weight.copy_(gains)
        elif module.endswith("_proj"):
            compute = integer_layer if name == "W8A8" else low_rank_layer
            layer.forward = lambda x, module=module, compute=compute: torch.from_numpy(
                compute(stored, module, x.numpy())
            ).float()
    ids = torch.tensor(texts.chunks(TEXT))[:, :64]
    ours, exact = (it(ids).logits.numpy() for it in (model, NETWORK.model))
    assert relative_error(ours, exact) < (0.05 if name == "W8A8" else 0.1)


def branch(stored, module):
    return stored[f"{module}.svd_lowrank_l2"].values() @ stored[f"{module}.svd_lowrank_l1"].values()


def low_rank_layer(stored, module, x):
    """Without the rounding of its inputs."""
    bias = stored.get(f"{module}.bias")
    weights = branch(stored, module) + by_definition(stored, module)
    return x @ weights.T + (bias.values() if bias else 0)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_the_branch_is_the_truncated_svd_and_the_residual_is_the_rest(requant, dtype):
    source = save_denoiser(requant, dtype)
    requant.quantize(None, "W4A4_MXFP4_SVD")
    stored = read(requant.output)
    for module, (n, k) in SHAPES.items():
        right, left = (stored[f"{module}.svd_lowrank_{it}"] for it in ("l1", "l2"))
        assert (right.shape, left.shape) == ((32, k), (n, 32))
        np.testing.assert_allclose(right.values() @ right.values().T, np.eye(32), atol=0.01)
        weights = source[f"{module}.weight"].values()
        u, sizes, vt = np.linalg.svd(weights)
        ours = branch(stored, module)
        assert relative_error(ours, u[:, :32] * sizes[:32] @ vt[:32]) < 0.1
        assert np.linalg.norm(weights - ours) < 1.01 * np.linalg.norm(sizes[32:])
        # MXFP4 errs by about an eighth.
        assert relative_error(by_definition(stored, module), weights - ours) < 0.15
