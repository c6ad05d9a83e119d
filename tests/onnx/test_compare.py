"""compare and inspect, against numpy on the weights that ONNX Runtime decodes."""

import copy
import json
import subprocess

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, quantize_static
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import (
    MatMulNBitsQuantizer,
    RTNWeightOnlyQuantConfig,
)

from onnx_models import F32, build, constant_inputs, matmul, nodes, weights
from onnx_tools import Blocks, dynamic_by_peer, evaluate
from program import PROGRAM

# Square, where only values show a transposition, and ragged over more than one tile.
SHAPES = pytest.mark.parametrize("shape", [(64, 64), (300, 41)], ids=str)
DYNAMIC = ["int8-dynamic", "int8-dynamic --per-tensor", "int8-dynamic --signed-weights"]


def report(*arguments):
    command = [PROGRAM, *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def assert_figures(requant, source, quantized, w, decoded):
    requant.save(source)
    onnx.save(quantized, requant.output)
    (model,) = report("compare", requant.source, requant.output)["models"]
    x, y = w.astype(np.float64).ravel(), decoded.astype(np.float64).ravel()
    expected = {
        "relative_rms": np.linalg.norm(x - y) / np.linalg.norm(x),
        "largest": np.abs(x - y).max(),
        "cosine": x @ y / np.linalg.norm(x) / np.linalg.norm(y),
    }
    assert model["overall"].pop("weighted") is None
    assert model["overall"] == pytest.approx(expected, rel=1e-4)
    assert (model["tensors"][0]["name"], model["skipped"]) == ("w", [])


def product_with_identity(model, k):
    return evaluate(model, optimize=False, x=np.eye(k, dtype=F32))["y"]


def bnb4(kind):
    def quantize(source, _):
        quantizer = MatMulBnb4Quantizer(copy.deepcopy(source), kind, 64)
        quantizer.process()
        return quantizer.model.model

    return quantize


def rtn(source, _):
    quantizer = MatMulNBitsQuantizer(
        copy.deepcopy(source), block_size=32, algo_config=RTNWeightOnlyQuantConfig()
    )
    quantizer.process()
    return quantizer.model.model


PEERS = {
    "int2": lambda source, _: Blocks(2, 16).by_peer(source),
    "int4": lambda source, _: Blocks().by_peer(source),
    "int8-symmetric": lambda source, _: Blocks(8, 64, symmetric=True).by_peer(source),
    "qdq": lambda source, _: Blocks(qdq=True).by_peer(source),
    "rtn": rtn,
    "fp4": bnb4(0),
    "nf4": bnb4(1),
    "dynamic": dynamic_by_peer,
    "dynamic-per-tensor": lambda source, folder: dynamic_by_peer(source, folder, "--per-tensor"),
}


@SHAPES
@pytest.mark.parametrize("peer", PEERS)
def test_a_peers_file(requant, peer, shape):
    w = weights(*shape)
    source = matmul(w, 21)
    quantized = PEERS[peer](source, requant.folder)
    assert_figures(requant, source, quantized, w, product_with_identity(quantized, len(w)))


@SHAPES
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("arguments", ["int4", "int4 --qdq --symmetric", *DYNAMIC])
def test_a_gemm_of_either_orientation(requant, arguments, transposed, shape):
    (k, n), w = shape, weights(*shape)
    text = f"(float[M, {k}] x) => (float[M, {n}] y) {{ y = Gemm<transB = {transposed}>(x, w) }}"
    source = build(text, opset=21, w=w.T if transposed else w)
    quantized = requant.quantize(source, arguments).model
    assert_figures(requant, source, quantized, w, product_with_identity(quantized, k))


@pytest.mark.parametrize("arguments", ["int2", "int4", "int4 --qdq", *DYNAMIC])
def test_a_table_with_ragged_rows(requant, arguments):
    w = weights(70, 50)
    source = build("(int64[T] ids) => (float[T, 50] y) { y = Gather(w, ids) }", opset=21, w=w)
    quantized = requant.quantize(source, f"{arguments} --ops gather").model
    decoded = evaluate(quantized, optimize=False, ids=np.arange(len(w)))["y"]
    assert_figures(requant, source, quantized, w, decoded)


@pytest.mark.parametrize("arguments", DYNAMIC)
@pytest.mark.parametrize("order", [1, -1], ids=["Gather first", "Gemm first"])
def test_a_tied_table(requant, order, arguments):
    w = weights(70, 50)
    body = " ".join(["y = Gather(w, ids)", "z = Gemm<transB = 1>(x, w)"][::order])
    text = f"(int64[T] ids, float[M, 50] x) => (float[T, 50] y, float[M, 70] z) {{ {body} }}"
    source = build(text, w=w)
    quantized = requant.quantize(source, f"{arguments} --ops all").model
    decoded = evaluate(quantized, optimize=False, ids=np.arange(len(w)))["y"]
    assert_figures(requant, source, quantized, w, decoded)


class OneBatch:
    def __init__(self, x):
        self.batches = [{"x": x}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


@pytest.mark.parametrize(
    ("op", "shape", "axis"), [("MatMul", (8, 8), 1), ("Conv", (8, 8, 3, 3), 0)]
)
def test_a_statically_quantized_operator(requant, op, shape, axis):
    w = weights(*shape)
    text = f"(float[1, 8, 8, 8] x) => (float[N, C, H, W] y) {{ y = {op}(x, w) }}"
    source, batch = build(text, w=w), OneBatch(weights(1, 8, 8, 8))
    quantize_static(
        copy.deepcopy(source), requant.output, batch, QuantFormat.QOperator, per_channel=True
    )
    quantized = onnx.load(requant.output)
    # The operator rounds its result, so the weight is decoded by another.
    codes, scale, zero = constant_inputs(quantized, *nodes(quantized, f"QLinear{op}"))[2:5]
    text = f"() => (float{list(shape)} y) {{ y = DequantizeLinear<axis = {axis}>(c, s, z) }}"
    decoded = evaluate(build(text, c=codes, s=scale, z=zero), optimize=False)["y"]
    assert_figures(requant, source, quantized, w, decoded)


def test_the_page_finds_the_layer_of_a_numbered_weight_by_its_node(requant):
    source, page = matmul(weights(64, 64)), requant.folder / "page.html"
    source.graph.node[0].name = "/encoder/layer.7/query/MatMul"
    requant.quantize(source, "int4")
    (model,) = report("compare", requant.source, requant.output, "--html", page)["models"]
    assert model["tensors"][0]["node"] == source.graph.node[0].name
    assert ">7</b>" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(("flags", "type_name"), [("", "uint8"), ("--signed-weights", "int8")])
def test_inspect_shows_a_dynamic_weight_as_one_tensor(requant, flags, type_name):
    requant.quantize(matmul(weights(96, 40)), f"int8-dynamic {flags}")
    (tensor,) = report("inspect", requant.output)["tensors"]
    assert (tensor["type"], tensor["bytes"]) == (type_name, 40 * (96 + 4 + 1))


def test_inspect_counts_scales_and_zero_points_with_their_weight(requant):
    quantized = Blocks().by_peer(matmul(weights(96, 40)))
    requant.save(quantized)
    parts = constant_inputs(quantized, *nodes(quantized, "MatMulNBits"))
    (tensor,) = report("inspect", requant.source)["tensors"]
    assert (tensor["shape"], tensor["bytes"]) == ([40, 96], sum(part.nbytes for part in parts))
