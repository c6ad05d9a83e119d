#!/usr/bin/env python3
"""The part of beside_peer.py that needs mlx-lm or comfy-kitchen. It prints the seconds that the
peer takes, without its imports."""

import argparse
import time
from pathlib import Path


def with_mlx_lm(source: Path, output: Path, bits: int) -> float:
    # mlx would load the system's C++ library, which is too old for PyTorch from conda-forge.
    import torch  # noqa: F401, I001

    import mlx_lm

    start = time.perf_counter()
    mlx_lm.convert(str(source), str(output), quantize=True, q_bits=bits)
    return time.perf_counter() - start


def with_comfy_kitchen(source: Path, output: Path, threads: int) -> float:
    """Quantizes every matrix, as suits a model from generate_denoiser.py."""
    import torch
    from comfy_kitchen.tensor import TensorWiseINT8Layout
    from safetensors import safe_open
    from safetensors.torch import save_file

    torch.set_num_threads(threads)
    start = time.perf_counter()
    tensors: dict[str, torch.Tensor] = {}
    with safe_open(source, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (it is no dict)
            weight = file.get_tensor(name)
            codes, params = TensorWiseINT8Layout.quantize(weight, per_channel=True, convrot=True)
            tensors |= {name: codes, f"{name}_scale": params.scale}
    save_file(tensors, output)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("type", choices=["int8-convrot", *(f"mlx-{it}bit" for it in "234568")])
    parser.add_argument("threads", type=int)
    arguments = parser.parse_args()
    if arguments.type == "int8-convrot":
        seconds = with_comfy_kitchen(arguments.source, arguments.output, arguments.threads)
    else:
        seconds = with_mlx_lm(arguments.source, arguments.output, int(arguments.type[4]))
    print(f"\n{seconds}")


if __name__ == "__main__":
    main()
