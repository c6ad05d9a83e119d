#!/usr/bin/env python3
"""Writes a BF16 checkpoint of noise with the shapes of Qwen3-30B-A3B: 1.2 GB for each layer.

benches/generate_moe.py moe/ --tokenizer SmolLM2-135M/tokenizer.json --layers 16
"""

import argparse
import json
import math
import random
import shutil
import struct
from pathlib import Path

WIDTH, EXPERT_WIDTH, EXPERTS, TOKENS = 2048, 768, 128, 151_936
HEADS, KEY_HEADS, HEAD_LEN = 32, 4, 128

Shapes = dict[str, list[int]]


def layer_shapes(layer: int) -> Shapes:
    shapes = {
        "input_layernorm": [WIDTH],
        "post_attention_layernorm": [WIDTH],
        "self_attn.q_norm": [HEAD_LEN],
        "self_attn.k_norm": [HEAD_LEN],
        "self_attn.q_proj": [HEADS * HEAD_LEN, WIDTH],
        "self_attn.k_proj": [KEY_HEADS * HEAD_LEN, WIDTH],
        "self_attn.v_proj": [KEY_HEADS * HEAD_LEN, WIDTH],
        "self_attn.o_proj": [WIDTH, HEADS * HEAD_LEN],
        "mlp.gate": [EXPERTS, WIDTH],
    }
    for expert in range(EXPERTS):
        shapes[f"mlp.experts.{expert}.gate_proj"] = [EXPERT_WIDTH, WIDTH]
        shapes[f"mlp.experts.{expert}.up_proj"] = [EXPERT_WIDTH, WIDTH]
        shapes[f"mlp.experts.{expert}.down_proj"] = [WIDTH, EXPERT_WIDTH]
    return {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}


def bfloat_noise() -> bytes:
    draw = random.Random(0).gauss
    return b"".join(struct.pack("<f", draw(0, 0.02))[2:] for _ in range(1 << 19))


def write_shard(path: Path, shapes: Shapes, noise: bytes) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for start in range(0, end, len(noise)):
            file.write(noise[: end - start])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="any tokenizer.json")
    parser.add_argument("--layers", type=int, default=16)
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir()

    noise = bfloat_noise()
    ends = {
        "model.embed_tokens.weight": [TOKENS, WIDTH],
        "model.norm.weight": [WIDTH],
        "lm_head.weight": [TOKENS, WIDTH],
    }
    places: dict[str, str] = {}
    for index, shapes in enumerate([ends, *map(layer_shapes, range(arguments.layers))]):
        name = f"model-{index + 1:05}-of-{arguments.layers + 1:05}.safetensors"
        write_shard(folder / name, shapes, noise)
        places |= dict.fromkeys(shapes, name)
    config = {
        "model_type": "qwen3_moe",
        "hidden_size": WIDTH,
        "head_dim": HEAD_LEN,
        "num_hidden_layers": arguments.layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "norm_topk_prob": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    shutil.copyfile(arguments.tokenizer, folder / "tokenizer.json")


if __name__ == "__main__":
    main()
