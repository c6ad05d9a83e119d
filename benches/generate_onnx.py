#!/usr/bin/env python3
"""Writes a large f32 ONNX model with external data, a few rows at a time.

The model is a stack of feed-forward layers with seeded normal weights; by default it has 2.5 GB.

    benches/generate_onnx.py large.onnx
    benches/beside_peer.py large.onnx int4 --threads 2
"""

import argparse
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper

WIDTH = 2048
HIDDEN = 8192
ROWS_AT_ONCE = 256
OPSET = 21


def append_weight(data: BinaryIO, name: str, rows: int, columns: int) -> TensorProto:
    """Writes a weight at the end of the data file, and returns the tensor that points to it."""
    random = np.random.default_rng(list(name.encode()))
    offset = data.tell()
    for _ in range(rows // ROWS_AT_ONCE):
        values = random.standard_normal((ROWS_AT_ONCE, columns), np.float32)
        data.write((values * rows**-0.5).astype("<f4").tobytes())
    tensor = TensorProto(
        name=name,
        dims=[rows, columns],
        data_type=TensorProto.FLOAT,
        data_location=TensorProto.EXTERNAL,
    )
    place = {"location": Path(data.name).name, "offset": offset, "length": data.tell() - offset}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def generate(path: Path, layers: int) -> None:
    nodes, weights = [], []
    with path.with_name(f"{path.name}.data").open("wb") as data:
        for layer in range(layers):
            up, down = f"up{layer}", f"down{layer}"
            weights += [
                append_weight(data, up, WIDTH, HIDDEN),
                append_weight(data, down, HIDDEN, WIDTH),
            ]
            nodes += [
                helper.make_node("MatMul", [f"x{layer}", up], [f"wide{layer}"]),
                helper.make_node("Relu", [f"wide{layer}"], [f"active{layer}"]),
                helper.make_node("MatMul", [f"active{layer}", down], [f"x{layer + 1}"]),
            ]
    first, last = (
        helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, ["batch", WIDTH])
        for layer in (0, layers)
    )
    graph = helper.make_graph(nodes, "feed_forward", [first], [last], weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=19, help="of 134 MB each (default: 19)")
    arguments = parser.parse_args()
    generate(arguments.output, arguments.layers)


if __name__ == "__main__":
    main()
