#!/usr/bin/env python3
"""Times a download from a mock hub that limits each connection's speed, against one connection.

benches/hub_speed.py --shards 1 --mib 128 --mib-per-second 4

requant's time is that of a whole job, from an empty cache to a copy of the checkpoint. The
baseline only reads the same files, one after the other.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests" / "support"))
from hub import REPOSITORY, Hub, serving  # noqa: E402 (it needs the path above)

MIB = 1 << 20


def checkpoint(shards: int, size: int) -> dict[str, bytes]:
    """Each shard is one tensor of random bytes, which a job can only copy."""
    files, places = {"config.json": b'{"model_type": "llama"}'}, {}
    for index in range(shards):
        tensor, name = f"bytes{index}", f"model-{index + 1:05}-of-{shards:05}.safetensors"
        length = size // shards
        entry = {"dtype": "U8", "shape": [length], "data_offsets": [0, length]}
        header = json.dumps({tensor: entry}).encode()
        files[name] = len(header).to_bytes(8, "little") + header + os.urandom(length)
        places[tensor] = name
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


def one_connection_seconds(hub: Hub) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    started = time.perf_counter()
    for name in hub.files:
        with opener.open(f"{hub.url}/{REPOSITORY}/resolve/{hub.commit}/{name}") as answer:
            answer.read()
    return time.perf_counter() - started


def requant_seconds(hub: Hub, program: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(program), f"hf:{REPOSITORY}", f"{folder}/out", "BF16", "--backend", "cpu"]
        started = time.perf_counter()
        subprocess.run([*command, "--quiet"], env=hub.environment(Path(folder, "home")), check=True)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requant", type=Path, default=ROOT / "target" / "release" / "requant")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--mib", type=int, default=128)
    parser.add_argument("--mib-per-second", type=float, default=4)
    parser.add_argument("--no-ranges", action="store_true")
    arguments = parser.parse_args()
    with serving(checkpoint(arguments.shards, arguments.mib * MIB)) as hub:
        hub.bytes_per_second = arguments.mib_per_second * MIB
        hub.knows_ranges = not arguments.no_ranges
        baseline = one_connection_seconds(hub)
        seconds = requant_seconds(hub, arguments.requant)
    print(
        f"one connection {baseline:.1f} s, requant {seconds:.1f} s: {baseline / seconds:.1f} times"
    )


if __name__ == "__main__":
    main()
