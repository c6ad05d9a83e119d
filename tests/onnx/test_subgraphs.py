"""If, Loop and Scan, whose bodies have weights of their own and see those of outer graphs."""

import numpy as np
import pytest

from onnx_models import add_initializers, build, float_weights, integer_weights, subgraph, weights
from onnx_tools import assert_same_bytes, evaluate

pytestmark = pytest.mark.parametrize("scheme", ["int8", "int8 --qdq", "int8-dynamic"])


def branches(then_body, else_body, **initializers):
    return build(
        f"""(bool flag, float[M, 64] x) => (float[M, 64] y) {{
            y = If<
                then_branch = yes () => (float[M, 64] a) {{ {then_body} }},
                else_branch = no () => (float[M, 64] b) {{ {else_body} }}
            >(flag)
        }}""",
        opset=21,
        **initializers,
    )


def convert_both_branches(requant, source, scheme):
    requant.convert(source, scheme, flag=np.array(True))
    return requant.convert(source, scheme, flag=np.array(False)).model


def test_both_branches_share_an_outer_weight(requant, scheme):
    source = branches("a = MatMul(x, w)", "t = Neg(x) b = Gemm(t, w)", w=weights(64, 64))
    model = convert_both_branches(requant, source, scheme)
    assert (float_weights(model), len(integer_weights(model))) == ([], 1)


def test_branches_may_give_one_name_to_different_weights(requant, scheme):
    source = branches("a = MatMul(x, w)", "b = MatMul(x, w)")
    add_initializers(subgraph(source, "yes"), w=weights(64, 64, seed=1))
    add_initializers(subgraph(source, "no"), w=weights(64, 64, seed=2))
    model = convert_both_branches(requant, source, scheme)
    assert (float_weights(model), len(integer_weights(model))) == ([], 2)


def test_branches_may_give_one_name_to_different_activations(requant, scheme):
    source = branches(
        "t = Abs(x) a = MatMul(t, w)", "t = Neg(x) b = MatMul(t, w)", w=weights(64, 64)
    )
    assert float_weights(convert_both_branches(requant, source, scheme)) == []


def test_a_branch_that_reads_the_floats_keeps_them(requant, scheme):
    w = weights(64, 64)
    source = branches("a = MatMul(x, w)", "sums = ReduceMax(w) b = Mul(x, sums)", w=w)
    model = convert_both_branches(requant, source, scheme)
    assert len(integer_weights(model)) == 1
    actual, exact = (evaluate(each, flag=np.array(False))["y"] for each in (model, source))
    assert_same_bytes([actual], [exact])


def test_new_names_avoid_those_inside_a_branch(requant, scheme):
    taken = "w_Q8 = Neg(x) w_scales = Neg(w_Q8) w_zero_points = Neg(w_scales)"
    source = branches(f"{taken} a = MatMul(w_zero_points, w)", "b = Neg(x)", w=weights(64, 64))
    assert float_weights(convert_both_branches(requant, source, scheme)) == []


def test_a_weight_two_graphs_out_and_transposed_on_the_way(requant, scheme):
    inner = """t = Transpose(w)
        a = If<
            then_branch = inner_yes () => (float[M, 64] c) { c = MatMul(x, t) },
            else_branch = inner_no () => (float[M, 64] d) { d = Neg(x) }
        >(flag)"""
    source = branches(inner, "b = Neg(x)", w=weights(64, 64))
    assert float_weights(convert_both_branches(requant, source, scheme)) == []


def test_a_loop_body_with_a_local_and_an_outer_weight(requant, scheme):
    source = build(
        """(float[M, 64] x) => (float[M, 64] y) {
            trips = Constant<value = int64 {3}>()
            y = Loop<body = body (int64 i, bool c, float[M, 64] sum) => (bool d, float[M, 64] out) {
                d = Identity(c)
                a = MatMul(x, outer)
                b = MatMul(x, local)
                out = Sum(sum, a, b)
            }>(trips, "", x)
        }""",
        opset=21,
        outer=weights(64, 64, seed=1),
    )
    add_initializers(subgraph(source, "body"), local=weights(64, 64, seed=2))
    assert float_weights(requant.convert(source, scheme).model) == []


def test_a_loop_variable_is_not_taken_for_the_outer_weight_that_it_hides(requant, scheme):
    source = build(
        """(float[64, 64] x) => (float[64, 64] y, float[64, 64] z) {
            y = MatMul(x, w)
            trips = Constant<value = int64 {1}>()
            z = Loop<body = body (int64 i, bool c, float[64, 64] w) => (bool d, float[64, 64] out) {
                d = Identity(c)
                out = MatMul(x, w)
            }>(trips, "", x)
        }""",
        opset=21,
        w=weights(64, 64),
    )
    assert float_weights(requant.convert(source, scheme).model) == []


def test_a_scan_body(requant, scheme):
    source = build(
        """(float[3, M, 96] steps) => (float[3, M, 40] y) {
            y = Scan<num_scan_inputs = 1, body = body (float[M, 96] x) => (float[M, 40] step) {
                step = MatMul(x, w)
            }>(steps)
        }""",
        opset=21,
        w=weights(96, 40),
    )
    assert float_weights(requant.convert(source, scheme).model) == []
