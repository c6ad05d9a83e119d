"""Seeded models of odd shapes under random options.

ONNX Runtime runs each file on the rows of an identity matrix, which gives back every weight. Each
must be as near to its source as the definition of its format promises.
"""

from dataclasses import dataclass, field
from random import Random

import numpy as np
import onnx
import pytest

from onnx_models import F16, F32, TYPE_NAMES, build, op_counts
from onnx_tools import evaluate

# Around the lengths of a byte, a vector, a block and a tile.
LENGTHS = [1, 2, 3, 5, 7, 15, 16, 17, 31, 33, 36, 48, 63, 64, 65, 100, 127, 129, 192, 255, 257, 300]
LONG = [1023, 1025, 2051]

TYPES = ["int2", "int4", "int8", "nf4", "fp4", "fp8_e4m3", "fp8_e5m2", "int8-dynamic"]
PRODUCTS = ["MatMul", "Gemm", "Gemm transB", "Transpose"]
KINDS = [*PRODUCTS, "Gather", "tied", "Conv", "ConvTranspose"]

# Half of the widest gap between two levels, as a share of a block's largest magnitude.
HALF_GAP = {"nf4": (1 - 0.6961) / 2, "fp4": (1 - 2 / 3) / 2}
MANTISSA_BITS = {"fp8_e4m3": 3, "fp8_e5m2": 2}


def shape_of(random):
    shape = [random.choice(LENGTHS), random.choice(LONG if random.random() < 0.06 else LENGTHS)]
    random.shuffle(shape)
    return shape


class Job:
    """A type with random options that apply to it."""

    def __init__(self, random, name):
        self.name, self.flags = name, {"--ops": "all", "--threads": random.choice([1, 2, 5])}
        self.bits = {"int2": 2, "int4": 4, "int8": 8}.get(name)
        switches = ["--external-data"]
        if self.bits or name in HALF_GAP:
            self.flags["--block-size"] = random.choice([16, 16, 32, 32, 64, 128, 256])
        if self.bits:
            switches += ["--symmetric", "--qdq"]
            self.flags["--effort"] = random.choice(["reference", "reference", "high", "fast"])
        if name == "int8-dynamic":
            switches += ["--per-tensor", "--reduce-range"]
        self.flags |= {switch: "" for switch in switches if random.random() < 0.4}
        if self.bits and "--qdq" not in self.flags:
            self.flags["--accuracy-level"] = random.choice([0, 1, 4])
        self.block = self.flags.get("--block-size")
        if "--qdq" in self.flags:
            self.opset = 25 if name == "int2" else 21
        else:
            self.opset = random.choice([19, 21] if name in MANTISSA_BITS else [11, 13, 21])

    def __str__(self):
        return " ".join([self.name, *(f"{flag} {value}" for flag, value in self.flags.items())])

    def takes(self, op, w):
        """The exceptions that docs/onnx.md lists."""
        rows, columns = w.shape
        if op == "product" and self.name in HALF_GAP:
            return columns % self.block == 0
        if op == "product" and self.bits == 2 and "--qdq" in self.flags:
            return rows % 4 == 0
        if op == "Gather" and self.bits and "--qdq" not in self.flags:
            return -(-columns // self.block) * self.block * self.bits < 8 * w.itemsize * columns
        return True

    def per_block(self, function, w):
        """`function` of each block of a row, repeated for each weight in it."""
        reduced = function.reduceat(w, np.arange(0, w.shape[1], self.block), axis=1)
        return np.repeat(reduced, self.block, axis=1)[:, : w.shape[1]]

    def largest_error(self, op, w):
        """For each weight of a matrix whose rows share scales."""
        row_peak = np.abs(w).max(axis=1, keepdims=True)
        if op == "Conv" or self.name == "int8-dynamic" or (op == "Gather" and not self.bits):
            one_scale = "--per-tensor" in self.flags or (op == "Conv" and self.opset < 13)
            highest = 64 if "--reduce-range" in self.flags else 127
            return (row_peak.max() if one_scale else row_peak) / highest / 2
        if self.name in MANTISSA_BITS:
            return np.abs(w) / 2 ** (MANTISSA_BITS[self.name] + 1) + row_peak / 448 / 2**10
        peak = self.per_block(np.maximum, np.abs(w))
        if self.name in HALF_GAP:
            return peak * HALF_GAP[self.name]
        if "--symmetric" in self.flags:
            # The side opposite the peak has one level fewer.
            return peak / 2 ** (self.bits - 1)
        span = self.per_block(np.maximum, w.clip(min=0)) - self.per_block(np.minimum, w.clip(max=0))
        return span / (2**self.bits - 1) / 2


@dataclass
class Layers:
    """Independent nodes, each fed so that its output is its weight."""

    real: str
    lines: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    initializers: dict = field(default_factory=dict)
    feeds: dict = field(default_factory=dict)
    # For each output, its operator and its weight with a row for each scale.
    expected: dict = field(default_factory=dict)

    def node(self, op, w, text, feed, rank):
        index = len(self.outputs)
        x, y = f"x{index}", f"y{index}"
        element = "int64" if op == "Gather" else self.real
        self.inputs.append(f"{element}[{', '.join(['?', *map(str, feed.shape[1:])])}] {x}")
        self.outputs.append(f"{self.real}[{', '.join('?' * rank)}] {y}")
        self.lines.append(f"[{y}] {y} = {text.format(x=x)}")
        self.feeds[x], self.expected[y] = feed, (op, w)

    def add(self, kind, w):
        name, (rows, columns) = f"w{len(self.initializers)}", w.shape
        eye = np.eye(rows if kind == "ConvTranspose" else columns, dtype=w.dtype)
        taps = next(count for count in (3, 2, 1) if columns % count == 0)
        self.initializers[name] = w
        if kind in ("MatMul", "Gemm"):
            self.initializers[name] = w.T
            self.node("product", w, f"{kind}({{x}}, {name})", eye, 2)
        if kind == "Transpose":
            self.lines.append(f"{name}_t = Transpose({name})")
            self.node("product", w, f"MatMul({{x}}, {name}_t)", eye, 2)
        if kind in ("Gather", "tied"):
            self.node("Gather", w, f"Gather({name}, {{x}})", np.arange(rows), 2)
        if kind in ("Gemm transB", "tied"):
            self.node("product", w, f"Gemm<transB = 1>({{x}}, {name})", eye, 2)
        if kind in ("Conv", "ConvTranspose"):
            self.initializers[name] = w.reshape(rows, -1, taps)
            feed = eye.reshape(len(eye), -1, taps if kind == "Conv" else 1)
            self.node(kind, w, f"{kind}({{x}}, {name})", feed, 3)

    def model(self, opset):
        signature = f"({', '.join(self.inputs)}) => ({', '.join(self.outputs)})"
        return build(f"{signature} {{ {' '.join(self.lines)} }}", opset=opset, **self.initializers)


def uneven_weights(random, shape, dtype):
    """Rows and runs of columns differ in size, so that a neighbour's scale would show."""
    generator, (rows, columns) = np.random.default_rng(random.getrandbits(32)), shape
    runs = np.repeat(generator.uniform(0.2, 1, columns // 16 + 1), 16)[:columns]
    values = generator.normal(random.choice([0, 0, 2, -2]), 1, shape)
    values *= runs * generator.uniform(0.1, 1, (rows, 1))
    values[generator.random(rows) < 0.05] = 0
    return values.astype(dtype)


def assert_decodes(job, op, w, output, what):
    # A product and a Conv give a row for each input, and the others one for each row of `w`.
    decoded = output.reshape(len(output), -1).astype(np.float64)
    decoded = decoded.T if op in ("product", "Conv") else decoded
    exact, error = w.astype(np.float64), np.abs(decoded - w)
    assert decoded.shape == w.shape, what
    op = op.removesuffix("Transpose")
    if not job.takes(op, w):
        assert not error.any(), what
        return
    rounding = 4 * np.finfo(w.dtype).eps * np.abs(exact).max(axis=1, keepdims=True)
    bound = job.largest_error(op, exact) * 1.001 + rounding
    if job.flags.get("--effort") == "high" and op != "Conv":
        # The search may clip one weight for the sake of its block.
        error, bound = (job.per_block(np.add, each**2) for each in (error, bound))
    assert (error <= bound).all(), what


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("type_name", TYPES)
def test_every_weight_comes_back_within_its_formats_error(requant, type_name, seed):
    random = Random(f"{type_name} {seed}")
    job, dtype = Job(random, type_name), random.choice([F32, F32, F16])
    layers = Layers(TYPE_NAMES[dtype])
    for kind in KINDS:
        layers.add(kind, uneven_weights(random, shape_of(random), dtype))
    result = requant.quantize(layers.model(job.opset), str(job))

    stays = {y for y, (op, w) in layers.expected.items() if not job.takes(op, w)}
    assert set(result.left_alone()) == stays, str(job)
    for optimize in (False, True):
        outputs = evaluate(requant.output, optimize=optimize, **layers.feeds)
        for y, (op, w) in layers.expected.items():
            what = f"{job}, {optimize=}: {y} is a {op} of {dtype} {w.shape}"
            assert_decodes(job, op, w, outputs[y], what)


def random_qdq_product(random):
    """A model of one product, an input for it, and its result by the operators' definitions."""
    generator, (k, n) = np.random.default_rng(random.getrandbits(32)), shape_of(random)
    activation_type, code_type = random.choice(
        [(np.uint8, np.int8), (np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)]
    )

    def integers(dtype, shape=()):
        limits = np.iinfo(dtype)
        return np.asarray(generator.integers(limits.min, limits.max, shape, dtype, endpoint=True))

    scale_shape, transposed = random.choice([(), (n,)]), random.random() < 0.5
    # Powers of two, so that quantizing the floats below gives these very codes.
    ws = np.asarray(2.0 ** -generator.integers(5, 9, scale_shape), F32)
    codes, wz = integers(code_type, (k, n)), integers(code_type, scale_shape)
    xq, xz = integers(activation_type, (random.choice([1, 2, 7, 17]), k)), integers(activation_type)
    tensors = {"ws": ws, "wz": wz, "xs": np.array(0.25, F32), "xz": xz}
    axis, name, stored = f"<axis = {int(not transposed)}>", "stored", codes
    lines = ["xq = QuantizeLinear(x, xs, xz) a = DequantizeLinear(xq, xs, xz)"]
    if random.random() < 0.3:
        name, stored = "codes", (codes.astype(F32) - wz) * ws
        lines.append(f"codes = QuantizeLinear{axis}(stored, ws, wz)")
    if random.random() < 0.3:
        tensors["low"], tensors["high"] = map(np.asarray, np.sort(integers(code_type, 2)))
        lines.append(f"clipped = Clip({name}, low, high)")
        name, codes = "clipped", codes.clip(tensors["low"], tensors["high"])
    alpha = random.choice([1.0, 1.0, -0.5])
    lines.append(f"w = DequantizeLinear{axis}({name}, ws, wz)")
    lines.append(f"y = Gemm<transB = {int(transposed)}, alpha = {alpha}>(a, w)")

    text = f"(float[{len(xq)}, {k}] x) => (float[{len(xq)}, {n}] y) {{ {' '.join(lines)} }}"
    model = build(text, stored=stored.T if transposed else stored, **tensors)
    x = (xq.astype(np.float64) - xz) * 0.25
    return model, x.astype(F32), alpha * x @ ((codes.astype(np.float64) - wz) * ws)


@pytest.mark.parametrize("seed", range(8))
def test_every_rewritten_product_has_the_exact_sums(requant, seed):
    random, source, feeds, expected = Random(seed), build("() => () {}"), {}, {}
    for prefix in "abcdefgh":
        model, feeds[f"{prefix}_x"], expected[f"{prefix}_y"] = random_qdq_product(random)
        source.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"{prefix}_"))
    flags = f"--threads {random.choice([1, 2, 5])} {random.choice(['', '--external-data'])}"
    model = requant.quantize(source, f"matmul-integer {flags}").model
    assert op_counts(model)["MatMulInteger"] == len(expected)
    for optimize in (False, True):
        for name, y in evaluate(requant.output, optimize=optimize, **feeds).items():
            np.testing.assert_allclose(y, expected[name], rtol=1e-6, err_msg=name)
