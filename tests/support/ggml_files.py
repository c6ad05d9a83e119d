"""Writes a network as ipex-llm's converters do, in the files from before GGUF."""

import re
import struct
from dataclasses import dataclass

import numpy as np

import texts
from checkpoints import Array
from networks import Network

FAMILIES = {"llama": "llama", "bloom": "bloom", "gpt_neox": "gptneox", "gpt_bigcode": "starcoder"}
MAGICS = {"llama": "ggjt", "bloom": "ggml", "gptneox": "ggmf", "starcoder": "ggml"}

# Substitutions that lead from a checkpoint's names to the file's.
RENAMES = {
    "llama": r"""^model\.= embed_tokens=tok_embeddings lm_head=output input_layernorm=attention_norm
        self_attn\.(.)_proj=attention.w\1 post_attention_layernorm=ffn_norm mlp=feed_forward
        gate_proj=w1 down_proj=w2 up_proj=w3""",
    "bloom": r"""^transformer\.= ^h\.=layers. word_embeddings_layernorm=norm ln_f=output_norm
        word_embeddings=tok_embeddings lm_head=output input_layernorm=attention_norm
        post_attention_layernorm=ffn_norm self_attention=attention mlp=feed_forward
        dense_h_to_4h=w1 dense_4h_to_h=w2 dense=wo""",
    "gptneox": "lm_head=embed_out",
    "starcoder": r"""^(transformer\.)?=model/ h\.(\d)=h\1 (wte|wpe|lm_head)\.weight=\1
        (ln_.)\.weight=\1.g weight$=w bias$=b \.=/""",
}


@dataclass
class File:
    magic: str
    header: list[int]
    tokens: list[bytes]
    has_scores: bool
    tensors: dict[str, Array]

    def head(self) -> bytes:
        numbers = self.header if self.magic == "ggml" else [1, *self.header]
        data = self.magic.encode()[::-1] + struct.pack(f"<{len(numbers)}I", *numbers)
        for id, token in enumerate(self.tokens):
            data += struct.pack("<I", len(token)) + token
            data += struct.pack("<f", -id) if self.has_scores else b""
        return data

    def to_bytes(self) -> bytes:
        data = self.head()
        for name, values in self.tensors.items():
            numbers = [values.ndim, len(name), int(values.itemsize == 2), *values.shape[::-1]]
            data += struct.pack(f"<{len(numbers)}I", *numbers) + name.encode()
            data += bytes(-len(data) % 32 if self.magic == "ggjt" else 0) + values.tobytes()
        return data


def file_of(network: Network, magic: str | None = None, half: bool = False) -> File:
    family, config = FAMILIES[network.model_type], network.model.config
    magic, heads = magic or MAGICS[family], config.num_attention_heads
    tensors = {}
    for name, tensor in network.model.state_dict().items():
        values = rearranged(name, tensor.float().numpy(), network)
        is_half = half and values.ndim == 2 and "wpe" not in name
        for rule in RENAMES[family].split():
            pattern, replacement = rule.split("=")
            name = re.sub(pattern, replacement, name)
        tensors[name] = values.astype(np.float16) if is_half else values

    width, layers, count = network.hidden, network.layers, texts.VOCABULARY
    if family == "llama":
        header = [count, width, network.intermediate, heads, layers, width // heads, half]
    elif family == "bloom":
        header = [count, width, 1, heads, layers, half]
    elif family == "gptneox":
        turned = int(width // heads * config.rope_parameters["partial_rotary_factor"])
        parallel = config.use_parallel_residual
        header = [count, texts.CHUNK_LEN, width, heads, layers, turned, parallel, half]
    else:
        header = [count, texts.CHUNK_LEN, width, heads, layers, half, count]
    return File(magic, header, tokens_of(family), family == "llama" and magic != "ggml", tensors)


def rearranged(name: str, values: Array, network: Network) -> Array:
    config = network.model.config
    heads, rest = config.num_attention_heads, values.shape[1:]
    if "q_proj" in name or "k_proj" in name:
        # For grouped heads this is the wrong number, and it is the one that ipex-llm takes.
        if "k_proj" in name and config.num_key_value_heads != heads:
            heads //= config.num_key_value_heads
        return values.reshape(heads, 2, -1, *rest).swapaxes(1, 2).reshape(values.shape)
    if "self_attention.query_key_value" in name:
        return values.reshape(heads, 3, -1, *rest).swapaxes(0, 1).reshape(values.shape)
    if "c_attn" in name:
        key, value = np.split(values[network.hidden :], 2)
        return np.concatenate([values[: network.hidden], *[key] * heads, *[value] * heads])
    return values


def tokens_of(family: str) -> list[bytes]:
    if family == "llama":
        pieces = [piece.replace("▁", " ").encode() for piece in texts.sentence_pieces()[259:]]
        return [" ⁇ ".encode(), b"", b"", *(bytes([byte]) for byte in range(256)), *pieces]
    tokens = texts.byte_pairs()[0]
    if family == "gptneox":
        return [token.encode() for token in tokens]
    # Each byte that is not printable has a character from U+0100 on.
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = dict(enumerate(sorted(set(range(256)) - set(plain)), 256))
    raw = [token.translate(moved).encode("latin-1") for token in tokens]
    return raw if family == "starcoder" else [it.decode(errors="replace").encode() for it in raw]
