"""Every type, on seeded shapes that fill no block, word or vector, and under random options.

A job is either refused because a group does not divide a row, or each weight that the layout's own
decoder finds is as near to its source as the format's step promises.
"""

import json
import os
import random
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from checkpoints import Tensor, read, write
from decoders import decode

# REQUANT_SEEDS=100 makes a longer search.
SEEDS = range(int(os.environ.get("REQUANT_SEEDS", "4")))

LAYER = "model.layers.0"
EPSILON = {"F32": 2.0**-23, "F16": 2.0**-10, "BF16": 2.0**-7}
ALL = 1 << 30
ROW, TENSOR = (1, ALL), (ALL, ALL)

# Half the widest step between two levels, over the largest magnitude that shares their scale.
INT4, INT8, E4M3, BNB = 1 / 14, 1 / 254, 1 / 28, 1 / 6
# A scale that is a power of two or an E4M3 may also clip that magnitude.
FP4, MXFP6, MXFP8 = 1 / 4, 1 / 16, 1 / 8


@dataclass(frozen=True)
class Type:
    arguments: str
    error: float
    span: tuple[int, int]
    """The rows and columns that share a scale."""
    unit: int = 1
    """What the length of a row has to be a multiple of."""
    regroups: bool = False
    """Whether --block-size, --per-channel and --asymmetric apply."""

    def says(self, *words):
        return any(word in self.arguments for word in words)


def groups(arguments, error, size, regroups=False):
    return Type(arguments, error, (1, size), size, regroups)


TYPES = [
    groups("W8A16", INT8, 128, regroups=True),
    groups("W4A16", INT4, 128, regroups=True),
    groups("W4A16_ASYM", INT4, 128, regroups=True),
    groups("W4A8", INT4, 128, regroups=True),
    groups("woq_int4", INT4, 64, regroups=True),
    groups("mixed_fp4", FP4, 64, regroups=True),
    Type("mixed_fp8", E4M3, ROW),
    Type("sym_int4_rtn", INT4, ROW),
    Type("asym_int4_rtn", INT4, ROW),
    Type("sym_int8_rtn", INT8, ROW),
    Type("W8A8_DYNAMIC", INT8, ROW),
    Type("W8A8_PER_TENSOR_PER_TOKEN", INT8, TENSOR),
    Type("W4A4_DYNAMIC", INT4, ROW),
    Type("FP8_DYNAMIC", E4M3, ROW),
    Type("FP8_BLOCK", E4M3, (128, 128), 128),
    groups("W8A8_MXFP8", MXFP8, 32),
    groups("MXFP4", FP4, 32),
    groups("MXFP6", MXFP6, 32),
    groups("NVFP4", FP4, 16),
    groups("nf4", BNB, 64),
    groups("fp4", BNB, 64),
    Type("W8A16 --layout ascend", INT8, ROW),
    Type("W4A4_DYNAMIC --layout ascend", INT4, ROW),
    groups("W8A8_MXFP8 --layout ascend", MXFP8, 32),
    groups("W4A4_MXFP4 --layout ascend", FP4, 32),
    Type("W4A4_MXFP4_DUALSCALE", FP4, (1, 32), 64),
    groups("W4A4_MXFP4_SVD", FP4, 32),
    groups("W4A16_GPTQ --stats stats", INT4, 128, regroups=True),
    groups("W8A16_GPTQ --stats stats", INT8, 128, regroups=True),
    Type("FP8 --stats stats", E4M3, TENSOR),
    Type("W8A8_PER_TENSOR --layout ascend --stats stats", INT8, TENSOR),
]

# These fold scales into the layers before, which they know only in a Llama.
FOLDED_TYPES = [
    groups("W4A16_AWQ --stats stats", INT4, 128, regroups=True),
    groups("W4A8_AWQ --stats stats", INT4, 128, regroups=True),
    Type("W8A8 --stats stats", INT8, ROW),
    Type("W8A8_PER_TENSOR --stats stats", INT8, TENSOR),
    Type("W8A8 --layout ascend --stats stats", INT8, ROW),
    Type("W8A8_TIMESTEP --stats stats", INT8, ROW),
    groups("W4A4_MXFP4_SVD --stats stats", FP4, 32),
]


class Case:
    """A source in `requant`'s folder, with statistics of its inputs."""

    def __init__(self, requant, seed):
        self.requant, self.random = requant, random.Random(seed)
        self.numbers = np.random.RandomState(zlib.crc32(seed.encode()))
        self.dtype = self.random.choice(list(EPSILON))
        self.tensors, self.stats, self.modules = {}, {}, []

    def with_options(self, kind):
        flags = [f"--threads {self.random.randint(1, 3)}"]
        if kind.regroups:
            size = self.random.choice([16, 16, 32, 64, 128, 256, None, None])
            flags += [f"--block-size {size}" if size else "--per-channel"]
            flags += self.random.choice([[], ["--asymmetric"]])
            flags += self.random.choice([[], [], ["--effort high"]])
            kind = replace(kind, span=(1, size or ALL), unit=size or 1)
        return replace(kind, arguments=" ".join([kind.arguments, *flags]))

    def length(self, unit=1):
        """As likely to be under one vector as to pass a block of 64, 128, 256 or 512."""
        most = self.random.choice([16, 70, 300, 600])
        return unit * self.random.randint(1, max(most // unit, 2))

    def vector(self, name, size):
        self.tensors[name] = Tensor.of(self.numbers.uniform(0.5, 1.5, size), self.dtype)

    def linear(self, module, rows, columns, shares_input_with=None):
        # Neighbours differ in size, so that no scale will do in another's place.
        runs = np.exp2(self.numbers.uniform(-3, 0, (rows, -(-columns // 16))))
        weight = (
            0.1 * self.numbers.standard_normal((rows, columns)) * runs.repeat(16, 1)[:, :columns]
        )
        weight[7:8], weight[3:4] = 0, np.abs(weight[3:4])
        self.tensors[f"{module}.weight"] = Tensor.of(weight, self.dtype)
        self.vector(f"{module}.bias", rows)
        self.modules.append(module)
        self.stats[module] = self.stats.get(shares_input_with) or self.statistics(columns)

    def statistics(self, columns):
        sizes = np.exp2(self.numbers.uniform(-1, 1, columns))
        alike = 0.5 ** np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
        moments = alike * np.outer(sizes, sizes)
        return {"mean_square": sizes**2, "moments": moments, "min": -3 * sizes, "max": 4 * sizes}

    def llama(self, unit):
        hidden, inner, head = (self.length(unit) for _ in range(3))
        keys, queries = self.random.choice([(1, 1), (1, 3), (2, 4)] if head < 70 else [(1, 1)])
        embedding = self.numbers.standard_normal((5, hidden))
        self.tensors["model.embed_tokens.weight"] = Tensor.of(embedding, self.dtype)
        for norm in ("model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"):
            self.vector(f"{norm}.weight", hidden)
        attention, mlp = f"{LAYER}.self_attn", f"{LAYER}.mlp"
        for letter, heads in zip("qkv", (queries, keys, keys), strict=True):
            self.linear(f"{attention}.{letter}_proj", heads * head, hidden, f"{attention}.q_proj")
        self.linear(f"{attention}.o_proj", hidden, queries * head)
        for name in ("gate", "up"):
            self.linear(f"{mlp}.{name}_proj", inner, hidden, f"{mlp}.gate_proj")
        self.linear(f"{mlp}.down_proj", hidden, inner)
        heads = {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": head}
        self.save({"model_type": "llama", "hidden_size": hidden, "num_hidden_layers": 1} | heads)
        return head, queries // keys

    def save(self, config):
        self.requant.source.mkdir(exist_ok=True)
        write(self.requant.source / "model.safetensors", self.tensors)
        (self.requant.source / "config.json").write_text(json.dumps(config))
        stats = {
            f"{module}.{name}": values.astype(np.float32)
            for module, parts in self.stats.items()
            for name, values in parts.items()
        }
        save_file(stats, self.requant.folder / "stats", {"requant.stats": "1"})

    def weight(self, module):
        return self.tensors[f"{module}.weight"].values().astype(float)

    def judge(self, kind, expected):
        """Returns the decoded weights."""
        decoded = decode(self.requant.output, expected)
        # compressed-tensors decodes these to bf16.
        epsilon = EPSILON["BF16" if kind.says("MX", "NVFP4", "mixed_fp4") else self.dtype]
        for module, exact in expected.items():
            where = f"{kind.arguments} on {self.dtype}{exact.shape}, {module}"
            assert decoded[module].shape == exact.shape, where
            if kind.says("nf4") or kind.arguments.startswith("fp4"):
                peaks = absmax(exact.reshape(1, -1), kind.span).reshape(exact.shape)
            else:
                peaks = absmax(exact, ROW if kind.says("mixed") else kind.span)
            # The last term is for scales that are subnormal in F16.
            bound = (kind.error + 3 * epsilon) * peaks + 1e-4 * (self.dtype == "F16")
            error = np.abs(decoded[module] - exact)
            if kind.says("GPTQ", "AWQ", "SVD", "high"):
                # These give up some weights for the sake of others.
                assert np.linalg.norm(error) <= 1.2 * np.linalg.norm(bound), where
            else:
                assert (error <= bound).all(), where
        if kind.says("--layout ascend --stats", "TIMESTEP"):
            assert_integer_biases(read(self.requant.output), expected)
        return decoded


def absmax(values, span):
    """For each value, of those that share its scale."""
    peaks = np.abs(values)
    for axis, (size, step) in enumerate(zip(values.shape, span, strict=True)):
        peaks = np.maximum.reduceat(peaks, np.arange(0, size, step), axis)
        peaks = peaks.take(np.arange(size) // step, axis)
    return peaks


def assert_integer_biases(stored, modules):
    """An NPU adds them to Σ code · (input + offset), so they take the offset off again."""
    for module in modules:
        weight, bias, offset, scale, found = (
            stored[f"{module}.{part}"].values().astype(float)
            for part in ("weight", "bias", "input_offset", "deq_scale", "quant_bias")
        )
        expected = np.clip(bias / scale - offset * weight.sum(1), -(2**31), 2**31)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1, err_msg=module)


def name_of(kind):
    return kind.arguments.replace(" --stats stats", "+stats").replace(" --layout ", "+")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", TYPES, ids=name_of)
def test_layers_of_any_shape(requant, kind, seed):
    case = Case(requant, f"{kind.arguments} {seed}")
    kind = case.with_options(kind)
    # The blocks of bitsandbytes run on from one row into the next.
    row_unit = case.random.choice([1, 8, 64]) if kind.error == BNB else 1
    for index in range(4):
        shape = case.length(row_unit), case.length(kind.unit // row_unit)
        case.linear(f"layers.{index}.up_proj", *shape)
    case.save({"model_type": "any"})
    requant.quantize(None, kind.arguments)
    decoded = case.judge(kind, {module: case.weight(module) for module in case.modules})

    if not kind.says("SVD", "ascend --stats"):
        (result,) = requant.json("compare in out")["models"]
        largest = {tensor["name"]: tensor["largest"] for tensor in result["tensors"]}
        for module, weight in decoded.items():
            expected = np.abs(weight - case.weight(module)).max()
            found = largest[f"{module}.weight"]
            assert found == pytest.approx(expected, abs=1e-7), (kind.arguments, weight.shape)

    if kind.unit > 1:
        case.linear("layers.4.up_proj", 3, case.length(kind.unit) + case.random.choice([1, 8]))
        case.save({"model_type": "any"})
        assert "layers.4.up_proj" in requant.refuse(kind.arguments)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", FOLDED_TYPES, ids=name_of)
def test_a_llama_of_any_shape(requant, kind, seed):
    case = Case(requant, f"{kind.arguments} {seed}")
    kind = case.with_options(kind)
    head, queries_per_key = case.llama(kind.unit)
    requant.quantize(None, kind.arguments)
    stored = read(requant.output)

    def scales(name):
        """A norm or a bias stays in floating point, and shows what its outputs were divided by."""
        return case.tensors[f"{LAYER}.{name}"].values() / stored[f"{LAYER}.{name}"].values()

    first, second = (scales(f"{it}_layernorm.weight") for it in ("input", "post_attention"))
    values = scales("self_attn.v_proj.bias").reshape(-1, head).repeat(queries_per_key, 0).ravel()
    inputs = {"o_proj": values, "down_proj": scales("mlp.up_proj.bias")}
    expected = {}
    for module in case.modules:
        name = module.removeprefix(f"{LAYER}.")
        by_column = inputs.get(name.split(".")[1], second if "mlp" in name else first)
        expected[module] = case.weight(module) * by_column / scales(f"{name}.bias")[:, None]
    case.judge(kind, expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("mixed", "rivals", "unit"),
    [
        ("mixed_fp8", ["sym_int8_rtn", "fp8_e4m3"], 1),
        ("mixed_fp4 --per-channel", ["sym_int4_rtn", "MXFP4"], 32),
        ("mixed_fp4 --effort high", ["woq_int4 --effort high", "MXFP4"], 64),
    ],
)
def test_a_mixed_type_takes_the_rival_with_less_error(requant, mixed, rivals, unit, seed):
    case = Case(requant, f"{mixed} {seed}")
    # In 16 bits, what a loader rounds is as much as what int8 does.
    case.dtype = "F32"
    for index in range(12):
        module, shape = f"layers.{index}.up_proj", (case.random.randint(1, 40), case.length(unit))
        case.linear(module, *shape)
        # Integers suit the first, and floats the last, whose values are nearly all their levels.
        levels = case.numbers.choice([-6, -0.5, 0.5, 1, 1.5, 3], shape, p=[0.25] + [0.15] * 5)
        levels = levels * (1 if unit > 1 else np.where(levels == -6, 448 / 6, 4))
        weight = levels + case.numbers.standard_normal(shape) * 2.0 ** (2 - index)
        case.tensors[f"{module}.weight"] = Tensor.of(weight / 512, case.dtype)
    case.save({"model_type": "any"})

    def errors(arguments):
        requant.quantize(None, arguments)
        decoded = decode(requant.output, case.modules)
        return np.array([np.linalg.norm(decoded[it] - case.weight(it)) for it in case.modules])

    integers, floats = map(errors, rivals)
    assert 0 < (integers < floats).sum() < len(floats)
    np.testing.assert_allclose(errors(mixed), np.minimum(integers, floats), rtol=1e-6)


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize(
    "arguments",
    ["W4A16_AWQ --block-size 16", "W4A16_GPTQ --block-size 16", "W8A16_GPTQ --per-channel"],
)
def test_both_backends_write_the_same_from_the_same_statistics(requant, arguments):
    case = Case(requant, arguments)
    # Each is an odd number of groups, and the kernels take two at a time.
    lengths = iter([48, 272, 16])
    case.length = lambda _: next(lengths)
    case.llama(16)
    requant.quantize(None, f"{arguments} --stats stats")
    report = requant.quantize(None, f"{arguments} --stats stats --backend gpu", "in gpu")
    assert read(requant.folder / "gpu") == read(requant.output)
    assert report["backend"] == "gpu"
