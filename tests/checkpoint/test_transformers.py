"""transformers loads and runs each output, and decodes the weights that requant decodes."""

import pytest

from checkpoints import Model, Tensor, heavy_tailed, linear_modules, read, read_json
from judge import load_and_run
from program import quantized_modules

# Bounds on the relative error of the logits: about twice the worst of llmcompressor's files for
# the one-layer model, which is 0.02 with 6 or 8 bits and 0.15 with 4.
FINE, COARSE = 0.05, 0.3

TOLERANCE = {
    "W8A16": FINE,
    "W8A16 --per-channel --asymmetric": FINE,
    "W4A16": COARSE,
    "W4A16 --block-size 32 --asymmetric": COARSE,
    "W4A16 --per-channel": COARSE,
    "W4A8": COARSE,
    "W4A8 --asymmetric": COARSE,
    "W8A8_DYNAMIC": FINE,
    "INT8": FINE,
    "W8A8_PER_CHANNEL_PER_TOKEN": FINE,
    "W8A8_PER_TENSOR_PER_TOKEN": FINE,
    "W4A4_DYNAMIC": COARSE,
    "FP8_DYNAMIC": FINE,
    "FP8_BLOCK": FINE,
    "fp8_e4m3": FINE,
    "W8A8_MXFP8": FINE,
    "W4A4_MXFP4": COARSE,
    "MXFP4": COARSE,
    "MXFP6": FINE,
    "MXFP8": FINE,
    "NVFP4": COARSE,
    "sym_int4_rtn": COARSE,
    "sym_int8_rtn": FINE,
    "asym_int4_rtn": COARSE,
    "mixed_fp4": COARSE,
    "mixed_fp8": FINE,
    "nf4": COARSE,
    "fp4": COARSE,
}
ONE_OF_EACH_DECODER = ["W4A16", "W8A8_DYNAMIC", "FP8_BLOCK", "MXFP4", "MXFP8", "NVFP4", "nf4"]

PLAIN = Model()
TWO_LAYERS = Model(layers=2)
MIXTURE = Model(experts=3, intermediate=256)


def convert(requant, model, arguments, within=COARSE):
    """Returns the modules whose weights transformers finds changed."""
    report = requant.quantize(model, arguments)
    verdict, source = load_and_run(requant.output), load_and_run(requant.source)
    assert set(verdict.weights) == set(source.weights)
    assert verdict.error_against(source) <= within
    stored = read(requant.output)
    modules = quantized_modules(report)
    kept = {name: stored[name] for name in source.weights if name[: -len(".weight")] not in modules}
    assert kept == {name: source.weights[name] for name in kept}
    requant.assert_decodes_to(verdict.weights | kept)
    for name, tensor in kept.items():
        assert verdict.weights[name] == Tensor.of(tensor.values(), verdict.weights[name].dtype)
    return modules


def quantization_config(requant):
    return read_json(requant.output / "config.json")["quantization_config"]


@pytest.mark.parametrize("arguments", TOLERANCE)
def test_every_scheme(requant, arguments):
    modules = convert(requant, PLAIN, arguments, TOLERANCE[arguments])
    assert modules == linear_modules(PLAIN.tensors())


@pytest.mark.parametrize("arguments", ONE_OF_EACH_DECODER)
@pytest.mark.parametrize(
    "model",
    [Model("F16", tied=True, biases=True), Model("F32", biases=True, shards=3)],
    ids=["f16 tied", "f32 sharded"],
)
def test_other_sources(requant, model, arguments):
    convert(requant, model, arguments, TOLERANCE[arguments])


@pytest.mark.parametrize("arguments", ["W4A16 --per-channel --asymmetric", "sym_int8_rtn"])
def test_rows_and_columns_that_do_not_fill_the_last_word(requant, arguments):
    convert(requant, Model(intermediate=77), arguments)


@pytest.mark.parametrize("scheme", ["W4A16", "nf4"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_excluded_layers_stay_as_they_are(requant, scheme, tied):
    model = Model(layers=2, tied=tied)
    modules = convert(requant, model, rf"{scheme} --exclude 'layers\.1\.mlp|0\.self_attn\.o'")
    everything = linear_modules(model.tensors())
    assert modules == [it for it in everything if "1.mlp" not in it and "0.self_attn.o" not in it]


def test_excluding_layer_1_leaves_layer_10_quantized(requant):
    model = Model(layers=11, hidden=64, intermediate=64)
    assert len(convert(requant, model, r"nf4 --exclude 'layers\.1\.'", within=1)) == 70


def test_the_head_and_the_embedding_are_kept_even_if_included(requant):
    assert convert(requant, PLAIN, "W8A16 --include .") == linear_modules(PLAIN.tensors())


def test_tensor_type_mixes_formats(requant):
    flags = "--tensor-type down_proj=FP8_DYNAMIC --tensor-type '1.*[qkv]_proj=MXFP4'"
    modules = convert(requant, TWO_LAYERS, f"W4A16 {flags} --tensor-type o_proj=keep")
    assert modules == [it for it in linear_modules(TWO_LAYERS.tensors()) if "o_proj" not in it]
    assert quantization_config(requant)["format"] == "mixed-precision"
    stored = read(requant.output)
    assert stored["model.layers.0.mlp.down_proj.weight"].dtype == "F8_E4M3"
    assert stored["model.layers.0.self_attn.q_proj.weight_packed"].dtype == "I32"
    assert stored["model.layers.1.self_attn.q_proj.weight_packed"].dtype == "U8"


def test_mixed_precision_quantizes_only_what_a_recipe_names(requant):
    (requant.folder / "recipe.toml").write_text(
        """
        [[rule]]
        name = "(gate|up)_proj"
        layers = "1"
        type = "W8A16"

        [[rule]]
        shape = ["*", 640]
        type = "W4A16"
        """
    )
    modules = convert(requant, TWO_LAYERS, "MIXED_PRECISION --recipe recipe.toml")
    names = ["0.mlp.down_proj", "1.mlp.down_proj", "1.mlp.gate_proj", "1.mlp.up_proj"]
    assert modules == [f"model.layers.{name}" for name in names]
    stored = read(requant.output)
    assert stored["model.layers.1.mlp.up_proj.weight_packed"].shape == (640, 128 // 4)
    assert stored["model.layers.1.mlp.down_proj.weight_packed"].shape == (128, 640 // 8)


@pytest.mark.parametrize(
    ("scheme", "levels", "integers", "floats"),
    [
        ("mixed_fp4", [6, -0.5, 1, -1.5, 2, -3, 4, 0], "I32", "U8"),
        ("mixed_fp8", [448, -0.5, 1, -1.5, 2, -3, 4, 0], "I", "F8_E4M3"),
    ],
)
def test_mixed_types_choose_by_error(requant, scheme, levels, integers, floats):
    """Evenly spread values suit integers, and a float format holds its own levels exactly."""
    even, exact = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.o_proj"
    ranks, model = heavy_tailed(even, 128, 128).argsort(), Model(intermediate=128)
    tensors = model.tensors()
    tensors[f"{even}.weight"] = Tensor.of((ranks - 63.5) / 1024, "BF16")
    tensors[f"{exact}.weight"] = Tensor.of((ranks * 0 + levels * 16) / 4096, "BF16")
    model.save(requant.source, tensors)
    convert(requant, None, scheme)
    stored = read(requant.output)
    for module, dtype in [(even, integers), (exact, floats)]:
        codes = stored.get(f"{module}.weight_packed") or stored[f"{module}.weight"]
        assert codes.dtype.startswith(dtype)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("NO_QUANT", "F32", "F32"),
        ("W16A16", "F32", "BF16"),
        ("W16A16", "F16", "F16"),
        ("fp16", "BF16", "F16"),
        ("bf16", "F32", "BF16"),
    ],
)
def test_casts(requant, name, before, after):
    model = Model(before)
    requant.quantize(model, name)
    assert "quantization_config" not in read_json(requant.output / "config.json")
    expected = {key: Tensor.of(tensor.values(), after) for key, tensor in model.tensors().items()}
    assert load_and_run(requant.output).weights == expected
    stored = read(requant.output)
    for weight in (f"{module}.weight" for module in linear_modules(expected)):
        assert stored[weight] == expected[weight]


@pytest.mark.parametrize("scheme", ["W4A16", "W8A16", "FP8_DYNAMIC", "MXFP6", "mixed_fp4"])
def test_experts_are_quantized_and_their_router_is_kept(requant, scheme):
    modules = convert(requant, MIXTURE, scheme, TOLERANCE[scheme])
    assert modules == linear_modules(MIXTURE.tensors())


@pytest.mark.parametrize(
    "arguments",
    [
        "W4A16 --exclude experts",
        "FP8_BLOCK --exclude experts",
        "NVFP4 --exclude experts",
        "nf4 --exclude experts",
        "FP8_DYNAMIC --tensor-type experts=W4A16",
    ],
)
def test_experts_may_differ_from_the_rest(requant, arguments):
    convert(requant, MIXTURE, arguments)
