"""Writes tiny-llama-bf16.gguf, a two-block llama that llama.cpp loads and runs.

The weights are random, but the model is wired to answer each byte with the next one, so it
continues "abc" with "defg". A quantized copy that still does so has survived.

Usage: python samples/generate.py [OUTPUT]
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float32]

SEED = 1
BLOCKS = 2
WIDTH = 256  # The shortest row that every K-quant can hold.
HEADS = 4
KV_HEADS = 2
KV_WIDTH = WIDTH // HEADS * KV_HEADS
CONTEXT = 256

# Small enough that the blocks only disturb the embedding that they add to.
BLOCK_SCALE = 0.02

TOKENS = [
    ("<unk>", gguf.TokenType.UNKNOWN),
    ("<s>", gguf.TokenType.CONTROL),
    ("</s>", gguf.TokenType.CONTROL),
    *((f"<0x{byte:02X}>", gguf.TokenType.BYTE) for byte in range(256)),
]

MATRIX_ROWS = {
    "attn_q": WIDTH,
    "attn_k": KV_WIDTH,
    "attn_v": KV_WIDTH,
    "attn_output": WIDTH,
    "ffn_gate": WIDTH,
    "ffn_up": WIDTH,
    "ffn_down": WIDTH,
}


def describe(writer: gguf.GGUFWriter) -> None:
    writer.add_name("tiny-llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(BLOCKS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in TOKENS])
    writer.add_token_types([kind for _, kind in TOKENS])
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_add_space_prefix(False)


def add_weights(writer: gguf.GGUFWriter) -> None:
    # Unlike Generator, RandomState promises the same stream in every NumPy release.
    random = np.random.RandomState(SEED)
    bf16 = gguf.GGMLQuantizationType.BF16

    def heavy_tailed(rows: int, scale: float) -> Weights:
        return (scale * random.standard_t(5, (rows, WIDTH))).astype(np.float32)

    def add_matrix(name: str, weights: Weights) -> None:
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, bf16), raw_dtype=bf16)

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))

    embedding = heavy_tailed(len(TOKENS), 1.0)
    add_matrix("token_embd", embedding)
    for block in range(BLOCKS):
        add_norm(f"blk.{block}.attn")
        add_norm(f"blk.{block}.ffn")
        for name, rows in MATRIX_ROWS.items():
            add_matrix(f"blk.{block}.{name}", heavy_tailed(rows, BLOCK_SCALE))
    add_norm("output")
    # Each token's logit is highest where the hidden state is its predecessor's embedding.
    add_matrix("output", np.roll(embedding, 1, axis=0) / np.float32(16))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the sample model.")
    default = Path(__file__).with_name("tiny-llama-bf16.gguf")
    parser.add_argument("output", nargs="?", type=Path, default=default)
    writer = gguf.GGUFWriter(parser.parse_args().output, "llama")
    describe(writer)
    add_weights(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
