"""An adapter is merged as PEFT merges it."""

import dataclasses
import re

import pytest
import torch
import transformers

import judge
import tiny
from adapters import (
    EXPERTS,
    LLAMA,
    QUIET_PEFT,
    WEIGHTS,
    WIDE,
    assert_converts_as,
    assert_has_weights_of,
    edit_weights,
    load,
    prepare,
    train,
)
from families import NETWORKS, assert_predicts_as, convert, distance

pytestmark = QUIET_PEFT


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"v_proj": 1, r"^model\.layers\.(?!0)\d.mlp.*": 3, "proj": 9},
            },
        ),
        ("llama", {"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["input_layernorm"], "init_lora_weights": "gaussian"}),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "q_proj", "down_proj"]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [9, 4], "lm_head": [5]}}),
        ("biases", {"bias": "all", "lora_bias": True}),
        # The head is a Linear, and the last module, so the config says fan_in_fan_out=False.
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
        ("gpt2", {"use_dora": True}),
        ("starcoder", {"fan_in_fan_out": True}),
        ("gpt_neox", {"target_modules": ["dense", "lm_head"]}),
        ("qwen3_5", {}),
        ("qwen3_moe", {}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"], "alpha_pattern": {"weight": 2}}),
        ("deepseek_v3", {}),
        ("qwen3_5_moe", EXPERTS | {"alpha_pattern": {"down_proj": 1}}),
        ("granite_moe", EXPERTS),
        ("gemma4_moe", EXPERTS),
        ("gpt_oss", EXPERTS),
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(requant, name, settings):
    assert_converts_as(requant, prepare(requant, NETWORKS[name], **settings).merge_and_unload())


def test_llama_cpp_predicts_as_the_merged_model(requant):
    merged = prepare(requant, LLAMA).merge_and_unload()
    convert(requant, "F32 --lora adapter")
    assert_predicts_as(requant, merged)
    assert distance(requant.folder, LLAMA.model) > 0.05


@pytest.mark.parametrize("arguments", ["W4A16", "BF16", "FP8_DYNAMIC --backend gpu"])
def test_merging_into_a_checkpoint_is_quantizing_the_merged_one(requant, request, arguments):
    if "gpu" in arguments:
        request.getfixturevalue("adapter")
    tuned = prepare(requant, dataclasses.replace(WIDE, dtype="bfloat16"), use_dora=True)
    tuned.merge_and_unload().save_pretrained(requant.folder / "merged")
    requant.quantize(None, f"{arguments} --lora adapter")
    requant.quantize(None, arguments, paths="merged peer")
    ours, peer = (judge.load_and_run(requant.folder / it) for it in ("out", "peer"))
    assert ours.error_against(peer) < 0.03
    assert ours.error_against(judge.load_and_run(requant.source)) > 0.3


def test_several_adapters_are_merged_in_order(requant):
    first = prepare(requant, LLAMA, use_dora=True).merge_and_unload()
    second = train(first, requant.folder / "second", modules_to_save=["lm_head"], use_dora=True)
    assert_converts_as(requant, second.merge_and_unload(), "--lora adapter --lora second")


def test_names_may_hold_the_wrappers_of_torch(requant):
    merged = prepare(requant, LLAMA).merge_and_unload()

    def wrap(name):
        name = name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn")
        return "_orig_mod." + name.replace(".weight", ".default.weight")

    edit_weights(requant.folder / WEIGHTS, lambda old: {wrap(name): old[name] for name in old})
    assert_converts_as(requant, merged)


def test_an_adapter_reaches_a_vision_tower_and_its_convolution(requant):
    model = tiny.build("gemma3").float()
    model.save_pretrained(requant.source)

    def as_on_hub(name):
        return re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)

    path = requant.source / "model.safetensors"
    edit_weights(path, lambda old: {as_on_hub(name): old[name] for name in old})
    settings = {"target_modules": ["q_proj", "patch_embedding"], "modules_to_save": ["lm_head"]}
    tuned = train(model, requant.folder / "adapter", use_dora=True, **settings)
    requant.quantize(None, "F16 --lora adapter")
    ours = load(requant.output, transformers.AutoModelForImageTextToText)
    assert_has_weights_of(ours, tuned.merge_and_unload())


@pytest.mark.parametrize("model_type", ["vit", "nemotron_h", "qwen3_vl_moe"])
def test_a_checkpoint_may_have_other_names_and_axes_than_its_model(requant, model_type):
    model = tiny.build(model_type).float()
    model.save_pretrained(requant.source)
    settings = EXPERTS if "moe" in model_type else {"target_modules": ["q_proj", "o_proj"]}
    merged = train(model, requant.folder / "adapter", **settings).merge_and_unload()
    requant.quantize(None, "F16 --lora adapter")
    assert_has_weights_of(load(requant.output, tiny.auto_class(model_type)), merged)


def test_gguf_needs_no_place_for_the_tensors_of_a_tower(requant):
    merged = prepare(requant, LLAMA).merge_and_unload()
    tower = {f"model.vision_tower.fc1.lora_{it}.weight": torch.ones(4, 4) for it in "AB"}
    edit_weights(requant.folder / WEIGHTS, lambda old: old | tower)
    assert "vision_tower" in requant.refuse("F16 --lora adapter")
    assert_converts_as(requant, merged)
