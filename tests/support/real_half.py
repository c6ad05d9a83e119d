"""Runs a model in real F16 arithmetic, as a GPU does.

ONNX Runtime's CPU provider computes a run of F16 nodes in F32, which hides their overflows and
rounding. Here each node's result is rounded to its type, and so are the sums inside a reduction.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnx_models import F32, Array
from onnx_tools import load


class MatMul(OpRun):
    """NumPy's own F16 product gives the same, a hundred times more slowly."""

    def _run(self, a: Array, b: Array) -> tuple[Array]:
        return (np.matmul(a.astype(F32), b.astype(F32)).astype(a.dtype),)


def mean(x: Array, axes: Any, keepdims: bool) -> Array:
    total = x.astype(F32).sum(None if axes is None else tuple(axes), keepdims=keepdims)
    return np.asarray(total.astype(x.dtype).astype(F32) * (total.size / x.size), x.dtype)


class ReduceMean(OpRun):
    def _run(self, x: Array, axes: Any = None, keepdims: int = 1, **_: Any) -> tuple[Array]:
        return (mean(x, axes, bool(keepdims)),)


class GlobalAveragePool(OpRun):
    def _run(self, x: Array) -> tuple[Array]:
        return (mean(x, range(2, x.ndim), keepdims=True),)


class InRuntime(OpRun):
    """One node by itself in ONNX Runtime, which then has to round its results."""

    op_schema = None

    def _run(self, *inputs: Array | None, **_: Any) -> tuple[Array, ...]:
        node = self.onnx_node
        feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
            for name, value in feeds.items()
            if value is not None
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = [helper.make_opsetid(*opset) for opset in self.run_params["opsets"].items()]
        graph = helper.make_graph([node], "alone", declared, outputs)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        results = iter(load(model, optimize=False).run(None, feeds))
        return tuple(next(results) if name else np.zeros(0) for name in node.output)


# Those that onnx.reference lacks, or is slow at.
IN_RUNTIME = {
    "": ["SimplifiedLayerNormalization", "Conv", "ConvTranspose", "Erf", "Resize", "LSTM"],
    "com.microsoft": ["MatMulNBits", "SkipSimplifiedLayerNormalization"],
}
OPERATORS: list[Any] = [MatMul, ReduceMean, GlobalAveragePool] + [
    type(op, (InRuntime,), {"op_domain": domain})
    for domain in IN_RUNTIME
    for op in IN_RUNTIME[domain]
]


def evaluate_in_half(model: ModelProto | Path, **feeds: Array) -> dict[str, Array]:
    model = onnx.load(model) if isinstance(model, Path) else model
    with np.errstate(all="ignore"):
        results: Any = ReferenceEvaluator(model, new_ops=OPERATORS).run(None, feeds)
    return {output.name: result for output, result in zip(model.graph.output, results, strict=True)}
