"""Where a weight may be found, and who else may read it.

The peer leaves many of these graphs in float, or writes a model that does not load.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_models import (
    F16,
    F32,
    SQUARE_AND_OBLONG,
    beside,
    build,
    constant,
    float_weights,
    integer_weights,
    matmul,
    nodes,
    op_counts,
    weights,
    with_constant_nodes,
)
from onnx_tools import Blocks, assert_same_bytes, assert_same_nodes, evaluate


@pytest.fixture(params=["int8", "int8 --qdq", "int8-dynamic"])
def scheme(request):
    """Each way of rewriting a product, at the width that makes a slip easiest to see."""
    return request.param


def product(k, n, body, **initializers):
    return build(f"(float[M, {k}] x) => (float[M, {n}] y) {{ {body} }}", opset=21, **initializers)


def beside_a_plain_product(model):
    return beside(model, matmul(weights(64, 64)))


def test_a_weight_in_a_constant_node(requant, scheme):
    model = requant.convert(with_constant_nodes(matmul(weights(96, 40), opset=21)), scheme).model
    assert float_weights(model) == []


@pytest.mark.parametrize(("k", "n"), SQUARE_AND_OBLONG)
@pytest.mark.parametrize(
    ("steps", "transposed", "stored_as"),
    [
        ("b = Transpose(w)", True, F32),
        ("b = Transpose<perm = [1, 0]>(w)", True, F32),
        ("b = Transpose<perm = [0, 1]>(w)", False, F32),
        ("t = Transpose(w) b = Transpose(t)", False, F32),
        ("b = Identity(w)", False, F32),
        ("b = Cast<to = 1>(w)", False, F16),
        ("i = Identity(w) c = Cast<to = 1>(i) b = Transpose(c)", True, F16),
    ],
    ids=str,
)
def test_a_weight_behind_other_nodes(requant, scheme, steps, transposed, stored_as, k, n):
    w = weights(k, n, dtype=stored_as)
    source = product(k, n, f"{steps} y = MatMul(x, b)", w=w.T if transposed else w)
    assert float_weights(requant.convert(source, scheme).model) == []


def test_the_nodes_before_a_weight_go_with_it(requant):
    w = weights(96, 40, dtype=F16)
    source = product(96, 40, "c = Cast<to = 1>(w) b = Transpose(c) y = MatMul(x, b)", w=w.T)
    model = requant.convert(source, "int4").model
    assert op_counts(model) == {"MatMulNBits": 1}
    assert_same_nodes(model, Blocks().by_peer(matmul(w.astype(F32))), "MatMulNBits")


def test_a_weight_cast_down_to_f16(requant, scheme):
    source = build(
        "(float16[M, 96] x) => (float16[M, 40] y) { b = Cast<to = 10>(w) y = MatMul(x, b) }",
        opset=21,
        w=weights(96, 40),
    )
    assert float_weights(requant.convert(source, scheme).model) == []


def test_a_cast_that_changes_the_values_is_not_looked_through(requant, scheme):
    body = "whole = Cast<to = 6>(w) b = Cast<to = 1>(whole) y = MatMul(x, b)"
    source = beside_a_plain_product(product(64, 64, body, w=weights(64, 64) * 10))
    assert float_weights(requant.convert(source, scheme).model) == ["w"]


@pytest.mark.parametrize(
    ("x", "y"), [("[96]", "[1, 40]"), ("[M, 96]", "[1, M, 40]"), ("[3, M, 96]", "[3, M, 40]")]
)
def test_a_weight_with_a_leading_one_keeps_the_rank_of_the_output(requant, scheme, x, y):
    text = f"(float{x} x) => (float{y} y) {{ y = MatMul(x, w) }}"
    source = build(text, opset=21, w=weights(1, 96, 40))
    assert float_weights(requant.convert(source, scheme).model) == []


@pytest.mark.parametrize(("x", "y"), [("[96]", "[40]"), ("[2, 3, M, 96]", "[2, 3, M, 40]")])
def test_an_activation_of_any_rank(requant, scheme, x, y):
    text = f"(float{x} x) => (float{y} y) {{ y = MatMul(x, w) }}"
    source = build(text, opset=21, w=weights(96, 40))
    assert float_weights(requant.convert(source, scheme).model) == []


@pytest.mark.parametrize(
    ("signature", "operands", "w"),
    [
        ("(float[64, M] x) => (float[64, M] y)", "w, x", weights(64, 64)),
        ("(float[3, M, 64] x) => (float[3, M, 64] y)", "x, w", weights(3, 64, 64)),
        ("(float[M, 2000] x) => (float[M] y)", "x, w", weights(2000)),
        ("(double[M, 64] x) => (double[M, 64] y)", "x, w", weights(64, 64, dtype=np.float64)),
        ("(int32[M, 64] x) => (int32[M, 64] y)", "x, w", np.eye(64, dtype=np.int32)),
    ],
    ids=["first operand", "batch", "vector", "f64", "int32"],
)
def test_a_product_that_no_format_fits_stays_with_a_reason(requant, scheme, signature, operands, w):
    unfit = build(f"{signature} {{ [unfit] y = MatMul({operands}) }}", opset=21, w=w)
    assert "nothing to" in requant.refuse(unfit, scheme)
    result = requant.convert(beside_a_plain_product(unfit), scheme)
    assert_same_bytes([constant(result.model, "w")], [w])
    assert result.why_float("w")


def test_a_product_inside_a_function_stays(requant, scheme):
    source = build(
        """(float[M, 96] x) => (float[M, 40] y) { y = local.Linear(x, w) }
        <domain: "local", opset_import: ["" : 21]>
        Linear(a, b) => (c) { c = MatMul(a, b) }""",
        opset=21,
        w=weights(96, 40),
    )
    result = requant.convert(beside_a_plain_product(source), scheme)
    assert result.model.functions == source.functions
    assert result.why_float("w")


def test_an_operator_of_another_domain_is_not_taken_for_its_namesake(requant, scheme):
    source = build(
        """(float[64, 64] x) => (float[64, 64] y) { y = local.MatMul(x, w) }
        <domain: "local", opset_import: ["" : 21]>
        MatMul(a, b) => (c) { c = Add(a, b) }""",
        opset=21,
        w=weights(64, 64),
    )
    assert float_weights(requant.convert(beside_a_plain_product(source), scheme).model) == ["w"]


def test_a_gru_stays(requant, scheme):
    source = build(
        "(float[5, 1, 32] x) => (float[5, 1, 1, 32] y) { y = GRU<hidden_size = 32>(x, w, r) }",
        opset=21,
        w=weights(1, 96, 32, seed=1),
        r=weights(1, 96, 32, seed=2),
    )
    result = requant.convert(beside_a_plain_product(source), f"{scheme} --ops all")
    assert float_weights(result.model) == ["r", "w"]
    assert result.why_float("w")


def test_a_weight_shared_by_several_products_is_stored_once(requant, scheme):
    body = (
        "a = MatMul(x, w) alias = Identity(w) b = MatMul(x, alias) c = Gemm(x, w) y = Sum(a, b, c)"
    )
    model = requant.convert(product(96, 40, body, w=weights(96, 40)), scheme).model
    assert (float_weights(model), len(integer_weights(model))) == ([], 1)


def test_a_weight_used_in_both_orientations(requant, scheme):
    body = "a = MatMul(x, w) b = Gemm<transB = 1>(x, w) y = Add(a, b)"
    model = requant.convert(product(64, 64, body, w=weights(64, 64)), scheme).model
    assert float_weights(model) == []


@pytest.mark.parametrize(
    ("output", "node"),
    [("copy", "copy = Abs(w)"), ("w", ""), ("b", "")],
    ids=["another operator", "graph output", "graph output on the way"],
)
def test_another_reader_of_a_weight_still_gets_the_exact_values(requant, scheme, output, node):
    w = np.abs(weights(96, 40))
    source = build(
        f"""(float[M, 96] x) => (float[M, 40] y, float[96, 40] {output}) {{
            b = Identity(w) y = MatMul(x, b) {node}
        }}""",
        opset=21,
        w=w,
    )
    model = requant.convert(source, scheme).model
    assert len(integer_weights(model)) == 1
    assert_same_bytes([evaluate(model)[output]], [w])


def test_new_names_avoid_those_already_taken(requant, scheme):
    plain = matmul(weights(96, 40), opset=21)
    first = requant.quantize(plain, scheme).model.graph
    values = {name for node in first.node for name in (*node.input, *node.output)}
    # Take every name that the first run made up, for values and for nodes.
    for name in sorted(values - {"x", "y", "w", ""}):
        plain.graph.node.append(helper.make_node("Neg", ["x"], [name]))
        plain.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["M", 96]))
    for name in sorted({node.name for node in first.node} - {"product", ""}):
        plain.graph.node.append(helper.make_node("Neg", ["x"], [f"unused {name}"], name=name))
    assert float_weights(requant.convert(plain, scheme).model) == []


def test_an_initializer_named_like_the_scales_keeps_its_values(requant):
    body = "unscaled = MatMul(x, w) y = Mul(unscaled, w_scales)"
    source = product(96, 40, body, w=weights(96, 40), w_scales=weights(40))
    model = requant.convert(source, "int8").model
    assert_same_bytes([constant(model, "w_scales")], [weights(40)])


@pytest.mark.parametrize(("ir_version", "opset"), [(3, 8), (8, 17)])
def test_a_weight_that_is_also_an_input_is_quantized(requant, ir_version, opset):
    source = build(
        """(float[M, 96] x, float[96, 40] overridable, float[40] bias) => (float[M, 40] y) {
            y = Gemm<alpha = 0.5>(x, overridable, bias)
        }""",
        opset=opset,
        overridable=weights(96, 40),
        bias=weights(40),
    )
    source.ir_version = ir_version
    result = requant.convert(source, "int8")
    assert result.model.ir_version == ir_version
    assert "overridable" not in [value.name for value in result.model.graph.input]
    # IR version 3 lists every initializer as an input, so there no caller loses anything.
    warned = any("overridable" in warning for warning in result.report["warnings"])
    assert warned == (ir_version > 3)


def test_declared_types_of_a_weight_do_not_outlive_it(requant, scheme):
    source = product(96, 40, "b = Transpose(w) y = MatMul(x, b)", w=weights(40, 96))
    source.graph.value_info.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in {"w": [40, 96], "b": [96, 40]}.items()
    )
    graph = requant.convert(source, scheme).model.graph
    computed = {name for node in graph.node for name in node.output}
    assert {value.name for value in graph.value_info} <= computed


def test_an_empty_weight_stays(requant, scheme):
    text = "(float[M, 64] x) => (float[M, 64] y) { e = MatMul(x, w) y = Concat<axis = 1>(e, x) }"
    source = beside_a_plain_product(build(text, opset=21, w=weights(64, 0)))
    assert nodes(source, "MatMul")[0] in nodes(requant.convert(source, scheme).model, "MatMul")
