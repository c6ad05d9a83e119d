"""--effort high: a wider search for the scales of blocks."""

import numpy as np
import pytest

from onnx_models import F16, F32, heavy_tailed_weights, matmul, op_counts
from onnx_tools import Blocks, evaluate, relative_error

RAGGED = 77
CASES = [
    (Blocks(2, 16), F32, 128),
    (Blocks(2, 32, symmetric=True), F16, RAGGED),
    (Blocks(2, 32, qdq=True), F32, RAGGED),
    (Blocks(4, 32), F32, RAGGED),
    (Blocks(4, 32), F16, 128),
    (Blocks(4, 128, symmetric=True), F32, 300),
    (Blocks(4, 32, qdq=True), F16, RAGGED),
    (Blocks(4, 64, symmetric=True, qdq=True), F32, 128),
]


def layer(blocks, dtype, k):
    w = heavy_tailed_weights(k, 36, dtype)
    return w, matmul(w, opset=25 if blocks.bits == 2 else 21)


@pytest.mark.parametrize(("blocks", "dtype", "k"), CASES, ids=str)
def test_the_runtime_finds_weights_that_are_nearer_in_a_file_as_large(requant, blocks, dtype, k):
    w, source = layer(blocks, dtype, k)

    def outcome(effort):
        model = requant.quantize(source, f"{blocks} --effort {effort}").model
        (decoded,) = evaluate(model, x=np.eye(k, dtype=dtype)).values()
        return relative_error(decoded, w), (requant.output.stat().st_size, op_counts(model))

    (usual_error, usual_form), (error, form) = outcome("reference"), outcome("high")
    assert error < 0.98 * usual_error
    assert form == usual_form


@pytest.mark.parametrize("k", [3, 35])
@pytest.mark.parametrize("blocks", [Blocks(4, 32), Blocks(4, 128, True), Blocks(2, 16)], ids=str)
def test_the_padding_of_a_partial_block_does_not_sway_the_search(requant, blocks, k):
    w, source = layer(blocks, F32, k)
    partial = slice(k - k % blocks.size, k)

    def error(effort):
        requant.quantize(source, f"{blocks} --effort {effort}")
        (decoded,) = evaluate(requant.output, x=np.eye(k, dtype=F32)).values()
        return relative_error(decoded[partial], w[partial])

    assert error("high") < error("reference")


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize(("blocks", "dtype", "k"), CASES[1::2], ids=str)
def test_both_backends_write_the_same_bytes(requant, blocks, dtype, k):
    _, source = layer(blocks, dtype, k)
    requant.quantize(source, f"{blocks} --effort high")
    on_cpu = requant.output.read_bytes()
    report = requant.quantize(source, f"{blocks} --effort high --backend gpu").report
    assert requant.output.read_bytes() == on_cpu
    assert (report["backend"], report["redone_on_cpu"]) == ("gpu", 0)
