#!/usr/bin/env python3
"""Times a stack of feed-forward layers in ONNX Runtime, as each type beside its F32 source.

benches/generate_onnx.py small.onnx --layers 2
benches/onnx_run_time.py small.onnx
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

TYPES = [
    "int2",
    "int2 --accuracy-level 0",
    "int4",
    "int4 --accuracy-level 4",
    "int8",
    "int8 --accuracy-level 0",
    "int8-dynamic",
    "nf4",
    "fp8_e4m3",
    "fp16",
    "q4",
    "q4f16",
]
TOKENS = [1, 64]
RUNS = 3


def seconds(model: Path) -> list[float]:
    """The best time of one thread, for each number of tokens."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    (first,) = session.get_inputs()

    def once(tokens: int) -> float:
        x = np.random.default_rng(0).standard_normal((tokens, first.shape[-1]), np.float32)
        started = time.process_time()
        session.run(None, {first.name: x})
        return time.process_time() - started

    return [min(once(tokens) for _ in range(RUNS)) for tokens in TOKENS]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--requant", default="target/release/requant")
    arguments = parser.parse_args()

    of_source = seconds(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.onnx")
        for name in TYPES:
            command = [arguments.requant, arguments.model, output, *name.split(), "--quiet"]
            subprocess.run(command, check=True)
            ratios = (f"{a / b:.2f}" for a, b in zip(seconds(output), of_source, strict=True))
            print(f"| `{name}` | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
