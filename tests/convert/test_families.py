"""A checkpoint of any family becomes the GGUF model that computes what transformers computes."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import transformers

import llama_cpp
import texts
from checkpoints import Tensor, edit_json, read, read_json, write
from families import (
    DEEPSEEK_YARN,
    GEMMA,
    MINISTRAL3_YARN,
    NETWORKS,
    OLMO3,
    TEXT,
    VARIANTS,
    YARN,
    assert_predicts_as,
    changed,
    convert,
    distance,
    refuse,
)
from networks import LLAMA3, Network, normal
from search_models import EMBEDDERS

WITH_EXPERTS = [name for name, it in NETWORKS.items() if "expert" in str(it.settings)]


def edit_tensors(folder, change):
    write(folder / "model.safetensors", change(read(folder)))


def extra(*names):
    return {name: Tensor.of(normal(name, 4, 4), "F32") for name in names}


def test_every_family_of_the_docs_is_tested():
    page = (Path(__file__).parents[2] / "docs" / "inputs.md").read_text()
    table = page.split("| Family |")[1].split("\n\n")[0]
    listed = set(re.findall(r"^\| [^|`]+ \| `([\w-]+)` \| `", table, re.MULTILINE))
    networks = [*NETWORKS.values(), *VARIANTS.values()]
    tested = {it.saved_type or it.model_type for it in networks}
    assert listed == tested | {it.model_type for it in EMBEDDERS.values()}


@pytest.mark.parametrize("name", NETWORKS | VARIANTS)
def test_llama_cpp_predicts_what_transformers_predicts(requant, name):
    network = (NETWORKS | VARIANTS)[name]
    network.save(requant.source)
    assert convert(requant)["warnings"] == []
    assert_predicts_as(requant, network.model)
    expected = texts.tokenizer(network.starts).encode(TEXT).ids
    assert llama_cpp.tokenize(requant.folder, "out.gguf", TEXT) == expected


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_fused_experts_give_the_tensors_of_separate_ones(requant, name):
    NETWORKS[name].save(requant.source)
    convert(requant, output="separate.gguf")
    NETWORKS[name].save(requant.source, is_fused=True)
    convert(requant)
    fused, separate = (requant.folder / it for it in ("out.gguf", "separate.gguf"))
    assert llama_cpp.stored(fused) == llama_cpp.stored(separate)


@pytest.mark.parametrize(
    "name",
    [
        "mixtral",
        "qwen3_next",
        "gemma4_moe",
        "phi3",
        "deepseek_v3",
        "gpt_oss",
        "bloom",
        "lfm2_moe",
        "nemotron_h_moe",
    ],
)
def test_a_mix_is_llama_quantize_s_and_runs(requant, name):
    widths = {"moe_intermediate_size": 256, "kv_lora_rank": 32, "q_lora_rank": 64}
    widths |= {"qk_nope_head_dim": 32, "v_head_dim": 64, "shared_expert_intermediate_size": 96}
    own = {key: it for key, it in widths.items() if key in NETWORKS[name].settings}
    network = changed(name, **own)
    network = dataclasses.replace(network, hidden=256, intermediate=256, dtype="bfloat16")
    network.save(requant.source, shard_size="2MB")
    convert(requant, "COPY", "half.gguf")
    llama_cpp.run(requant.folder, "llama-quantize half.gguf peer.gguf Q5_K_M 1")
    convert(requant, "Q5_K_M")
    ours, peer = (llama_cpp.stored(requant.folder / it) for it in ("out.gguf", "peer.gguf"))
    assert [a[:3] for a, b in zip(sorted(ours), sorted(peer), strict=True) if a != b] == []
    # Random weights amplify rounding, but an unrelated model would be √2 away.
    assert distance(requant.folder, network.model.float()) < 0.8


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bloom"])
def test_a_tied_model_may_be_saved_without_its_head(requant, model_type):
    network = Network(model_type, {"tie_word_embeddings": True})
    network.save(requant.source)
    network.model.base_model.save_pretrained(requant.source)
    convert(requant)
    assert_predicts_as(requant, network.model)


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_gemma_s_own_head_counts_though_its_config_ties_it(requant, name):
    folder = NETWORKS[name].save(requant.source)
    embedding = read(folder)["model.embed_tokens.weight"]
    edit_tensors(folder, lambda old: old | {"lm_head.weight": embedding})
    convert(requant)
    assert_predicts_as(requant, NETWORKS[name].model)

    other = Tensor.of(embedding.values()[::-1], "F32")
    edit_tensors(folder, lambda old: old | {"lm_head.weight": other})
    if name == "gemma2":
        assert "a head of its own" in refuse(requant)
    else:
        convert(requant)
        assert_predicts_as(requant, transformers.AutoModelForCausalLM.from_pretrained(folder))


# Configs as the hub's older models spell them


def with_older_rope(settings):
    scaling = settings.pop("rope_parameters")
    settings["rope_theta"] = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        settings["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
    scaling["type"] = scaling.pop("rope_type")
    settings["rope_scaling"] = None if scaling["type"] == "default" else scaling


@pytest.mark.parametrize(
    ("name", "dropped", "added"),
    [
        ("llama3", "rms_norm_eps head_dim hidden_act max_position_embeddings", {}),
        ("yarn", "layer_types", {}),
        ("mixtral", "head_dim sliding_window num_experts_per_tok", {}),
        ("qwen3_next", "layer_types", {"full_attention_interval": 2}),
        ("smollm3", "no_rope_layers no_rope_layer_interval layer_types", {}),
        ("gemma", "tie_word_embeddings", {"hidden_act": "gelu"}),
        ("glm4_moe_lite", "mlp_layer_types", {"topk_method": "noaux_tc"}),
        ("minimax_m2", "rope_parameters partial_rotary_factor", {"rotary_dim": 16}),
        (
            "olmo3",
            "rope_parameters",
            {"rope_theta": 5e5, "rope_scaling": YARN | {"attention_factor": 1.1386294}},
        ),
        ("gemma2", "layer_types final_logit_softcapping tie_word_embeddings", {}),
        ("long_rope", "", {}),
        ("deepseek_v3", "norm_topk_prob rope_interleave", {"scoring_func": "sigmoid"}),
        ("gpt_oss", "layer_types swiglu_limit", {}),
        ("gpt_neox", "rope_parameters", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("bloom", "hidden_size n_head", {"n_embed": 64, "num_attention_heads": 4}),
        (
            "gemma3",
            "rope_parameters layer_types _sliding_window_pattern",
            {
                "sliding_window_pattern": 3,
                "rope_theta": 5e4,
                "rope_local_base_freq": 300,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        (
            "gemma4_moe",
            "per_layer_config",
            {"global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_a_config_may_lean_on_defaults_and_have_the_older_keys(requant, name, dropped, added):
    network = (NETWORKS | VARIANTS)[name]
    path = network.save(requant.source) / "config.json"
    settings = {key: it for key, it in read_json(path).items() if key not in dropped.split()}
    if "rope_type" in settings.get("rope_parameters", {}):
        with_older_rope(settings)
    path.write_text(json.dumps(settings | added))
    convert(requant)
    assert_predicts_as(requant, network.model)


# What is left out


@pytest.mark.parametrize(
    ("name", "outer", "prefix", "vision"),
    [
        ("gemma3", "gemma3", "language_model.model.", "vision_tower.head.weight"),
        ("gemma4", "gemma4", "model.language_model.", "model.vision_tower.head.weight"),
        ("qwen3_5", "qwen3_5", "model.language_model.", "model.visual.merger.weight"),
        ("mistral", "mistral3", "language_model.model.", "multi_modal_projector.norm.weight"),
    ],
)
def test_a_folder_with_no_processor_gives_its_text_model(requant, name, outer, prefix, vision):
    path = NETWORKS[name].save(requant.source) / "config.json"
    path.write_text(json.dumps({"model_type": outer, "text_config": read_json(path)}))
    edit_tensors(
        requant.source,
        lambda old: {re.sub(r"^model\.", prefix, it): old[it] for it in old} | extra(vision),
    )
    if outer == "mistral3":
        # This tower needs no processor, so it counts as damaged.
        assert "--mmproj none" in refuse(requant)
        convert(requant, "F32 --mmproj none")
    else:
        (warning,) = convert(requant)["warnings"]
        assert "no mmproj for the vision tower" in warning
    assert_predicts_as(requant, NETWORKS[name].model)


# Where llama.cpp differs


def test_dynamic_ntk_is_plain_rope_within_the_context(requant):
    network = changed("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    network.save(requant.source)
    (warning,) = convert(requant)["warnings"]
    assert "512 tokens" in warning
    assert_predicts_as(requant, network.model)


@pytest.mark.parametrize(("stated", "context"), [(128, 512), (160, 512), (600, 600)])
def test_yarn_gives_the_file_its_longer_context(requant, stated, context):
    edit_json(NETWORKS["yarn"].save(requant.source) / "config.json", max_position_embeddings=stated)
    convert(requant)
    assert llama_cpp.metadata(requant.folder / "out.gguf")["qwen2.context_length"] == context


@pytest.mark.parametrize(
    "changes",
    [
        {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0},
        {"mscale_all_dim": 0.5, "beta_slow": 2.0},
    ],
    ids=["devstral2", "other"],
)
def test_ministral_3_may_state_more_of_yarn(requant, changes):
    network = changed("ministral3", rope_parameters=MINISTRAL3_YARN | changes)
    network.save(requant.source)
    assert convert(requant)["warnings"] == []
    assert_predicts_as(requant, network.model)


def test_kimi_k2_s_yarn_is_right_with_the_setting_that_the_warning_names(requant, monkeypatch):
    network = changed(
        "kimi_k2", rope_parameters=DEEPSEEK_YARN | {"beta_fast": 1.0, "rope_theta": 50.0}
    )
    network.save(requant.source)
    (warning,) = convert(requant)["warnings"]
    assert distance(requant.folder, network.model) > 0.03
    monkeypatch.setenv(*re.search(r"(LLAMA_ARG_\w+)=(\S+)", warning).groups())
    assert_predicts_as(requant, network.model)


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_gemma_may_scale_its_queries_otherwise_than_llama_cpp(requant, name):
    network = changed(name, query_pre_attn_scalar=20)
    network.save(requant.source)
    assert convert(requant)["warnings"] == []
    assert_predicts_as(requant, network.model)
    # requant runs the folder with the factor, and the file with its norms changed.
    (requant.folder / "text").write_text(TEXT)
    report = requant.json("compare in out.gguf --text text --chunks 1 --context 32 --backend cpu")
    assert report["models"][0]["predictions"]["kld"] < 1e-6


@pytest.mark.parametrize("job", ["--calibration text", "--effort best"])
def test_a_sliding_window_shorter_than_a_chunk_is_not_calibrated(requant, job):
    Network("mistral", {"sliding_window": 32}).save(requant.source)
    (requant.folder / "text").write_text(TEXT)
    job = f"Q4_0 {job} --chunks 2"
    assert "--context 32" in refuse(requant, f"{job} --context 33")
    convert(requant, f"{job} --context 32")


def test_a_sliding_window_limits_the_context(requant):
    network = Network("mistral", {"sliding_window": 256})
    network.save(requant.source)
    (warning,) = convert(requant)["warnings"]
    assert "256 tokens" in warning
    assert llama_cpp.metadata(requant.folder / "out.gguf")["llama.context_length"] == 256
    assert_predicts_as(requant, network.model)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}, "YaRN's ramp"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "two best"),
    ],
)
def test_a_known_difference_is_warned_of(requant, name, settings, cause):
    network = changed(name, **settings)
    network.save(requant.source)
    (warning,) = convert(requant)["warnings"]
    assert cause in warning
    assert 0.003 < distance(requant.folder, network.model) < 0.5


# Refusals


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba'"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"num_hidden_layers": 1}, "the tensor 'model.layers.1."),
        ("llama", {"num_hidden_layers": 3}, "no tensor 'model.layers.2."),
        ("llama", {"num_key_value_heads": 4}, "k_proj"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "alpha": 1000}}, "alpha"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "by awq"),
        ("llama", {"rope_parameters": {"rope_theta": 1e300}}, "RoPE base"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ("llama", {"rope_parameters": DEEPSEEK_YARN}, "mscale"),
        ("ministral3", {"rope_parameters": MINISTRAL3_YARN | {"mscale": 2.0}}, "mscale of 2"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "every fourth"),
        ("smollm3", {"no_rope_layers": [1]}, "no entry for layer 1"),
        (
            "olmo3",
            {"rope_parameters": OLMO3["rope_parameters"] | {"full_attention": {"rope_theta": 9}}},
            "one rope_theta",
        ),
        ("glm4_moe_lite", {"model_type": "glm_moe_dsa"}, "'glm_moe_dsa'"),
        ("gemma2", {"layer_types": ["sliding_attention"] * 2}, "full attention"),
        ("qwen2", {"rope_parameters": LLAMA3}, "'llama3'"),
        ("biases", {"model_type": "qwen2"}, ".bias'"),
        ("biases", {"mlp_bias": False}, "no mlp_bias"),
        ("mixtral", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "in_proj_qkvz"),
        ("qwen3_5", {"layer_types": ["full_attention", "mamba"]}, "'mamba'"),
        ("gemma2", GEMMA | {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("long_rope", {"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ("deepseek_v3", {"n_group": 3}, "3 groups"),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit"),
    ],
)
def test_what_llama_cpp_would_not_compute_is_refused_by_name(requant, name, changes, cause):
    edit_json((NETWORKS | VARIANTS)[name].save(requant.source) / "config.json", **changes)
    assert cause in refuse(requant)


@pytest.mark.parametrize(
    ("name", "lost", "cause"),
    [
        ("llama", "lm_head.weight", "lm_head.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight", "experts."),
        ("gpt_oss", "model.layers.0.self_attn.sinks", "sinks"),
    ],
)
def test_a_missing_tensor_is_refused(requant, name, lost, cause):
    folder = NETWORKS[name].save(requant.source)
    edit_tensors(folder, lambda old: {name: it for name, it in old.items() if name != lost})
    assert cause in refuse(requant)
