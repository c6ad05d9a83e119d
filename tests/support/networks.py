"""Tiny language models in which every part matters, as checkpoints and as GGUF files."""

import copy
import functools
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

import texts
from checkpoints import Array, Json, edit_json

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

HEADS = 4
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
TRAINED_BUFFERS = ("e_score_correction_bias", "expert_bias", "layer_scalar")
ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def normal(name: str, *shape: int) -> Array:
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def inputs_of(model: torch.nn.Module, chunks: list[list[int]]) -> dict[str, Array]:
    """What each linear layer in a block takes in, with a row for each token."""
    found: dict[str, Array] = {}

    def keep(name: str, _: object, inputs: tuple[torch.Tensor]) -> None:
        found[name] = inputs[0].flatten(0, 1).double().numpy()

    hooks = [
        module.register_forward_pre_hook(functools.partial(keep, name))
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) and name != "lm_head"
    ]
    with torch.no_grad():
        model(torch.tensor(chunks))
    for hook in hooks:
        hook.remove()
    return found


@dataclass(frozen=True, eq=False)
class Network:
    """Each layer keeps the size of its input, so attention is far from uniform."""

    model_type: str = "llama"
    settings: Json = field(default_factory=dict)
    layers: int = 2
    hidden: int = 64
    intermediate: int = 96
    starts: bool = True
    """Whether its tokenizer has a BOS."""
    outliers: bool = False
    """Whether a few inputs of every layer are much larger than the rest."""
    dtype: str = "float32"
    saved_type: str | None = None
    """The `model_type` of its folder, where the hub's is not transformers' own."""

    @functools.cached_property
    def model(self) -> Any:
        sizes = {"intermediate_size": self.intermediate, "num_key_value_heads": HEADS // 2}
        common = {
            "vocab_size": texts.VOCABULARY,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HEADS,
            "max_position_embeddings": texts.CHUNK_LEN,
            "bos_token_id": texts.START,
            "eos_token_id": texts.START + 1,
        } | ({"n_inner": self.intermediate} if self.model_type == "gpt2" else sizes)
        settings = copy.deepcopy(common | self.settings)
        config = transformers.AutoConfig.for_model(self.model_type, **settings)
        is_encoder = self.model_type == "bert"
        model = self.build(config)
        buffers = [it for it in model.named_buffers() if it[0].endswith(TRAINED_BUFFERS)]
        for name, parameter in [*model.requires_grad_(False).named_parameters(), *buffers]:
            parameter.copy_(torch.from_numpy(self.values(name, tuple(parameter.shape))))
        if not is_encoder and model.config.tie_word_embeddings:
            # Or else the token that came in would be the only one with a chance.
            model.get_input_embeddings().weight /= np.sqrt(self.hidden)
        return model.eval()

    def build(self, config: Any) -> Any:
        is_encoder = self.model_type == "bert"
        kind = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
        # PyTorch's fused attention has neither soft caps nor sinks.
        return kind.from_config(config, dtype=self.dtype, attn_implementation="eager")

    def values(self, name: str, shape: tuple[int, ...]) -> Array:
        values = normal(name, *shape)
        if name.endswith("bias"):
            return 0.3 * values
        if len(shape) == 1:
            values = 1 + 0.2 * values
        elif not any(part in name for part in ("embed", "wte", "wpe")):
            values /= np.sqrt(shape[0 if ".c_" in name else -1])
        if self.outliers and any(part in name for part in ("layernorm", "v_proj", "up_proj")):
            values[zlib.crc32(name.encode()) % 29 :: 29] *= 12
            values /= 2.5
        return values

    def inputs(self, text: str, chunks: int | None = None) -> dict[str, Array]:
        return inputs_of(self.model, texts.chunks(text, self.starts)[:chunks])

    @property
    def architecture(self) -> str:
        return self.model_type.replace("mistral", "llama")

    def gguf_name(self, module: str) -> str:
        architecture = ARCHITECTURES[self.architecture]
        return str(gguf.get_tensor_name_map(architecture, self.layers).get_name(module))

    def gguf_inputs(self, text: str, chunks: int | None = None) -> dict[str, Array]:
        inputs = self.inputs(text, chunks)
        return {f"{self.gguf_name(module)}.weight": x for module, x in inputs.items()}

    def save(self, folder: Path, shard_size: str = "1GB", is_fused: bool = False) -> Path:
        """`is_fused` keeps the experts as transformers holds them, in one tensor."""
        self.model.save_pretrained(
            folder, max_shard_size=shard_size, save_original_format=not is_fused
        )
        if self.saved_type:
            edit_json(folder / "config.json", model_type=self.saved_type)
        texts.tokenizer(self.starts).save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    def gguf_tensors(self) -> dict[str, Array]:
        tensors = {}
        for name, parameter in self.model.named_parameters():
            module, _, kind = name.rpartition(".")
            values = parameter.float().numpy()
            if ".c_" in name:
                values = values.T
            elif self.architecture == "llama" and module.endswith(("q_proj", "k_proj")):
                # llama.cpp turns neighbours, where transformers turns the halves of a head.
                halves = values.reshape(-1, 2, self.model.config.head_dim // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            tensors[f"{self.gguf_name(module)}.{kind}"] = np.ascontiguousarray(values)
        return tensors

    def save_gguf(
        self,
        path: Path,
        rule: str | None = "gpt-2",
        keys: Json | None = None,
        tensors: dict[str, Array] | None = None,
        matrices: str = "F32",
    ) -> Path:
        """With no rule the vocabulary is SentencePiece. `keys` and `tensors` are additions."""
        config, architecture = self.model.config, self.architecture
        own: Json = {
            "context_length": texts.CHUNK_LEN,
            "embedding_length": self.hidden,
            "feed_forward_length": self.intermediate,
            "block_count": self.layers,
            "attention.head_count": HEADS,
        }
        if architecture == "gpt2":
            own["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
        else:
            head_len = getattr(config, "head_dim", self.hidden // HEADS)
            own |= {
                "attention.head_count_kv": config.num_key_value_heads,
                "attention.key_length": head_len,
                "attention.value_length": head_len,
                "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
                "rope.freq_base": float(config.rope_parameters["rope_theta"]),
            }
        writer = gguf.GGUFWriter(path, architecture)
        for key, value in (own | (keys or {})).items():
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
            writer.add_key_value(f"{architecture}.{key}", value, kind)
        add_vocabulary(writer, rule)
        if rule == "gpt-2":
            writer.add_add_bos_token(self.starts)
        for name, values in (self.gguf_tensors() | (tensors or {})).items():
            is_matrix = values.ndim == 2 and name != "position_embd.weight"
            stored = gguf.GGMLQuantizationType[matrices if is_matrix else "F32"]
            data = gguf.quantize(values.astype(np.float32), stored)
            writer.add_tensor(name, data, raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def add_vocabulary(writer: gguf.GGUFWriter, rule: str | None) -> None:
    kinds = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL]
    if rule is None:
        tokens = texts.sentence_pieces()
        kinds += [gguf.TokenType.BYTE] * 256
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(id) for id in range(len(tokens))])
    else:
        tokens, merges = texts.byte_pairs()
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(tokens) - len(kinds)))
    writer.add_bos_token_id(texts.START)
    writer.add_eos_token_id(texts.START + 1)


def output_error(weights: Array, exact: Array, x: Array) -> float:
    """Relative, of a layer without its bias."""
    return float(np.linalg.norm(x @ (weights - exact).T) / np.linalg.norm(x @ exact.T))
