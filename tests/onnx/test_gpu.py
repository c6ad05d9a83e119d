"""The shaders write the peer's bytes too. Each format costs a compilation, so this is a sample."""

import pytest

from onnx_models import F16, F32, awkward_weights, build, heavy_tailed_weights, matmuls, weights
from onnx_tools import Blocks, assert_same_nodes

SHAPES = [(256, 64), (77, 33), (1283, 1), (40, 1031), (1027, 259)]

pytestmark = pytest.mark.usefixtures("adapter")


@pytest.mark.parametrize(
    ("blocks", "dtype"),
    [
        (Blocks(2, 16), F32),
        (Blocks(2, 64, symmetric=True), F16),
        (Blocks(4, 32), F32),
        (Blocks(4, 32), F16),
        (Blocks(4, 128, symmetric=True), F32),
        (Blocks(8, 256), F16),
        (Blocks(8, 32, symmetric=True), F32),
        (Blocks(4, 32, qdq=True), F32),
    ],
    ids=str,
)
def test_the_shader_alone_writes_the_peers_bytes(requant, blocks, dtype):
    source = matmuls((heavy_tailed_weights(k, n, dtype) for k, n in SHAPES), opset=21)
    result = requant.quantize(source, f"{blocks} --backend gpu")
    op = "DequantizeLinear" if blocks.qdq else "MatMulNBits"
    assert_same_nodes(result.model, blocks.by_peer(source), op)
    assert (result.report["backend"], result.report["redone_on_cpu"]) == ("gpu", 0)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("blocks", [Blocks(), Blocks(4, 128, symmetric=True)], ids=str)
def test_special_blocks_have_the_peers_bytes(requant, blocks, dtype):
    source = matmuls(awkward_weights(k, n, blocks.size, dtype) for k, n in SHAPES[:-1])
    ours = requant.quantize(source, f"{blocks} --backend gpu").model
    assert_same_nodes(ours, blocks.by_peer(source), "MatMulNBits")


@pytest.mark.parametrize("type_name", ["int4", "int8-dynamic"])
def test_every_operator_gives_the_same_file_on_both_backends(requant, type_name):
    source = build(
        """(float[M, 96] x, float[1, 16, 20] signal)
            => (float[M, 40] product, float[M, 40] affine, float[3, 50] rows, float[1, 24, 18] y) {
            product = MatMul(x, w)
            affine = Gemm<transB = 1>(x, transposed)
            ids = Constant<value = int64[3] {0, 7, 69}>()
            rows = Gather(table, ids)
            y = Conv(signal, kernel)
        }""",
        w=weights(96, 40),
        transposed=weights(40, 96),
        table=weights(70, 50),
        kernel=weights(24, 16, 3),
    )
    requant.convert(source, f"{type_name} --ops all --backend cpu")
    on_cpu = requant.output.read_bytes()
    result = requant.quantize(source, f"{type_name} --ops all --backend gpu")
    assert requant.output.read_bytes() == on_cpu
    assert result.report["redone_on_cpu"] == 0


def test_nan_is_refused(requant):
    w = weights(96, 40)
    w[50, 20] = float("nan")
    assert "NaN or infinity" in requant.refuse(matmuls([w]), "int4 --backend gpu")
