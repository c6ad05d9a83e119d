"""Writes the files of a few sound jobs, and copies those of one kind into a corpus.

seeds.py REQUANT FOLDER FILE CORPUS
"""

import base64
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import gguf
import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray

WIDTH = 32
TOKENS = ["<unk>", "<s>", "▁", "a", "b", "▁a", "ab"]
LINEAR = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}

STORED = WIDTH * WIDTH + 16
WITHOUT_WEIGHTS = shutil.ignore_patterns("*safetensors*")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CALL = {"function": {"name": "a", "arguments": '{"b": 1}'}}
RECORDS = [
    {"text": "ab a b " * 6},
    {
        "messages": [
            {"role": "system", "content": "a <s>"},
            {"role": "user", "content": [{"type": "text", "text": "b"}, {"type": "image"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
        ],
        "tools": json.dumps([CALL]),
    },
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    {"instruction": "a", "input": "b", "output": "ab", "history": [["a", "b"]]},
    [{"role": "user", "content": "a"}],
]

RECIPE = """version = 1
base = "generic"

[[rule]]
name = 'attn_(q|k)\\.'
layers = "0-3,30-"
shape = [32, "*"]
min_weights = 16
type = "Q8_0"
"""

CARD = """---
license: &licence apache-2.0
base_model: [owner/Model-7B-v0.1]
tags:
  - *licence
---
"""

TEMPLATE = """{{ bos_token }}{% for turn in messages[-9:] if turn.role != 'tool' %}
{{ turn.role.title() + ':' * 2 }} {{ turn.content | trim | tojson }}{% endfor %}"""

GRAPH = """<ir_version: 10, opset_import: ["": 21]>
seed (float[2, 16] x, int64[2] ids, bool flag, float[1, 2, 4] signal) => (float[2, 4] y)
<float scale = {0.5}, int8 zero = {0}, float[4] bias = {1, 2, 3, 4}> {
    turned = Transpose<perm = [1, 0]>(w)
    a = Gemm<transB = 1, alpha = 2.0>(x, turned, bias)
    rows = Gather(w, ids)
    filtered = Conv(signal, kernel)
    codes = QuantizeLinear(x, scale, zero)
    rounded = DequantizeLinear(codes, scale, zero)
    weights = DequantizeLinear(integers, scale, zero)
    b = MatMul(rounded, weights)
    y = If(flag) <
        then_branch = yes () => (float[2, 4] c) { c = MatMul(x, w) },
        else_branch = no () => (float[2, 4] d) { d = Sum(a, b, rows) }
    >
}"""

Array = NDArray[np.float16]
generator = np.random.default_rng(0)


def noise(*shape: int) -> Array:
    return generator.normal(0, 0.1, shape).astype(np.float16)


def tensors() -> list[tuple[str, str, Array]]:
    """With their names in GGUF and in a checkpoint."""
    found = [
        ("token_embd", "model.embed_tokens", noise(len(TOKENS), WIDTH)),
        ("output_norm", "model.norm", noise(WIDTH)),
    ]
    for short, long in (LINEAR | NORMS).items():
        values = noise(WIDTH) if short in NORMS else noise(WIDTH, WIDTH)
        found.append((f"blk.0.{short}", f"model.layers.0.{long}", values))
    return [(f"{short}.weight", f"{long}.weight", values) for short, long, values in found]


def write_gguf(path: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([-1.0] * len(TOKENS))
    for name, _, values in tensors():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_safetensors(path: str, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    entries: dict[str, object] = {"__metadata__": metadata}
    data = b""
    for name, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        entries[name] = {"dtype": "F16", "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    header = json.dumps(entries).encode()
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header + data)


def write_checkpoint() -> None:
    arrays = {name: values for _, name, values in tensors()}
    Path("checkpoint").mkdir(exist_ok=True)
    write_safetensors("checkpoint/weights.safetensors", arrays, {"format": "pt"})
    rope = {"rope_type": "linear", "factor": 2.0}
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = {"model_type": "llama", "rope_scaling": rope, "tie_word_embeddings": True}
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    pairs = {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a", "a b"], "byte_fallback": True}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    documents = {
        "config": {**config, "head_dim": 16, **sizes},
        "model.safetensors.index": {"weight_map": dict.fromkeys(arrays, "weights.safetensors")},
        "tokenizer": {"model": pairs, "normalizer": spaces},
        "tokenizer_config": {"bos_token": "<s>", "add_bos_token": True, "chat_template": "{{ a }}"},
    }
    for name, document in documents.items():
        Path(f"checkpoint/{name}.json").write_text(json.dumps(document))
    Path("checkpoint/README.md").write_text(CARD)
    Path("checkpoint/chat_template.jinja").write_text(TEMPLATE)


def write_older_tokenizers() -> None:
    """Copies of the checkpoint, with SentencePiece's file and with GPT-2's two."""

    def field(number: int, value: bytes) -> bytes:
        return bytes([number << 3 | 2, len(value)]) + value

    for folder in ("pieces", "pairs"):
        without = shutil.ignore_patterns("tokenizer*")
        shutil.copytree("checkpoint", folder, ignore=without, dirs_exist_ok=True)
    kinds = [2, 3, 1, 1, 1, 1, 1]
    pieces = (
        field(1, field(1, token.encode()) + b"\x15" + struct.pack("<f", -1) + bytes([0x18, kind]))
        for token, kind in zip(TOKENS, kinds, strict=True)
    )
    # model_type = BPE and byte_fallback; then a normalizer that keeps spaces.
    settings = field(2, b"\x18\x02\x98\x02\x01") + field(3, field(1, b"identity") + b"\x20\x00")
    Path("pieces/tokenizer.model").write_bytes(b"".join(pieces) + settings)
    words = ["<|endoftext|>", "c", "Ġ", "a", "b", "Ġa", "ab"]
    Path("pairs/vocab.json").write_text(json.dumps({it: words.index(it) for it in words}))
    Path("pairs/merges.txt").write_text("#version: 0.2\nĠ a\na b\n")


def pickled_state_dict(is_legacy: bool) -> bytes:
    """Every tensor is a view of one small storage, so that most of a seed is its pickle."""

    def text(value: str) -> bytes:
        return b"X" + struct.pack("<I", len(value.encode())) + value.encode()

    def counts(*values: int) -> bytes:
        return b"".join(b"M" + struct.pack("<H", value) for value in values)

    storage = text("storage") + b"ctorch\nHalfStorage\n" + text("0") + text("cpu")
    storage += counts(STORED) + b"N" * is_legacy
    # The function and the storage go into the memo as 0 and 1.
    data = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nq\x00(" + storage + b"tQq\x01}("
    for offset, (_, name, values) in enumerate(tensors()):
        strides = [[WIDTH, 1], [1, WIDTH], [2, 3]][offset % 3][: values.ndim]
        arguments = counts(offset) + b"(" + counts(*values.shape) + b"t(" + counts(*strides) + b"t"
        data += text(name) + b"h\x00(h\x01" + arguments + b"\x89}tR"
    return data + b"u."


def write_pickles() -> None:
    """A copy of the checkpoint with torch.save's archive, and the same in its legacy format."""
    shutil.copytree("checkpoint", "pickled", ignore=WITHOUT_WEIGHTS, dirs_exist_ok=True)
    storage = noise(STORED).tobytes()
    with zipfile.ZipFile("pickled/pytorch_model.bin", "w") as archive:
        archive.writestr("a/data.pkl", pickled_state_dict(is_legacy=False))
        archive.writestr("a/byteorder", "little")
        archive.writestr("a/data/0", storage)
    preamble: list[object] = [0x1950A86A20F9469CFC6C, 1001, {}]
    start = [pickle.dumps(it, 2) for it in preamble]
    pickles = [*start, pickled_state_dict(is_legacy=True), pickle.dumps(["0"], 2)]
    Path("legacy.bin").write_bytes(b"".join(pickles) + struct.pack("<q", STORED) + storage)


def write_mistral() -> None:
    linear = [f"attention.w{it}" for it in "qkvo"] + [f"feed_forward.w{it}" for it in "123"]
    arrays = {f"layers.0.{it}": noise(WIDTH, WIDTH) for it in linear}
    arrays |= {it: noise(WIDTH) for it in ("norm", "layers.0.attention_norm", "layers.0.ffn_norm")}
    arrays["tok_embeddings"] = noise(len(TOKENS) + 1, WIDTH)
    Path("mistral").mkdir(exist_ok=True)
    weights = {f"{module}.weight": values for module, values in arrays.items()}
    write_safetensors("mistral/consolidated.safetensors", weights, {})
    yarn = {"factor": 2, "original_max_position_embeddings": 64, "beta": 32, "alpha": 1}
    sizes = {"dim": WIDTH, "hidden_dim": WIDTH, "n_layers": 1, "n_heads": 2, "head_dim": 16}
    params = {"vocab_size": 8, "norm_eps": 1e-5, "tied_embeddings": True, "yarn": yarn, **sizes}
    Path("mistral/params.json").write_text(json.dumps(params))
    words = [b" ", b"a", b"b", b" a", b"ab"]
    ranked = [
        {"rank": words.index(it), "token_bytes": base64.b64encode(it).decode()} for it in words
    ]
    special = [{"rank": 1, "token_str": "<s>"}, {"rank": 2, "token_str": "</s>"}]
    config = {"pattern": TEKKEN, "default_vocab_size": 8, "default_num_special_tokens": 3}
    tekken = {"config": config, "vocab": ranked, "special_tokens": special}
    Path("mistral/tekken.json").write_text(json.dumps(tekken))


def write_adapter() -> None:
    Path("adapter").mkdir(exist_ok=True)
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    arrays = {
        f"{module}.lora_A.weight": noise(2, WIDTH),
        f"{module}.lora_B.weight": noise(WIDTH, 2),
    }
    write_safetensors("adapter/adapter_model.safetensors", arrays, {"format": "pt"})
    config = {"peft_type": "LORA", "r": 2, "use_rslora": True, "alpha_pattern": {"[qk]_proj": 4}}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))


def write_ggjt(path: str) -> None:
    """A Llama of width 2, since headers lie between the data and mutations should find them."""
    tokens = [" ⁇ ".encode(), b"", b"", *(bytes([byte]) for byte in range(256)), b" a"]
    data = b"tjgg" + struct.pack("<8I", 1, len(tokens), 2, 1, 1, 1, 2, 1)
    data += b"".join(struct.pack(f"<I{len(it)}sf", len(it), it, -1.0) for it in tokens)
    linear = [f"attention.w{it}" for it in "qkvo"] + [f"feed_forward.w{it}" for it in "123"]
    shapes = {"tok_embeddings": [2, len(tokens)], "norm": [2], "output": [2, len(tokens)]}
    shapes |= {f"layers.0.{it}_norm": [2] for it in ("attention", "ffn")}
    shapes |= {f"layers.0.{it}": [2, 2] for it in linear}
    for module, shape in shapes.items():
        name = f"{module}.weight".encode()
        data += struct.pack(f"<{3 + len(shape)}I", len(shape), len(name), 1, *shape) + name
        data += bytes(-len(data) % 32) + noise(*shape).tobytes()
    Path(path).write_bytes(data)


def write_stats() -> None:
    ones = np.ones(WIDTH, np.float16)
    parts = {
        "mean_square": ones,
        "moments": np.diag(ones),
        "min": -np.stack([ones, ones]),
        "max": np.stack([ones, ones]),
        "count": ones[:1],
    }
    names = [f"model.layers.0.{module}" for module in LINEAR.values()]
    arrays = {f"{name}.{part}": values for name in names for part, values in parts.items()}
    write_safetensors("stats.safetensors", arrays, {"requant.stats": "1"})


def write_onnx() -> None:
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(
        [
            onnx.numpy_helper.from_array(noise(16, 4).astype(np.float32), "w"),
            onnx.numpy_helper.from_array(noise(2, 2, 3).astype(np.float32), "kernel"),
            onnx.numpy_helper.from_array(np.ones((16, 4), np.int8), "integers"),
        ]
    )
    onnx.save(model, "seed.onnx")


def main() -> None:
    requant, folder, file, corpus = sys.argv[1:]
    os.chdir(folder)
    write_gguf("llama.gguf")
    write_checkpoint()
    write_older_tokenizers()
    write_pickles()
    write_mistral()
    write_adapter()
    write_ggjt("model.bin")
    write_stats()
    write_onnx()
    Path("text.txt").write_text("ab a b " * 6)
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    Path("chats.json").write_text(json.dumps(RECORDS, indent=1), encoding="utf-16")
    Path("recipe.toml").write_text(RECIPE)
    Path("types.txt").write_text("attn_[[:alpha:]]+=q8_0 ffn_(?!up)=keep\n")
    entry = b"blk.0.attn_q.weight" + struct.pack("<ii32f", 1, WIDTH, *[1.0] * WIDTH)
    Path("legacy").write_bytes(struct.pack("<ii", 1, len("blk.0.attn_q.weight")) + entry)
    for arguments in [
        "calibrate llama.gguf text.txt -o imatrix",
        "calibrate checkpoint chats.json -o chats.imatrix",
        "llama.gguf out-Q4_0 Q4_0 --resume",
        "seed.onnx int4.onnx int4 --ops all",
        "seed.onnx qdq.onnx int4 --qdq",
        "checkpoint packed W4A16_ASYM --block-size 16",
        "checkpoint levels nf4",
        "checkpoint converted.gguf Q8_0",
        "model.bin converted.gguf F32",
        "pieces converted.gguf Q8_0",
        "pairs converted.gguf Q8_0 --pre-tokenizer gpt-2",
        "checkpoint converted.gguf Q8_0 --lora adapter",
        "pickled converted.gguf Q8_0",
        "legacy.bin from-legacy BF16",
        "mistral converted.gguf Q8_0",
        "calibrate mistral text.txt -o mistral.imatrix",
    ]:
        subprocess.run([requant, *arguments.split(), "--quiet", "--backend", "cpu"], check=True)

    seeds = {
        "model.gguf": ["llama.gguf", "out-Q4_0"],
        "model.onnx": ["seed.onnx", "int4.onnx", "qdq.onnx"],
        "model.safetensors": [
            f"{it}/weights.safetensors" for it in ("checkpoint", "packed", "levels")
        ],
        "pickled/pytorch_model.bin": ["pickled/pytorch_model.bin", "legacy.bin"],
        "imatrix": ["imatrix", "legacy"],
        "records": ["chats.jsonl", "chats.json", "text.txt"],
        "recipe.gguf": ["llama.gguf", "out-Q4_0"],
    }
    for index, seed in enumerate(seeds.get(file, [file])):
        data = Path(seed).read_bytes()
        if file.endswith(".gguf"):
            data = data[: gguf.GGUFReader(seed).data_offset]
        elif file.endswith(".safetensors"):
            data = data[: 8 + int.from_bytes(data[:8], "little")]
        Path(corpus, f"seed-{index}").write_bytes(data)


if __name__ == "__main__":
    main()
