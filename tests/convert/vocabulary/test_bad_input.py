"""A tokenizer that is damaged, or that llama.cpp cannot run, is refused."""

import json

from tokenizers import Tokenizer, models, normalizers

import texts
from checkpoints import LFS_POINTER
from families import refuse
from vocabularies import (
    ROWS,
    trained_pieces,
)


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
        (Tokenizer(models.Unigram([("a", 0.0)], 0, False)).to_str(), "Metaspace"),
        (Tokenizer(models.BPE({"a": 0}, [])).to_str(), "byte_fallback"),
        (Tokenizer(models.WordPiece({"a": 0})).to_str(), "pre_tokenizer"),
        (sound.to_str()[:1000], "not a valid tokenizer"),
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
        (trained_pieces(model_type="unigram"), "byte_fallback"),
        (trained_pieces(model_type="char"), "words or characters"),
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
        ("vocab.json", b'{"a": 0, "b"', "not a valid vocabulary"),
        ("vocab.json", b'{"a": 0, "b": 1, "ab": 2}', "no merges.txt"),
        ("merges.txt", LFS_POINTER, "Git LFS"),
        ("merges.txt", b"#version: 0.2\na b\nb", "line 3"),
        ("merges.txt", b"a b\n", "--pre-tokenizer"),
    ]:
        (folder / name).write_bytes(content)
        assert cause in refuse(requant)
