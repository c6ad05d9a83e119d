"""--qdq: blocked DequantizeLinear, with no operator from outside the standard."""

import pytest

from onnx_models import (
    F16,
    F32,
    SQUARE_AND_OBLONG,
    awkward_weights,
    build,
    constant_inputs,
    float_weights,
    matmul,
    matmuls,
    nodes,
    op_counts,
    opsets,
    weights,
)
from onnx_tools import Blocks, assert_same_bytes, assert_same_nodes, evaluate


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
def test_bytes_equal_the_peers(requant, size, symmetric, dtype):
    # Nibbles are packed over the whole tensor, so with an odd N a byte spans two rows.
    shapes = [(2 * size, 64), (3 * size, 7), (size + 3, 1), (size + 1, 1031), (1283, 18)]
    source = matmuls((awkward_weights(k, n, size, dtype) for k, n in shapes), opset=21)
    blocks = Blocks(4, size, symmetric, qdq=True)
    ours, peer = requant.quantize(source, str(blocks)).model, blocks.by_peer(source)
    assert_same_nodes(ours, peer, "DequantizeLinear")
    # Both as a user runs them: ONNX Runtime fuses each pair into MatMulNBits at accuracy level 4.
    assert_same_bytes(list(evaluate(ours).values()), list(evaluate(peer).values()))


@pytest.mark.parametrize("mode", ["", "--symmetric"])
@pytest.mark.parametrize(("type_name", "opset"), [("int2", 25), ("int4", 21), ("int8", 21)])
def test_every_width_runs_on_standard_operators(requant, type_name, opset, mode):
    source = matmuls((weights(k, n) for k, n in [*SQUARE_AND_OBLONG, (77, 36)]), opset)
    model = requant.convert(source, f"{type_name} --qdq {mode}").model
    assert op_counts(model) == {"DequantizeLinear": 3, "MatMul": 3}
    assert opsets(model) == {"": opset}
    assert float_weights(model) == []


@pytest.mark.parametrize(("type_name", "opset"), [("int2", 25), ("int4", 21), ("int8", 21)])
def test_rows_that_end_inside_a_byte_survive_the_optimizer(requant, type_name, opset):
    # ONNX Runtime repacks the codes for MatMulNBits on load, and garbles such rows at two bits.
    source = matmuls((weights(64, n) for n in (64, 33, 34)), opset)
    assert "w0" not in float_weights(requant.convert(source, f"{type_name} --qdq").model)


@pytest.mark.parametrize(("k", "n"), [*SQUARE_AND_OBLONG, (77, 33)])
def test_a_transposed_weight_keeps_its_orientation_with_blocks_along_k(requant, k, n):
    w = weights(k, n)
    text = f"(float[M, {k}] x) => (float[M, {n}] y) {{ y = Gemm<transB = 1>(x, w) }}"
    ours = requant.convert(build(text, opset=21, w=w.T), "int4 --qdq").model
    peer = Blocks(qdq=True).by_peer(matmul(w, opset=21))
    assert_same_bytes(
        [tensor.T for tensor in constant_inputs(ours, *nodes(ours, "DequantizeLinear"))],
        constant_inputs(peer, *nodes(peer, "DequantizeLinear")),
    )


@pytest.mark.parametrize("type_name", ["int4", "int8"])
def test_tables_and_kernels_need_no_other_domain(requant, type_name):
    source = build(
        """(float[1, 16, 20] signal) => (float[4, 50] rows, float[1, 24, 18] y) {
            ids = Constant<value = int64[4] {0, 7, 69, -2}>()
            rows = Gather(table, ids)
            y = Conv(signal, kernel)
        }""",
        opset=21,
        table=weights(70, 50),
        kernel=weights(24, 16, 3),
    )
    model = requant.convert(source, f"{type_name} --qdq --ops all").model
    assert opsets(model) == {"": 21}
    assert float_weights(model) == []


@pytest.mark.parametrize(
    ("arguments", "opset"),
    [("int4", 11), ("int4", 20), ("int8", 20), ("int2", 24), ("int4 --tensor-type w=int2", 21)],
)
def test_an_older_opset_is_refused_with_the_way_to_convert_it(requant, arguments, opset):
    message = requant.refuse(matmul(weights(64, 64), opset), f"{arguments} --qdq")
    assert "opset" in message
    assert "version_converter" in message
