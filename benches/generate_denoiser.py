#!/usr/bin/env python3
"""Writes a BF16 file of noise with the matrices of FLUX's double blocks: 0.68 GB for each block.

benches/generate_denoiser.py dit.safetensors --blocks 18
"""

import argparse
from pathlib import Path

from generate_moe import Shapes, bfloat_noise, write_shard

WIDTH = 3072


def block_shapes(block: int) -> Shapes:
    shapes = {
        "mod.lin": [6 * WIDTH, WIDTH],
        "attn.qkv": [3 * WIDTH, WIDTH],
        "attn.proj": [WIDTH, WIDTH],
        "mlp.0": [4 * WIDTH, WIDTH],
        "mlp.2": [WIDTH, 4 * WIDTH],
    }
    return {
        f"double_blocks.{block}.{stream}_{name}.weight": shape
        for stream in ("img", "txt")
        for name, shape in shapes.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--blocks", type=int, default=18)
    arguments = parser.parse_args()
    shapes: Shapes = {}
    for block in range(arguments.blocks):
        shapes |= block_shapes(block)
    write_shard(arguments.output, shapes, bfloat_noise())


if __name__ == "__main__":
    main()
