#!/usr/bin/env python3
"""Quantizes a checkpoint to GGUF with Intel's AutoRound, on the chunks that requant would take.

pip install auto-round
benches/auto_round_peer.py gpt2/ out/ Q3_K_M sample.txt --chunks 8
"""

import argparse
import time
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

CHUNK_LEN = 512


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("type")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--iters", type=int, default=200, help="steps for each block")
    parser.add_argument("--batch", type=int, default=8, help="chunks in each step")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # Most processors are far slower in BF16.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    ids = tokenizer(arguments.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    chunks = ids[:, : arguments.chunks * CHUNK_LEN].split(CHUNK_LEN, dim=1)
    scheme = f"gguf:{arguments.type.lower()}"

    started = time.perf_counter()
    AutoRound(
        model,
        tokenizer,
        scheme=scheme,
        dataset=list(chunks),
        nsamples=len(chunks),
        seqlen=CHUNK_LEN,
        iters=arguments.iters,
        batch_size=arguments.batch,
        device_map="cpu",
        amp=False,
    ).quantize_and_save(str(arguments.output), format=scheme)
    print(f"{time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
