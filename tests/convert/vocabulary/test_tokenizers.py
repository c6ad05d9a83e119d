"""llama.cpp makes of a text the tokens that the model's own tokenizer makes."""

# ruff: noqa: RUF001 (the full-width punctuation is meant)

import json
import re

import numpy as np
import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, pre_tokenizers
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

import llama_cpp
import texts
from checkpoints import edit_json
from families import refuse
from networks import Network
from program import WRONG_USAGE
from vocabularies import (
    PLAIN,
    REPLACE,
    TEXT,
    by_transformers,
    convert,
    keys,
    llama2,
    merged_pieces,
    save,
    tokenize,
    trained_pieces,
)

# Byte-level BPE


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
CL100K = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    + CONTRACTION
    + r"?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    + CONTRACTION
    + r"?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + SPACES
)
DIGITS = pre_tokenizers.Digits(individual_digits=True)
CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def cut_by(*steps, ignores_merges=False, use_regex=False):
    def step(it):
        return pre_tokenizers.Split(Regex(it), "isolated") if isinstance(it, str) else it

    tokenizer = texts.tokenizer(starts=ignores_merges)
    tokenizer.model.ignore_merges = ignores_merges
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*map(step, steps), last])
    return tokenizer


RULES = {
    "gpt-2": lambda: texts.tokenizer(starts=True),
    "smollm": lambda: cut_by(DIGITS, use_regex=True),
    "bloom": lambda: cut_by(r" ?[^(\s|[.,!?…。，、।۔،])]+"),
    "qwen2": lambda: cut_by(tokenization_qwen2.PRETOKENIZE_REGEX),
    "qwen35": lambda: cut_by(tokenization_qwen3_5.PRETOKENIZE_REGEX),
    "llama-bpe": lambda: cut_by(CL100K, ignores_merges=True),
    "dbrx": lambda: cut_by(pre_tokenizers.Split(Regex(CL100K), "removed", invert=True)),
    "gpt-4o": lambda: cut_by(O200K),
    "tekken": lambda: cut_by(
        O200K.replace(CONTRACTION + "?", "").replace("{1,3}", ""), ignores_merges=True
    ),
    "deepseek-llm": lambda: cut_by(
        "[\r\n]",
        "\\s?[A-Za-zµÀ-ÖØ-öø-ƺΆ-ώЀ-ҁ\U0001e900-\U0001e943]+",
        "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
        r"\s+$",
        CJK,
        pre_tokenizers.Digits(individual_digits=False),
    ),
    "deepseek-coder": lambda: cut_by("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGITS),
    "deepseek-v3": lambda: cut_by(
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
        "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ),
}


def assert_calibrates_on_the_same_tokens(requant):
    """The input of the first layer depends on nothing but the tokens."""
    (requant.folder / "text").write_bytes(PLAIN.encode())
    for name, option in (("own", ""), ("peer", "--tokenizer in/tokenizer.json")):
        requant.run(f"calibrate out.gguf text -o {name} --backend cpu {option}")
    own, peer = (llama_cpp.imatrix(requant.folder / name) for name in ("own", "peer"))
    np.testing.assert_equal(own["blk.0.attn_q.weight"], peer["blk.0.attn_q.weight"])


@pytest.mark.parametrize("name", RULES)
def test_a_pre_tokenizer_is_recognised_by_its_rule(requant, folder, name):
    tokenizer = save(folder, RULES[name]())
    assert convert(requant) == []
    assert keys(requant)["pre"] == name
    assert tokenize(requant, TEXT) == tokenizer.encode(TEXT).ids
    assert_calibrates_on_the_same_tokens(requant)


def test_gpt_4_s_rule_may_have_the_shorter_spelling_of_lfm2_5(requant, folder):
    shorter = CL100K.replace(CONTRACTION, "'(?i:[sdmt]|ll|ve|re)")
    tokenizer = save(folder, cut_by(shorter.replace(SPACES, r"|\s*[\r\n]|\s+(?!\S)|\s")))
    assert convert(requant) == []
    assert tokenize(requant, TEXT) == tokenizer.encode(TEXT).ids


def test_an_unknown_rule_is_refused_until_it_is_named(requant, folder):
    tokenizer = save(folder, cut_by(CL100K.replace(r"\p{N}{1,3}", r"\p{N}\p{N}?\p{N}?")))
    assert "--pre-tokenizer" in refuse(requant)
    assert convert(requant, "--pre-tokenizer glm4") == []
    assert tokenize(requant, TEXT) == tokenizer.encode(TEXT).ids
    assert "llama-bpe" in requant.refuse("F32 --pre-tokenizer lama-bpe", WRONG_USAGE, "in out.gguf")
    (warning,) = convert(requant, "--pre-tokenizer minicpm5")
    assert "after build 9222" in warning
    convert(requant, "--pre-tokenizer default --override-kv tokenizer.ggml.pre=str:newfangled")
    assert keys(requant)["pre"] == "newfangled"


@pytest.mark.parametrize("sign", ["tekken.json", "spare tokens"])
def test_mistral_small_gets_the_rule_that_it_was_trained_with(requant, sign):
    folder = requant.source
    Network(settings={"vocab_size": 1000}).model.save_pretrained(folder)
    tokenizer = RULES["llama-bpe"]()
    if sign == "tekken.json":
        (folder / sign).write_text("{}")
    else:
        tokenizer.add_special_tokens([f"<SPECIAL_{id}>" for id in range(texts.VOCABULARY, 1000)])
    save(folder, tokenizer)
    convert(requant)
    assert (
        tokenize(requant, TEXT) == RULES["tekken"]().encode(TEXT).ids != tokenizer.encode(TEXT).ids
    )


def test_naming_a_rule_is_an_error_where_it_would_have_no_effect(requant, folder):
    save(folder, merged_pieces())
    convert(requant)
    for paths in ("in other.gguf", "in other", "out.gguf other.gguf"):
        assert "--pre-tokenizer" in requant.refuse("BF16 --pre-tokenizer qwen2", WRONG_USAGE, paths)


def test_llama_cpp_ties_ignore_merges_to_the_rule(requant, folder):
    tokenizer = save(folder, cut_by(O200K, ignores_merges=True))
    (warning,) = convert(requant)
    assert "ignore_merges" in warning
    assert tokenize(requant, TEXT) != tokenizer.encode(TEXT).ids
    tokenizer.model.ignore_merges = False
    assert tokenize(requant, TEXT) == tokenizer.encode(TEXT).ids


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_json_and_merges_txt_take_the_rule_of_their_class(requant, folder, name):
    texts.tokenizer(starts=False).model.save(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<think>": texts.VOCABULARY}))
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    save(folder, tokenizer_class=name, **specials)
    assert convert(requant) == []
    text = TEXT + " <think>a"
    assert tokenize(requant, text) == by_transformers(folder).encode(text)


# SentencePiece


def gemma():
    tokenizer = merged_pieces(REPLACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in ("▁▁", "\n\n", "<table>")])
    assert tokenizer.token_to_id("▁▁") < texts.VOCABULARY
    return tokenizer


@pytest.mark.parametrize("make", [llama2, gemma])
def test_the_order_of_merges_becomes_the_scores_of_pieces(requant, folder, make):
    tokenizer = save(folder, make())
    assert convert(requant) == []
    text = TEXT + "<table> a"
    assert tokenize(requant, text) == tokenizer.encode(text).ids


def test_llama_cpp_puts_a_space_after_a_special_token_where_metaspace_does_not(requant, folder):
    tokenizer = save(folder, merged_pieces())
    convert(requant)
    assert tokenize(requant, PLAIN) == tokenizer.encode(PLAIN).ids
    assert tokenize(requant, "a</s>the") == tokenizer.encode("a</s> the").ids
    assert tokenize(requant, "a</s>the") != tokenizer.encode("a</s>the").ids


def test_gemma_4_keeps_its_merges_and_shows_its_markers(requant, folder):
    pairs = [(f"<|{it}>", f"<{it}|>") for it in ("channel", "tool_call", "tool_response")]
    markers = [*sum(pairs, ()), '<|"|>']
    tokenizer = gemma()
    tokenizer.add_special_tokens(markers)
    save(folder, tokenizer)
    assert convert(requant) == []
    # Not TEXT, since beside these markers llama.cpp takes </s> for an HTML tag.
    found, text = keys(requant), PLAIN + " a ".join(["<s>", *markers])
    assert found["model"] == "gemma4"
    assert {found["token_type"][tokenizer.token_to_id(it)] for it in markers} == {4}
    assert tokenize(requant, text) == tokenizer.encode(text).ids
    assert_calibrates_on_the_same_tokens(requant)


LIKE_GEMMA = {
    "add_dummy_prefix": False,
    "user_defined_symbols": "▁▁,▁▁▁,apple,<table>",
    "pad_id": 0,
    "unk_id": 3,
    "bos_id": 2,
    "eos_id": 1,
    "bos_piece": "<bos>",
}


@pytest.mark.parametrize("changes", [{}, LIKE_GEMMA], ids=["llama", "gemma"])
def test_a_tokenizer_model_tokenizes_as_in_sentencepiece(requant, folder, changes):
    (folder / "tokenizer.model").write_bytes(trained_pieces(**changes))
    edit_json(folder / "config.json", bos_token_id=None)
    assert convert(requant) == []
    peer = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces(**changes))
    text = f" {PLAIN}<table>a"
    assert tokenize(requant, text) == peer.encode(text, add_bos=True)


def test_a_tokenizer_model_gets_the_added_tokens_of_the_settings(requant, folder):
    (folder / "tokenizer.model").write_bytes(trained_pieces(add_dummy_prefix=False))
    (folder / "added_tokens.json").write_text(json.dumps({"<think>": 500, "<end>": 501}))
    decoder = {
        "500": {"content": "<think>", "special": False, "normalized": False},
        "501": {"content": "<end>", "special": True, "normalized": False},
    }
    settings = {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}
    save(folder, added_tokens_decoder=decoder, add_bos_token=False, **settings)
    convert(requant)
    text = TEXT + "<think> a<end>b"
    assert tokenize(requant, text) == by_transformers(folder).encode(text)
    assert keys(requant)["token_type"][500:503] == [4, 3, 5]


def test_tokenizer_json_wins_over_tokenizer_model_as_in_transformers(requant, folder):
    (folder / "tokenizer.model").write_bytes(trained_pieces())
    save(folder, llama2(), tokenizer_class="LlamaTokenizer", legacy=True, add_bos_token=False)
    convert(requant)
    text = PLAIN + "</s>b"
    assert tokenize(requant, text) == by_transformers(folder).encode(text)


def test_a_normalizer_that_llama_cpp_lacks_is_warned_of(requant, folder):
    model = trained_pieces(normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True)
    (folder / "tokenizer.model").write_bytes(model)
    (warning,) = convert(requant)
    assert "normalizes Unicode and removes extra spaces" in warning


# WordPiece


def save_word_pieces(folder, **settings):
    words = re.findall(r"\w+", texts.WORDS.lower() + " cafe naive uber 我 天 3")
    parts = {word[:end] for word in words for end in (1, 3, 9)} | set("'.,()$+=-?:\"")
    parts |= {f"##{word[at : at + n]}" for word in words for at in range(len(word)) for n in (1, 2)}
    tokens = ["[PAD]", "[UNK]", "[unused0]", "[CLS]", "[SEP]", "[MASK]", *sorted(parts)]
    (folder / "vocab.txt").write_bytes("\n".join(tokens).encode())
    save(folder, tokenizer_class="BertTokenizer", **settings)
    return by_transformers(folder)


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json"])
def test_word_pieces_tokenize_as_in_transformers(requant, folder, name):
    peer = save_word_pieces(folder)
    if name == "tokenizer.json":
        assert "##ho" in peer.vocab
        peer.add_tokens(["<new>", "ho"])
        peer.save_pretrained(folder)
    assert convert(requant) == []
    text = PLAIN + " [MASK] the[SEP]<new>s"
    assert tokenize(requant, text) == peer.encode(text)
    assert keys(requant)["mask_token_id"] == peer.mask_token_id


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({"do_lower_case": False}, "capitals"), ({"strip_accents": False}, "accents")],
)
def test_only_later_builds_read_that_word_pieces_keep_case(requant, folder, settings, kept):
    peer = save_word_pieces(folder, **settings)
    (warning,) = convert(requant)
    assert f"keeps {kept}" in warning
    normalize = peer.backend_tokenizer.normalizer.normalize_str
    assert keys(requant)["normalizer.lowercase"] == (normalize("A") == "a")
    assert keys(requant)["normalizer.strip_accents"] == (normalize("é") == "e")
    assert tokenize(requant, "The café") == peer.encode("the cafe") != peer.encode("The café")
