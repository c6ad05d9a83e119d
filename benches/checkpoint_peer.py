#!/usr/bin/env python3
"""The part of beside_peer.py that needs llmcompressor 0.15.0.

It is a process of its own because a child's peak memory starts from its parent's, so the process
that measures must never load a model.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

# llmcompressor's preset for each of requant's types.
PRESETS = {
    "W4A16": "W4A16",
    "W8A16": "W8A16",
    "W8A8_DYNAMIC": "W8A8",
    "FP8_DYNAMIC": "FP8_DYNAMIC",
    "FP8_BLOCK": "FP8_BLOCK",
    "MXFP4": "MXFP4A16",
    "MXFP6": "MXFP6A16",
    "MXFP8": "MXFP8A16",
    "NVFP4": "NVFP4A16",
}
KEPT = ["lm_head", "re:.*embed_tokens$"]


def quantize(source: Path, output: Path, preset: str, block_size: int | None) -> float:
    """Returns the seconds taken."""
    # Importing these prints warnings, which `compare` must keep out of the table.
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    start = time.perf_counter()
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if block_size:
        scheme.weights.group_size = block_size
    model_free_ptq(source, output, scheme=scheme, ignore=KEPT, device="cpu")
    return time.perf_counter() - start


def same_tensor(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return bool(first.flatten().view(torch.uint8).equal(second.flatten().view(torch.uint8)))


def same_shard(first: Path, second: Path) -> bool:
    ours, theirs = load_file(first), load_file(second)
    return set(ours) == set(theirs) and all(same_tensor(ours[name], theirs[name]) for name in ours)


def same_checkpoint(first: Path, second: Path) -> bool:
    names, others = ({file.name for file in it.glob("*.safetensors")} for it in (first, second))
    return bool(names) and names == others and all(same_shard(first / n, second / n) for n in names)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("quantize", help="print the seconds taken, imports not counted")
    run.add_argument("source", type=Path)
    run.add_argument("output", type=Path)
    run.add_argument("type", type=str.upper, choices=PRESETS)
    run.add_argument("threads", type=int)
    run.add_argument("--block-size", type=int)
    compare = commands.add_parser("compare", help="exit with 1 if any tensor differs")
    compare.add_argument("models", type=Path, nargs=2)
    arguments = parser.parse_args()

    if arguments.command == "compare":
        return 0 if same_checkpoint(*arguments.models) else 1
    torch.set_num_threads(arguments.threads)
    preset = PRESETS[arguments.type]
    print(f"\n{quantize(arguments.source, arguments.output, preset, arguments.block_size)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
