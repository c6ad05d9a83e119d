"""--ops conv: kernels as int8 behind DequantizeLinear, whatever TYPE the products get."""

import numpy as np
import pytest

from onnx_models import (
    F16,
    F32,
    TYPE_NAMES,
    build,
    constant_inputs,
    float_weights,
    integer_weights,
    nodes,
    opsets,
    weights,
)
from onnx_tools import evaluate, relative_error

# The largest of a whole kernel's values is near 4 deviations: 4 / 127 / sqrt(12) is 0.009.
INT8_KERNEL = 0.012

# Operator, groups, input channels and the shape of the kernel.
LAYERS = {
    "1-D": ("Conv", 1, 16, (24, 16, 3)),
    "2-D square": ("Conv", 1, 16, (16, 16, 3, 3)),
    "pointwise": ("Conv", 1, 33, (35, 33, 1, 1)),
    "depthwise": ("Conv", 48, 48, (48, 1, 5, 5)),
    "transposed 1-D": ("ConvTranspose", 1, 24, (24, 16, 4)),
    "transposed square": ("ConvTranspose", 1, 16, (16, 16, 3, 3)),
    "transposed in groups": ("ConvTranspose", 2, 24, (24, 12, 5)),
}


def convolution(op, groups, channels, kernel, opset):
    real, axes = TYPE_NAMES[kernel.dtype], kernel.ndim - 2
    return build(
        f"""({real}[1, {channels}{", 12" * axes}] x) => ({real}[1, ?{", ?" * axes}] y) {{
            y = {op}<group = {groups}>(x, kernel)
        }}""",
        opset=opset,
        kernel=kernel,
    )


@pytest.mark.parametrize(
    ("opset", "dtype"), [(11, F32), (13, F32), (11, F16), (13, F16), (19, F16)], ids=str
)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_kernel_becomes_int8_without_a_change_of_opset(requant, layer, opset, dtype):
    op, groups, channels, shape = LAYERS[layer]
    source = convolution(op, groups, channels, weights(*shape, dtype=dtype), opset)
    model = requant.convert(source, "int4 --ops conv", within=INT8_KERNEL).model
    codes, scales, *_ = constant_inputs(model, *nodes(model, "DequantizeLinear"))
    assert (codes.dtype, codes.size) == (np.int8, np.prod(shape))
    assert scales.size in (shape[:2] if opset >= 13 else [1])
    assert (opsets(model)[""], float_weights(model)) == (opset, [])


@pytest.mark.parametrize("type_name", ["int4", "int8-dynamic"])
def test_from_opset_13_a_faint_channel_keeps_its_precision(requant, type_name):
    kernel = weights(16, 16, 3, 3) * np.geomspace(1e-3, 1, 16, dtype=F32).reshape(16, 1, 1, 1)
    source = convolution("Conv", 1, 16, kernel, opset=13)
    model = requant.convert(source, f"{type_name} --ops conv", within=INT8_KERNEL).model
    faint, exact = (evaluate(each)["y"][0, 0] for each in (model, source))
    assert 0 < relative_error(faint, exact) <= INT8_KERNEL


def test_a_shared_kernel_is_stored_once_and_biases_and_attributes_stay(requant):
    source = build(
        """(float[1, 16, 30] x) => (float[1, 24, ?] strided, float[1, 24, ?] dilated) {
            strided = Conv<strides = [2], pads = [1, 1]>(x, kernel, bias)
            dilated = Conv<dilations = [3]>(x, kernel)
        }""",
        kernel=weights(24, 16, 3),
        bias=weights(24),
    )
    model = requant.convert(source, "int8 --ops all", within=INT8_KERNEL).model
    assert (float_weights(model), len(integer_weights(model))) == ([], 1)


def test_an_opset_without_dequantize_linear_is_refused(requant):
    source = convolution("Conv", 1, 16, weights(24, 16, 3), opset=9)
    assert "opset" in requant.refuse(source, "int8 --ops conv")


@pytest.mark.parametrize("job", ["q8", "int8-dynamic --ops conv"])
@pytest.mark.parametrize("layer", LAYERS)
def test_dynamic_types_multiply_as_integers_where_that_is_no_slower(requant, layer, job):
    op, groups, channels, shape = LAYERS[layer]
    source = convolution(op, groups, channels, weights(*shape), opset=13)
    model = requant.convert(source, job, within=0.02).model
    assert len(nodes(model, "ConvInteger")) == (op == "Conv" and groups == 1)


def test_an_integer_conv_keeps_its_bias_and_attributes(requant):
    source = build(
        """(float[1, 16, 30] x) => (float[1, 24, ?] y) {
            y = Conv<strides = [2], pads = [1, 2]>(x, w, b)
        }""",
        w=weights(24, 16, 3),
        b=5 * weights(24),
    )
    assert nodes(requant.convert(source, "q8", within=0.02).model, "ConvInteger")
