"""Runs the main jobs with a built requant, on the CPU and on the GPU if there is one.

It needs only Python's standard library, so it runs on systems that have none of the peers.

Usage: python .github/smoke.py PROGRAM
"""

import argparse
import json
import math
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SAMPLE = Path(__file__).resolve().parents[1] / "samples" / "tiny-llama-bf16.gguf"
MODULE = "layers.0.up_proj"
ROWS = 48
COLUMNS = 256
STRUCT_CODES = {"F32": "f", "I8": "b"}


def run(program: Path, *arguments: str | Path) -> Any:
    """Returns the report of a command that has to succeed."""
    print("requant", *arguments, flush=True)
    process = subprocess.run([program, *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)


def write_checkpoint(folder: Path, weights: list[float]) -> None:
    data = struct.pack(f"<{len(weights)}f", *weights)
    entry = {"dtype": "F32", "shape": [ROWS, COLUMNS], "data_offsets": [0, len(data)]}
    header = json.dumps({f"{MODULE}.weight": entry}).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    (folder / "config.json").write_text(json.dumps({"model_type": "any"}))


def read_tensor(folder: Path, name: str) -> list[float]:
    contents = (folder / "model.safetensors").read_bytes()
    (header_length,) = struct.unpack_from("<Q", contents)
    entry = json.loads(contents[8 : 8 + header_length])[name]
    start, end = entry["data_offsets"]
    data = contents[8 + header_length :][start:end]
    return [value for (value,) in struct.iter_unpack("<" + STRUCT_CODES[entry["dtype"]], data)]


def check_checkpoint(program: Path, scratch: Path, backend: str) -> None:
    generator = random.Random(0)
    weights = [generator.gauss(0, 0.02) for _ in range(ROWS * COLUMNS)]
    source = scratch / "source"
    output = scratch / "checkpoint"
    write_checkpoint(source, weights)

    # The second run has to replace a folder, which each system does in its own way.
    for type_name in ("FP8_DYNAMIC", "W8A8_DYNAMIC"):
        report = run(program, source, output, type_name, "--backend", backend)
        assert report["backend"] == backend, report
    assert sorted(scratch.iterdir()) == [output, source], "a temporary folder is left"

    codes = read_tensor(output, f"{MODULE}.weight")
    scales = read_tensor(output, f"{MODULE}.weight_scale")
    for index, (weight, code) in enumerate(zip(weights, codes, strict=True)):
        step = scales[index // COLUMNS]
        assert abs(code * step - weight) < 0.501 * step, f"weight {index} is not rounded to nearest"


def check_gguf(program: Path, scratch: Path, backend: str) -> float:
    """Returns the perplexity that `--effort best` found for the source by running it."""
    run(program, SAMPLE, scratch / "plain.gguf", "Q4_K_M", "--backend", backend)
    best = ["--effort", "best", "--context", "32", "--chunks", "8", "--backend", backend]
    report = run(program, SAMPLE, scratch / "best.gguf", "Q4_K_M", *best)
    assert report["backend"] == backend, report
    (held_out,) = report["held_out"]
    # The sample is wired so that a copy which has survived predicts the same tokens.
    assert held_out["top1"] == 1, held_out
    return float(held_out["source_perplexity"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Run requant's main jobs on this system.")
    parser.add_argument("program", help="a path, or a name on the PATH")
    name = parser.parse_args().program
    # Before Python 3.12, `which` adds .exe only to a bare name.
    found = shutil.which(name) or shutil.which(f"{name}.exe")
    if found is None:
        sys.exit(f"{name} is not a program")
    program = Path(found).absolute()

    devices = run(program, "devices")["devices"]
    for device in devices:
        print(f"found {device['name']} ({device['api']})")
    backends = ["cpu", "gpu"] if devices else ["cpu"]

    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        perplexity = {}
        for backend in backends:
            (root / backend).mkdir()
            check_checkpoint(program, root / backend, backend)
            perplexity[backend] = check_gguf(program, root / backend, backend)
        if devices:
            assert math.isclose(perplexity["gpu"], perplexity["cpu"], rel_tol=0.01), perplexity
            for output in ("checkpoint/model.safetensors", "plain.gguf"):
                on_gpu = (root / "gpu" / output).read_bytes()
                assert on_gpu == (root / "cpu" / output).read_bytes(), f"{output} differs"
    print("passed on", " and ".join(backends))


if __name__ == "__main__":
    main()
