#!/usr/bin/env python3
"""Prints the mean KL divergence of MLX checkpoints from their source, as mlx-lm runs them.

The last column is the geometric mean over the texts. On Linux, mlx brings a BLAS that is many times
slower than OpenBLAS, so name that one in LD_PRELOAD.

benches/mlx_kl.py SmolLM2-135M/ plain/ best/ --texts prose.txt code.txt --chunks 4
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import load
from mlx_lm.utils import dequantize_model

CHUNK_LEN = 512


def log_probabilities(folder: Path, chunks: list[list[int]]) -> list[Any]:
    """Of the second half of each chunk, as in llama-perplexity."""
    model = load(str(folder), lazy=True)[0]
    # Without Metal, only products in F32 are quick enough.
    model.set_dtype(mx.float32)
    model = dequantize_model(model)
    found = []
    for chunk in chunks:
        logits = model(mx.array([chunk]))[0, CHUNK_LEN // 2 : -1]
        found.append(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        mx.eval(found[-1])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("quantized", type=Path, nargs="+")
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CHUNK_LEN} tokens, from each")
    arguments = parser.parse_args()

    tokenizer = load(str(arguments.source), lazy=True)[1]
    count = arguments.chunks
    chunks = []
    for text in arguments.texts:
        ids = tokenizer.encode(text.read_text(encoding="utf-8"))
        chunks += [ids[index * CHUNK_LEN :][:CHUNK_LEN] for index in range(count)]
    expected = log_probabilities(arguments.source, chunks)
    for folder in arguments.quantized:
        pairs = zip(expected, log_probabilities(folder, chunks), strict=True)
        of_chunks = [(mx.exp(p) * (p - q)).sum(-1).mean().item() for p, q in pairs]
        of_texts = [
            statistics.mean(of_chunks[at : at + count]) for at in range(0, len(chunks), count)
        ]
        figures = [*of_texts, statistics.geometric_mean(of_texts)]
        print(*(f"{kld:.4f}" for kld in figures), folder, flush=True)


if __name__ == "__main__":
    main()
