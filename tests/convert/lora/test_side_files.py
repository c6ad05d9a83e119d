"""The tokenizer, template and card beside an adapter, and the result's name."""

import copy
import json

import numpy as np
import peft
import pytest
import transformers

import llama_cpp
import texts
from adapters import (
    LLAMA,
    QUIET_PEFT,
    WEIGHTS,
    assert_converts_as,
    assert_has_weights_of,
    edit_weights,
    load,
    prepare,
    train,
)
from checkpoints import edit_json
from families import TEXT, assert_predicts_as, convert, refuse
from program import visible

pytestmark = QUIET_PEFT


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def train_for_chat(requant):
    """As TRL does: two new tokens, of which one ends a turn, and a template."""
    tuned = prepare(requant, LLAMA, tokens=770, modules_to_save=["embed_tokens", "lm_head"])
    (requant.source / "chat_template.jinja").write_text("{{ 'the base model' }}")
    (requant.source / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(requant.source)
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": "<|im_start|>"})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(requant.folder / "adapter")
    return tuned, tokenizer


def test_gguf_gets_the_adapter_s_tokenizer_template_and_sampling(requant):
    tuned, tokenizer = train_for_chat(requant)
    (requant.folder / "adapter/generation_config.json").write_text('{"top_k": 7}')
    convert(requant, "F32 --lora adapter")
    metadata = llama_cpp.metadata(requant.folder / "out.gguf")
    assert metadata["tokenizer.chat_template"] == CHATML
    assert metadata["tokenizer.ggml.eos_token_id"] == tokenizer.eos_token_id >= texts.VOCABULARY
    assert metadata["tokenizer.ggml.tokens"][tokenizer.eos_token_id] == "<|end|>"
    assert metadata["general.sampling.top_k"] == 7
    assert_predicts_as(requant, tuned)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_checkpoint_gets_the_adapter_s_tokenizer_and_stops_at_its_end(requant, is_older):
    _, tokenizer = train_for_chat(requant)
    adapter = requant.folder / "adapter"
    if is_older:
        (adapter / "chat_template.jinja").unlink()
        edit_json(adapter / "tokenizer_config.json", chat_template=CHATML)
    for name in "trainer_state.json", "train.jsonl":
        (adapter / name).write_text("{}")
    requant.quantize(None, "F16 --lora adapter")
    ours = transformers.AutoTokenizer.from_pretrained(requant.output)
    assert (ours.chat_template, ours.eos_token) == (CHATML, "<|end|>")
    assert ours.get_vocab() == tokenizer.get_vocab()
    model = load(requant.output)
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, texts.START + 1]
    assert model.config.eos_token_id == tokenizer.eos_token_id
    assert model.generation_config.pad_token_id == tokenizer.pad_token_id
    assert not {"trainer_state.json", "train.jsonl", "README.md"} & set(visible(requant.output))


def test_a_named_adapter_has_its_tokenizer_in_the_folder_above(requant):
    LLAMA.save(requant.source)
    config = peft.LoraConfig(target_modules=["q_proj"])
    tuned = peft.get_peft_model(copy.deepcopy(LLAMA.model), config, adapter_name="policy")
    tuned.save_pretrained(requant.folder / "run")
    (requant.folder / "run/chat_template.jinja").write_text(CHATML)
    assert "run/policy" in refuse(requant, "Q8_0 --lora run")
    convert(requant, "Q8_0 --lora run/policy")
    assert llama_cpp.metadata(requant.folder / "out.gguf")["tokenizer.chat_template"] == CHATML


def test_an_end_of_turn_needs_a_row(requant):
    train_for_chat(requant)
    edit_weights(requant.folder / WEIGHTS, lambda old: {it: old[it] for it in old if "lora" in it})
    assert "'<|end|>'" in refuse(requant, "Q8_0 --lora adapter")


def test_a_link_does_not_lead_out_of_an_adapter(requant):
    prepare(requant, LLAMA)
    (requant.folder / "diary").write_text("private")
    (requant.folder / "adapter/chat_template.jinja").symlink_to("../diary")
    assert "link" in requant.refuse("F16 --lora adapter")


def test_an_adapter_in_the_model_s_folder_is_merged_once(requant):
    LLAMA.save(requant.source)
    merged = train(LLAMA.model, requant.source).merge_and_unload()
    assert_converts_as(requant, merged, "")
    assert_converts_as(requant, merged, "--lora in")
    assert "adapter_config.json" in requant.quantize(None, "F16")["warnings"][0]
    assert not [name for name in visible(requant.output) if "adapter" in name]
    assert_has_weights_of(load(requant.output), merged)


@pytest.mark.parametrize(
    ("adapter", "name"), [("chat", "in-chat"), ("in-chat", "in-chat"), ("f16", "in-f16-lora")]
)
def test_the_result_has_its_own_name_and_metadata(requant, adapter, name):
    LLAMA.save(requant.source)
    (requant.source / "README.md").write_text("---\nlicense: mit\nmodel_name: Base\n---\n")
    model = transformers.AutoModelForCausalLM.from_pretrained(requant.source)
    train(model, requant.folder / adapter)
    assert str(requant.source) in (requant.folder / adapter / "README.md").read_text()
    for type_name, ending in ("Q8_0", "Q8_0.gguf"), ("F16", "F16"):
        requant.quantize(None, f"{type_name} --lora {adapter}", paths="in")
        assert (requant.folder / f"{name}-{ending}").exists()
    path = requant.folder / f"{name}-Q8_0.gguf"
    metadata = llama_cpp.metadata(path)
    assert metadata["general.name"].lower() == name.replace("-", " ")
    assert (metadata["general.base_model.0.name"], metadata["general.license"]) == ("In", "mit")
    assert requant.folder.name.lower().encode() not in path.read_bytes().lower()


@pytest.mark.parametrize("type_name", ["Q8_0", "F16"])
def test_an_adapter_does_not_replace_the_output_of_another_of_its_name(requant, type_name):
    LLAMA.save(requant.source)
    for owner, token in (("a", 3), ("b", 4)):
        folder = requant.folder / owner / "final"
        train(LLAMA.model, folder, trainable_token_indices=[token])
    for _ in range(2):
        requant.quantize(None, f"{type_name} --lora a/final", paths="in")
    assert "another model" in requant.refuse(f"{type_name} --lora b/final", paths="in")


def test_compare_and_calibrate_take_an_adapter(requant):
    tuned, tokenizer = train_for_chat(requant)
    tuned.merge_and_unload().save_pretrained(requant.folder / "merged")
    tokenizer.save_pretrained(requant.folder / "merged")
    (requant.folder / "text").write_text(TEXT)
    sample = "--chunks 1 --context 64 --backend cpu"
    (result,) = requant.json(f"compare in merged --lora adapter --text text {sample}")["models"]
    assert not result["skipped"]
    assert max(tensor["largest"] for tensor in result["tensors"]) < 1e-5
    assert result["predictions"]["kld"] < 1e-6

    # The built-in text goes through the template and the tokenizer.
    sample = "--chunks 8 --context 64 --backend cpu"
    requant.run(f"calibrate in -o ours.gguf --lora adapter {sample}")
    requant.run(f"calibrate merged -o peer.gguf {sample}")
    ours, peer = (llama_cpp.imatrix(requant.folder / it) for it in ("ours.gguf", "peer.gguf"))
    for name, (expected, _) in peer.items():
        np.testing.assert_allclose(ours[name][0], expected, rtol=1e-3)
