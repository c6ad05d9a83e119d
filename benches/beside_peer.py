#!/usr/bin/env python3
"""Times whole runs of requant beside the tool it replaces, and checks that the files are equal.

The two take turns, so that a change in the machine's load falls on both. The result is a Markdown
table on standard output. Exits with 1 if any pair of files differs. Needs Linux or macOS.

The peer of a GGUF model is llama-quantize. That of an .onnx model is ONNX Runtime's
MatMulNBitsQuantizer, with asymmetric blocks of 32. It chooses its own number of threads, its
imports are not timed, and only the quantized tensors are compared. That of a checkpoint folder is
llmcompressor's model_free_ptq: its imports are not timed either, and every tensor is compared.
The same goes for mlx_lm.convert, the peer for MLX's types. That of a denoiser's .safetensors is
comfy-kitchen, whose bytes are not requant's.

A list of types is one run of requant, and a loop over the peer.

    cargo build --release
    benches/beside_peer.py model-bf16.gguf Q4_K_M Q8_0 --threads 2 --backend cpu
    benches/beside_peer.py model-bf16.gguf Q4_K_M --effort reference fast --simd avx512 avx2
    benches/beside_peer.py model-bf16.gguf Q3_K_M,Q4_K_M,Q6_K --beside-itself
    benches/beside_peer.py model.onnx int4 --python target/test-tools/python/bin/python
    benches/beside_peer.py SmolLM2-135M/ W4A16 --block-size 64 --python llmcompressor/bin/python
    benches/beside_peer.py SmolLM2-135M/ mlx-4bit --python target/test-tools/torch-2.10/bin/python
"""

import argparse
import filecmp
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

MEBIBYTE = 1 << 20
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
RELEASE_BUILD = Path(__file__).resolve().parent.parent / "target" / "release" / "requant"
ONNX_PEER = Path(__file__).resolve().with_name("onnx_peer.py")
CHECKPOINT_PEER = ONNX_PEER.with_name("checkpoint_peer.py")
RUNTIME_PEER = ONNX_PEER.with_name("runtime_peer.py")
SHARED_MEMORY = Path("/dev/shm")
OWN_BYTES = ("IQ1", "IQ2", "IQ3", "INT8-CONVROT")

Command = list[str | Path]


@dataclass(frozen=True)
class Job:
    model: Path
    type: str
    imatrix: Path | None
    threads: int

    def __str__(self) -> str:
        name = f"{len(self.parts())} types" if "," in self.type else self.type
        return f"{name} with imatrix" if self.imatrix else name

    def parts(self) -> list["Job"]:
        return [replace(self, type=name) for name in self.type.split(",")]


@dataclass(frozen=True)
class Tool:
    name: str
    command: Callable[[Job, Path], Command]
    """The command line that does a job and writes to a path."""
    times_itself: bool = False
    """Whether its last word of output is the seconds that count."""


@dataclass(frozen=True)
class Peer:
    tool: Tool
    same_output: Callable[[Path, Path], bool]
    requant_flags: Command
    """What makes requant do the same work."""


@dataclass(frozen=True)
class Variant:
    """requant with one effort on one instruction set."""

    tool: Tool
    label: str
    is_reference: bool


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int


def llama_quantize_arguments(job: Job, output: Path) -> Command:
    imatrix: Command = ["--imatrix", job.imatrix] if job.imatrix else []
    return [*imatrix, job.model, output, job.type, str(job.threads)]


def requant(program: Path, backend: str, flags: Command) -> Tool:
    start: Command = [program, "--backend", backend, *flags]
    return Tool(
        f"requant --backend {backend}",
        lambda job, output: [*start, *llama_quantize_arguments(job, output)],
    )


def variant_of(ours: Tool, effort: str, simd: str) -> Variant:
    start: Command = ["env", f"REQUANT_SIMD={simd}"] if simd else []
    tool = Tool(ours.name, lambda *job: [*start, *ours.command(*job), "--effort", effort])
    is_reference = effort == "reference"
    label = ("" if is_reference else f", {effort}") + (f", {simd}" if simd else "")
    return Variant(tool, label, is_reference)


def llama_quantize(program: Path) -> Peer:
    return Peer(
        Tool(
            "llama-quantize", lambda job, output: [program, *llama_quantize_arguments(job, output)]
        ),
        same_output=lambda first, second: filecmp.cmp(first, second, shallow=False),
        requant_flags=[],
    )


def matmul_nbits_quantizer(python: Path) -> Peer:
    script: Command = [python, ONNX_PEER]
    return Peer(
        Tool(
            "MatMulNBitsQuantizer",
            lambda job, output: [*script, "quantize", job.model, output, job.type],
            times_itself=True,
        ),
        same_output=lambda *files: subprocess.call([*script, "compare", *files]) == 0,
        requant_flags=["--ops", "matmul"],
    )


def model_free_ptq(python: Path, block_size: int | None) -> Peer:
    script: Command = [python, CHECKPOINT_PEER]
    flags: Command = ["--block-size", str(block_size)] if block_size else []

    def command(job: Job, output: Path) -> Command:
        return [*script, "quantize", job.model, output, job.type, str(job.threads), *flags]

    return Peer(
        Tool("model_free_ptq", command, times_itself=True),
        same_output=lambda *folders: subprocess.call([*script, "compare", *folders]) == 0,
        requant_flags=flags,
    )


def runtime_peer(python: Path, name: str) -> Peer:
    def command(job: Job, output: Path) -> Command:
        return [python, RUNTIME_PEER, job.model, output, job.type, str(job.threads)]

    compare: Command = [python, CHECKPOINT_PEER, "compare"]
    return Peer(
        Tool(name, command, times_itself=True),
        same_output=lambda *folders: subprocess.call([*compare, *folders]) == 0,
        requant_flags=[],
    )


def warm_page_cache(model: Path) -> None:
    for path in model.glob("*.safetensors") if model.is_dir() else [model]:
        with path.open("rb", buffering=0) as file:
            while file.read(MEBIBYTE):
                pass


def measure(tool: Tool, job: Job, output: Path) -> Measurement:
    command = tool.command(job, output)
    warm_page_cache(job.model)
    if (external_data := job.model.with_name(f"{job.model.name}.data")).exists():
        warm_page_cache(external_data)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        # Unlike getrusage, wait4 gives the peak of this child alone.
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        if process.returncode != 0:
            sys.exit(f"{command[0]} exited with {process.returncode}:\n{log.read()[-2000:]}")
        if tool.times_itself:
            seconds = float(log.read().split()[-1])
    return Measurement(seconds, usage.ru_maxrss * MAXRSS_UNIT)


def best_seconds(runs: list[Measurement]) -> float:
    return min(run.seconds for run in runs)


def describe(runs: list[Measurement]) -> str:
    median = statistics.median(run.seconds for run in runs)
    peak = max(run.peak_bytes for run in runs) / MEBIBYTE
    return f"{best_seconds(runs):.2f} s ({median:.2f}), {peak:.0f} MiB"


def vacate(folder: Path, tool: str) -> None:
    """Removes a tool's last outputs just before its turn, so that neither tool pays for freeing
    them, and both find freshly freed memory. A virtual machine is slow to give out any other."""
    for output in folder.glob(f"{tool}-*"):
        if output.is_dir():
            shutil.rmtree(output)
        else:
            output.unlink()


def compare(
    job: Job, peer: Peer, variants: list[Variant], runs: int, folder: Path
) -> list[list[str]]:
    """Returns a row of the table for each variant."""

    def output(tool: str, type_name: str) -> Path:
        return folder / f"{tool}-{type_name}{job.model.suffix}"

    exact = [part.type for part in job.parts() if not part.type.upper().startswith(OWN_BYTES)]
    peer_runs = []
    our_runs: dict[Variant, list[Measurement]] = {variant: [] for variant in variants}
    verdicts = {it: "yes" if exact and it.is_reference else "own search" for it in variants}
    for _ in range(runs):
        vacate(folder, "peer")
        loop = [measure(peer.tool, part, output("peer", part.type)) for part in job.parts()]
        seconds, peak = sum(run.seconds for run in loop), max(run.peak_bytes for run in loop)
        peer_runs.append(Measurement(seconds, peak))
        for variant in variants:
            vacate(folder, "ours")
            path = output("ours", "{type}" if loop[1:] else job.type)
            our_runs[variant].append(measure(variant.tool, job, path))
            pairs = [(output("peer", it), output("ours", it)) for it in exact]
            if variant.is_reference and not all(peer.same_output(*pair) for pair in pairs):
                verdicts[variant] = "NO"
    return [
        [
            f"{job}{variant.label}",
            describe(peer_runs),
            describe(ours),
            f"{best_seconds(peer_runs) / best_seconds(ours):.1f}",
            verdicts[variant],
        ]
        for variant, ours in our_runs.items()
    ]


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("types", nargs="+", metavar="TYPE")
    parser.add_argument("--imatrix", type=Path)
    parser.add_argument("--block-size", type=positive, help="for a checkpoint's W4A16 or W8A16")
    parser.add_argument("--llama-quantize", type=Path, default="llama-quantize", metavar="PATH")
    parser.add_argument(
        "--python",
        type=Path,
        default=sys.executable,
        metavar="PATH",
        help="an interpreter that has the packages in tests/requirements.txt, or llmcompressor",
    )
    parser.add_argument("--requant", type=Path, default=RELEASE_BUILD, metavar="PATH")
    parser.add_argument(
        "--beside-itself", action="store_true", help="the peer is requant, one type at a time"
    )
    parser.add_argument("--backend", choices=["auto", "gpu", "cpu"], default="cpu")
    parser.add_argument(
        "--effort", nargs="+", choices=["fast", "reference", "high"], default=["reference"]
    )
    parser.add_argument("--simd", nargs="+", default=[""], help="values for REQUANT_SIMD")
    parser.add_argument("--threads", type=positive, default=os.cpu_count())
    parser.add_argument("--runs", type=positive, default=3)
    parser.add_argument(
        "--output-folder",
        type=Path,
        default=SHARED_MEMORY if SHARED_MEMORY.is_dir() else None,
        help="default: /dev/shm, which keeps the disk out of the timings",
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    if arguments.types[0].startswith("mlx-"):
        peer = runtime_peer(arguments.python, "mlx_lm.convert")
    elif arguments.model.suffix == ".safetensors":
        peer = runtime_peer(arguments.python, "comfy-kitchen")
    elif arguments.model.is_dir():
        peer = model_free_ptq(arguments.python, arguments.block_size)
    elif arguments.model.suffix == ".onnx":
        peer = matmul_nbits_quantizer(arguments.python)
    else:
        peer = llama_quantize(arguments.llama_quantize)
    ours = requant(arguments.requant, arguments.backend, peer.requant_flags)
    if arguments.beside_itself:
        peer = replace(peer, tool=replace(ours, name="requant, type by type"))
    variants = [variant_of(ours, it, simd) for it in arguments.effort for simd in arguments.simd]

    print(
        f"{arguments.model.name}, {arguments.threads} threads: "
        f"best (median) of {arguments.runs} runs, and peak resident memory.\n"
    )
    heading = ["Job", peer.tool.name, ours.name, "Times faster", "Same bytes"]
    print_row(heading)
    print_row(["---"] * len(heading))
    all_equal = True
    with tempfile.TemporaryDirectory(dir=arguments.output_folder) as folder:
        for type_name in arguments.types:
            job = Job(arguments.model, type_name, arguments.imatrix, arguments.threads)
            for row in compare(job, peer, variants, arguments.runs, Path(folder)):
                print_row(row)
                all_equal &= row[-1] != "NO"
    return 0 if all_equal else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(str(error))
