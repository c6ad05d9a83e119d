"""Runs the requant program, and returns its JSON report.

A keyword is the flag of the same name: `target_size="700MiB"` is `--target-size 700MiB`. True is a
flag with no value, None and False leave it out, and a list repeats it.
"""

from __future__ import annotations

import importlib.metadata
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

__all__ = ["Error", "Report", "calibrate", "compare", "inspect", "quantize", "release"]

StrPath: TypeAlias = str | os.PathLike[str]
Option: TypeAlias = bool | int | float | StrPath | Sequence[int | StrPath] | None
Report: TypeAlias = dict[str, Any]


class Error(Exception):
    """A command has failed.

    `kind` is usage, read, write, input, resources, gpu, interrupted or internal. `path` and
    `tensor` say what is at fault, where that is known.
    """

    def __init__(
        self,
        message: str,
        kind: str = "internal",
        path: str | None = None,
        tensor: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.path = path
        self.tensor = tensor


def quantize(
    model: StrPath, output: StrPath | None, types: str | Sequence[str], **options: Option
) -> Report:
    """`requant MODEL OUTPUT TYPE,...`. With no `output`, requant chooses the name."""
    return _run([], [model, _joined(types)], {"output": output, **options})


def compare(source: StrPath, *quantized: StrPath, **options: Option) -> Report:
    """`requant compare SOURCE QUANTIZED...`. `text=True` runs the built-in text."""
    return _run(["compare"], [source, *quantized], options)


def calibrate(
    model: StrPath, output: StrPath, text: StrPath | None = None, **options: Option
) -> Report:
    """`requant calibrate MODEL [TEXT] -o OUTPUT`, which writes an imatrix."""
    paths = [model] if text is None else [model, text]
    return _run(["calibrate"], paths, {"output": output, **options})


def inspect(model: StrPath, **options: Option) -> Report:
    """`requant inspect MODEL`."""
    return _run(["inspect"], [model], options)


def release(
    model: StrPath, folder: StrPath, types: str | Sequence[str] | None = None, **options: Option
) -> Report:
    """`requant release MODEL FOLDER [TYPE,...]`."""
    words = [model, folder] if types is None else [model, folder, _joined(types)]
    return _run(["release"], words, options)


def _joined(types: str | Sequence[str]) -> str:
    return types if isinstance(types, str) else ",".join(types)


def _flags(options: Mapping[str, Option]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
            for item in items:
                text = os.fspath(item) if isinstance(item, os.PathLike) else item
                flags.append(f"{flag}={text}")
    return flags


def _program() -> str:
    """The one that came in this module's wheel, which need not be on the PATH."""
    for file in importlib.metadata.files("requant") or []:
        if file.name in ("requant", "requant.exe"):
            return str(file.locate())
    raise Error("the requant program is missing; install the wheel again")


def _run(command: list[str], words: Sequence[StrPath], options: Mapping[str, Option]) -> Report:
    # After `--`, a path is never taken for a flag or for a command.
    arguments = [*command, "--json", *_flags(options), "--", *words]
    # Progress and warnings go to this process's standard error.
    process = subprocess.run([_program(), *arguments], stdout=subprocess.PIPE, check=False)
    try:
        report: Report = json.loads(process.stdout)
    except ValueError:
        raise Error(f"requant ended with status {process.returncode}, and no report") from None
    if "error" in report:
        failure = report["error"]
        raise Error(failure["message"], failure["kind"], failure["path"], failure["tensor"])
    return report
