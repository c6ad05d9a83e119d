"""A graph in F16 computes what its source does, in real F16 arithmetic."""

import copy
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from onnx_models import F16, F32, Array, build, constant, float_weights, nodes, tensors, weights
from onnx_tools import assert_same_bytes, evaluate, load, relative_error
from program import WRONG_USAGE
from real_half import evaluate_in_half

# F16 rounds by up to 0.0005, and these graphs do that a few times in a row.
ROUNDING = 0.004


def normal(*shape, scale=1.0, seed=0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(F32)


def floats(*values):
    return np.array(values, F32)


def scalar(value):
    return np.array(value, F32)


@dataclass
class Case:
    """Nodes from h = x · w, and from any other `feeds`, to y."""

    text: str
    constants: dict[str, Array] = field(default_factory=dict)
    feeds: dict[str, Array] = field(default_factory=dict)
    opset: int = 17

    def inputs(self):
        return {"x": normal(4, 64)} | self.feeds

    def model(self):
        text = f"() => (float y) {{ h = MatMul(x, w) {self.text} }}"
        model = build(text, opset=self.opset, w=weights(64, 64), **self.constants)
        if "com.microsoft" in self.text:
            model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        for name, values in self.inputs().items():
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, values.shape))
        model.graph.output[0].type.tensor_type.ClearField("shape")
        return model


FREQUENCIES = (1e4 ** -(np.arange(64) / 64)).astype(F32)
POSITIONS = np.arange(5001, 5005)
LOUD = {"x": normal(4, 64, scale=400)}
V = weights(64, 64, seed=1)
ONES = np.ones(64, F32)
RMS_NORM = "q = Mul(r, r) m = ReduceMean<axes = [-1]>(q) s = Sqrt(m) n = Div(r, s) y = MatMul(n, v)"

HAZARDS = {
    "RoPE": Case(
        "p = Cast<to = 1>(ids) a = MatMul(p, f) c = Cos(a) y = Mul(c, h)",
        {"f": FREQUENCIES[None]},
        {"ids": POSITIONS[:, None]},
    ),
    "RoPE with expanded frequencies": Case(
        """p = Cast<to = 1>(ids) e = Expand(f, shape) t = MatMul(e, p) a = Transpose(t)
        c = Sin(a) y = Mul(c, h)""",
        {"f": FREQUENCIES[:, None], "shape": np.array([64, 1])},
        {"ids": POSITIONS[None]},
    ),
    "a table of angles": Case(
        "a = Gather(table, ids) c = Cos(a) y = Mul(c, h)",
        {"table": np.outer(np.arange(5001, 5101), FREQUENCIES).astype(F32)},
        {"ids": np.arange(4)},
    ),
    "Fourier features of float coordinates": Case(
        "a = MatMul(points, basis) c = Sin(a) y = Add(c, h)",
        {"basis": normal(2, 64)},
        {"points": normal(4, 2, scale=500)},
    ),
    "coordinates through a transform": Case(
        "moved = MatMul(points, turn) a = MatMul(moved, basis) c = Sin(a) y = Add(c, h)",
        {"turn": normal(3, 3), "basis": normal(3, 64)},
        {"points": normal(4, 3, scale=500)},
    ),
    "ALiBi": Case(
        "p = Cast<to = 1>(ids) b = MatMul(p, slopes) s = Add(h, b) y = Softmax<axis = 0>(s)",
        {"slopes": FREQUENCIES[None]},
        {"ids": POSITIONS[:, None]},
    ),
    "ids as floats": Case(
        "f = Cast<to = 1>(ids) rows = Cast<to = 7>(f) e = Gather(table, rows) y = Add(e, h)",
        {"table": normal(5010, 64)},
        {"ids": POSITIONS},
    ),
    "a computed size": Case(
        """n = Shape(long) f = Cast<to = 1>(n) g = Mul(f, factor) whole = Floor(g)
        size = Cast<to = 7>(whole) last = Sub(size, margin) y = Slice(h, first, last)""",
        {"factor": scalar(2), "margin": np.array([5999]), "first": np.array([0])},
        {"long": normal(3001)},
    ),
    "a position that a loop carries": Case(
        """last = Loop(n, yes, start) <body = body (int64 i, bool go, float p)
            => (bool on, float next) { on = Identity(go) next = Add(p, one) }>
        c = Cos(last) y = Mul(h, c)""",
        {"n": np.array(3), "yes": np.array(True), "start": scalar(4096), "one": scalar(1)},
    ),
    "angles from a branch": Case(
        """a = If(yes) <then_branch = t () => (float[4, 64] p) { p = MatMul(times, f) },
            else_branch = e () => (float[4, 64] q) { q = Identity(x) }>
        c = Cos(a) y = Mul(c, h)""",
        {"yes": np.array(True), "f": FREQUENCIES[None]},
        {"times": POSITIONS[:, None].astype(F32)},
    ),
    "a norm that squares by Mul": Case(f"r = Relu(h) {RMS_NORM}", {"v": V}, LOUD),
    "a norm that squares by Pow": Case(
        """q = Pow(h, two) m = ReduceMean<axes = [-1]>(q) s = Sqrt(m) i = Reciprocal(s)
        n = Mul(h, i) y = MatMul(n, v)""",
        {"two": scalar(2), "v": V},
        LOUD,
    ),
    "a tiny epsilon": Case(
        "r = Relu(h) e = Add(r, epsilon) y = Log(e)", {"epsilon": scalar(1e-12)}
    ),
    "a sigmoid near one": Case(
        "b = Add(h, bias) s = Sigmoid(b) rest = Sub(one, s) y = Log(rest)",
        {"bias": 8 * ONES, "one": scalar(1)},
    ),
    "the mean of an image": Case(
        "c = Conv(image, k) y = GlobalAveragePool(c)",
        {"k": abs(normal(4, 4, 1, 1))},
        {"image": abs(normal(1, 4, 256, 256))},
    ),
    "a residual stream": Case(
        f"a = Abs(h) b = Add(a, a) c = Add(b, b) r = Add(c, c) {RMS_NORM}",
        {"v": V},
        {"x": normal(4, 64, scale=8000)},
    ),
    "Gemma's fused norms": Case(
        """b = SimplifiedLayerNormalization<axis = -1, epsilon = 0.000001>(h, gain)
        n, , , r = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.000001>(b, h, ones)
        y = MatMul(n, v)""",
        {"gain": 40000 * ONES, "ones": ONES, "v": V},
    ),
    "a gated FFN": Case(
        f"t = Sigmoid(h) g = Mul(h, t) u = MatMul(x, v) a = Mul(g, u) r = MatMul(a, v) {RMS_NORM}",
        {"v": V},
        LOUD,
    ),
    "a squared ReLU, with a row of zeros": Case(
        "r = Relu(h) q = Pow(r, two) y = MatMul(q, v)",
        {"two": scalar(2), "v": V},
        {"x": LOUD["x"] * floats(1, 0, 1, 1)[:, None]},
        opset=18,
    ),
    "T5's output projection": Case(
        f"a = Relu(h) r = MatMul(a, out) {RMS_NORM}",
        {"out": normal(64, 64, scale=40), "v": V},
        LOUD,
    ),
    "the same as a Gemm": Case(
        "a = Relu(h) y = Gemm<transB = 1>(a, out, bias)",
        {"out": normal(48, 64, scale=40), "bias": normal(48, scale=1e4)},
        LOUD,
    ),
    "squares into a convolution": Case(
        "q = Mul(h, h) i = Unsqueeze(q, axes) y = Conv(i, k)",
        {"axes": np.array([0]), "k": weights(8, 4, 3)},
        LOUD,
    ),
    "attention's scores": Case(
        """k = Transpose(h) s = MatMul(h, k) t = Div(s, width) p = Softmax(t) y = MatMul(p, h)""",
        {"width": scalar(8)},
        LOUD,
    ),
    "a variance beyond F16": Case(
        "u = Mul(h, gain) y = BatchNormalization(u, ones, zeros, zeros, variance)",
        {"gain": scalar(1000), "ones": ONES, "zeros": 0 * ONES, "variance": 1e6 * ONES},
    ),
    "a weight beyond F16": Case("y = MatMul(h, huge)", {"huge": 1e6 * V}),
    "a weight below F16": Case("y = MatMul(h, tiny)", {"tiny": 1e-7 * V}),
    "a fill beyond F16": Case(
        "n = Shape(h) f = ConstantOfShape<value = float[1] {1e6}>(n) y = Mul(h, f)"
    ),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_what_f16_would_ruin_is_computed_rightly(requant, name):
    case = HAZARDS[name]
    requant.save(case.model())
    requant.run("fp16")
    expected = evaluate(case.model(), optimize=False, **case.inputs())["y"]
    for judge in (evaluate_in_half, evaluate):
        assert relative_error(judge(requant.output, **case.inputs())["y"], expected) < ROUNDING
    assert constant(onnx.load(requant.output), "w_as_F16").dtype == F16


@pytest.mark.parametrize("name", ["RoPE", "a norm that squares by Mul", "T5's output projection"])
def test_the_judge_sees_the_faults_of_a_plain_conversion(name):
    case = HAZARDS[name]
    peer = convert_float_to_float16(case.model(), keep_io_types=True)
    # That converter appends its Casts out of order.
    pending, known = list(peer.graph.node), {*case.inputs(), *dict(tensors(peer))}
    peer.graph.ClearField("node")
    while pending:
        ready = next(node for node in pending if known.issuperset(node.input))
        pending.remove(ready)
        known.update(ready.output)
        peer.graph.node.append(ready)
    expected = evaluate(case.model(), **case.inputs())["y"]
    assert not relative_error(evaluate_in_half(peer, **case.inputs())["y"], expected) < 0.1


@pytest.mark.parametrize(
    "name",
    ["RoPE", "a gated FFN", "the same as a Gemm", "a weight beyond F16", "a weight below F16"],
)
def test_q4f16_computes_what_q4_does(requant, name):
    case, results = HAZARDS[name], []
    requant.save(case.model())
    for type_name in ("q4f16", "q4"):
        # int8 activations would round the two apart.
        requant.run(f"{type_name} --accuracy-level 0")
        results.append(evaluate_in_half(requant.output, **case.inputs())["y"])
    # With scales in F16, a few codes round the other way.
    assert relative_error(*results) < 0.03


# Each operator that may run in F16, with the first opset that has it in this form.
BETWEEN_PRODUCTS = {
    "Identity(a)": 7,
    "Transpose<perm = [0, 1, 3, 2]>(a)": 7,
    "Reshape(a, shape)": 7,
    "Tile(a, once)": 7,
    "Expand(a, shape)": 8,
    "Gather<axis = 1>(a, order)": 7,
    "Concat<axis = 0>(a, a)": 7,
    "MaxPool<kernel_shape = [2, 2]>(a)": 7,
    "GlobalMaxPool(a)": 7,
    "Slice(a, start, end)": 10,
    "Pad(a, pads)": 11,
    "Clip(a, low, high)": 11,
    "Where(yes, a, low)": 9,
    "Trilu(a)": 14,
    "Relu(a)": 7,
    "LeakyRelu(a)": 7,
    "PRelu(a, high)": 7,
    "Neg(a)": 7,
    "Abs(a)": 7,
    "Sigmoid(a)": 7,
    "HardSigmoid(a)": 7,
    "HardSwish(a)": 14,
    "Tanh(a)": 7,
    "Erf(a)": 9,
    "Add(a, low)": 7,
    "Sub(a, low)": 7,
    "Mul(a, high)": 7,
}


@pytest.mark.parametrize("opset", [7, 11, 14, 21])
def test_simple_operators_between_products_need_no_casts(requant, opset):
    calls = [call for call, first in BETWEEN_PRODUCTS.items() if first <= opset]
    body = " ".join(f"b{at} = {call} y{at} = Conv(b{at}, k)" for at, call in enumerate(calls))
    outputs = ", ".join(f"float[?, 4, ?, ?] y{at}" for at in range(len(calls)))
    source = build(
        f"(float[1, 4, 6, 6] x) => ({outputs}) {{ a = Conv(x, k) {body} }}",
        opset=opset,
        k=weights(4, 4, 1, 1),
        shape=np.array([1, 4, 6, 6]),
        once=np.array([1, 1, 1, 1]),
        order=np.array([3, 2, 1, 0]),
        start=np.array([0]),
        end=np.array([1]),
        pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]),
        yes=np.eye(6, dtype=bool),
        low=scalar(-0.5),
        high=scalar(0.75),
    )
    model = requant.convert(onnx.shape_inference.infer_shapes(source), "fp16", ROUNDING).model
    assert len(nodes(model, "Cast")) == 1 + len(calls), "only the input and the outputs"


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("u = IsInf(h) y = Where(u, x, h)", 17),
        ("u = Reshape(h, shape) y = MeanVarianceNormalization(u)", 13),
        ("u = Reshape(h, shape) y = Resize(u, none, scales)", 11),
        ("y = Celu(h)", 17),
        ("y = CumSum(h, axis)", 11),
        ("y = RandomNormalLike<seed = 1.0>(h)", 17),
        ("c = Cast<to = 1>(h) y = CastLike(c, h)", 17),
        ("s = SplitToSequence(h) y = ConcatFromSequence<axis = 0>(s)", 17),
        ("y = com.microsoft.BiasGelu(h, bias)", 17),
    ],
)
def test_any_other_operator_gets_f32_and_still_loads(requant, text, opset):
    constants = {
        "shape": np.array([1, 4, 8, 8]),
        "none": floats(),
        "scales": floats(1, 1, 2, 2),
        "axis": np.array(1),
        "bias": normal(64),
    }
    source = Case(text, constants, opset=opset).model()
    requant.save(onnx.shape_inference.infer_shapes(source))
    requant.run("fp16")
    load(requant.output, optimize=False)
    assert relative_error(evaluate(requant.output)["y"], evaluate(source)["y"]) < ROUNDING


def test_a_sequence_as_an_output_and_an_unknown_operator_keep_their_types(requant):
    source = build(
        """(float[4, 64] x) => (seq(float[4, 64]) y) {
            h = MatMul(x, w)
            twice = local.Twice(h)
            y = SequenceConstruct(h, twice)
        }
        <domain: "local", opset_import: ["" : 17]> Twice (a) => (b) { b = Add(a, a) }""",
        w=V,
    )
    requant.quantize(source, "fp16")
    found, expected = (np.array(evaluate(model)["y"]) for model in (requant.output, source))
    assert relative_error(found, expected) < ROUNDING


def test_every_weight_is_stored_once_in_f16_even_where_it_is_used_in_f32(requant):
    source = build(
        """(int64[256] ids) => (float[256, 300] logits, float[256, 1, 1, 32] states) {
            e = Gather(table, ids)
            soft = Softmax(e)
            placed = Add(soft, positions)
            head = Transpose(table)
            logits = MatMul(placed, head)
            steps = Unsqueeze(placed, axes)
            states = LSTM<hidden_size = 32>(steps, wx, wh)
        }""",
        table=weights(300, 256),
        positions=weights(256, 256),
        axes=np.array([1]),
        wx=normal(1, 128, 256, scale=0.1),
        wh=normal(1, 128, 32, scale=0.1),
    )
    model = requant.convert(source, "fp16", ROUNDING, ids=np.arange(256)).model
    assert float_weights(model) == [f"{name}_as_F16" for name in float_weights(source)]


def test_weights_are_rounded_as_by_onnx_runtime_s_converter(requant):
    awkward = weights(40, 50)
    awkward[0, :6] = [65504, 1e-12, -1e-9, 0.0, -65000, 6e-8]
    source = build("(float[2, 40] x) => (float[2, 50] y) { y = MatMul(x, w) }", w=awkward)
    ours = requant.quantize(source, "fp16").model
    peer = convert_float_to_float16(copy.deepcopy(source), keep_io_types=True)
    assert_same_bytes([constant(ours, "w_as_F16")], [constant(peer, "w")])
    assert (ours.graph.input, ours.graph.output) == (source.graph.input, source.graph.output)


def two_products():
    return build(
        """(float[4, 64] x) => (float[4, 64] y, float[4, 64] z) {
            y = MatMul(x, w)
            turned = Transpose(kept_weight)
            [kept_node] z = MatMul(x, turned)
        }""",
        w=weights(64, 64),
        kept_weight=V,
    )


@pytest.mark.parametrize("type_name", ["fp16", "q4f16"])
@pytest.mark.parametrize("pattern", ["kept_node", "kept_weight", "KEPT_W.*"])
def test_an_excluded_node_stays_in_f32_with_its_weight(requant, type_name, pattern):
    result = requant.quantize(two_products(), f"{type_name} --exclude {pattern}")
    assert_same_bytes([constant(result.model, "kept_weight")], [V])
    assert "--exclude" in result.why_float("kept_weight")
    assert "warning" not in result.stderr
    assert dict(tensors(result.model)).keys().isdisjoint({"w"})
    x = normal(4, 64)
    assert relative_error(evaluate_in_half(requant.output, x=x)["z"], x @ V.T) < 1e-6


def test_the_report_says_why_a_weight_stays_f32(requant):
    requant.save(HAZARDS["a weight beyond F16"].model())
    assert "too large or too small for F16" in requant.run("fp16 --json").stdout
    huge = dict(tensors(onnx.load(requant.output)))["huge"]
    assert huge.data_type == TensorProto.FLOAT


def test_what_cannot_be_converted_is_refused(requant):
    requant.quantize(two_products(), "int8-dynamic")
    assert "already quantized" in requant.refuse(onnx.load(requant.output), "fp16")
    assert "nothing to convert" in requant.refuse(two_products(), "fp16 --exclude .")
    assert "--exclude" in requant.refuse(two_products(), "fp16 --include w", WRONG_USAGE)
