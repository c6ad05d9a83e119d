"""The bytes are those of each layout's own tool. peers.py records the digests."""

import json

import pytest
from bitsandbytes.functional import quantize_4bit

import peers
from checkpoints import Model, Tensor, linear_modules, read, read_json
from judge import from_torch, to_torch

LAYOUTS = {"llmcompressor": "compressed-tensors", "msmodelslim": "ascend"}


@pytest.mark.parametrize(
    ("peer", "name", "case", "model"),
    [
        pytest.param(peer, *run, id=f"{peer} {run[0]}")
        for peer in LAYOUTS
        for run in peers.runs(peer)
    ],
)
def test_tensors_and_settings_are_the_peers(requant, peer, name, case, model):
    record = read_json(peers.RECORDS / f"{peer}.json")[name]
    requant.quantize(model, f"{case.arguments} --layout {LAYOUTS[peer]}")
    assert peers.SETTINGS[peer](requant.output) == record["settings"]
    assert peers.digests(requant.output, model) == record["tensors"]


def test_nvfp4_shares_global_scales_across_shards(requant):
    model = Model(biases=True, shards=3)
    requant.quantize(model, "NVFP4")
    record = read_json(peers.RECORDS / "llmcompressor.json")["NVFP4 from BF16"]
    assert peers.digests(requant.output, model) == record["tensors"]


def test_nvfp4_keeps_a_global_scale_that_overflows_a_half(requant):
    """llmcompressor stores 1 there."""
    model, name = Model("F16"), "model.layers.0.mlp.down_proj.weight"
    tensors = model.tensors()
    tensors[name] = Tensor.of(tensors[name].values() / 64, "F16")
    model.save(requant.source, tensors)
    requant.quantize(None, "NVFP4")
    (scale,) = read(requant.output)[f"{name}_global_scale"].values()
    assert scale == 448 * 6 / abs(tensors[name].values()).max() > 65504


@pytest.mark.parametrize(
    ("name", "same_as"),
    [
        ("INT8", "W8A8_DYNAMIC"),
        ("W8A8", "W8A8_DYNAMIC"),
        ("W8A8_PER_CHANNEL_PER_TOKEN", "W8A8_DYNAMIC"),
        ("W4A4_MXFP4_DYNAMIC", "W4A4_MXFP4"),
        ("fp6", "MXFP6"),
        ("fp8_e4m3", "FP8_DYNAMIC"),
    ],
)
def test_another_name_gives_the_same_weights(requant, name, same_as):
    model = Model(biases=True)
    requant.quantize(model, name)
    record = read_json(peers.RECORDS / "llmcompressor.json")[f"{same_as} from BF16"]
    assert peers.digests(requant.output, model) == record["tensors"]


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", peers.EVERY_DTYPE)
def test_tensors_are_those_of_bitsandbytes(requant, kind, dtype):
    model = Model(dtype)
    requant.quantize(model, kind)
    source, ours = model.tensors(), read(requant.output)
    for name in (f"{module}.weight" for module in linear_modules(source)):
        codes, state = quantize_4bit(to_torch(source[name]), blocksize=64, quant_type=kind)
        for suffix, values in state.as_dict(packed=True).items():
            actual, expected = ours[f"{name}.{suffix}"], from_torch(values)
            if suffix.startswith("quant_state"):
                assert json.loads(actual.data) == json.loads(expected.data)
            else:
                assert actual == expected, f"{name}.{suffix}"
        assert ours[name] == from_torch(codes), name
