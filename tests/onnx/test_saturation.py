"""No default output can saturate, whatever processor runs these tests.

Without VNNI, ONNX Runtime multiplies uint8 activations by int8 weights with `vpmaddubsw`, which
clamps a0 * w0 + a1 * w1 to 16 bits. So the tests have the runtime fuse each output as it would for
a user, and apply that definition to every integer product that results.
"""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnx_models import (
    F32,
    as_uint8,
    build,
    constant,
    constant_inputs,
    graphs,
    matmul,
    nodes,
    weights,
)
from onnx_tools import assert_computes, assert_same_bytes

# Which input holds the weight, in each operator that multiplies bytes.
WEIGHT_INPUT = {
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1,
    "ConvInteger": 1,
    "QLinearMatMul": 3,
    "QLinearConv": 3,
    "QGemm": 3,
}

DYNAMIC = "xq, xs, xz = DynamicQuantizeLinear(x) a = DequantizeLinear(xq, xs, xz)"
STATIC = "xq = QuantizeLinear(x, scale, zero) a = DequantizeLinear(xq, scale, zero)"
ROUNDED = "yq = QuantizeLinear(p, step, zero) y = DequantizeLinear(yq, step, zero)"
BRANCHES = """y = If<
    then_branch = yes () => (float[8, 64] p) { p = MatMul(a, w) },
    else_branch = no () => (float[8, 64] q) { q = Gemm<transB = 1>(a, w) }
>(flag)"""

# One sign and nearly one size, as the inputs are, so that almost every pair of products is large.
FLOATS = np.random.default_rng(0).uniform(0.6, 1, (64, 64)).astype(F32)
CODES = np.rint(127 * FLOATS).astype(np.int8)
INPUT = np.random.default_rng(1).uniform(0.6, 1, (8, 64)).astype(F32)
CONSTANTS = {
    "floats": FLOATS,
    "kernel": FLOATS.reshape(64, 64, 1),
    "codes": CODES,
    "negative_codes": -CODES - 1,
    "ws": np.linspace(0.008, 0.009, 64, dtype=F32),
    "wz": np.arange(-32, 32, dtype=np.int8),
    "scale": np.array(1 / 255, F32),
    "step": np.array(0.25, F32),
    "zero": np.array(0, np.uint8),
    "low": np.array(-100, np.int8),
    "high": np.array(100, np.int8),
    "row": np.array([5]),
    "signal_shape": np.array([8, 64, 1]),
    "matrix_shape": np.array([8, 64]),
}


def model(body, opset=17, **changes):
    used = {name: value for name, value in (CONSTANTS | changes).items() if name in body}
    return build(
        f"(bool flag, float[8, 64] x) => (float[8, 64] y) {{ {body} }}", opset=opset, **used
    )


def qdq(product, codes="codes", activation=DYNAMIC, **changes):
    return model(f"{activation} w = DequantizeLinear({codes}, ws, wz) {product}", **changes)


def conv(zero_point):
    body = f"""signal = Reshape(x, signal_shape) {STATIC.replace("(x,", "(signal,")}
        p = Conv(a, kernel) {ROUNDED.replace(" y =", " z =")} y = Reshape(z, matrix_shape)"""
    return model(body, zero=zero_point)


CASES = {
    "MatMul": ("int8-dynamic", model("y = MatMul(x, floats)")),
    "one scale": ("int8-dynamic --per-tensor", model("y = MatMul(x, floats)")),
    "Gemm": ("int8-dynamic", model("y = Gemm<transB = 1, alpha = 2.0>(x, floats, ws)")),
    "one node": ("int4 --tensor-type floats=int8-dynamic", model("y = MatMul(x, floats)")),
    "shared": ("int8-dynamic", model("p = MatMul(x, floats) y = MatMul(p, floats)")),
    "tied": (
        "int8-dynamic --ops all",
        model("e = Gather(floats, row) a = Mul(x, e) y = Gemm<transB = 1>(a, floats)"),
    ),
    "branches": ("int8-dynamic", model(f"a = Abs(x) w = Identity(floats) {BRANCHES}")),
    "Conv between uint8": ("int4 --ops conv", conv(np.array(0, np.uint8))),
    "Conv between int8": ("int4 --ops conv", conv(np.array(-128, np.int8))),
    "QDQ": ("matmul-integer", qdq("y = MatMul(a, w)")),
    "QDQ, negative": ("matmul-integer", qdq("y = MatMul(a, w)", "negative_codes")),
    "QDQ, static": ("matmul-integer", qdq("y = Gemm(a, w, ws)", activation=STATIC)),
    "QDQ, rounded": ("matmul-integer", qdq(f"p = MatMul(a, w) {ROUNDED}", activation=STATIC)),
    "QDQ, clipped": (
        "matmul-integer",
        qdq("y = MatMul(a, w)", "c", f"{DYNAMIC} c = Clip(codes, low, high)"),
    ),
    "QDQ, from floats": (
        "matmul-integer",
        qdq("y = MatMul(a, w)", "c", f"{DYNAMIC} c = QuantizeLinear(floats, ws, wz)"),
    ),
    "QDQ, branches": (
        "matmul-integer",
        qdq(BRANCHES, ws=np.array(0.01, F32), wz=np.array(3, np.int8)),
    ),
}


def fused_weights(requant):
    """The weight of each integer product in the graph that the runtime makes of the output."""
    path, options = requant.folder / "fused.onnx", onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(requant.output, options, providers=["CPUExecutionProvider"])
    fused = onnx.load(path)
    products = [n for graph in graphs(fused) for n in graph.node if n.op_type in WEIGHT_INPUT]
    assert products
    return [constant(fused, node.input[WEIGHT_INPUT[node.op_type]]) for node in products]


def can_saturate(codes):
    """Whether any two of the codes, each times 255, add up to more than 16 bits hold."""
    if codes.dtype != np.int8:
        return False
    ordered = np.sort(codes.astype(np.int32), axis=None)
    return 255 * ordered[:2].sum() < -(2**15) or 255 * ordered[-2:].sum() >= 2**15


def is_warned(result):
    return any("VNNI" in warning for warning in result.report["warnings"])


@pytest.mark.parametrize("case", CASES)
def test_no_default_output_can_saturate(requant, case):
    arguments, source = CASES[case]
    result = requant.quantize(source, arguments)
    assert not any(map(can_saturate, fused_weights(requant)))
    assert not is_warned(result)
    for flag in (True, False):
        assert_computes(requant.output, source, 0.005, x=INPUT, flag=np.array(flag))


@pytest.mark.parametrize("case", CASES)
def test_signed_weights_can_saturate_and_say_so(requant, case):
    arguments, source = CASES[case]
    assert is_warned(requant.quantize(source, f"{arguments} --signed-weights"))
    assert all(map(can_saturate, fused_weights(requant)))


@pytest.mark.parametrize("flag", ["", "--signed-weights"])
@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        ("int8-dynamic --reduce-range", model("y = MatMul(x, floats)")),
        ("matmul-integer", qdq("y = MatMul(a, w)", codes="small", small=CODES // 2 + 1)),
        (
            "matmul-integer",
            qdq(
                "y = MatMul(a, w)",
                "c",
                f"{DYNAMIC} c = Clip(codes, low, high)",
                low=np.array(-64, np.int8),
                high=np.array(64, np.int8),
            ),
        ),
    ],
    ids=["reduced", "small codes", "clipped"],
)
def test_seven_bits_stay_signed_without_a_warning(requant, arguments, source, flag):
    result = requant.convert(source, f"{arguments} {flag}", x=INPUT, flag=np.array(True))
    (codes,) = fused_weights(requant)
    assert (codes.dtype, codes.max(), can_saturate(codes)) == (np.int8, 64, False)
    assert not is_warned(result)


@pytest.mark.parametrize("large", [65, -65])
def test_a_large_code_is_found_at_the_end_of_a_long_weight(requant, large):
    codes = np.zeros((1100, 1000), np.int8)
    codes[-1, -1] = large
    body = f"{DYNAMIC} w = DequantizeLinear(codes, scale) y = MatMul(a, w)"
    text = f"(float[M, 1100] x) => (float[M, 1000] y) {{ {body} }}"
    source = build(text, codes=codes, scale=CONSTANTS["scale"])
    ours = requant.convert(source, "matmul-integer").model
    assert_same_bytes(
        constant_inputs(ours, *nodes(ours, "MatMulInteger")),
        [as_uint8(codes), np.array(128, np.uint8)],
    )


@pytest.mark.parametrize("signed", [False, True])
def test_codes_and_zero_points_move_together_or_not_at_all(requant, signed):
    codes = np.resize(np.arange(-128, 128), (64, 64)).astype(np.int8)
    zero_points = np.linspace(-128, 127, 64).astype(np.int8)
    source = qdq("y = MatMul(a, w)", "every", every=codes, wz=zero_points)
    ours = requant.quantize(source, "matmul-integer" + " --signed-weights" * signed).model
    assert_same_bytes(
        constant_inputs(ours, *nodes(ours, "MatMulInteger")),
        [each if signed else as_uint8(each) for each in (codes, zero_points)],
    )


def test_a_weight_shared_by_int8_and_uint8_activations_is_stored_for_each(requant):
    product = """sq = QuantizeLinear(x, scale, low) s = DequantizeLinear(sq, scale, low)
        p = MatMul(a, w) q = MatMul(s, w) y = Add(p, q)"""
    ours = requant.convert(qdq(product), "matmul-integer", x=INPUT, flag=np.array(True)).model
    codes = [constant(ours, node.input[1]) for node in nodes(ours, "MatMulInteger")]
    assert_same_bytes(codes, [as_uint8(CODES), CODES])


@pytest.mark.parametrize("blocks", ["--block-size 32", "--block-size 64 --symmetric"])
@pytest.mark.parametrize("activation", [DYNAMIC, STATIC], ids=["dynamic", "static"])
@pytest.mark.parametrize(
    "between",
    [
        "b = Identity(a)",
        "c = Reshape(a, signal_shape) b = Reshape(c, matrix_shape)",
        "c = Transpose(a) b = Transpose(c)",
        "c = Dropout(a) b = Cast<to = 1>(c)",
        "b = Mul(unit, a)",
    ],
)
def test_int8_blocks_never_meet_a_dequantized_activation(requant, between, activation, blocks):
    # The runtime would fuse them into a product that fails on blocks, or saturates on just one.
    products = "[stays] p = MatMul(b, floats) q = Gemm(b, floats) r = MatMul(x, floats)"
    source = model(f"{activation} {between} {products} y = Sum(p, q, r)", 21, unit=F32.type(1))
    result = requant.convert(source, f"int8 --qdq {blocks}", x=INPUT, flag=np.array(True))
    assert list(result.left_alone()) == ["stays"]


@pytest.mark.parametrize("storage", ["", "--external-data"])
def test_a_resumed_run_keeps_nothing_of_the_other_sign(requant, storage):
    requant.save(matmul(weights(96, 40)))
    fresh = requant.quantize(None, f"int8-dynamic {storage}").model
    signed = requant.quantize(None, f"int8-dynamic {storage} --resume --signed-weights").model
    resumed = requant.quantize(None, f"int8-dynamic {storage} --resume").model
    assert resumed == fresh != signed
