"""Tiny embedders and rerankers, in folders as sentence-transformers saves them."""

import copy
import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import texts
from checkpoints import Array, Json, Tensor, write
from networks import HEADS, Network
from vocabularies import trained_pieces

WIDTH = 64
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
IDENTITY = "torch.nn.modules.linear.Identity"


def word_pieces() -> Any:
    words = re.findall(r"\w+", texts.WORDS.lower())
    parts = {word[:end] for word in words for end in (1, 3, 9)} | set("'.,()$+=-?:\"")
    parts |= {f"##{letter}" for word in words for letter in word}
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(parts)]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=vocabulary).backend_tokenizer


def unigram_model() -> bytes:
    """A sentencepiece.bpe.model with the settings of XLM-RoBERTa's."""
    return trained_pieces(
        model_type="unigram",
        byte_fallback=False,
        normalization_rule_name="nmt_nfkc",
        remove_extra_whitespaces=True,
    )


def unigram() -> Any:
    """The tokenizer.json that goes with `unigram_model`."""
    trained = vars(sentencepiece_model_pb2)["ModelProto"].FromString(unigram_model())
    pieces = [(it, 0.0) for it in ROBERTA_SPECIALS]
    pieces += [(it.piece, it.score) for it in trained.pieces[3:]] + [("<mask>", 0.0)]
    tokenizer = Tokenizer(models.Unigram(pieces, ROBERTA_SPECIALS.index("<unk>"), False))
    tokenizer.add_special_tokens([*ROBERTA_SPECIALS, "<mask>"])
    tokenizer.normalizer = normalizers.Precompiled(trained.normalizer_spec.precompiled_charsmap)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return framed(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>")


def framed(tokenizer: Any, single: str, pair: str | None = None) -> Any:
    specials = [(it, tokenizer.token_to_id(it)) for it in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, specials)
    return tokenizer


def byte_pairs() -> Any:
    return framed(texts.tokenizer(starts=False), "<s> $A </s>", "<s> $A </s> $B </s>")


def roberta_pairs() -> Any:
    tokenizer = texts.tokenizer(starts=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    return tokenizer


def qwen_pairs() -> Any:
    """With tokens for the answers of a reranker and for ChatML."""
    tokenizer = texts.tokenizer(starts=False)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes", "no"])
    return tokenizer


@dataclass(frozen=True, eq=False)
class SearchModel:
    model_type: str
    make_tokenizer: Callable[[], Any]
    settings: Json = field(default_factory=dict)
    auto_class: str = "AutoModel"

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.make_tokenizer()

    @functools.cached_property
    def model(self) -> Any:
        common = {
            "vocab_size": texts.VOCABULARY + 8,
            "hidden_size": WIDTH,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": HEADS,
            "max_position_embeddings": texts.CHUNK_LEN,
            "pad_token_id": 0,
            "bos_token_id": None,
            "eos_token_id": None,
        }
        settings = copy.deepcopy(common | self.settings)
        config = transformers.AutoConfig.for_model(self.model_type, **settings)
        auto_class = getattr(transformers, self.auto_class)
        model = auto_class.from_config(config, attn_implementation="eager").requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.from_numpy(Network().values(name, tuple(parameter.shape))))
        return model.eval()

    def changed(self, auto_class: str | None = None, **settings: object) -> "SearchModel":
        auto_class = auto_class or self.auto_class
        return SearchModel(
            self.model_type, self.make_tokenizer, self.settings | settings, auto_class
        )

    def save(self, folder: Path, *modules: tuple[str, Json]) -> Path:
        """Each of the `modules` of sentence-transformers is a class and its config."""
        self.model.save_pretrained(folder)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for index, (kind, config) in enumerate(modules, 1):
            path = folder / f"{index}_{kind}"
            listed.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
            path.mkdir(exist_ok=True)
            settings = {key: it for key, it in config.items() if not key.startswith("linear.")}
            (path / "config.json").write_text(json.dumps(settings))
            if weights := {key: Tensor.of(config[key], "F32") for key in config.keys() - settings}:
                write(path / "model.safetensors", weights)
        if modules:
            (folder / "modules.json").write_text(json.dumps(listed))
        return folder

    def states(self, text: str) -> Array:
        ids = torch.tensor([self.tokenizer.encode(text).ids])
        states: Array = self.model.base_model(ids).last_hidden_state[0].numpy()
        return states

    def logits(self, *pair: str) -> Array:
        """Of a classifier, or of the last token. Every token has the type 0."""
        logits: Array = self.model(torch.tensor([self.tokenizer.encode(*pair).ids])).logits.numpy()
        return logits.reshape(-1, logits.shape[-1])[-1]


def pooling(mode: str, **settings: object) -> tuple[str, Json]:
    return "Pooling", {"pooling_mode": mode} | settings


def dense(weight: Array, **settings: object) -> tuple[str, Json]:
    return "Dense", {"linear.weight": weight, "activation_function": IDENTITY} | settings


ROBERTA = {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
LOCAL_LAYERS = {
    "num_hidden_layers": 5,
    "global_attn_every_n_layers": 4,
    "local_attention": 10,
    "global_rope_theta": 5e4,
    "local_rope_theta": 300.0,
    "cls_token_id": None,
    "sep_token_id": None,
}
GQA = {"num_key_value_heads": 2, "head_dim": 32}
GEMMA = GQA | {
    "use_bidirectional_attention": True,
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "sliding_window": 10,
    "query_pre_attn_scalar": 20,
}

EMBEDDERS = {
    "bert": SearchModel("bert", word_pieces),
    "multilingual_bert": SearchModel("bert", unigram),
    "roberta": SearchModel("roberta", roberta_pairs, ROBERTA),
    "xlm_roberta": SearchModel("xlm-roberta", unigram, ROBERTA | {"pad_token_id": 1}),
    "nomic_bert": SearchModel("nomic_bert", word_pieces),
    "modern_bert": SearchModel("modernbert", byte_pairs, LOCAL_LAYERS),
    "embedding_gemma": SearchModel("gemma3_text", byte_pairs, GEMMA),
    "qwen3": SearchModel("qwen3", byte_pairs, GQA),
    "bidirectional_qwen3": SearchModel("qwen3", byte_pairs, GQA | {"is_causal": False}),
    "bidirectional_llama": SearchModel("llama", byte_pairs, GQA | {"is_causal": False}),
}

CLASSIFIER = "AutoModelForSequenceClassification"
RERANKERS = {
    name: EMBEDDERS[name].changed(CLASSIFIER, num_labels=1, classifier_pooling="mean")
    for name in ("bert", "roberta", "xlm_roberta", "modern_bert")
}
QWEN3_RERANKER = SearchModel("qwen3", qwen_pairs, GQA, "AutoModelForCausalLM")
