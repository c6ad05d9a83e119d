"""A job that cannot be done says why, and leaves nothing behind."""

import numpy as np
import pytest

from checkpoints import (
    INDEX,
    Model,
    Tensor,
    edit_json,
    heavy_tailed,
    join_file,
    read_json,
    split_file,
)
from program import WRONG_USAGE

MODEL = Model()
SHARDED = Model(shards=2)
SECOND_SHARD = "model-00002-of-00002.safetensors"
WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def weights(requant):
    return MODEL.save(requant.source) / "model.safetensors"


@pytest.mark.parametrize("length", [0, 5, 100, 100_000, -1])
def test_truncated_file(requant, weights, length):
    weights.write_bytes(weights.read_bytes()[:length])
    assert weights.name in requant.refuse("W4A16")


def test_git_lfs_pointer(requant, weights):
    weights.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{0:064}\nsize 9\n")
    assert "lfs" in requant.refuse("W4A16").lower()


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [640, 129]},
        {"shape": [1 << 40, 1 << 40]},
        {"shape": [-640, -128]},
        {"dtype": "F17"},
        {"data_offsets": [0, 640 * 128 * 2]},
        {"data_offsets": [640 * 128 * 2, 0]},
    ],
    ids=["wrong size", "overflow", "negative", "unknown type", "overlap", "backwards"],
)
def test_header_that_contradicts_itself(requant, weights, change):
    header, data = split_file(weights)
    header[WEIGHT] |= change
    join_file(weights, header, data)
    assert weights.name in requant.refuse("W4A16")


def test_missing_shard(requant):
    (SHARDED.save(requant.source) / SECOND_SHARD).unlink()
    assert SECOND_SHARD in requant.refuse("W4A16")


@pytest.mark.parametrize("absolute", [False, True])
def test_index_that_names_a_file_outside_the_folder(requant, absolute):
    index = SHARDED.save(requant.source) / INDEX
    moved = (requant.source / SECOND_SHARD).rename(requant.folder / SECOND_SHARD)
    place = str(moved) if absolute else f"../{SECOND_SHARD}"
    index.write_text(index.read_text().replace(SECOND_SHARD, place))
    assert SECOND_SHARD in requant.refuse("W4A16")


def test_index_that_names_a_tensor_no_shard_has(requant):
    index = SHARDED.save(requant.source) / INDEX
    edit_json(index, weight_map=read_json(index)["weight_map"] | {"lost.weight": SECOND_SHARD})
    assert "lost.weight" in requant.refuse("W4A16")


def test_folder_without_weights(requant, weights):
    weights.rename(weights.with_name("training_args.bin"))
    assert "no safetensors file, no pytorch_model.bin" in requant.refuse("W4A16")


@pytest.mark.parametrize("text", ["", "{", "[]"])
def test_broken_config(requant, weights, text):
    weights.with_name("config.json").write_text(text)
    assert "config.json" in requant.refuse("W4A16")


def test_config_with_a_byte_order_mark_is_read(requant, weights):
    config = weights.with_name("config.json")
    config.write_text(config.read_text(), encoding="utf-8-sig")
    requant.quantize(None, "W4A16")
    assert read_json(requant.output / "config.json").items() > MODEL.config().items()


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("scheme", ["W4A16", "FP8_BLOCK", "MXFP4", "NVFP4", "nf4", "mixed_fp8"])
def test_weight_that_is_not_finite(requant, scheme, value):
    values = heavy_tailed(WEIGHT, 640, 128)
    values[600, 77] = value
    MODEL.save(requant.source, MODEL.tensors() | {WEIGHT: Tensor.of(values, "BF16")})
    message = requant.refuse(scheme)
    assert "NaN or infinity" in message
    assert WEIGHT in message


def test_group_that_does_not_divide_a_row_names_one_that_does(requant):
    Model(intermediate=192).save(requant.source)
    message = requant.refuse("W4A16")
    assert "down_proj" in message
    assert "--block-size 64" in message
    requant.quantize(None, "W4A16 --block-size 64")


@pytest.mark.parametrize("scheme", ["MXFP4", "NVFP4", "FP8_BLOCK"])
def test_row_that_a_fixed_group_does_not_divide(requant, scheme):
    Model(intermediate=72).save(requant.source)
    assert "down_proj" in requant.refuse(scheme)


@pytest.mark.parametrize(
    ("first", "word"),
    [("W4A16", "compressed-tensors"), ("nf4", "bitsandbytes"), ("W8A16 --layout ascend", "ascend")],
)
def test_quantized_source(requant, first, word):
    requant.quantize(MODEL, first)
    assert word in requant.refuse("W8A16", paths="out again").lower()


def test_source_that_another_tool_quantized(requant, weights):
    edit_json(weights.with_name("config.json"), quantization_config={"quant_method": "awq"})
    assert "awq" in requant.refuse("W4A16")


@pytest.mark.parametrize(
    "arguments",
    [
        "W4A16 --block-size 8",
        "W4A16 --block-size 512",
        "W4A16 --block-size 64 --per-channel",
        "W4A16 --layout bitsandbytes",
        "nf4 --layout ascend",
        "nf4 --asymmetric",
        "MXFP4 --block-size 64",
        "FP8_DYNAMIC --asymmetric",
        "W4A4_MXFP4_DUALSCALE --layout compressed-tensors",
        "W4A16 --tensor-type up_proj=nf4",
        "W4A16 --tensor-type up_proj=Q4_K",
        "Q4_K_M --block-size 64",
        "int4",
    ],
)
def test_options_that_do_not_go_together(requant, weights, arguments):
    requant.refuse(arguments, WRONG_USAGE)
