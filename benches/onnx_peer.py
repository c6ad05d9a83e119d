#!/usr/bin/env python3
"""The part of beside_peer.py that needs the packages in tests/requirements.txt.

It is a process of its own because a child's peak memory starts from its parent's, so the process
that measures must never load a model.
"""

import argparse
import logging
import sys
import time
from pathlib import Path

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

BITS = {"int2": 2, "int4": 4, "int8": 8}

Tensor = tuple[int, list[int], bytes]


def quantize(source: Path, output: Path, bits: int) -> None:
    quantizer = MatMulNBitsQuantizer(str(source), bits=bits, block_size=32, is_symmetric=False)
    quantizer.process()
    # As the quantizer's own command line saves it.
    quantizer.model.save_model_to_file(str(output), use_external_data_format=True)


def quantized_tensors(path: Path) -> dict[str, list[Tensor]]:
    """The codes, scales and zero points of each MatMulNBits, by the name of its output."""
    graph = onnx.load(path).graph
    stored = {t.name: (t.data_type, list(t.dims), t.raw_data) for t in graph.initializer}
    return {
        node.output[0]: [stored[name] for name in node.input[1:]]
        for node in graph.node
        if node.op_type == "MatMulNBits"
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("quantize", help="print the seconds taken, imports not counted")
    run.add_argument("source", type=Path)
    run.add_argument("output", type=Path)
    run.add_argument("type", type=str.lower, choices=BITS)
    compare = commands.add_parser("compare", help="exit with 1 if the quantized tensors differ")
    compare.add_argument("models", type=Path, nargs=2)
    arguments = parser.parse_args()

    if arguments.command == "compare":
        first, second = map(quantized_tensors, arguments.models)
        return 0 if first and first == second else 1
    logging.disable(logging.INFO)
    start = time.perf_counter()
    quantize(arguments.source, arguments.output, BITS[arguments.type])
    print(time.perf_counter() - start)
    return 0


if __name__ == "__main__":
    sys.exit(main())
