"""llama.cpp's programs as peers, and GGUF files as its Python package reads them."""

import os
import shlex
import subprocess
from pathlib import Path

import gguf

from checkpoints import Array
from program import skip


def run(folder: Path, command: str) -> None:
    programs = os.environ.get("REQUANT_LLAMA_BIN", "")
    if not programs:
        skip("tests that need llama.cpp (tests/run sets REQUANT_LLAMA_BIN)")
    program, *arguments = shlex.split(command)
    process = subprocess.run(
        [Path(programs).absolute() / program, *arguments],
        cwd=folder,
        capture_output=True,
        errors="replace",
        timeout=300,
    )
    assert process.returncode == 0, process.stderr


def measure(folder: Path, model: str, text: str, output: str, chunks: int = -1) -> None:
    """llama-imatrix, with attention in f32."""
    exact = "--flash-attn off --cache-type-k f32 --cache-type-v f32"
    flags = f"--chunks {chunks} --ctx-size 512 --batch-size 512 --threads 1 --no-ppl {exact}"
    run(folder, f"llama-imatrix -m {model} -f {text} -o {output} {flags}")


def decoded(path: Path) -> dict[str, Array]:
    return {it.name: gguf.dequantize(it.data, it.tensor_type) for it in read(path)}


def formats(path: Path) -> dict[str, str]:
    return {it.name: it.tensor_type.name for it in read(path)}


def read(path: Path) -> list[gguf.ReaderTensor]:
    return gguf.GGUFReader(path).tensors


def imatrix(path: Path) -> dict[str, tuple[Array, int]]:
    """The mean square of each input of each weight, and the number of tokens."""
    tensors, entries = decoded(path), {}
    for name in (it.removesuffix(".counts") for it in tensors if it.endswith(".counts")):
        count = int(tensors[f"{name}.counts"].item())
        entries[name] = tensors[f"{name}.in_sum2"].ravel() / count, count
    return entries
