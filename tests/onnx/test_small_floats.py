"""nf4 and fp4 as MatMulBnb4, and the 8-bit floats behind DequantizeLinear."""

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

from onnx_models import (
    F16,
    F32,
    SQUARE_AND_OBLONG,
    constant_inputs,
    heavy_tailed_weights,
    matmul,
    matmuls,
    nodes,
    op_counts,
    weights,
)
from onnx_tools import assert_same_bytes, assert_same_nodes
from program import WRONG_USAGE

BNB_TYPES = {"fp4": MatMulBnb4Quantizer.FP4, "nf4": MatMulBnb4Quantizer.NF4}
FP8_TYPES = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}

# Relative RMS error with normal weights: 0.092 and 0.12 for the two codebooks in blocks of 64, and
# about 0.21 / 2^m for a float with m bits of mantissa.
TOLERANCE = {"nf4": 0.12, "fp4": 0.16, "fp8_e4m3": 0.035, "fp8_e5m2": 0.07}


def with_zeros(k, n, dtype=F32):
    values = heavy_tailed_weights(k, n, dtype)
    values[:, 1] = values[:64, 2] = 0
    return values


@pytest.mark.parametrize("name", TOLERANCE)
@pytest.mark.parametrize("shape", [(64, 64), (192, 40)], ids=str)
def test_the_runtime_computes_the_product(requant, name, shape):
    result = requant.convert(matmul(weights(*shape), opset=19), name, TOLERANCE[name])
    expected = ["MatMulBnb4"] if name in BNB_TYPES else ["DequantizeLinear", "MatMul"]
    assert sorted(op_counts(result.model)) == expected


@pytest.mark.parametrize("name", BNB_TYPES)
@pytest.mark.parametrize(("block", "dtype"), [(64, F32), (16, F32), (256, F32), (64, F16)], ids=str)
def test_four_bits_have_the_peers_bytes(requant, name, block, dtype):
    values = [with_zeros(k, n, dtype) for k, n in [(256, 64), (768, 33)]]
    source = matmuls(values)
    # requant widens halves, for which the runtime's CPU provider lacks the operator.
    peer = MatMulBnb4Quantizer(matmuls(w.astype(F32) for w in values), BNB_TYPES[name], block)
    peer.process()
    ours = requant.quantize(source, name if block == 64 else f"{name} --block-size {block}")
    assert_same_nodes(ours.model, peer.model.model, "MatMulBnb4")


def test_a_weight_that_the_block_does_not_divide_stays_float(requant):
    result = requant.convert(matmuls([weights(128, 40), weights(96, 40)]), "nf4", TOLERANCE["nf4"])
    assert op_counts(result.model) == {"MatMulBnb4": 1, "MatMul": 1}
    assert "64" in result.why_float("w1")


@pytest.mark.parametrize("name", FP8_TYPES)
@pytest.mark.parametrize("shape", SQUARE_AND_OBLONG, ids=str)
def test_eight_bits_are_the_nearest_under_a_scale_for_each_column(requant, name, shape):
    w, dtype = with_zeros(*shape), FP8_TYPES[name]
    model = requant.quantize(matmul(w, opset=19), name).model
    (node,) = nodes(model, "DequantizeLinear")
    codes, scales, *_ = constant_inputs(model, node)
    peaks = np.abs(w).max(0)
    exact = peaks / np.float32(ml_dtypes.finfo(dtype).max)
    assert_same_bytes([scales[peaks > 0]], [exact[peaks > 0]])
    assert (codes.dtype, (scales > 0).all()) == (dtype, True)
    np.testing.assert_array_equal(codes.astype(F32), (w / scales).astype(dtype).astype(F32))


@pytest.mark.parametrize("name", FP8_TYPES)
def test_eight_bits_from_halves(requant, name):
    requant.convert(matmul(weights(96, 40, dtype=F16), opset=19), name, TOLERANCE[name])


def test_fp8_is_e5m2(requant):
    source = matmul(weights(96, 40), opset=19)
    assert requant.quantize(source, "fp8").model == requant.quantize(source, "fp8_e5m2").model


def test_eight_bits_need_opset_19(requant):
    assert "19" in requant.refuse(matmul(weights(96, 40), opset=18), "fp8_e4m3")


@pytest.mark.parametrize("arguments", ["nf4 --qdq", "fp8_e4m3 --block-size 32", "W4A4_MXFP4"])
def test_what_has_no_form_in_onnx_is_refused(requant, arguments):
    requant.refuse(matmul(weights(64, 64), opset=21), arguments, WRONG_USAGE)
