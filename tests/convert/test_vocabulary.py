"""llama.cpp makes of a text the tokens that the model's own tokenizer makes."""

# ruff: noqa: RUF001 (the full-width punctuation is meant)

import functools
import io
import json
import re

import numpy as np
import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

import llama_cpp
import texts
from checkpoints import edit_json
from networks import Network
from program import WRONG_USAGE

SPARE = 16
ROWS = texts.VOCABULARY + SPARE
LLAMA = Network(settings={"vocab_size": ROWS})
PLAIN = texts.text(600, seed=1) + (
    " a  b   c\t\td \t\n \n\n\n  e\r\nf\u00a0g\u3000h 3 33 333 3333 33333 ٣٤٥ 3.3 3...3 🚀 😶‍🌫️ 🦙🦙"
    " 我想在apple工作1314天～ ひらがなカタカナ 한국어 កាន់តែ हिन्दी Ελλάδα нещо на Български"
    " '''```\"\"\"...!!!??? I've I'M 'RE 'll We'Ve a'lL (x)[y]{z} ，。 end  "
)
TEXT = PLAIN + "</s>b <s> c<unk>"
GENERATE = "llama-completion -m out.gguf -p a -n 1 -t 1 -c 64 -no-cnv --no-warmup"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def folder(requant):
    """A Llama with no tokenizer, whose embedding has a few rows to spare."""
    LLAMA.model.save_pretrained(requant.source)
    return requant.source


def save(folder, tokenizer=None, **settings):
    if tokenizer is not None:
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def convert(requant, arguments=""):
    """Returns the warnings."""
    return requant.quantize(None, f"F32 {arguments}", paths="in out.gguf")["warnings"]


def refuse(requant):
    return requant.refuse("Q8_0", paths="in out.gguf")


def tokenize(requant, text):
    return llama_cpp.tokenize(requant.folder, "out.gguf", text)


def keys(requant):
    found = llama_cpp.metadata(requant.folder / "out.gguf").items()
    return {re.sub(r"^tokenizer\.(ggml\.)?", "", key): value for key, value in found}


def by_transformers(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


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


def merged_pieces(*steps):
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


def llama2():
    return merged_pieces(normalizers.Prepend("▁"), REPLACE)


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


@functools.cache
def trained_pieces(**changes):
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


# Added and special tokens, and chat templates


def test_added_tokens_and_padding_come_along(requant, folder):
    tokenizer = texts.tokenizer(starts=False)
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False), "<|tool|>"])
    decoder = {str(texts.VOCABULARY + 3): {"content": "<listed>", "special": True}}
    settings = {"eos_token": {"content": "<|im_end|>"}, "pad_token": "<unk>"}
    save(folder, tokenizer, added_tokens_decoder=decoder, **settings)
    tokenizer.add_special_tokens(["<listed>"])
    convert(requant)

    text = "a <think>b<|tool|> c<|im_end|>\n<listed>"
    assert tokenize(requant, text) == tokenizer.encode(text).ids
    found = keys(requant)
    assert found["token_type"][texts.VOCABULARY :] == [3, 4, 3, 3] + [5] * (SPARE - 4)
    assert found["eos_token_id"] == tokenizer.token_to_id("<|im_end|>")
    assert found["padding_token_id"] == tokenizer.token_to_id("<unk>")


def test_added_tokens_beyond_the_embedding_are_left_out(requant, folder):
    tokenizer = texts.tokenizer(starts=True)
    tokenizer.add_special_tokens([f"<{index}>" for index in range(SPARE)] + ["<image>"])
    save(folder, tokenizer)
    (warning,) = convert(requant)
    assert "'<image>'" in warning
    assert len(keys(requant)["tokens"]) == ROWS


def test_the_post_processor_says_what_goes_around_a_text(requant, folder):
    tokenizer = texts.tokenizer(starts=False)
    specials = [(token, id) for id, token in enumerate(texts.SPECIALS)]
    template = functools.partial(processors.TemplateProcessing, special_tokens=specials)
    tokenizer.post_processor = template("<s> $A <unk>")
    save(folder, tokenizer, add_bos_token=False, eos_token="</s>")
    (warning,) = convert(requant)
    assert "add_eos_token" in warning
    assert keys(requant)["eos_token_id"] == tokenizer.token_to_id("</s>")
    llama_cpp.run(requant.folder, GENERATE)

    # An embedding model needs the token at the end.
    (folder / "modules.json").write_text("[]")
    assert convert(requant) == []
    assert tokenize(requant, "a b") == by_transformers(folder).encode("a b")

    tokenizer.post_processor = template("<s> </s> $A")
    save(folder, tokenizer)
    (warning,) = convert(requant)
    assert "'</s>'" in warning


@pytest.mark.parametrize("place", ["generation_config.json", "config.json", "text_config"])
def test_every_token_that_ends_generation_gets_a_key(requant, folder, place):
    stops = ["<|endoftext|>", "<|user|>", "<|observation|>", "<|more|>"]
    tokenizer = texts.tokenizer(starts=False)
    tokenizer.add_special_tokens(stops)
    save(folder, tokenizer, eos_token="</s>")
    ids = [tokenizer.token_to_id(it) for it in ["</s>", *stops]]
    edit_json(folder / "generation_config.json", eos_token_id=None)
    if place == "text_config":
        edit_json(folder / "config.json", eos_token_id=None, text_config={"eos_token_id": ids})
    else:
        edit_json(folder / place, eos_token_id=ids)
    (warning,) = convert(requant)
    assert warning.endswith("at '<|more|>'")
    found = keys(requant)
    assert [found[f"{it}_token_id"] for it in ("eos", "eot", "eom")] == [ids[0], ids[2], ids[3]]


def test_a_stop_id_may_be_a_float_and_one_that_is_no_id_is_reported(requant, folder):
    save(folder, texts.tokenizer(starts=False))
    edit_json(folder / "generation_config.json", eos_token_id=[2.0, 100.0, -1, "7", ROWS])
    (warning,) = convert(requant)
    assert f'has "7", {ROWS},' in warning
    assert keys(requant)["eot_token_id"] == 100


def test_a_sampler_on_which_llama_cpp_aborts_is_left_out_alone(requant, folder):
    save(folder, texts.tokenizer(starts=False))
    edit_json(folder / "generation_config.json", mirostat=7, top_k=5)
    (warning,) = convert(requant)
    assert "mirostat" in warning
    assert keys(requant)["general.sampling.top_k"] == 5
    llama_cpp.run(requant.folder, GENERATE)


@pytest.mark.parametrize("newer", [{}, {"added_tokens_decoder": {}}])
def test_special_tokens_map_wins_where_it_does_in_transformers(requant, folder, newer):
    save(folder, texts.tokenizer(starts=True), eos_token="<unk>", **newer)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    convert(requant)
    assert keys(requant)["eos_token_id"] == by_transformers(folder).eos_token_id


def test_tokens_on_which_llama_cpp_aborts_are_reported(requant, folder):
    path = folder / "tokenizer.json"
    sound = save(folder, llama2()).to_str()
    path.write_bytes(sound.replace("<0xC3>", "<other>").encode())
    assert "<0xC3>" in convert(requant)[0]
    path.write_bytes(sound.replace("<0xC3>", r"a\u0000b").encode())
    assert "twice" in refuse(requant)


def test_chat_templates_come_from_every_place_that_transformers_saves_them(requant, folder):
    def templates():
        convert(requant)
        found = keys(requant)
        named = {it: found[f"chat_template.{it}"] for it in found.get("chat_templates", [])}
        return named | {"default": found["chat_template"]}

    save(folder, texts.tokenizer(starts=False))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ a }}"}))
    assert templates() == {"default": "{{ a }}"}

    listed = [{"name": name, "template": f"{{{{ {name} }}}}"} for name in ("default", "rag")]
    save(folder, chat_template=listed)
    assert templates() == by_transformers(folder).chat_template

    save(folder, chat_template={"default": "{% generation %}a{% endgeneration %}", "rag": "b"})
    assert templates() == by_transformers(folder).chat_template

    save(folder, chat_template="{{ old }}")
    (folder / "chat_template.jinja").write_bytes(b"{{ a }}\r\n{{ b }}\r{{ c }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    assert templates() == by_transformers(folder).chat_template


def test_a_broken_chat_template_is_refused_in_any_container(requant, folder):
    def assert_refused(name, cause):
        for message in (refuse(requant), requant.refuse("NO_QUANT")):
            assert f"{name}: " in message and cause in message

    whole = "{% for it in messages %}{{ it.role + ': ' }}{% endfor %}"
    save(folder, texts.tokenizer(starts=False))
    for value, cause in [
        (whole[:-3], "cut short"),
        ({"default": whole, "rag": whole[:-12]}, "is cut short"),
        (7, "neither a text"),
        ([{"template": whole}], "neither a text"),
    ]:
        save(folder, chat_template=value)
        assert_refused("tokenizer_config.json", cause)
    save(folder)
    for content, cause in [
        (LFS_POINTER, "Git LFS"),
        (b"", "empty"),
        (b"<!DOCTYPE html>", "web page"),
        (whole[:40].encode(), "cut short"),
        (b"{# A comment", "cut short"),
    ]:
        (folder / "chat_template.jinja").write_bytes(content)
        assert_refused("chat_template.jinja", cause)


def test_a_template_that_only_transformers_takes_is_refused_only_for_gguf(requant, folder):
    for value, cause in [
        ("{% if messages: %}a{% endif %}", "not Jinja"),
        ({"a-b": "a", "a.b": "b"}, "'a_b'"),
        ({str(name): "a" for name in range(65)}, "65 chat templates"),
    ]:
        save(folder, texts.tokenizer(starts=False), chat_template=value)
        assert cause in refuse(requant)
        requant.quantize(None, "NO_QUANT")


def test_a_template_that_fails_on_the_built_in_chats_is_reported(requant, folder):
    save(folder, texts.tokenizer(starts=False), chat_template="{{ raise_exception('No chats') }}")
    job = "calibrate in -o out.imatrix --chunks 1 --context 16 --backend cpu"
    (warning,) = requant.json(job)["warnings"]
    assert "No chats" in warning


# Bad input


def test_a_tokenizer_json_that_will_not_do_is_refused(requant, folder):
    sound, lowering = texts.tokenizer(starts=True), texts.tokenizer(starts=True)
    lowering.normalizer = normalizers.Lowercase()

    def with_token(text, id):
        content = json.loads(sound.to_str())
        content["model"]["vocab"][text] = id
        return json.dumps(content)

    for text, cause in [
        (with_token("<far>", ROWS), f"only {ROWS} rows"),
        (with_token("<far>", 2**63), f"only {ROWS} rows"),
        (with_token("<twin>", 5), "two tokens with the id 5"),
        (lowering.to_str(), "normalizer"),
        (
            json.dumps(json.loads(sound.to_str()) | {"model": {"vocab": {}, "merges": []}}),
            "no tokens",
        ),
        (Tokenizer(models.Unigram([("a", 0.0)], 0, False)).to_str(), "Unigram"),
        (Tokenizer(models.BPE({"a": 0}, [])).to_str(), "byte_fallback"),
        (Tokenizer(models.WordPiece({"a": 0})).to_str(), "pre_tokenizer"),
        (sound.to_str()[:1000], "no sound tokenizer"),
        (LFS_POINTER.decode(), "Git LFS"),
    ]:
        (folder / "tokenizer.json").write_bytes(text.encode())
        assert cause in refuse(requant)


def test_a_tokenizer_model_that_will_not_do_is_refused(requant, folder):
    sound = trained_pieces()
    first_piece = sound[: 2 + sound[1]]
    for content, cause in [
        *((sound[:end], "truncated") for end in (1, 1001, len(sound) - 1, len(first_piece))),
        (sound.replace(b"<unk>", b"<\xffnk>"), "UTF-8"),
        (trained_pieces(model_type="unigram"), "Unigram"),
        (trained_pieces(byte_fallback=False), "byte_fallback"),
        (trained_pieces(vocab_size=ROWS + 1, split_by_whitespace=False), f"only {ROWS} rows"),
        (b"IQ== 0\nIg== 1\n", "tiktoken"),
        (b"", "empty"),
        (LFS_POINTER, "Git LFS"),
    ]:
        (folder / "tokenizer.model").write_bytes(content)
        assert cause in refuse(requant)


def test_older_files_that_are_missing_or_damaged_are_refused(requant, folder):
    assert "no tokenizer.json" in refuse(requant)
    for name, content, cause in [
        ("vocab.txt", LFS_POINTER, "Git LFS"),
        ("vocab.txt", b"[UNK]\n[SEP]\na\n", "[CLS]"),
        ("vocab.json", b'{"a": 0, "b"', "no sound vocabulary"),
        ("vocab.json", b'{"a": 0, "b": 1, "ab": 2}', "no merges.txt"),
        ("merges.txt", LFS_POINTER, "Git LFS"),
        ("merges.txt", b"#version: 0.2\na b\nb", "line 3"),
        ("merges.txt", b"a b\n", "--pre-tokenizer"),
    ]:
        (folder / name).write_bytes(content)
        assert cause in refuse(requant)
