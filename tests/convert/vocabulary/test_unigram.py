"""Unigram vocabularies, and the older files of RoBERTa and XLM-RoBERTa."""

import base64
import json

import pytest
import sentencepiece
from tokenizers import Regex, normalizers, pre_tokenizers

import texts
from families import refuse
from search_models import unigram, unigram_model
from vocabularies import PLAIN, by_transformers, convert, keys, save, tokenize

# Modules make it an embedder, whose texts end in an EOS.
EMBEDDER = "modules.json"


def as_in_bge_m3(tokenizer):
    extra_spaces = normalizers.Replace(Regex(" {2,}"), " ")
    tokenizer.normalizer = normalizers.Sequence([tokenizer.normalizer, extra_spaces])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


def with_every_space(tokenizer):
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


@pytest.mark.parametrize("change", [lambda it: it, as_in_bge_m3, with_every_space])
def test_unigram_tokenizes_as_in_tokenizers(requant, folder, change):
    peer = save(folder, change(unigram()))
    (folder / EMBEDDER).write_text("[]")
    assert convert(requant) == []
    # tokenizers normalizes CR LF to one space, where SentencePiece and llama.cpp give two.
    text = PLAIN.strip().replace("\r", "")
    assert tokenize(requant, text) == peer.encode(text).ids


def test_a_unigram_model_tokenizes_as_in_sentencepiece(requant, folder):
    (folder / "tokenizer.model").write_bytes(unigram_model())
    assert convert(requant) == []
    peer = sentencepiece.SentencePieceProcessor(model_proto=unigram_model())
    assert tokenize(requant, PLAIN) == peer.encode(PLAIN, add_bos=True)


def test_xlm_roberta_s_pieces_get_the_ids_of_fairseq(requant, folder):
    (folder / "sentencepiece.bpe.model").write_bytes(unigram_model())
    (folder / EMBEDDER).write_text("[]")
    save(folder, tokenizer_class="CamembertTokenizer")
    assert "tokenizer.json" in refuse(requant)

    save(folder, tokenizer_class="XLMRobertaTokenizer")
    assert convert(requant) == []
    peer = by_transformers(folder)
    assert tokenize(requant, PLAIN) == peer.encode(PLAIN)
    assert keys(requant)["mask_token_id"] == peer.mask_token_id


def test_roberta_s_vocab_json_gets_its_class_s_frame(requant, folder):
    texts.tokenizer(starts=False).model.save(str(folder))
    (folder / EMBEDDER).write_text("[]")
    save(folder, tokenizer_class="RobertaTokenizer")
    assert convert(requant) == []
    assert tokenize(requant, PLAIN) == by_transformers(folder).encode(PLAIN)


def test_a_unigram_that_llama_cpp_lacks_is_refused(requant, folder):
    sound = json.loads(unigram().to_str())
    charsmap = base64.b64decode(sound["normalizer"]["precompiled_charsmap"])
    cut = base64.b64encode(charsmap[:100]).decode()
    no_prefix = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"}
    for stage, changes, cause in [
        ("normalizer", {"type": "NFKD"}, "'NFKD'"),
        ("normalizer", {"precompiled_charsmap": "?"}, "damaged"),
        ("normalizer", {"precompiled_charsmap": cut}, "damaged"),
        ("model", {"byte_fallback": True}, "byte_fallback"),
        ("model", {"unk_id": None}, "unknown token"),
        ("pre_tokenizer", {"pretokenizers": [{"type": "WhitespaceSplit"}, no_prefix]}, "spaces"),
    ]:
        (folder / "tokenizer.json").write_text(json.dumps(sound | {stage: sound[stage] | changes}))
        assert cause in refuse(requant)
