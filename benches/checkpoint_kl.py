#!/usr/bin/env python3
"""Prints the mean KL divergence of checkpoints from their source, as transformers runs them.

benches/checkpoint_kl.py evaluation.txt SmolLM2-135M/ plain/ awq/ gptq/
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CHUNK_LEN = 512


def log_probabilities(folder: Path, chunks: torch.Tensor) -> list[torch.Tensor]:
    """Of the second half of each chunk, as in llama-perplexity."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        logits = (model(chunk[None], logits_to_keep=CHUNK_LEN // 2).logits[0] for chunk in chunks)
        return [it.float().log_softmax(-1) for it in logits]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("quantized", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=16, help=f"of {CHUNK_LEN} tokens")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.source)
    ids = tokenizer(arguments.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    chunks = ids.unfold(0, CHUNK_LEN, CHUNK_LEN)[: arguments.chunks]
    expected = log_probabilities(arguments.source, chunks)
    for folder in arguments.quantized:
        pairs = zip(expected, log_probabilities(folder, chunks), strict=True)
        divergence = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs])
        error = divergence.std() / len(divergence) ** 0.5
        print(f"{divergence.mean():.4f} ± {error:.4f} {folder}", flush=True)


if __name__ == "__main__":
    main()
