#!/usr/bin/env python3
"""Times `requant release` beside the llama.cpp programs that do the same work.

The peers make an imatrix, quantize to each type, and measure each file's KL divergence from the
source. They start from a 16-bit GGUF file, whose conversion is not timed. Both sides take the same
number of chunks from the project's own texts.

    benches/release_peer.py SmolLM2-360M-Instruct/ --llama-bin PATH --chunks 8
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CALIBRATION = ROOT / "src" / "runtime" / "built_in" / "prose.txt"
JUDGING = ROOT / "src" / "runtime" / "judging" / "text.txt"


def seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-bin", type=Path, required=True)
    parser.add_argument("--requant", type=Path, default=ROOT / "target" / "release" / "requant")
    parser.add_argument("--types", default="Q8_0,Q6_K,Q5_K_M,Q4_K_M,IQ4_XS,Q3_K_M,IQ3_XXS,IQ2_M")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    programs, threads = arguments.llama_bin, arguments.threads
    sample = ["--chunks", arguments.chunks, "--threads", threads]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source, imatrix = folder / "source.gguf", folder / "imatrix.gguf"
        output, logits = folder / "output.gguf", folder / "logits"
        seconds(arguments.requant, arguments.model, source, "BF16")
        release = ["release", arguments.model, folder / "release", arguments.types]
        ours = seconds(arguments.requant, *release, *sample, "--backend", "cpu")

        calibrate = ["-m", source, "-f", CALIBRATION, "-o", imatrix, "--no-ppl", "-c", 512]
        peers = {"llama-imatrix": seconds(programs / "llama-imatrix", *calibrate, *sample)}
        judge = [programs / "llama-perplexity", "-f", JUDGING, "-c", 512, *sample]
        judge += ["--kl-divergence-base", logits]
        peers["llama-perplexity"] = seconds(*judge, "-m", source)
        peers["llama-quantize"] = 0
        for name in arguments.types.split(","):
            job = ["--imatrix", imatrix, source, output, name, threads]
            peers["llama-quantize"] += seconds(programs / "llama-quantize", *job)
            peers["llama-perplexity"] += seconds(*judge, "-m", output, "--kl-divergence")
    ratio = sum(peers.values()) / ours
    print(json.dumps(peers | {"requant release": ours, "times faster": ratio}, indent=2))


if __name__ == "__main__":
    main()
