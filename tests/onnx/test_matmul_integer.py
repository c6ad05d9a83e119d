"""matmul-integer: products between DequantizeLinear nodes become MatMulInteger, or stay."""

import numpy as np
import pytest

from onnx_models import (
    F16,
    F32,
    SQUARE_AND_OBLONG,
    beside,
    build,
    integer_weights,
    matmul,
    nodes,
    op_counts,
    opsets,
    weights,
    with_constant_nodes,
)
from onnx_tools import assert_same_bytes, evaluate

DYNAMIC = "xq, xs, xz = DynamicQuantizeLinear(x) a = DequantizeLinear(xq, xs, xz)"
STATIC = "xq = QuantizeLinear(x, xs, xz) a = DequantizeLinear(xq, xs, xz)"
WEIGHT = "w = DequantizeLinear(wq, ws, wz)"
MATMUL = "[product] y = MatMul(a, w)"

both_shapes = pytest.mark.parametrize(("k", "n"), SQUARE_AND_OBLONG)


def quantized(rows, columns, *, scales=(), dtype=np.int8, seed=0):
    """Codes `wq`, with scales `ws` and zero points `wz` of the given shape."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    return {
        "wq": random.integers(limits.min, limits.max, (rows, columns), dtype, endpoint=True),
        "ws": np.asarray(random.uniform(0.001, 0.01, scales), F32),
        "wz": np.asarray(random.integers(limits.min + 100, limits.max - 100, scales), dtype),
    }


def graph(k, n, *lines, outputs="", opset=13, **initializers):
    # M equals K, so that ignoring transA gives wrong values and not merely a wrong shape.
    signature = f"(float[{k}, {k}] x) => (float[{k}, {n}] y{outputs and f', {outputs}'})"
    return build(f"{signature} {{ {' '.join(lines)} }}", opset=opset, **initializers)


def plain(k=64, n=64):
    return graph(k, n, DYNAMIC, WEIGHT, MATMUL, **quantized(k, n))


def rewritten(requant, source, **options):
    """Converts a model whose products must all be rewritten, and returns the result."""
    model = requant.convert(source, "matmul-integer", **options).model
    before, after = op_counts(source), op_counts(model)
    assert after["MatMulInteger"] == before["MatMul"] + before["Gemm"]
    assert after["MatMul"] + after["Gemm"] == 0
    assert opsets(model) == opsets(source)
    return model


def assert_left_alone(requant, source, **given):
    assert "nothing to" in requant.refuse(source, "matmul-integer")
    result = requant.quantize(beside(source, plain()), "matmul-integer")
    # ONNX Runtime's optimizer makes this same rewrite, and gets several of these graphs wrong.
    actual, expected = (evaluate(m, optimize=False, **given)["y"] for m in (result.model, source))
    assert_same_bytes([actual], [expected])
    assert op_counts(result.model)["MatMulInteger"] == 1
    assert result.left_alone()["product"]


@both_shapes
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("per_column", [False, True])
def test_either_sign_any_zero_point_and_one_scale_or_one_per_column(
    requant, per_column, dtype, k, n
):
    tensors = quantized(k, n, scales=(n,) if per_column else (), dtype=dtype)
    model = rewritten(requant, graph(k, n, DYNAMIC, WEIGHT, MATMUL, **tensors))
    assert op_counts(model) == {"DynamicQuantizeLinear": 1, "MatMulInteger": 1, "Cast": 1, "Mul": 2}


@both_shapes
@pytest.mark.parametrize("axis", [0, -2])
@pytest.mark.parametrize(
    "product",
    ["t = Transpose<perm = [1, 0]>(w) y = MatMul(a, t)", "y = Gemm<transB = 1>(a, w, bias)"],
    ids=["Transpose", "Gemm"],
)
@pytest.mark.parametrize("in_constant_nodes", [False, True])
def test_the_transposed_weights_that_brevitas_exports(
    requant, in_constant_nodes, product, axis, k, n
):
    weight = f"w = DequantizeLinear<axis = {axis}>(wq, ws, wz)"
    source = graph(k, n, DYNAMIC, weight, product, bias=weights(n), **quantized(n, k, scales=(n,)))
    model = rewritten(requant, with_constant_nodes(source) if in_constant_nodes else source)
    assert op_counts(model)["DequantizeLinear"] + op_counts(model)["Transpose"] == 0
    assert len(integer_weights(model)) == 1


@both_shapes
@pytest.mark.parametrize(
    "product",
    [
        "y = Gemm(a, w, bias)",
        "y = Gemm<alpha = 0.5>(a, w, bias)",
        "y = Gemm<beta = -3.0>(a, w, bias)",
        "y = Gemm<alpha = 2.0, beta = 0.25>(a, w, bias)",
        "t = Transpose<perm = [0, 1]>(w) y = MatMul(a, t)",
        "t = Transpose(w) y = Gemm<transB = 1>(a, t, bias)",
    ],
)
def test_products_that_must_not_transpose_the_codes(requant, product, k, n):
    tensors = quantized(k, n, scales=(n,))
    rewritten(requant, graph(k, n, DYNAMIC, WEIGHT, product, bias=weights(n), **tensors))


@both_shapes
def test_a_transposed_activation(requant, k, n):
    product = "[product] y = Gemm<transA = 1>(a, w)"
    source = beside(graph(k, n, DYNAMIC, WEIGHT, product, **quantized(k, n)), plain())
    result = requant.convert(source, "matmul-integer")
    assert op_counts(result.model)["MatMulInteger"] == 2 or result.left_alone()["product"]


def test_a_gemm_without_a_bias_gets_no_add(requant):
    source = graph(96, 40, DYNAMIC, WEIGHT, "y = Gemm<transB = 1>(a, w)", **quantized(40, 96))
    assert op_counts(rewritten(requant, source))["Add"] == 0


def test_a_quantized_bias(requant):
    lines = ["bias = DequantizeLinear(bq, ws)", "y = Gemm<beta = 0.5>(a, w, bias)"]
    bq = np.arange(-2000, 2000, 100, dtype=np.int32)
    rewritten(requant, graph(96, 40, DYNAMIC, WEIGHT, *lines, bq=bq, **quantized(96, 40)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("inputs", ["wq, ws", 'wq, ws, ""'])
def test_a_missing_zero_point_is_zero(requant, inputs, dtype):
    tensors = quantized(96, 40, scales=(40,), dtype=dtype)
    del tensors["wz"]
    rewritten(requant, graph(96, 40, DYNAMIC, f"w = DequantizeLinear({inputs})", MATMUL, **tensors))


def test_node_names_mean_nothing(requant):
    source = plain()
    misleading = ["MatMul", "Transpose", "DynamicQuantizeLinear", "DequantizeLinear"]
    for node, name in zip(source.graph.node, misleading, strict=True):
        node.name = name
    assert op_counts(rewritten(requant, source))["DynamicQuantizeLinear"] == 1


def test_codes_shared_by_separate_dequantizers_are_stored_once(requant):
    lines = [
        "w1 = DequantizeLinear(wq, ws, wz) y = Gemm<transB = 1>(a, w1)",
        "w2 = DequantizeLinear(wq, ws, wz) z = Gemm<transB = 1, alpha = 3.0>(a, w2)",
    ]
    source = graph(96, 40, DYNAMIC, *lines, outputs="float[96, 40] z", **quantized(40, 96))
    assert len(integer_weights(rewritten(requant, source))) == 1


def test_one_activation_quantizer_serves_products_that_share_a_scale(requant):
    lines = [f"w{p} = DequantizeLinear(q{p}, ws, wz) {p} = MatMul(a, w{p})" for p in "ykv"]
    tensors = quantized(64, 64, scales=(64,))
    del tensors["wq"]
    tensors |= {f"q{p}": quantized(64, 64, seed=ord(p))["wq"] for p in "ykv"}
    source = graph(64, 64, DYNAMIC, *lines, outputs="float[64, 64] k, float[64, 64] v", **tensors)
    assert op_counts(rewritten(requant, source))["DynamicQuantizeLinear"] == 1


@pytest.mark.parametrize(
    ("output", "node"), [("a", ""), ("w", ""), ("z", "z = Neg(a)"), ("z", "z = Neg(w)")]
)
def test_only_dead_dequantizers_are_removed(requant, output, node):
    lines = [DYNAMIC, WEIGHT, "y = Gemm<transB = 1>(a, w)", node]
    source = graph(64, 64, *lines, outputs=f"float[64, 64] {output}", **quantized(64, 64))
    assert op_counts(rewritten(requant, source))["DequantizeLinear"] == 1


@both_shapes
@pytest.mark.parametrize("bounds", ["low, high", "low", '"", high'])
def test_a_clip_on_the_weight_codes_is_folded(requant, bounds, k, n):
    weight = f"clipped = Clip(wq, {bounds}) w = DequantizeLinear(clipped, ws, wz)"
    limits = {"low": np.array(-70, np.int8), "high": np.array(50, np.int8)}
    source = graph(k, n, DYNAMIC, weight, MATMUL, **limits, **quantized(k, n))
    assert op_counts(rewritten(requant, source))["Clip"] == 0


@both_shapes
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("clip", ["", "clipped = Clip(codes, low, high)"], ids=["", "Clip"])
def test_a_float_weight_through_quantize_linear_is_folded(requant, clip, dtype, k, n):
    lines = [
        "codes = QuantizeLinear<axis = 0>(floats, ws, wz)",
        clip,
        f"w = DequantizeLinear<axis = 0>({'clipped' if clip else 'codes'}, ws, wz)",
        "y = Gemm<transB = 1>(a, w)",
    ]
    # Half of these values are ties, and the largest saturate.
    scales = (2.0 ** -(np.arange(n) % 4 + 6)).astype(F32)
    halves = np.random.default_rng(0).integers(-300, 300, (n, k)) / 2
    tensors = {
        "floats": (halves * scales[:, None]).astype(F32),
        "ws": scales,
        "wz": quantized(n, k, scales=(n,), dtype=dtype)["wz"],
        "low": np.array(np.iinfo(dtype).min + 30, dtype),
        "high": np.array(np.iinfo(dtype).max - 20, dtype),
    }
    model = rewritten(requant, graph(k, n, DYNAMIC, *lines, **tensors))
    assert op_counts(model)["QuantizeLinear"] + op_counts(model)["Clip"] == 0
    assert "floats" not in [tensor.name for tensor in model.graph.initializer]


def test_a_clip_on_the_activation_codes_stays_in_the_path(requant):
    activation = """xq, xs, xz = DynamicQuantizeLinear(x)
        clipped = Clip(xq, low, high)
        a = DequantizeLinear(clipped, xs, xz)"""
    limits = {"low": np.array(100, np.uint8), "high": np.array(160, np.uint8)}
    rewritten(requant, graph(96, 40, activation, WEIGHT, MATMUL, **limits, **quantized(96, 40)))


@pytest.mark.parametrize("parameters", ["scale, xz", "xs, zero", "xs"])
def test_the_activation_is_decoded_as_its_dequantizer_says(requant, parameters):
    activation = f"xq, xs, xz = DynamicQuantizeLinear(x) a = DequantizeLinear(xq, {parameters})"
    others = {"scale": np.array(0.5, F32), "zero": np.array(7, np.uint8)}
    rewritten(requant, graph(96, 40, activation, WEIGHT, MATMUL, **others, **quantized(96, 40)))


@pytest.mark.parametrize(
    ("zero_point", "dtype"),
    [(np.uint8(120), np.int8), (np.uint8(120), np.uint8), (np.int8(-5), np.int8)],
)
def test_an_activation_with_a_fixed_scale(requant, zero_point, dtype):
    fixed = {"xs": np.array(0.03, F32), "xz": np.array(zero_point)}
    tensors = quantized(96, 40, scales=(40,), dtype=dtype)
    rewritten(requant, graph(96, 40, STATIC, WEIGHT, MATMUL, **fixed, **tensors))


def test_signed_activations_and_unsigned_weights_give_a_model_that_loads(requant):
    fixed = {"xs": np.array(0.03, F32), "xz": np.array(-5, np.int8)}
    source = graph(96, 40, STATIC, WEIGHT, MATMUL, **fixed, **quantized(96, 40, dtype=np.uint8))
    result = requant.convert(beside(source, plain()), "matmul-integer")
    assert op_counts(result.model)["MatMulInteger"] == 2 or result.left_alone()["product"]


@pytest.mark.parametrize("product", ["y = MatMul(a, w)", "y = Gemm<alpha = 0.5>(a, w, bias)"])
def test_f16_scales_are_multiplied_in_f32(requant, product):
    # The integer sums pass f16's largest value, and the product of the scales is subnormal in it.
    tensors = quantized(512, 40, scales=(40,))
    tensors["ws"] = (tensors["ws"] / 30).astype(F16)
    source = build(
        f"""(float[M, 512] x) => (float16[M, 40] y) {{
            xq, xs, xz = DynamicQuantizeLinear(x)
            narrow = Cast<to = 10>(xs)
            a = DequantizeLinear(xq, narrow, xz)
            {WEIGHT} {product}
        }}""",
        opset=19,
        bias=weights(40, dtype=F16),
        **tensors,
    )
    rewritten(requant, source, within=1e-3)


def test_a_product_in_a_branch_with_its_operands_outside(requant):
    choice = """y = If<
        then_branch = yes () => (float[96, 40] p) { p = MatMul(a, w) },
        else_branch = no () => (float[96, 40] q) { q = Gemm<alpha = 2.0>(a, w) }
    >(flag)"""
    text = f"(bool flag, float[96, 96] x) => (float[96, 40] y) {{ {DYNAMIC} {WEIGHT} {choice} }}"
    for flag in (True, False):
        rewritten(requant, build(text, **quantized(96, 40)), flag=np.array(flag))


@both_shapes
def test_a_scale_along_k_is_left_alone(requant, k, n):
    weight = "w = DequantizeLinear<axis = 0>(wq, ws, wz)"
    assert_left_alone(requant, graph(k, n, DYNAMIC, weight, MATMUL, **quantized(k, n, scales=(k,))))


@both_shapes
def test_the_default_axis_of_a_transposed_weight_is_along_k(requant, k, n):
    product = "[product] y = Gemm<transB = 1>(a, w)"
    tensors = quantized(n, k, scales=(k,))
    assert_left_alone(requant, graph(k, n, DYNAMIC, WEIGHT, product, **tensors))


def test_blocked_scales_are_left_alone(requant):
    weight = "w = DequantizeLinear<axis = 0, block_size = 32>(wq, ws, wz)"
    tensors = quantized(64, 64, scales=(2, 64))
    assert_left_alone(requant, graph(64, 64, DYNAMIC, weight, MATMUL, opset=21, **tensors))


def test_wider_codes_are_left_alone(requant):
    tensors = quantized(64, 64, dtype=np.int16)
    assert_left_alone(requant, graph(64, 64, DYNAMIC, WEIGHT, MATMUL, opset=21, **tensors))


@pytest.mark.parametrize(
    "fixed",
    [
        {"xs": np.linspace(0.01, 0.05, 64, dtype=F32), "xz": np.full(64, 128, np.uint8)},
        {"xs": np.array(0.001, F32), "xz": np.array(30000, np.uint16)},
    ],
    ids=["a scale for each channel", "16 bits"],
)
def test_other_activation_codes_are_left_alone(requant, fixed):
    source = graph(64, 64, STATIC, WEIGHT, MATMUL, opset=21, **fixed, **quantized(64, 64))
    assert_left_alone(requant, source)


def test_a_float_activation_is_left_alone(requant):
    assert_left_alone(requant, graph(64, 64, "a = Relu(x)", WEIGHT, MATMUL, **quantized(64, 64)))


def test_a_sum_that_could_overflow_int32_is_left_alone(requant):
    k = 2**31 // (255 * 255) + 1
    source = build(
        f"(float[1, {k}] x) => (float[1, 2] y) {{ {DYNAMIC} {WEIGHT} {MATMUL} }}",
        wq=np.full((k, 2), 255, np.uint8),
        ws=np.array(2**-8, F32),
        wz=np.array(0, np.uint8),
    )
    assert_left_alone(requant, source, x=np.ones((1, k), F32))


def test_a_float_model_has_nothing_to_rewrite(requant):
    assert "nothing to" in requant.refuse(matmul(weights(64, 64)), "matmul-integer")


def test_an_excluded_product_stays(requant):
    # The runtime fuses what stays, so with int8 codes it could saturate as the source does.
    excluded = graph(64, 64, DYNAMIC, WEIGHT, MATMUL, **quantized(64, 64, dtype=np.uint8))
    result = requant.convert(beside(excluded, plain(96, 40)), "matmul-integer --exclude product")
    assert nodes(result.model, "MatMul") == nodes(excluded, "MatMul")[:1]
    assert op_counts(result.model)["MatMulInteger"] == 1
    assert list(result.left_alone()) == ["product"]


def test_a_scale_that_is_not_a_number_is_refused(requant):
    source = graph(64, 64, DYNAMIC, WEIGHT, MATMUL, **quantized(64, 64) | {"ws": F32.type("nan")})
    assert "NaN or infinity" in requant.refuse(source, "matmul-integer")


def test_codes_that_fall_short_of_their_shape_are_refused(requant):
    source = graph(64, 64, DYNAMIC, WEIGHT, MATMUL, **quantized(64, 64))
    source.graph.initializer[0].dims[0] = 1 << 40
    assert "its shape claims" in requant.refuse(source, "matmul-integer")
