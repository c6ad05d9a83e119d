"""Added and special tokens, and the settings that end generation."""

import functools

import pytest
from tokenizers import AddedToken, processors

import llama_cpp
import texts
from checkpoints import edit_json
from families import refuse
from vocabularies import (
    ROWS,
    SPARE,
    by_transformers,
    convert,
    keys,
    llama2,
    save,
    tokenize,
)

GENERATE = "llama-completion -m out.gguf -p a -n 1 -t 1 -c 64 -no-cnv --no-warmup"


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


def test_suppressed_tokens_come_along_and_the_warning_has_their_flags(requant, folder):
    save(folder, texts.tokenizer(starts=False))
    edit_json(folder / "generation_config.json", suppress_tokens=[7, 5, ROWS])
    (warning,) = convert(requant)
    assert keys(requant)["suppress_tokens"] == [7, 5]
    flags = "-l 7-inf -l 5-inf"
    assert warning.endswith(flags)
    llama_cpp.run(requant.folder, f"{GENERATE} {flags}")
