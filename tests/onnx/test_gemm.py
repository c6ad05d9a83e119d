"""Gemm, whose attributes and bias must survive the change of operator."""

import pytest

from onnx_models import (
    F16,
    F32,
    SQUARE_AND_OBLONG,
    TYPE_NAMES,
    build,
    float_weights,
    matmul,
    weights,
)
from onnx_tools import Blocks, assert_same_nodes

VARIANTS = {
    "no bias": {},
    "bias": {"bias": "N"},
    "transB": {"bias": "N", "transB": 1},
    "transA": {"bias": "N", "transA": 1},
    "alpha": {"bias": "N", "alpha": 0.75},
    "alpha without bias": {"alpha": -2.0},
    "beta": {"bias": "N", "beta": 0.5},
    "beta of zero": {"bias": "N", "beta": 0.0},
    "one bias for all": {"bias": "1"},
    "a bias for each row": {"bias": "M1"},
    "a bias for each value": {"bias": "MN"},
    "everything": {"bias": "1N", "transA": 1, "transB": 1, "alpha": 1.5, "beta": -2.0},
}


def gemm(w, bias="", opset=21, **attributes):
    """`w` is [K, N] whatever `transB` says, and `bias` spells a shape with M, N and 1."""
    (k, n), real = w.shape, TYPE_NAMES[w.dtype]
    m = k  # So that ignoring transA gives wrong values, which no check of shapes would notice.
    initializers = {"w": w.T if attributes.get("transB") else w}
    if bias:
        shape = [{"M": m, "N": n, "1": 1}[letter] for letter in bias]
        initializers["bias"] = weights(*shape, dtype=w.dtype, seed=1)
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    node = f"y = Gemm{f'<{listed}>' if listed else ''}(x, {', '.join(initializers)})"
    text = f"({real}[{m}, {k}] x) => ({real}[{m}, {n}] y) {{ {node} }}"
    return build(text, opset=opset, **initializers)


@pytest.mark.parametrize("arguments", ["int8", "int8 --qdq", "int8-dynamic"])
@pytest.mark.parametrize("shape", SQUARE_AND_OBLONG, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_computes_what_it_did(requant, variant, shape, arguments):
    model = requant.convert(gemm(weights(*shape), **VARIANTS[variant]), arguments).model
    assert "w" not in float_weights(model)


@pytest.mark.parametrize("type_name", ["int8", "int8-dynamic"])
@pytest.mark.parametrize(("dtype", "opset"), [(F16, 21), (F32, 11)], ids=str)
def test_the_added_nodes_suit_the_models_type_and_opset(requant, dtype, opset, type_name):
    source = gemm(weights(96, 40, dtype=dtype), opset=opset, **VARIANTS["everything"])
    assert float_weights(requant.convert(source, type_name).model) == []


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("blocks", [Blocks(2, 16), Blocks(), Blocks(8, 64, True)], ids=str)
def test_the_weight_has_the_peers_bytes_for_the_same_matmul(requant, blocks, transposed):
    w = weights(77, 33)
    ours = requant.convert(gemm(w, transB=transposed), str(blocks)).model
    assert_same_nodes(ours, blocks.by_peer(matmul(w)), "MatMulNBits")


@pytest.mark.parametrize("type_name", ["int8", "int8-dynamic"])
def test_a_bias_may_be_computed_or_left_empty(requant, type_name):
    source = build(
        """(float[M, 96] x, float[M, 40] residual) => (float[M, 40] sum, float[M, 40] plain) {
            sum = Gemm<beta = 0.5>(x, w, residual)
            plain = Gemm(x, w, "")
        }""",
        w=weights(96, 40),
    )
    assert float_weights(requant.convert(source, type_name).model) == []
