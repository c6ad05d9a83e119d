#!/usr/bin/env python3
"""Writes a Llama-shaped BF16 model of noise, and an imatrix for it, with nothing but Python.

benches/generate_gguf.py model.gguf --layers 32
benches/generate_gguf.py huge.gguf --layers 300 --sparse
benches/generate_gguf.py many.gguf --layers 14286 --width 256 --rows 16
"""

import argparse
import random
import struct
from pathlib import Path

ALIGNMENT = 32
BF16 = 30
U32, I32, F32, STRING, ARRAY = 4, 5, 6, 8, 9
ROLES = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]

Tensor = tuple[str, list[int]]
"""A name, and a shape with the row length first."""

Value = str | int | float | list[str] | list[int] | list[float]


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def size_of(tensor: Tensor) -> int:
    _, (columns, rows) = tensor
    return 2 * columns * rows


def typed(value: Value) -> tuple[int, bytes]:
    """The number of its type, and its bytes."""
    if isinstance(value, str):
        return STRING, string(value)
    if isinstance(value, float):
        return F32, struct.pack("<f", value)
    if isinstance(value, int):
        return U32, struct.pack("<I", value)
    items = [typed(item) for item in value]
    # The one array of integers, the tokens' types, is signed.
    item_type = I32 if items[0][0] == U32 else items[0][0]
    return ARRAY, struct.pack("<IQ", item_type, len(items)) + b"".join(data for _, data in items)


def header(keys: dict[str, Value], tensors: list[Tensor]) -> bytes:
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    for key, value in keys.items():
        value_type, data = typed(value)
        parts += [string(key), struct.pack("<I", value_type), data]
    offset = 0
    for tensor in tensors:
        name, shape = tensor
        parts += [string(name), struct.pack("<I2QIQ", 2, *shape, BF16, offset)]
        offset += size_of(tensor)
    data = b"".join(parts)
    return data + bytes(-len(data) % ALIGNMENT)


def weights_of(layers: int, width: int, rows: int) -> list[Tensor]:
    def shape(role: str) -> list[int]:
        if role == "ffn_down":
            return [4 * width, rows]
        return [width, 4 * rows if role.startswith("ffn") else rows]

    return [(f"blk.{n}.{role}.weight", shape(role)) for n in range(layers) for role in ROLES]


def llama_keys(layers: int, width: int, heads: int) -> dict[str, Value]:
    """As few as llama-quantize accepts."""
    return {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 512,
        "llama.embedding_length": width,
        "llama.attention.head_count": heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }


def write_model(path: Path, keys: dict[str, Value], tensors: list[Tensor], sparse: bool) -> None:
    # A prime number of values, so that no two blocks of a tensor are alike.
    generator = random.Random(0)
    noise = b"".join(struct.pack("<f", generator.gauss(0, 0.02))[2:] for _ in range(1_000_003))
    with path.open("wb") as file:
        file.write(header(keys, tensors))
        left = sum(map(size_of, tensors))
        if sparse:
            file.truncate(file.tell() + left)
            return
        while left > 0:
            left -= file.write(noise[:left])


def write_imatrix(path: Path, tensors: list[Tensor]) -> None:
    """In llama-imatrix's older layout, which is the simpler."""
    generator = random.Random(0)
    widest = max(shape[0] for _, shape in tensors)
    values = b"".join(struct.pack("<f", generator.lognormvariate(0, 1)) for _ in range(widest))
    with path.open("wb") as file:
        file.write(struct.pack("<i", len(tensors)))
        for name, (columns, _) in tensors:
            file.write(struct.pack("<i", len(name)) + name.encode())
            file.write(struct.pack("<ii", 1, columns) + values[: 4 * columns])


def generate(path: Path, layers: int, width: int, rows: int, sparse: bool = False) -> Path:
    """Returns the path of the imatrix."""
    tensors = weights_of(layers, width, rows)
    write_model(path, llama_keys(layers, width, heads=4), tensors, sparse)
    write_imatrix(path.with_suffix(".imatrix"), tensors)
    return path.with_suffix(".imatrix")


def generate_runnable(path: Path, layers: int, width: int) -> None:
    """A whole Llama, which can be calibrated. Its tokens are bytes."""
    unknown, control, byte = 2, 3, 6
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{value:02X}>" for value in range(256))]
    keys = llama_keys(layers, width, heads=width // 64)
    keys["tokenizer.ggml.model"] = "llama"
    keys["tokenizer.ggml.tokens"] = tokens
    keys["tokenizer.ggml.token_type"] = [unknown, control, control] + [byte] * 256
    keys["tokenizer.ggml.scores"] = [0.0] * len(tokens)

    tensors = [("token_embd.weight", [width, len(tokens)]), ("output_norm.weight", [width, 1])]
    for layer in range(layers):
        tensors += [(f"blk.{layer}.{half}_norm.weight", [width, 1]) for half in ("attn", "ffn")]
    write_model(path, keys, tensors + weights_of(layers, width, width), sparse=False)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--rows", type=int, default=2048, help="of an attention matrix")
    parser.add_argument("--sparse", action="store_true", help="zeros that take no room on disk")
    arguments = parser.parse_args()
    generate(arguments.output, arguments.layers, arguments.width, arguments.rows, arguments.sparse)


if __name__ == "__main__":
    main()
