"""Adapters that PEFT has saved, held against what PEFT makes of them."""

import copy
import dataclasses
import json
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import judge
import llama_cpp
import texts
import tiny
from checkpoints import edit_json, read_json
from families import NETWORKS, TEXT, assert_predicts_as, convert, distance, refuse
from networks import Network, normal
from program import WRONG_USAGE, visible

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

LLAMA = NETWORKS["llama"]
TIED = Network(settings={"tie_word_embeddings": True})
WIDE = Network(hidden=128, intermediate=256)
CONFIG = "adapter/adapter_config.json"
WEIGHTS = "adapter/adapter_model.safetensors"
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def train(model, folder, tokens=None, **settings):
    """Saves an adapter whose every trainable parameter has changed. `tokens` resizes the model."""
    model = copy.deepcopy(model)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    tuned = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if parameter.requires_grad:
                if ".lora_" in name and "magnitude" not in name:
                    parameter.zero_()
                parameter += torch.from_numpy(0.1 * normal(folder.name + name, *parameter.shape))
    # PEFT notices a new size by itself only if it can find the base model's config.
    tuned.save_pretrained(folder, save_embedding_layers=True if tokens else "auto")
    return tuned.eval()


def prepare(requant, network, **settings):
    network.save(requant.source)
    return train(network.model, requant.folder / "adapter", **settings)


def edit_weights(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def assert_converts_as(requant, merged, arguments="--lora adapter"):
    """The merge gives the GGUF tensors that the model gives which PEFT has merged."""
    merged.save_pretrained(requant.folder / "merged")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(requant.source / name, requant.folder / "merged")
    requant.quantize(None, "F32", paths="merged peer.gguf")
    convert(requant, f"F32 {arguments}")
    ours, peer = (llama_cpp.decoded(requant.folder / it) for it in ("out.gguf", "peer.gguf"))
    assert set(ours) == set(peer)
    for name, expected in peer.items():
        np.testing.assert_allclose(ours[name], expected, atol=2e-6, rtol=1e-5, err_msg=name)


def load(folder, kind=transformers.AutoModelForCausalLM):
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def assert_has_weights_of(model, expected):
    """Up to the rounding to F16."""
    torch.testing.assert_close(
        model.state_dict(), expected.float().state_dict(), atol=1e-6, rtol=1e-3
    )


def assert_checkpoint_predicts_as(requant, expected):
    requant.quantize(None, "F16 --lora adapter")
    model = load(requant.output)
    with torch.no_grad():
        ours, peer = (it(judge.PROMPT).logits for it in (model, expected))
    assert (ours - peer).norm() < 0.005 * peer.norm()
    return model


# Weights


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


# Experts


def edit_experts(folder, change):
    """`change` gets A as [experts, rank, inputs] and B as [outputs, rank, experts]."""
    tensors = load_file(folder / WEIGHTS)
    for name in [it for it in tensors if "lora_A" in it]:
        partner = name.replace("lora_A", "lora_B")
        a, b = change(tensors[name].unflatten(0, (-1, 4)), tensors[partner].unflatten(1, (4, -1)))
        tensors |= {name: a.flatten(0, 1).contiguous(), partner: b.flatten(1).contiguous()}
    save_file(tensors, folder / WEIGHTS)


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_experts_of_an_older_peft_have_their_factors_swapped(requant, is_fused):
    # Its gate_up_proj is square.
    network = NETWORKS["qwen3_moe"]
    network.save(requant.source, is_fused=is_fused)
    merged = train(network.model, requant.folder / "adapter", **EXPERTS).merge_and_unload()
    edit_experts(requant.folder, lambda a, b: (b.permute(2, 1, 0), a.permute(2, 1, 0)))
    edit_json(requant.folder / CONFIG, peft_version="0.18.1")
    assert_converts_as(requant, merged)

    edit_weights(
        requant.folder / WEIGHTS, lambda old: {it: old[it] for it in old if "base_l" in it}
    )
    assert "square experts" in refuse(requant, "Q8_0 --lora adapter")


def test_unsloth_has_to_say_how_it_packed_the_experts(requant):
    merged = prepare(requant, NETWORKS["mixtral"], **EXPERTS).merge_and_unload()
    edit_experts(requant.folder, lambda a, b: (a, b.mT))
    edit_json(requant.folder / CONFIG, auto_mapping={"unsloth_fixed": True})
    assert "lora_B_layout" in refuse(requant, "Q8_0 --lora adapter")
    edit_json(requant.folder / CONFIG, lora_B_layout="grouped_by_expert")
    assert_converts_as(requant, merged)


def test_experts_in_mxfp4_take_an_adapter(requant):
    network = NETWORKS["gpt_oss"]
    model, path = copy.deepcopy(network.model), network.save(requant.source) / "model.safetensors"
    tensors, seed = load_file(path), torch.manual_seed(0)
    for name in [it for it in tensors if it.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=seed).byte()
        scales = torch.full(codes.shape[:3], 122).byte()
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(codes, scales))
    save_file(tensors, path)
    edit_json(requant.source / "config.json", quantization_config={"quant_method": "mxfp4"})
    merged = train(model, requant.folder / "adapter", **EXPERTS).merge_and_unload()
    convert(requant, "F32 --lora adapter")
    assert distance(requant.folder, merged) < 0.02 < 0.1 < distance(requant.folder, model)


# The embedding and the head


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "tokens": 776}, False),
        ({"modules_to_save": ["embed_tokens"], "tokens": 776}, False),
        ({"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"], "tokens": 776}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"tokens": 776}, True),
        ({"trainable_token_indices": [7, 3]}, True),
        ({"trainable_token_indices": [770, 3], "tokens": 776}, True),
        ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}}, False),
    ],
)
def test_a_tied_model_computes_what_was_trained(requant, settings, stays_tied):
    # merge_and_unload() would add a LoRA of one end to both, and PEFT warns of that.
    tuned = prepare(requant, TIED, **settings)
    model = assert_checkpoint_predicts_as(requant, tuned)
    assert model.config.tie_word_embeddings == stays_tied
    convert(requant, "F32 --lora adapter")
    ends = llama_cpp.decoded(requant.folder / "out.gguf")
    assert ("output.weight" not in ends) == stays_tied
    head = ends.get("output.weight", ends["token_embd.weight"])
    np.testing.assert_allclose(head, model.lm_head.weight.detach(), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("network", [LLAMA, TIED])
@pytest.mark.parametrize("tokens", [None, 776])
def test_new_tokens_may_come_with_a_whole_head_as_trl_trains_them(requant, network, tokens):
    settings = {"trainable_token_indices": {"embed_tokens": [3]}, "modules_to_save": ["lm_head"]}
    tuned = prepare(requant, network, tokens=tokens, **settings)
    requant.quantize(None, "F16 --lora adapter")
    model = load(requant.output)
    # PEFT cannot run the tied head, but TRL trains it through these weights.
    for name in "model.embed_tokens", "lm_head":
        ours, trained = (it.get_submodule(name).weight for it in (model, tuned.base_model.model))
        torch.testing.assert_close(ours, trained, atol=1e-6, rtol=1e-3)


def test_a_new_head_joins_a_shard_and_the_index(requant):
    TIED.save(requant.source, shard_size="100KB")
    tuned = train(TIED.model, requant.folder / "adapter", modules_to_save=["lm_head"])
    assert_checkpoint_predicts_as(requant, tuned)
    assert (
        "lm_head.weight" in read_json(requant.output / "model.safetensors.index.json")["weight_map"]
    )


@pytest.mark.parametrize("tokens", [700, 776])
def test_a_vocabulary_may_shrink_or_grow(requant, tokens):
    tuned = prepare(requant, LLAMA, tokens=tokens, modules_to_save=["embed_tokens"])
    edit_json(requant.source / "config.json", pad_token_id=767)
    model = assert_checkpoint_predicts_as(requant, tuned)
    assert model.config.pad_token_id == (767 if tokens > 767 else None)

    # Without the head, the rows that remain are known, and new ones are not.
    edit_weights(
        requant.folder / WEIGHTS, lambda old: {it: old[it] for it in old if "lm_h" not in it}
    )
    if tokens < texts.VOCABULARY:
        assert_checkpoint_predicts_as(requant, tuned)
    else:
        assert "leaves 'lm_head.weight' with 768" in refuse(requant, "Q8_0 --lora adapter")


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_gemma_s_own_head_counts_though_its_config_ties_it(requant, name):
    path = NETWORKS[name].save(requant.source) / "model.safetensors"
    embedding = load_file(path)["model.embed_tokens.weight"]
    edit_weights(path, lambda old: old | {"lm_head.weight": embedding})
    convert(requant)
    assert_predicts_as(requant, NETWORKS[name].model)

    edit_weights(path, lambda old: old | {"lm_head.weight": embedding.flip(0)})
    if name == "gemma2":
        assert "a head of its own" in refuse(requant)
    else:
        convert(requant)
        assert_predicts_as(requant, load(requant.source))


# The files beside an adapter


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


# Other commands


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


# Refusals


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "astra"}, "astra"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"of_a_later_peft": 2}, "of_a_later_peft"),
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"r": 8}, "has the rank 4"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {r"((?=.).|.)*x": 1}}, "alpha_pattern"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused(requant, settings, cause):
    prepare(requant, LLAMA)
    edit_json(requant.folder / CONFIG, **settings)
    assert cause in refuse(requant, "Q8_0 --lora adapter")


def test_a_setting_that_is_off_or_matches_nothing_is_harmless(requant):
    merged = prepare(requant, LLAMA).merge_and_unload()
    edit_json(requant.folder / CONFIG, of_a_later_peft=None, alpha_pattern={"(.|.)*x": 1})
    assert_converts_as(requant, merged)


@pytest.mark.parametrize(
    ("network", "cause"), [(WIDE, "made for another model"), (Network(layers=3), "layers.2")]
)
def test_an_adapter_for_another_model_is_refused(requant, network, cause):
    LLAMA.save(requant.source)
    train(network.model, requant.folder / "adapter")
    assert cause in refuse(requant, "Q8_0 --lora adapter")


@pytest.mark.parametrize("end", ["q_proj.lora_B.weight", "magnitude_vector", "lm_head.weight"])
def test_nan_is_blamed_on_the_adapter(requant, end):
    prepare(requant, LLAMA, use_dora=True, modules_to_save=["lm_head"])

    def spoil(old):
        return old | {name: old[name] * np.nan for name in old if name.endswith(end)}

    edit_weights(requant.folder / WEIGHTS, spoil)
    message = refuse(requant, "Q8_0 --lora adapter")
    assert WEIGHTS in message
    assert "NaN" in message


def test_an_adapter_must_be_there_and_go_with_a_checkpoint(requant):
    prepare(requant, LLAMA)
    assert "adapter_config.json" in refuse(requant, "Q8_0 --lora in")
    assert "--lora" in requant.refuse("Q8_0", paths="adapter out.gguf")
    assert "input" in requant.refuse("F16 --lora adapter", paths="in adapter")
    convert(requant, output="in.gguf")
    assert "--lora" in requant.refuse("Q8_0 --lora adapter", WRONG_USAGE, "in.gguf out.gguf")
    requant.quantize(None, "F32 --lora adapter", paths="in adapter/beside.gguf")
