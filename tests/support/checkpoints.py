"""Seeded model folders, and safetensors files read and written by their definition."""

import functools
import json
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Json = dict[str, Any]

TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
NUMPY_TYPES = {"F16": "<f2", "F32": "<f4", "I8": "i1", "I32": "<i4", "U8": "u1"}
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
VOCABULARY = 96


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} with CRC {zlib.crc32(self.data):08x}"

    @staticmethod
    def of(values: Array, dtype: str) -> "Tensor":
        """Rounds to nearest, with ties to even."""
        if dtype != "BF16":
            return Tensor(dtype, values.shape, values.astype(NUMPY_TYPES[dtype]).tobytes())
        bits = values.astype("<f4").view("<u4")
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return Tensor(dtype, values.shape, rounded.astype("<u2").tobytes())

    def values(self) -> Array:
        if self.dtype == "BF16":
            flat = (np.frombuffer(self.data, "<u2").astype("<u4") << 16).view("<f4")
        else:
            flat = np.frombuffer(self.data, NUMPY_TYPES[self.dtype]).astype("<f4")
        return np.asarray(flat).reshape(self.shape)


Tensors = dict[str, Tensor]


def read_json(path: Path) -> Json:
    document: Json = json.loads(path.read_text(encoding="utf-8"))
    return document


def edit_json(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(read_json(path) | changes))


def split_file(path: Path) -> tuple[Json, bytes]:
    content = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    return json.loads(content[8:end]), content[end:]


def join_file(path: Path, header: Json, data: bytes) -> None:
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read(path: Path) -> Tensors:
    """The tensors of a file, or of every file in a folder."""
    tensors: Tensors = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        header, data = split_file(file)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            assert name not in tensors, f"{name} is stored twice"
            start, end = entry["data_offsets"]
            tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), data[start:end])
    return tensors


def write(path: Path, tensors: Tensors) -> None:
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + len(tensor.data)
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    join_file(path, header, b"".join(tensor.data for tensor in tensors.values()))


def heavy_tailed(name: str, *shape: int) -> Array:
    """The same on every machine: numpy has frozen this generator, and the arithmetic is exact."""
    a, b, c, d = np.random.RandomState(zlib.crc32(name.encode())).random_sample((4, *shape))
    return np.asarray(0.03 * (a + b + c - 1.5) / np.sqrt(d + 0.01))


@functools.lru_cache(maxsize=64)
def linear_weight(name: str, n: int, k: int) -> Array:
    values = heavy_tailed(name, n, k)
    values[1] = 0
    values[2, :64] = 0
    values[3] = np.abs(values[3])
    values[4] = -np.abs(values[4])
    values[5] = np.resize(np.arange(-16, 15) / 256, k)
    values.flags.writeable = False
    return values


def linear_modules(tensors: Tensors) -> list[str]:
    """Those of a source that a job quantizes by default."""
    return sorted(name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight"))


@dataclass(frozen=True)
class Model:
    """A Llama, or with experts a Qwen3-MoE. The default sizes leave k_proj half a block of 128
    rows, and down_proj a block of 512 columns and part of another."""

    dtype: str = "BF16"
    layers: int = 1
    hidden: int = 128
    intermediate: int = 640
    tied: bool = False
    biases: bool = False
    shards: int = 1
    experts: int = 0

    def config(self) -> Json:
        config = {
            "architectures": ["Qwen3MoeForCausalLM" if self.experts else "LlamaForCausalLM"],
            "model_type": "qwen3_moe" if self.experts else "llama",
            "torch_dtype": TORCH_NAMES[self.dtype],
            "vocab_size": VOCABULARY,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 64,
            "rms_norm_eps": 1e-5,
            "attention_bias": self.biases,
            "tie_word_embeddings": self.tied,
        }
        mixture = {
            "num_experts": self.experts,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": self.intermediate,
        }
        return config | mixture if self.experts else config

    def tensors(self) -> Tensors:
        hidden, wide = self.hidden, self.intermediate
        values: dict[str, Array] = {}

        def linear(module: str, n: int, k: int, bias: bool = False) -> None:
            values[f"{module}.weight"] = linear_weight(module, n, k)
            if bias:
                values[f"{module}.bias"] = heavy_tailed(module, n)

        def norm(module: str, size: int = hidden) -> None:
            values[f"{module}.weight"] = 1 + heavy_tailed(module, size)

        values["model.embed_tokens.weight"] = 8 * heavy_tailed("embedding", VOCABULARY, hidden)
        for layer in (f"model.layers.{index}" for index in range(self.layers)):
            norm(f"{layer}.input_layernorm")
            for letter, n in zip("qkvo", (hidden, hidden // 2, hidden // 2, hidden), strict=True):
                linear(f"{layer}.self_attn.{letter}_proj", n, hidden, self.biases)
            norm(f"{layer}.post_attention_layernorm")
            if self.experts:
                norm(f"{layer}.self_attn.q_norm", hidden // 4)
                norm(f"{layer}.self_attn.k_norm", hidden // 4)
                values[f"{layer}.mlp.gate.weight"] = heavy_tailed(layer, self.experts, hidden)
            experts = [f"{layer}.mlp.experts.{index}" for index in range(self.experts)]
            for mlp in experts or [f"{layer}.mlp"]:
                linear(f"{mlp}.gate_proj", wide, hidden)
                linear(f"{mlp}.up_proj", wide, hidden)
                linear(f"{mlp}.down_proj", hidden, wide)
        norm("model.norm")
        if not self.tied:
            linear("lm_head", VOCABULARY, hidden)
        return {name: Tensor.of(array, self.dtype) for name, array in values.items()}

    def save(self, folder: Path, tensors: Tensors | None = None) -> Path:
        """Tensors are dealt to the shards in turn, which parts q, k and v, and bias from weight."""
        tensors = self.tensors() if tensors is None else tensors
        folder.mkdir(parents=True, exist_ok=True)
        words = {f"w{index}": index for index in range(VOCABULARY)}
        documents: dict[str, Json] = {
            "config.json": self.config(),
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "pad_token": "w0",
            },
            "tokenizer.json": {
                "version": "1.0",
                "added_tokens": [],
                "pre_tokenizer": {"type": "Whitespace"},
                "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
            },
        }
        if self.shards == 1:
            write(folder / "model.safetensors", tensors)
        else:
            places: dict[str, str] = {}
            for shard in range(self.shards):
                file = f"model-{shard + 1:05}-of-{self.shards:05}.safetensors"
                names = list(tensors)[shard :: self.shards]
                write(folder / file, {name: tensors[name] for name in names})
                places |= dict.fromkeys(names, file)
            size = sum(len(tensor.data) for tensor in tensors.values())
            documents[INDEX] = {"metadata": {"total_size": size}, "weight_map": places}
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document))
        return folder
