#!/usr/bin/env python3
"""Checks a GPU against the CPU in every format, and times whole runs on each backend.

It needs only this folder, a release binary and Python, and generates its own model of 4 GiB. The
result is Markdown on standard output. Exits with 1 if any bytes differ.

    benches/check_gpu.py --requant target/release/requant
    benches/check_gpu.py --layers 1 --rows 64      # small enough for a software adapter
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from generate_gguf import generate
from io_floor import add_common_arguments, floor_seconds, run_requant

TYPES = ["Q8_0", "Q4_0", "Q3_K_M", "Q4_K_M", "Q6_K", "IQ4_XS", "IQ3_S", "IQ2_XS", "IQ1_M"]
BACKENDS = ["cpu", "gpu", "auto"]
STAGES = ["read", "upload", "kernel", "download", "write"]


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def time_type(name: str, model: Path, imatrix: Path, arguments: argparse.Namespace) -> bool:
    """Prints a row, and returns whether all backends wrote the same."""
    output, reports, digests = model.with_name("output"), {}, set()
    for backend in BACKENDS:
        flags = [name, "--backend", backend, "--threads", str(arguments.threads)]
        reports[backend] = run_requant(
            arguments.requant, model, output, *flags, "--imatrix", imatrix
        )
        digests.add(digest_of(output))
    seconds = [floor_seconds(model, output, arguments.threads)]
    seconds += [reports[backend]["seconds"] for backend in BACKENDS]
    stages = " / ".join(f"{reports['gpu']['stages'][stage]:.2f}" for stage in STAGES)
    verdict = "yes" if len(digests) == 1 else "NO"
    redone = str(reports["gpu"]["redone_on_cpu"])
    print_row([name, *(f"{it:.2f} s" for it in seconds), stages, redone, verdict])
    return len(digests) == 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE", default=TYPES)
    parser.add_argument("--layers", type=int, default=32, help="of 128 MiB each")
    parser.add_argument("--rows", type=int, default=2048, help="of an attention matrix")
    add_common_arguments(parser)
    arguments = parser.parse_args()

    print("```", flush=True)
    weights = min(1 << 24, arguments.rows**2 * 4)
    bench = [arguments.requant, "bench", "--backend", "gpu", "--weights", str(weights)]
    all_equal = subprocess.call([*bench, "--threads", str(arguments.threads)]) == 0
    print("```\n")

    heading = ["Type", "I/O floor", *BACKENDS, "GPU: " + " / ".join(STAGES), "Redone", "Same bytes"]
    print_row(heading)
    print_row(["---"] * len(heading))
    with tempfile.TemporaryDirectory(dir=arguments.output_folder) as folder:
        model = Path(folder) / "model.gguf"
        imatrix = generate(model, arguments.layers, 2048, arguments.rows)
        for name in arguments.types:
            all_equal &= time_type(name, model, imatrix, arguments)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
