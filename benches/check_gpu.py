#!/usr/bin/env python3
"""Checks a GPU against the CPU, and times whole runs and calibration on each backend.

It needs only this folder, a release binary and Python, and generates its own models, of 4 GiB at
most. The result is Markdown on standard output. Exits with 1 if the backends disagree.

    benches/check_gpu.py --requant target/release/requant
    benches/check_gpu.py --layers 1 --rows 256 --chunks 2    # small enough for a software adapter
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generate_gguf import generate, generate_runnable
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


def time_calibration(model: Path, arguments: argparse.Namespace) -> None:
    """Prints a row for `calibrate`, and one for `--effort best` with each backend's KLD."""
    output = model.with_name("calibrated.gguf")
    jobs: dict[str, list[str | Path]] = {
        "calibrate": ["calibrate", model, "--output", output],
        "Q4_K_M --effort best": [model, output, "Q4_K_M", "--effort", "best"],
    }
    flags = ["--chunks", str(arguments.chunks), "--threads", str(arguments.threads), "--json"]
    for name, job in jobs.items():
        cells = []
        for backend in BACKENDS:
            output.unlink(missing_ok=True)
            start = time.perf_counter()
            command = [arguments.requant, *job, *flags, "--quiet", "--backend", backend]
            report = json.loads(subprocess.check_output(command))
            cell = f"{time.perf_counter() - start:.2f} s on {report['backend']}"
            klds = [f", KLD {it['kld']:.2e}" for it in report.get("held_out", []) if it]
            cells.append(cell + "".join(klds))
        print_row([name, *cells])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE", default=TYPES)
    parser.add_argument("--layers", type=int, default=32, help="of 128 MiB each")
    parser.add_argument("--rows", type=int, default=2048, help="of attention, a multiple of 256")
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens, for calibration")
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

        print()
        print_row(["Job", *BACKENDS])
        print_row(["---"] * (1 + len(BACKENDS)))
        generate_runnable(model, min(arguments.layers, 4), width=arguments.rows)
        time_calibration(model, arguments)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
