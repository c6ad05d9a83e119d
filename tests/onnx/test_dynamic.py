"""int8-dynamic: MatMulInteger with the weights that `quantize_dynamic` writes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_models import (
    F16,
    SQUARE_AND_OBLONG,
    as_uint8,
    awkward_weights,
    build,
    constant_inputs,
    float_weights,
    heavy_tailed_weights,
    matmul,
    matmuls,
    nodes,
    op_counts,
    opsets,
    weights,
)
from onnx_tools import assert_same_bytes, dynamic_by_peer, evaluate, relative_error

SETTINGS = ["", "--per-tensor", "--reduce-range", "--per-tensor --reduce-range"]
SIGNED = ["--signed-weights", "--signed-weights --per-tensor", "--signed-weights --reduce-range"]


def weight_tensors(model):
    """Codes, scales and zero points of the product that each graph input goes into, in order."""
    quantizers = {node.input[0]: node for node in nodes(model, "DynamicQuantizeLinear")}
    found = []
    for value in model.graph.input:
        activation_codes, activation_scale, _ = quantizers[value.name].output
        (product,) = (n for n in nodes(model, "MatMulInteger") if activation_codes in n.input)
        (rescale,) = (n for n in nodes(model, "Mul") if activation_scale in n.input)
        codes, zero_points = constant_inputs(model, product)
        (scales,) = constant_inputs(model, rescale)
        found += [codes, scales.ravel(), zero_points.ravel()]
    return found


def assert_has_the_peers_weights(requant, ours, source, flags):
    """Full-range codes and their zero points are the peer's plus 128, unless asked to be signed."""
    expected = weight_tensors(dynamic_by_peer(source, requant.folder, flags))
    if "--signed-weights" not in flags and "--reduce-range" not in flags:
        expected = [as_uint8(t) if t.dtype == np.int8 else t for t in expected]
    assert_same_bytes(weight_tensors(ours), expected)


@pytest.mark.parametrize("flags", SETTINGS + SIGNED)
def test_bytes_equal_the_peers(requant, flags):
    shapes = [*SQUARE_AND_OBLONG, (77, 33), (300, 1), (1, 19), (40, 1031), (1283, 17)]
    # A block is a whole column here.
    matrices = [awkward_weights(k, n, block=k) for k, n in shapes]
    source = matmuls([*matrices, heavy_tailed_weights(1100, 1050)])
    ours = requant.quantize(source, f"int8-dynamic {flags}").model
    assert_has_the_peers_weights(requant, ours, source, flags)


@pytest.mark.parametrize("flags", SETTINGS)
def test_the_runtime_computes_what_the_peers_model_means(requant, flags):
    # The judge is onnx's reference in numpy, because the runtime may saturate on the peer's model.
    source, x = matmul(heavy_tailed_weights(77, 33)), weights(9, 77)
    requant.quantize(source, f"int8-dynamic {flags}")
    peer = ReferenceEvaluator(dynamic_by_peer(source, requant.folder, flags))
    assert relative_error(evaluate(requant.output, x=x)["y"], *peer.run(None, {"x": x})) < 1e-5


@pytest.mark.parametrize("flags", ["", "--per-tensor"])
@pytest.mark.parametrize("magnitude", [0, 1e-37])
def test_a_scale_below_the_normal_range_is_replaced_as_by_the_peer(requant, magnitude, flags):
    source = matmul(weights(96, 40) * np.float32(magnitude))
    ours = requant.quantize(source, f"int8-dynamic {flags}").model
    assert_has_the_peers_weights(requant, ours, source, flags)


@pytest.mark.parametrize("flags", SETTINGS)
@pytest.mark.parametrize(("k", "n"), SQUARE_AND_OBLONG)
def test_a_transposed_gemm_has_the_peers_bytes(requant, k, n, flags):
    source = build(
        f"(float[M, {k}] x) => (float[M, {n}] y) {{ y = Gemm<transB = 1>(x, w, bias) }}",
        w=weights(n, k),
        bias=weights(n),
    )
    ours = requant.convert(source, f"int8-dynamic {flags}", within=0.025).model
    assert_has_the_peers_weights(requant, ours, source, flags)


@pytest.mark.parametrize("opset", [11, 21])
def test_the_product_runs_on_standard_operators(requant, opset):
    source = matmul(weights(96, 40), opset)
    model = requant.convert(source, "int8-dynamic").model
    assert op_counts(model) == op_counts(dynamic_by_peer(source, requant.folder))
    assert opsets(model) == {"": opset}


def test_products_of_one_activation_share_its_quantizer(requant):
    source = build(
        """(float[2, 9, 64] x) => (float[2, 9, 64] q, float[2, 9, 64] k) {
            q = MatMul(x, wq)
            k = MatMul(x, wk)
        }""",
        wq=weights(64, 64, seed=1),
        wk=weights(64, 64, seed=2),
    )
    counts = op_counts(requant.convert(source, "int8-dynamic").model)
    assert (counts["DynamicQuantizeLinear"], counts["MatMulInteger"]) == (1, 2)


def test_an_f16_model_runs_although_the_activation_quantizer_takes_only_f32(requant):
    model = requant.convert(matmul(weights(96, 40, dtype=F16)), "int8-dynamic").model
    assert float_weights(model) == []


def test_an_opset_without_the_activation_quantizer_is_refused(requant):
    assert "opset" in requant.refuse(matmul(weights(64, 64), opset=10), "int8-dynamic")


def test_with_all_operators_nothing_stays_float_that_the_peer_quantizes(requant):
    source = build(
        "(int64[3] ids) => (float[3, 40] y) { e = Gather(table, ids) y = MatMul(e, w) }",
        table=weights(50, 64),
        w=weights(64, 40),
    )
    ours = requant.quantize(source, "int8-dynamic --per-tensor --ops all").model
    peer = dynamic_by_peer(source, requant.folder, "--per-tensor")
    assert float_weights(ours) == float_weights(peer) == []
