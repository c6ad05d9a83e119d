"""LFM2, Granite 4 and Nemotron-H in the variants and spellings that `NETWORKS` leaves out."""

import json
import math
import re

import pytest
import torch

import llama_cpp
import texts
from checkpoints import Tensor, edit_json, read, read_json, write
from families import EXPERTS, NETWORKS, TEXT, assert_predicts_as, changed, convert, refuse
from networks import normal

# Each has the architecture that llama.cpp's own converter gives it.
VARIANTS = {
    "dense Granite 4 H": (changed("granite4_h", num_local_experts=0), "granitehybrid"),
    "Mamba-2 with RoPE": (
        changed("granite4_h", position_embedding_type="rope", attention_bias=True),
        "granitehybrid",
    ),
    "attention with experts": (changed("granite4", **EXPERTS), "granitemoe"),
    "attention without RoPE": (changed("granite4", position_embedding_type=None), "granite"),
    "experts without RoPE": (
        changed("granite4", position_embedding_type=None, **EXPERTS),
        "granitemoe",
    ),
    "an FFN first, with biases": (
        changed(
            "nemotron_h",
            layers_block_type=["mlp", "full_attention", "linear_attention"],
            mlp_bias=True,
            # transformers' cache cannot start with an FFN.
            use_cache=False,
        ),
        "nemotron_h",
    ),
    "groups of experts, and no latent": (
        changed("nemotron_h_moe", moe_latent_size=None, n_group=2, norm_topk_prob=False),
        "nemotron_h_moe",
    ),
    "a longer kernel, and a head": (
        changed("lfm2", conv_L_cache=5, tie_word_embeddings=False),
        "lfm2",
    ),
}


def assert_runs_as(requant, models, network):
    """requant's own forward pass of both `models` gives the perplexity of transformers."""
    (requant.folder / "text").write_text(TEXT)
    report = requant.json(f"compare {models} --text text --context 64 --chunks 1 --backend cpu")
    found = report["models"][0]["predictions"]
    ids = torch.tensor(texts.tokenizer(network.starts).encode(TEXT).ids[:64])
    logits = network.model(ids[None]).logits[0]
    expected = torch.nn.functional.cross_entropy(logits[32:-1], ids[33:]).exp().item()
    assert found["source_perplexity"] == pytest.approx(expected, rel=3e-4)
    assert abs(found["kld"]) < 1e-6


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_runs_in_llama_cpp_and_in_requant(requant, name):
    network, architecture = VARIANTS[name]
    network.save(requant.source)
    assert convert(requant)["warnings"] == []
    assert llama_cpp.metadata(requant.folder / "out.gguf")["general.architecture"] == architecture
    assert_predicts_as(requant, network.model)
    assert_runs_as(requant, "in out.gguf", network)


@pytest.mark.parametrize(
    ("name", "dropped", "added"),
    [
        (
            "lfm2",
            "layer_types rope_parameters tie_word_embeddings",
            {"full_attn_idxs": [1], "rope_theta": 1e6},
        ),
        ("lfm2_moe", "rope_parameters tie_word_embeddings", {"tie_embedding": True}),
        ("granite4", "time_step_limit", {"layer_types": ["attention"] * 2}),
        ("granite4_h", "time_step_limit", {"layer_types": ["mamba", "attention"]}),
        (
            "nemotron_h",
            "layers_block_type n_groups n_routed_experts",
            {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3, "mamba_n_groups": 2},
        ),
        (
            "nemotron_h_moe",
            "",
            {"layers_block_type": ["mamba", "moe", "attention"], "time_step_limit": [0, math.inf]},
        ),
    ],
)
def test_a_config_may_be_spelt_as_on_the_hub(requant, name, dropped, added):
    path = NETWORKS[name].save(requant.source) / "config.json"
    settings = {key: it for key, it in read_json(path).items() if key not in dropped.split()}
    path.write_text(json.dumps(settings | added))
    convert(requant)
    assert_predicts_as(requant, NETWORKS[name].model)


def test_nemotron_may_have_the_names_of_the_hub_and_a_draft_layer(requant):
    network = NETWORKS["nemotron_h_moe"]
    tensors = read(network.save(requant.source))
    assert "backbone.layers.1.mixer.experts.5.up_proj.weight" in tensors
    draft = {"mtp.layers.0.eh_proj.weight": Tensor.of(normal("draft", 64, 128), "F32")}
    write(requant.source / "model.safetensors", tensors | draft)
    edit_json(requant.source / "config.json", num_nextn_predict_layers=1)
    (warning,) = convert(requant)["warnings"]
    assert "multi-token prediction" in warning
    assert_predicts_as(requant, network.model)


def test_lfm2_may_be_the_text_model_of_a_folder(requant):
    network = NETWORKS["lfm2"]
    path = network.save(requant.source) / "config.json"
    path.write_text(json.dumps({"model_type": "lfm2_vl", "text_config": read_json(path)}))
    tensors = read(requant.source).items()
    nested = {re.sub(r"^model\.", "model.language_model.", name): it for name, it in tensors}
    write(requant.source / "model.safetensors", nested)
    convert(requant)
    assert_predicts_as(requant, network.model)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "bidirectional"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "'sliding_attention'"),
        ("lfm2_moe", {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ("granite4_h", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("granite4_h", {"mamba_n_groups": 3}, "number of groups (3)"),
        ("granite4_h", {"mamba_n_heads": 0}, "mamba_n_heads (0)"),
        ("granite4_h", {"mamba_d_state": 16}, "in_proj"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MG*"}, "'G'"),
        ("nemotron_h", {"layers_block_type": []}, "0 layers"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h_moe", {"moe_latent_size": 16}, "fc1_latent_proj"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(requant, name, changes, cause):
    edit_json(NETWORKS[name].save(requant.source) / "config.json", **changes)
    assert cause in refuse(requant)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("lfm2", {"conv_bias": True}, "in_proj.bias"),
        ("lfm2", {"conv_L_cache": 1}, "a kernel of one token"),
        ("lfm2", {"layer_types": ["conv"] * 2}, "both attention and recurrent layers"),
        ("granite4_h", {"mamba_expand": 1}, "mamba_expand"),
        ("nemotron_h", {"use_conv_bias": False}, "has no bias"),
        ("nemotron_h", {"ssm_state_size": 20}, "state size (20)"),
        ("nemotron_h_moe", {"layers_block_type": ["mlp", "moe", "mamba"]}, "only one kind"),
    ],
)
def test_what_llama_cpp_cannot_load_is_refused_but_still_run(requant, name, settings, cause):
    network = changed(name, use_cache=False, **settings)
    network.save(requant.source)
    assert cause in refuse(requant)
    assert_runs_as(requant, "in in", network)


@pytest.mark.parametrize("name", ["lfm2_moe", "granite4_h", "nemotron_h_moe"])
def test_a_size_target_runs_it_and_predicts_its_kld(requant, name):
    network = NETWORKS[name]
    network.save(requant.source)
    (requant.folder / "text").write_text(TEXT)
    size = convert(requant, "Q5_0")["outputs"][0]["bytes"]
    sample = "text --context 128 --chunks 4"
    (output,) = convert(requant, f"auto --target-size {size} --calibration {sample}")["outputs"]
    (found,) = requant.json(f"compare in out.gguf --text {sample} --backend cpu")["models"]
    assert output["bytes"] <= size
    assert 1 / 3 < output["predicted_kld"] / found["predictions"]["kld"] < 3
