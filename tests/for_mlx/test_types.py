"""Each type has the tensors of `mlx_lm.convert`, on both backends."""

import numpy as np
import pytest

import mlx_judge
from checkpoints import INDEX, Model, Tensor, edit_json, read, read_json, split_file
from program import WRONG_USAGE

DOWN = "model.layers.0.mlp.down_proj"
TYPES = {
    "mlx-2bit": {"q_bits": 2},
    "mlx-3bit --block-size 32": {"q_bits": 3, "q_group_size": 32},
    "mlx-4bit": {},
    "mlx-5bit --block-size 128": {"q_bits": 5, "q_group_size": 128},
    "mlx-6bit": {"q_bits": 6},
    "mlx-8bit": {"q_bits": 8},
    "MXFP4 --layout mlx": {"q_mode": "mxfp4"},
    "MXFP8 --layout mlx": {"q_mode": "mxfp8"},
    "NVFP4 --layout mlx": {"q_mode": "nvfp4"},
}


def error_of(requant, output="out"):
    (compared,) = requant.json(f"compare in {output}")["models"]
    return compared["overall"]["relative_rms"]


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("arguments", TYPES)
def test_a_type_has_the_peers_tensors(requant, arguments, dtype):
    """The weights have rows of zeros, of one sign and of ties, and here one that is tiny."""
    model = Model(dtype, shards=2)
    tensors = model.tensors()
    values = tensors[f"{DOWN}.weight"].values()
    values[6] *= 1e-4
    values[7] = 0.25
    model.save(requant.source, tensors | {f"{DOWN}.weight": Tensor.of(values, dtype)})
    requant.quantize(None, arguments)
    assert read(requant.output) == mlx_judge.converted(requant.source, **TYPES[arguments])
    assert np.isfinite(mlx_judge.predict(requant.output, [3, 5, 7])).all()


@pytest.mark.parametrize("mix", ["mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6"])
def test_a_mix_has_the_peers_tensors(requant, mix):
    requant.quantize(Model(layers=9, intermediate=128), f"mlx-{mix}")
    expected = mlx_judge.converted(requant.source, quant_predicate=mix)
    assert read(requant.output) == expected
    assert error_of(requant, "peer") == error_of(requant)
    assert np.isfinite(mlx_judge.predict(requant.output, [3, 5, 7])).all()


def test_weights_are_cast_to_the_configs_dtype_and_a_tied_head_is_dropped(requant):
    Model("F32", tied=True).save(requant.source, Model("F32").tensors() | tied_head())
    edit_json(requant.source / "config.json", torch_dtype="bfloat16")
    requant.quantize(None, "mlx-4bit")
    assert read(requant.output) == mlx_judge.converted(requant.source)
    header, _ = split_file(requant.output / "model.safetensors")
    assert header["__metadata__"] == {"format": "mlx"}
    assert set(read_json(requant.output / INDEX)["weight_map"]) == set(read(requant.output))


def tied_head():
    return {"lm_head.weight": Model("F32").tensors()["model.embed_tokens.weight"]}


def test_a_width_that_fits_no_group_stays_float_as_in_the_peer(requant):
    report = requant.quantize(Model(intermediate=96), "mlx-4bit")
    assert read(requant.output) == mlx_judge.converted(requant.source)
    (warning,) = report["warnings"]
    assert DOWN in warning and "does not fit affine4-64" in warning


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize(
    "arguments", ["mlx-4bit", "mlx-5bit --effort high", "NVFP4 --layout mlx --effort high"]
)
def test_the_shaders_write_the_same_tensors(requant, arguments):
    requant.quantize(Model(), arguments)
    report = requant.quantize(None, f"{arguments} --backend gpu", "in gpu")
    assert read(requant.folder / "gpu") == read(requant.output)
    assert (report["backend"], report["redone_on_cpu"]) == ("gpu", 0)


@pytest.mark.parametrize("arguments", ["mlx-3bit", "MXFP4 --layout mlx", "NVFP4 --layout mlx"])
def test_the_high_effort_has_less_error(requant, arguments):
    requant.quantize(Model(), arguments)
    requant.quantize(None, f"{arguments} --effort high", "in high")
    assert error_of(requant, "high") < 0.99 * error_of(requant)


def test_experts_of_one_stack_need_one_type(requant):
    Model(experts=3).save(requant.source)
    edit_json(requant.source / "config.json", norm_topk_prob=True)
    requant.quantize(None, "mlx-4bit --tensor-type down_proj=mlx-6bit")
    settings = read_json(requant.output / "config.json")["quantization"]
    assert settings["model.layers.0.mlp.switch_mlp.down_proj"]["bits"] == 6
    assert np.isfinite(mlx_judge.predict(requant.output, [3, 5, 7])).all()
    message = requant.refuse(r"mlx-4bit --tensor-type 'experts\.1\.=mlx-6bit'", paths="in odd")
    assert "MLX stacks" in message


def test_bad_input_and_options_are_refused(requant):
    model = Model()
    tensors = model.tensors()
    model.save(requant.source)
    for arguments, cause in [
        ("mlx-4bit --block-size 16", "32, 64 or 128"),
        ("mlx-4bit --per-channel", "32, 64 or 128"),
        ("mlx-auto", "--target-size"),
        ("mlx-4bit --target-bpw 4", "mlx-auto"),
        ("W4A16 --layout mlx", "cannot hold"),
    ]:
        assert cause in requant.refuse(arguments, WRONG_USAGE)

    requant.quantize(None, "mlx-4bit", "in done")
    assert "already quantized, by MLX" in requant.refuse("mlx-3bit", paths="done out")

    values = tensors[f"{DOWN}.weight"].values()
    values[9, 9] = np.nan
    model.save(requant.source, tensors | {f"{DOWN}.weight": Tensor.of(values, "BF16")})
    assert f"'{DOWN}.weight' holds NaN" in requant.refuse("mlx-4bit")
    model.save(requant.source, tensors | {"model.extra.weight": tensors[f"{DOWN}.weight"]})
    assert "model.extra.weight" in requant.refuse("mlx-4bit")
