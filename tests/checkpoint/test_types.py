"""Every name that MindIE-SD and ipex-llm use has a meaning, or a reason why not."""

import pytest

from checkpoints import Model
from program import WRONG_USAGE

CALIBRATED = """W4A16_AWQ W4A8_AWQ W8A16_GPTQ W4A16_GPTQ W8A8_TIMESTEP W8A8_PER_CHANNEL
    W8A8_PER_TENSOR W8A8_PER_CHANNEL_PER_TENSOR"""

# The names with each true width of weights, and whether activations are left alone.
SCHEMES = {
    (
        4,
        True,
    ): "W4A16 W4A16_AWQ W4A16_GPTQ MXFP4 NVFP4 nf4 fp4 mixed_fp4 sym_int4_rtn asym_int4_rtn",
    (4, False): """W4A8 W4A8_AWQ W4A4_DYNAMIC W4A4_MXFP4 W4A4_MXFP4_DYNAMIC W4A4_MXFP4_DUALSCALE
        W4A4_MXFP4_SVD""",
    (6, True): "MXFP6 fp6",
    (8, True): "W8A16 W8A16_GPTQ MXFP8 fp8_e4m3 fp8_e5m2 mixed_fp8 sym_int8_rtn",
    (8, False): """W8A8 W8A8_DYNAMIC W8A8_TIMESTEP W8A8_PER_CHANNEL W8A8_PER_TENSOR W8A8_MXFP8
        W8A8_PER_CHANNEL_PER_TOKEN W8A8_PER_CHANNEL_PER_TENSOR W8A8_PER_TENSOR_PER_TOKEN INT8
        FP8_DYNAMIC FP8_BLOCK""",
}
UNQUANTIZED = "MXFP4_DYNAMIC MIXED_PRECISION MIXED_PERCISION NO_QUANT W16A16 fp16 bf16"
GGUF = """sym_int4 asym_int4 sym_int5 asym_int5 sym_int8 woq_int4 gguf_iq2_xxs gguf_iq2_xs
    gguf_iq1_s gguf_iq1_m q2_k q4_k q5_k q6_k gguf_q4k_s gguf_q4k_m q4_0 q4_1 q5_0 q5_1 q8_0"""


def meanings(requant, name):
    return requant.json(f"types {name}")["types"]


def meaning(requant, name, layout):
    """The usual one comes first."""
    return next(it for it in meanings(requant, name) if layout in it["layouts"])


@pytest.mark.parametrize(("facts", "names"), SCHEMES.items(), ids=map(str, SCHEMES))
def test_width_and_whether_activations_are_quantized(requant, facts, names):
    for name in names.split():
        found = [(it.get("weight_bits"), it.get("weight_only")) for it in meanings(requant, name)]
        assert facts in found, name


def test_the_other_names_resolve(requant):
    for name in UNQUANTIZED.split():
        assert any(it.get("layouts") for it in meanings(requant, name)), name
    for name in GGUF.split():
        assert any("gguf" in it["containers"] for it in meanings(requant, name)), name


def test_a_name_means_what_the_layouts_own_tools_mean(requant):
    def both(name):
        return (meaning(requant, name, it)["scheme"] for it in ("compressed-tensors", "ascend"))

    dynamic, static = both("W8A8")
    assert dynamic == meaning(requant, "W8A8_DYNAMIC", "compressed-tensors")["scheme"]
    assert static["data"] != dynamic["data"]
    linear, attention = both("FP8_DYNAMIC")
    assert (bool(linear["attention"]), bool(attention["attention"])) == (False, True)
    groups, rows = both("W4A16")
    assert "group" in str(groups["weights"]["granularity"])
    assert "channel" in str(rows["weights"]["granularity"])
    assert len(meanings(requant, "fp8")) == 2


@pytest.mark.parametrize("arguments", [*CALIBRATED.split(), "FP8", "W8A8 --layout ascend"])
def test_a_scheme_that_needs_data_is_not_rounded_plainly(requant, arguments):
    Model().save(requant.source)
    assert "calibrat" in requant.refuse(arguments, WRONG_USAGE)


def test_nor_is_it_for_one_tensor(requant):
    Model().save(requant.source)
    assert "calibrat" in requant.refuse("W4A16 --tensor-type up_proj=W4A16_AWQ", WRONG_USAGE)


@pytest.mark.parametrize(
    ("name", "nearest"), [("nf3", ["nf4", "q3_k"]), ("fp6_k", ["fp6", "q6_k"])]
)
def test_a_type_that_nothing_reads_names_the_nearest(requant, name, nearest):
    Model().save(requant.source)
    message = requant.refuse(name, WRONG_USAGE).lower().replace(name, "")
    assert any(word in message for word in nearest)
