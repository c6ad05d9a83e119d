"""Tokenizers of each kind, and what llama.cpp makes of them in a GGUF file."""

# ruff: noqa: RUF001 (the full-width punctuation is meant)

import functools
import io
import json
import re
from pathlib import Path
from typing import Any

import sentencepiece
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import llama_cpp
import texts
from checkpoints import Json
from program import Requant

SPARE = 16
ROWS = texts.VOCABULARY + SPARE
PLAIN = texts.text(600, seed=1) + (
    " a  b   c\t\td \t\n \n\n\n  e\r\nf\u00a0g\u3000h 3 33 333 3333 33333 ٣٤٥ 3.3 3...3 🚀 😶‍🌫️ 🦙🦙"
    " 我想在apple工作1314天～ ひらがなカタカナ 한국어 កាន់តែ हिन्दी Ελλάδα нещо на Български"
    " '''```\"\"\"...!!!??? I've I'M 'RE 'll We'Ve a'lL (x)[y]{z} ，。 end  "
)
TEXT = PLAIN + "</s>b <s> c<unk>"


def save(folder: Path, tokenizer: Any = None, **settings: object) -> Any:
    if tokenizer is not None:
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def convert(requant: Requant, arguments: str = "") -> Any:
    """Returns the warnings."""
    return requant.quantize(None, f"F32 {arguments}", paths="in out.gguf")["warnings"]


def tokenize(requant: Requant, text: str) -> list[int]:
    return llama_cpp.tokenize(requant.folder, "out.gguf", text)


def keys(requant: Requant) -> Json:
    found = llama_cpp.metadata(requant.folder / "out.gguf").items()
    return {re.sub(r"^tokenizer\.(ggml\.)?", "", key): value for key, value in found}


def by_transformers(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder)


def merged_pieces(*steps: Any) -> Any:
    """As transformers converts a tokenizer.model: every way to make a piece, the best first."""
    pieces = texts.sentence_pieces()
    ids = {piece: id for id, piece in enumerate(pieces)}
    cuts = ((piece[:at], piece[at:]) for piece in pieces[259:] for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(texts.SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", texts.START)]
    )
    if steps:
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


REPLACE = normalizers.Replace(" ", "▁")


def llama2() -> Any:
    return merged_pieces(normalizers.Prepend("▁"), REPLACE)


@functools.cache
def trained_pieces(**changes: object) -> bytes:
    """A tokenizer.model with the settings of Llama 2's."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 500,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "character_coverage": 0.99,
        "hard_vocab_limit": False,
        "num_threads": 1,
        "minloglevel": 2,
    }
    file, lines = io.BytesIO(), iter(texts.text(2000).splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=file, **settings | changes
    )
    return file.getvalue()
