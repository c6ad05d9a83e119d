#!/usr/bin/env python3
"""Times a program that only reads a model and writes as many bytes as its quantized form has.

benches/io_floor.py model-bf16.gguf Q8_0 Q4_0 --threads 2
benches/io_floor.py folder-with-one-shard/ BF16
benches/io_floor.py dit.safetensors int8-convrot --output-name out.safetensors
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

RELEASE_BUILD = Path(__file__).resolve().parent.parent / "target" / "release" / "requant"
SHARED_MEMORY = Path("/dev/shm")
PIECE_BYTES = 1 << 20


def remove(output: Path) -> None:
    if output.is_dir():
        shutil.rmtree(output)
    else:
        output.unlink(missing_ok=True)


def run_requant(program: Path, model: Path, output: Path, *arguments: str | Path) -> dict[str, Any]:
    remove(output)
    command: list[str | Path] = [program, model, output, *arguments, "--json", "--quiet"]
    report: dict[str, Any] = json.loads(subprocess.check_output(command))
    return report


def floor_seconds(model: Path, output: Path, threads: int) -> float:
    """Replaces `output` with as many bytes that mean nothing."""
    if model.is_dir():
        (model,) = [*model.glob("*.safetensors"), *model.glob("pytorch_model.bin")]
    size = model.stat().st_size
    output_size = sum(
        it.stat().st_size for it in (output.iterdir() if output.is_dir() else [output])
    )
    remove(output)
    start = time.perf_counter()

    def copy_share(thread: int) -> None:
        buffer = memoryview(bytearray(PIECE_BYTES))
        with model.open("rb", buffering=0) as source, output.open("r+b", buffering=0) as target:
            for offset in range(thread * PIECE_BYTES, size, threads * PIECE_BYTES):
                source.seek(offset)
                end = offset + source.readinto(buffer)
                first, last = (at * output_size // size for at in (offset, end))
                target.seek(first)
                target.write(buffer[: last - first])

    with output.open("wb") as created, ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy_share, range(threads)))
        os.fsync(created.fileno())
    return time.perf_counter() - start


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requant", type=Path, default=RELEASE_BUILD, metavar="PATH")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument(
        "--output-folder",
        type=Path,
        default=SHARED_MEMORY if SHARED_MEMORY.is_dir() else None,
        help="default: /dev/shm, which keeps the disk out of the timings",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("types", nargs="+", metavar="TYPE")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--output-name", default="output.gguf", help="its ending picks the container"
    )
    parser.add_argument("--effort", default="reference")
    add_common_arguments(parser)
    arguments = parser.parse_args()

    print("| Type | Reading and writing | requant | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=arguments.output_folder) as folder:
        output = Path(folder) / arguments.output_name
        for name in arguments.types:
            flags = [name, "--backend", "cpu", "--threads", str(arguments.threads)]
            flags += ["--effort", arguments.effort]
            ours, floors = [], []
            for _ in range(arguments.runs):
                report = run_requant(arguments.requant, arguments.model, output, *flags)
                ours.append(report["seconds"])
                floors.append(floor_seconds(arguments.model, output, arguments.threads))
            best, floor = min(ours), min(floors)
            print(f"| {name} | {floor:.2f} s | {best:.2f} s | {best / floor:.2f} |", flush=True)


if __name__ == "__main__":
    main()
