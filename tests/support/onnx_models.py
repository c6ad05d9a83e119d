"""Seeded weights, small models written in ONNX's text syntax, and ways to look inside a model."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

Array = NDArray[Any]
Shape = tuple[int, ...]

F32, F16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
TYPE_NAMES = {F32: "float", F16: "float16", BF16: "bfloat16"}

# A transposed weight is refused by its shape if it is oblong, and only by its values if square.
SQUARE_AND_OBLONG = [(64, 64), (96, 40)]

# Floats above this count are weights; the scales and biases of these models have fewer.
LARGEST_NON_WEIGHT = 1000


def weights(*shape: int, dtype: DTypeLike = F32, seed: int = 0) -> Array:
    """Normal values, scaled so that a product is about as large as its input."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return np.asarray(values / np.sqrt(shape[0]), dtype)


def heavy_tailed_weights(k: int, n: int, dtype: DTypeLike = F32) -> Array:
    """Values with bf16's few digits: these land on rounding ties, as random f32 almost never do."""
    values = 0.02 * np.random.default_rng([k, n]).standard_t(4, (k, n))
    return values.astype(BF16).astype(F32).astype(dtype)


def awkward_weights(k: int, n: int, block: int, dtype: DTypeLike = F32) -> Array:
    """Heavy-tailed weights in which every other block is one of the special cases."""
    values = heavy_tailed_weights(k, n)
    # In f16 this makes the scales subnormal or zero.
    tiny = 2.0**-14 if dtype == F16 else 2.0**-90
    blocks = [
        values[row : row + block, column] for column in range(n) for row in range(0, k, block)
    ]
    for index, ordinary in enumerate(blocks[1::2]):
        largest = np.abs(ordinary).max()
        special_cases = [
            0.0,
            largest,
            -largest,
            np.abs(ordinary),
            -np.abs(ordinary),
            np.resize([largest, -largest, largest / 2], ordinary.size),
            np.resize([-largest, largest, largest / 2], ordinary.size),
            np.resize(np.arange(-16, 15) / 64, ordinary.size),
            ordinary * tiny,
        ]
        ordinary[:] = special_cases[index % len(special_cases)]
    return values.astype(dtype)


def as_uint8(codes: Array) -> Array:
    return np.asarray(codes.astype(np.int16) + 128, np.uint8)


def build(text: str, *, opset: int = 17, **initializers: Array) -> ModelProto:
    """Parses `(inputs) => (outputs) { nodes }`, with the oldest IR version that the opset allows.

    Functions in the domain `local` may follow the graph.
    """
    ir_version = max(4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} main {text}")
    if model.functions:
        model.opset_import.append(helper.make_opsetid("local", 1))
    # The parser spells out the default domain, which would make equal nodes compare unequal.
    for body in (*graphs(model), *model.functions):
        for node in body.node:
            if not node.domain:
                node.ClearField("domain")
    add_initializers(model.graph, **initializers)
    return model


def add_initializers(graph: GraphProto, **values: Array) -> None:
    graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in values)


def matmul(w: Array, opset: int = 17) -> ModelProto:
    (k, n), real = w.shape, TYPE_NAMES[w.dtype]
    text = f"({real}[M, {k}] x) => ({real}[M, {n}] y) {{ [product] y = MatMul(x, w) }}"
    return build(text, opset=opset, w=w)


def matmuls(matrices: Iterable[Array], opset: int = 17) -> ModelProto:
    """Independent products `y0 = MatMul(x0, w0)`, ..., so that one run covers many shapes."""
    parts = [matmul(w, opset) for w in matrices]
    model = build("() => () {}", opset=opset)
    for index, part in enumerate(parts):
        graph, (node,) = part.graph, part.graph.node
        for named in (node, *graph.input, *graph.output, *graph.initializer):
            named.name += str(index)
        node.input[:], node.output[:] = [f"x{index}", f"w{index}"], [f"y{index}"]
        model.graph.MergeFrom(graph)
    return model


def beside(model: ModelProto, companion: ModelProto) -> ModelProto:
    """Adds a companion, its names prefixed by `other_`, so that a job has something to convert."""
    model.graph.MergeFrom(onnx.compose.add_prefix_graph(companion.graph, "other_"))
    return model


def with_constant_nodes(model: ModelProto) -> ModelProto:
    """Turns the main graph's initializers into Constant nodes."""
    graph = model.graph
    for tensor in graph.initializer:
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    graph.ClearField("initializer")
    return model


def graphs(model: ModelProto) -> Iterator[GraphProto]:
    pending = [model.graph]
    for graph in pending:
        yield graph
        pending += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]


def subgraph(model: ModelProto, name: str) -> GraphProto:
    (found,) = (graph for graph in graphs(model) if graph.name == name)
    return found


def nodes(model: ModelProto, op: str) -> list[NodeProto]:
    return [node for graph in graphs(model) for node in graph.node if node.op_type == op]


def op_counts(model: ModelProto) -> Counter[str]:
    return Counter(node.op_type for graph in graphs(model) for node in graph.node)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def opsets(model: ModelProto) -> dict[str, int]:
    return {entry.domain: entry.version for entry in model.opset_import}


def tensors(model: ModelProto) -> list[tuple[str, TensorProto]]:
    """Initializers and Constant values at every depth. Sibling subgraphs may repeat a name."""
    found = [(tensor.name, tensor) for graph in graphs(model) for tensor in graph.initializer]
    constants = [(node.output[0], node.attribute[0]) for node in nodes(model, "Constant")]
    return found + [(name, value.t) for name, value in constants if value.HasField("t")]


def constant(model: ModelProto, name: str) -> Array:
    return numpy_helper.to_array(dict(tensors(model))[name])


def constant_inputs(model: ModelProto, node: NodeProto) -> list[Array]:
    stored = dict(tensors(model))
    return [numpy_helper.to_array(stored[name]) for name in node.input if name in stored]


def _weights_of_type(model: ModelProto, *types: int) -> list[str]:
    return sorted(
        name
        for name, tensor in tensors(model)
        if tensor.data_type in types and np.prod(tensor.dims) > LARGEST_NON_WEIGHT
    )


def float_weights(model: ModelProto) -> list[str]:
    return _weights_of_type(model, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def integer_weights(model: ModelProto) -> list[str]:
    return _weights_of_type(
        model, TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT4, TensorProto.INT4
    )


def point_outside(tensor: TensorProto, **entries: object) -> bytes:
    """Makes a tensor external, with the given `location` and so on, and returns its bytes."""
    data: bytes = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return data
