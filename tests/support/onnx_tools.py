"""The three programs in a test: requant, its peer, and ONNX Runtime as the judge of both."""

import copy
import json
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, helper
from onnxruntime.quantization import QuantFormat, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import program
from onnx_models import Array, attributes, constant_inputs, nodes
from program import FAILED_JOB

# Relative RMS error of a product with normal weights. Rounding to steps of size s errs by
# s / sqrt(12), and 32 such weights span about 4.1 deviations, which gives 0.40, 0.079 and 0.0046.
# int8 and int8-dynamic round the activations too; matmul-integer only reorders float operations.
# For scale: a transposed weight errs by 1.4, and a scale from the wrong channel by about 0.2.
TOLERANCE = {
    "int2": 0.55,
    "int4": 0.12,
    "int8": 0.012,
    "int8-dynamic": 0.02,
    "matmul-integer": 1e-5,
}

SYMBOLIC_DIMENSION = 24

onnxruntime.set_default_logger_severity(3)


def load(model: ModelProto | Path, *, optimize: bool) -> onnxruntime.InferenceSession:
    """With `optimize`, this is the session that a user gets, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model if isinstance(model, Path) else model.SerializeToString(),
        options,
        providers=["CPUExecutionProvider"],
    )


def evaluate(
    model: ModelProto | Path, *, optimize: bool = True, **given: Array
) -> dict[str, Array]:
    """Runs a model. The inputs that are not given are normal values, the same for equal names."""
    graph = (onnx.load(model, load_external_data=False) if isinstance(model, Path) else model).graph
    defaults = {tensor.name for tensor in graph.initializer}
    feeds = dict(given)
    for value in graph.input:
        if value.name not in defaults and value.name not in given:
            declared = value.type.tensor_type
            shape = [dimension.dim_value or SYMBOLIC_DIMENSION for dimension in declared.shape.dim]
            normal = np.random.default_rng(list(value.name.encode())).standard_normal(shape)
            feeds[value.name] = normal.astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    names = [value.name for value in graph.output]
    return dict(zip(names, load(model, optimize=optimize).run(names, feeds), strict=True))


def relative_error(actual: Array, expected: Array) -> float:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    exact = expected.astype(np.float64)
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def assert_computes(
    model: ModelProto | Path, source: ModelProto, within: float, **given: Array
) -> None:
    actual = evaluate(model, optimize=True, **given)
    expected = evaluate(source, optimize=False, **given)
    assert list(actual) == list(expected)
    for name in expected:
        assert relative_error(actual[name], expected[name]) <= within, f"output {name}"


def assert_same_bytes(actual: list[Array], expected: list[Array], what: str = "tensor") -> None:
    """Unlike `==`, this tells -0 from +0."""
    assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in expected], what
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        bits = f"u{ours.itemsize}"
        np.testing.assert_array_equal(ours.view(bits), theirs.view(bits), f"{what}, input {index}")


def assert_same_nodes(model: ModelProto, peer: ModelProto, op: str) -> None:
    """The nodes of one type have the peer's attributes, and its bytes in their constant inputs."""
    assert nodes(peer, op), f"the peer wrote no {op}"
    for ours, theirs in zip(nodes(model, op), nodes(peer, op), strict=True):
        assert attributes(ours) == attributes(theirs)
        what = f"{op} with {attributes(theirs)}"
        assert_same_bytes(constant_inputs(model, ours), constant_inputs(peer, theirs), what)


@dataclass(frozen=True)
class Blocks:
    """A blocked format, as requant's arguments and as the peer's result."""

    bits: int = 4
    size: int = 32
    symmetric: bool = False
    qdq: bool = False

    def __str__(self) -> str:
        flags = " --symmetric" * self.symmetric + " --qdq" * self.qdq
        return f"int{self.bits} --block-size {self.size}{flags}"

    def by_peer(self, source: ModelProto, accuracy_level: int | None = None) -> ModelProto:
        """By default at level 4 where only that has a fast kernel, as requant writes it."""
        needs_level = self.bits == 8 or (self.bits == 2 and self.size in (32, 64, 128))
        if accuracy_level is None and needs_level:
            accuracy_level = 4
        quantizer = MatMulNBitsQuantizer(
            copy.deepcopy(source),
            bits=self.bits,
            block_size=self.size,
            is_symmetric=self.symmetric,
            accuracy_level=accuracy_level,
            quant_format=QuantFormat.QDQ if self.qdq else QuantFormat.QOperator,
        )
        quantizer.process()
        quantized: ModelProto = quantizer.model.model
        return quantized


def dynamic_by_peer(source: ModelProto, folder: Path, flags: str = "") -> ModelProto:
    """What `quantize_dynamic` writes with the settings that requant's flags stand for."""
    path = folder / "peer.onnx"
    quantize_dynamic(
        copy.deepcopy(source),
        path,
        per_channel="--per-tensor" not in flags,
        reduce_range="--reduce-range" in flags,
    )
    return onnx.load(path)


@dataclass(frozen=True)
class Result:
    model: ModelProto
    report: dict[str, Any]
    stderr: str

    def tensor_report(self, name: str) -> dict[str, Any]:
        tensors: list[dict[str, Any]] = self.report["outputs"][0]["tensors"]
        (found,) = (tensor for tensor in tensors if tensor["name"] == name)
        return found

    def why_float(self, tensor: str) -> str:
        report = self.tensor_report(tensor)
        assert not report["quantized"]
        return str(report["reason"])

    def left_alone(self) -> dict[str, str]:
        """The reason for each node that was not converted, by the node's name."""
        entries = self.report["outputs"][0]["nodes"]["left_alone"]
        return {entry["name"]: entry["reason"] for entry in entries}


class Requant:
    """Runs the binary in a scratch folder, from `source` to `output`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.source = folder / "in.onnx"
        self.output = folder / "out.onnx"

    def save(self, model: ModelProto) -> None:
        self.source.write_bytes(model.SerializeToString())

    def files(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def run(self, arguments: str, status: int = 0) -> subprocess.CompletedProcess[str]:
        """Runs on whatever is at `source`, on the CPU unless the arguments name a backend."""
        backend = "" if "--backend" in arguments else "--backend cpu"
        paths = shlex.join([str(self.source), str(self.output)])
        return program.run(self.folder, f"{paths} {arguments} {backend}", status)

    def quantize(self, source: ModelProto | None, arguments: str) -> Result:
        """The output must pass the checker. With no source, converts the file already there."""
        if source is not None:
            onnx.checker.check_model(source, full_check=True)
            self.save(source)
        process = self.run(f"{arguments} --json")
        onnx.checker.check_model(self.output, full_check=True)
        return Result(onnx.load(self.output), json.loads(process.stdout), process.stderr)

    def convert(
        self, source: ModelProto, arguments: str, within: float | None = None, **given: Array
    ) -> Result:
        """The output must also compute what the source does, by default within the type's error."""
        result = self.quantize(source, arguments)
        # The optimizer would fold away a node that has no kernel.
        load(self.output, optimize=False)
        within = TOLERANCE[arguments.split()[0]] if within is None else within
        assert_computes(self.output, source, within, **given)
        return result

    def refuse(self, source: ModelProto | None, arguments: str, status: int = FAILED_JOB) -> str:
        """The job must fail and leave every file as it was. Returns the message."""
        if source is not None:
            self.save(source)
        before = self.files()
        message = self.run(arguments, status).stderr
        assert self.files() == before
        # The folder is named after the test, so it may hold the very word that the test expects.
        return message.replace(str(self.folder), "")
