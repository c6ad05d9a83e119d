"""The types of transformers.js."""

import json

import numpy as np
import onnx
import pytest

from onnx_models import (
    F16,
    build,
    constant,
    constant_inputs,
    float_weights,
    nodes,
    tensors,
    weights,
)
from onnx_tools import (
    Blocks,
    assert_computes,
    assert_same_nodes,
    dynamic_by_peer,
    evaluate,
    load,
)

ENCODER = build(
    """(int64[6] ids, float[6, 64] x) => (float[6, 40] y) {
        e = Gather(table, ids)
        s = Add(e, x)
        h = MatMul(s, up)
        r = Relu(h)
        y = MatMul(r, down)
    }""",
    table=weights(50, 64),
    up=weights(64, 128),
    down=weights(128, 40),
)
IDS = np.array([3, 1, 49, 0, 7, 7])
SET = {
    "fp16": 2e-3,
    "quantized": 0.03,
    "int8": 0.04,
    "uint8": 0.03,
    "q4": 0.17,
    "q4f16": 0.17,
    "bnb4": 0.17,
}


@pytest.fixture
def web(requant):
    requant.save(ENCODER)
    requant.output = requant.folder / "onnx"
    requant.run("web")
    return lambda suffix: requant.output / f"in_{suffix}.onnx"


def test_the_set_has_the_names_that_transformers_js_loads(requant, web):
    assert set(requant.output.iterdir()) == {web(it) for it in SET}
    for suffix, within in SET.items():
        onnx.checker.check_model(web(suffix), full_check=True)
        assert_computes(web(suffix), ENCODER, within, ids=IDS)


@pytest.mark.parametrize("name", ["fp16", "q8", "uint8", "q4", "q4f16", "bnb4"])
def test_each_is_also_a_type(requant, web, name):
    requant.output, of_set = requant.folder / "alone.onnx", web(name.replace("q8", "quantized"))
    requant.run(name)
    assert requant.output.read_bytes() == of_set.read_bytes()


def test_the_weights_are_those_of_onnx_runtime_s_quantizers(requant, web):
    peer = Blocks(symmetric=True).by_peer(ENCODER, accuracy_level=4)
    assert_same_nodes(onnx.load(web("q4")), peer, "MatMulNBits")
    peer = dynamic_by_peer(ENCODER, requant.folder, "--reduce-range")
    assert_same_nodes(onnx.load(web("int8")), peer, "MatMulInteger")
    halved = onnx.load(web("q4f16"))
    assert {constant_inputs(halved, it)[1].dtype for it in nodes(halved, "MatMulNBits")} == {F16}
    assert float_weights(halved) == ["table_as_F16"]


def test_a_member_with_nothing_to_quantize_is_a_copy_and_external_data_has_its_name(requant):
    requant.save(build("(float[2, 900] x) => (float[2, 900] y) { y = Add(x, b) }", b=weights(900)))
    requant.output = requant.folder / "onnx"
    assert "q4 is a copy" in requant.run("web --external-data").stderr
    assert (requant.output / "in_q4.onnx_data").exists()
    load(requant.output / "in_fp16.onnx", optimize=True)


GRAPHS = {
    "operators that need F32": """(float[4, 8] x) => (float[4, 16] y, int64[4, 2] i) {
        axis = Constant<value_int = 1>()
        k = Constant<value_ints = [2]>()
        scales = Constant<value_floats = [1.0, 2.0]>()
        h = MatMul(x, w)
        c = CumSum(h, axis)
        v, i = TopK(x, k)
        m = Max(c, x)
        y = Resize(m, , scales)
    }""",
    "floats from no float": """(float[4, 8] x) => (float[4, 8] y) {
        shape = Shape(x)
        low = ConstantOfShape<value = float[1] {-3e38}>(shape)
        zeros = ConstantOfShape(shape)
        is = Less(x, zeros)
        ones = Cast<to = 1>(is)
        none = Mul(low, zeros)
        h = MatMul(x, w)
        chosen = Where(is, h, none)
        y = Add(chosen, ones)
    }""",
    "sums and squares past the range of F16": """(float[4, 8] x) => (float[4, 8] y) {
        two = Constant<value_float = 2.0>()
        large = Constant<value_float = 1000.0>()
        h = MatMul(x, w)
        scaled = Mul(h, large)
        squares = Pow(scaled, two)
        mean = ReduceMean<axes = [1]>(squares)
        size = Sqrt(mean)
        y = Div(scaled, size)
    }""",
    "an output that is read again": """(float[4, 8] x) => (float[4, 8] h, float[4, 8] y) {
        h = MatMul(x, w)
        m = Min(h, x)
        y = Add(h, m)
    }""",
    "subgraphs": """(float[4, 8] x) => (float[4, 8] y, float[3, 4, 8] steps) {
        n = Constant<value_int = 3>()
        yes = Constant<value = bool {1}>()
        last, steps = Loop(n, yes, x) <body = body (int64 i, bool go, float[4, 8] h)
            => (bool on, float[4, 8] next, float[4, 8] each) {
            on = Identity(go)
            next = MatMul(h, w)
            each = Max(next, x)
        }>
        y = If(yes) <
            then_branch = a () => (float[4, 8] p) { p = Add(last, x) },
            else_branch = b () => (float[4, 8] q) { q = MatMul(x, w) }
        >
    }""",
}


@pytest.mark.parametrize("is_inferred", [False, True])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_computes_the_same_in_f16(requant, name, is_inferred):
    source = build(GRAPHS[name], w=weights(8, 8))
    source = onnx.shape_inference.infer_shapes(source) if is_inferred else source
    model = requant.quantize(source, "fp16").model
    assert constant(model, "w_as_F16").dtype == F16
    assert "w" not in dict(tensors(model))
    found, expected = evaluate(requant.output), evaluate(source)
    for output, values in expected.items():
        assert found[output].dtype == values.dtype
        np.testing.assert_allclose(found[output], values, atol=0.02)


def test_the_summary_says_when_an_accuracy_level_would_be_faster(requant):
    requant.save(ENCODER)
    for slow in ("int4", "int8 --accuracy-level 0"):
        assert "--accuracy-level 4" in requant.run(slow).stderr
    assert "--block-size is 32, 64 or 128" in requant.run("int2 --block-size 16").stderr
    for fast in ("int8", "int2", "q4", "int8-dynamic"):
        assert "notes" not in json.loads(requant.run(f"{fast} --json").stdout)["outputs"][0]
