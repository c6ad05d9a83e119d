"""Kimi's tiktoken.model gives the tokens of tiktoken's definition."""

import base64

import pytest
import regex

import mistral
import texts
from families import NETWORKS, VARIANTS, refuse
from vocabularies import PLAIN, convert, keys, save, tokenize

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
COUNT = texts.VOCABULARY - 8
ADDED = {COUNT: "[BOS]", COUNT + 1: "[EOS]", COUNT + 4: "<|im_end|>"}


def ranks():
    return {run: rank for run, rank in mistral.ranks().items() if rank < COUNT}


def save_tiktoken(requant, name="kimi_k2"):
    folder = (NETWORKS | VARIANTS)[name].save(requant.source)
    (folder / "tokenizer.json").unlink()
    lines = (b"%s %d\n" % (base64.b64encode(run), rank) for run, rank in ranks().items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {id: {"content": text, "special": True} for id, text in ADDED.items()}
    save(folder, added_tokens_decoder=added, bos_token="[BOS]", eos_token="[EOS]")
    return folder / "tiktoken.model"


def test_llama_cpp_and_calibration_give_tiktokens_tokens(requant):
    save_tiktoken(requant)
    convert(requant)
    assert (keys(requant)["pre"], keys(requant)["eos_token_id"]) == ("kimi-k2", COUNT + 1)
    assert tokenize(requant, "<|im_end|>") == [COUNT + 4]

    # llama.cpp does not end a word at a capital, which the documentation notes.
    text = PLAIN.lower()
    words = (
        [bytes([it]) for it in word.encode()] for word in regex.findall("(?V1)" + PATTERN, text)
    )
    used = ranks()
    expected = [used[token] for word in words for token in mistral.joined(word, used)]
    assert tokenize(requant, text) == expected
    (requant.folder / "text").write_bytes(text.encode())
    report = requant.json("calibrate out.gguf text -o imatrix --context 16 --chunks 999")
    assert report["outputs"][0]["calibration_tokens"] == len(expected) // 16 * 16


def test_another_models_rule_has_to_be_named(requant):
    save_tiktoken(requant, "llama")
    assert "--pre-tokenizer" in refuse(requant)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("IQ== 0\nIg==\n", "line 2"), ("IQ== 1\n", "rank 1 in the place of 0"), ("? 0\n", "base64")],
)
def test_a_damaged_file_is_refused(requant, text, cause):
    save_tiktoken(requant).write_text(text)
    message = refuse(requant)
    assert "tiktoken.model" in message and cause in message
