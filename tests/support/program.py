"""Runs requant in a scratch folder."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

from checkpoints import Json, Model, Tensors, write

DEBUG_BUILD = Path(__file__).resolve().parents[2] / "target" / "debug" / "requant"
PROGRAM = Path(os.environ.get("REQUANT", DEBUG_BUILD)).absolute()

FAILED_JOB = 1
WRONG_USAGE = 2


def skip(what: str) -> None:
    """In CI, where everything must run, this fails the test."""
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    stop(f"skipped: {what}")


def run(folder: Path, arguments: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    command = [str(PROGRAM), *shlex.split(arguments)]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert process.returncode == status, process.stderr
    # A worker thread can panic without changing the exit status.
    assert "panicked" not in process.stderr
    return process


def contents(folder: Path) -> dict[str, bytes]:
    """Every file below a folder, but for the progress that `--resume` keeps."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".resume")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def visible(folder: Path) -> dict[str, bytes]:
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


class Requant:
    """Paths are relative to the folder, where `in` is the source and `out` the output."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.source = folder / "in"
        self.output = folder / "out"

    def command(self, arguments: str) -> list[str]:
        return [str(PROGRAM), *shlex.split(arguments)]

    def run(self, arguments: str, status: int = 0) -> subprocess.CompletedProcess[str]:
        return run(self.folder, arguments, status)

    def json(self, arguments: str) -> Json:
        report: Json = json.loads(self.run(f"{arguments} --json").stdout)
        return report

    def quantize(self, model: Model | None, arguments: str, paths: str = "in out") -> Json:
        """On the CPU unless the arguments name a backend. With no model, uses the one there."""
        if model is not None:
            model.save(self.source)
        backend = "" if "--backend" in arguments else "--backend cpu"
        return self.json(f"{paths} {arguments} {backend}")

    def refuse(self, arguments: str, status: int = FAILED_JOB, paths: str = "in out") -> str:
        """The job must fail and leave everything as it was. Returns the message."""
        before = set(self.folder.rglob("*")), contents(self.folder)
        backend = "" if "--backend" in arguments else "--backend cpu"
        message = self.run(f"{paths} {arguments} {backend}", status).stderr
        assert (set(self.folder.rglob("*")), contents(self.folder)) == before
        # The folder is named after the test, so it may hold the very word that the test expects.
        return message.replace(str(self.folder), "")

    def kill_when_progress_exceeds(self, arguments: str, size: int, paths: str = "in out") -> int:
        """Runs with `--resume`, and is killed at a thread's fourth write, as often as that takes.
        Returns the progress in bytes."""

        def progress() -> int:
            return sum(path.stat().st_size for path in self.folder.rglob("*.resume"))

        if not shutil.which("strace"):
            skip("tests that kill a job with strace")
        killer = (
            f"strace -f -qq -o {os.devnull} -e trace=pwrite64 -e inject=pwrite64:signal=KILL:when=4"
        )
        job = self.command(f"{paths} {arguments} --resume --backend cpu --threads 1")
        while True:
            before = progress()
            process = subprocess.run(killer.split() + job, cwd=self.folder, capture_output=True)
            assert process.returncode == -signal.SIGKILL, f"no kill landed: {process}"
            assert progress() > before
            if progress() > size:
                return progress()

    def assert_decodes_to(self, expected: Tensors) -> None:
        write(self.folder / "expected.safetensors", expected)
        (result,) = self.json("compare expected.safetensors out")["models"]
        assert not result["skipped"]
        largest = {tensor["name"]: tensor["largest"] for tensor in result["tensors"]}
        assert {name for name, tensor in expected.items() if tensor.shape[1:]} <= set(largest)
        assert not {name: error for name, error in largest.items() if error != 0}


def quantized_modules(report: Json) -> list[str]:
    tensors = report["outputs"][0]["tensors"]
    return sorted(
        tensor["name"].removesuffix(".weight") for tensor in tensors if tensor["quantized"]
    )
