"""No setting of a config.json is mistaken for another."""

import copy
import json

import pytest
import torch

import texts
from checkpoints import edit_json, read
from collect_stats import Collector
from networks import Network

NETWORKS = {name: Network(name, layers=1) for name in ("llama", "mistral", "qwen2", "gpt2")}


def save(requant, name, changes):
    edit_json(NETWORKS[name].save(requant.source) / "config.json", **changes)
    (requant.folder / "text").write_bytes(texts.text(30).encode())


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("llama", {"model_type": ["llama"]}, "model_type"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"num_hidden_layers": True}, "num_hidden_layers"),
        ("llama", {"num_attention_heads": 4.5}, "num_attention_heads"),
        ("llama", {"num_key_value_heads": "2"}, "num_key_value_heads"),
        ("llama", {"head_dim": -16}, "head_dim"),
        ("llama", {"rms_norm_eps": "1e-2"}, "rms_norm_eps"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"hidden_act": 1.5}, '"hidden_act": 1.5'),
        ("llama", {"rope_parameters": None, "rope_theta": "1000000.0"}, "rope_theta"),
        ("llama", {"rope_parameters": {"rope_theta": "1000000.0"}}, "rope_theta"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ("llama", {"rope_parameters": [1e6]}, "rope_parameters"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("llama", {"rope_scaling": {"rope_type": ["linear"], "factor": 2}}, "rope_type"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": "2"}}, '"factor": "2"'),
        ("llama", {"partial_rotary_factor": "0.5"}, "partial_rotary_factor"),
        ("mistral", {"sliding_window": "64"}, "sliding_window"),
        ("qwen2", {"use_sliding_window": "true", "sliding_window": 64}, "use_sliding_window"),
        ("gpt2", {"layer_norm_epsilon": "1e-2"}, "layer_norm_epsilon"),
        ("gpt2", {"n_head": "4"}, '"n_head": "4"'),
        ("gpt2", {"scale_attn_weights": 0}, "scale_attn_weights"),
    ],
)
def test_calibration_refuses_a_setting_of_the_wrong_kind(requant, name, changes, word):
    save(requant, name, changes)
    assert word in requant.refuse("", paths="calibrate in text -o imatrix")


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        ("W8A8_DYNAMIC", "model_type", ["gpt2"]),
        ("W8A8_DYNAMIC", "quantization_config", "awq"),
        ("FP8_DYNAMIC --layout ascend", "head_dim", "32"),
        ("W8A8 --stats stats", "num_key_value_heads", "2"),
        ("W4A16_AWQ --per-channel --stats stats", "head_dim", [16]),
    ],
)
def test_so_does_a_plan(requant, arguments, key, value):
    save(requant, "llama", {key: value})
    model = copy.deepcopy(NETWORKS["llama"].model)
    collector = Collector(model)
    model(torch.arange(8)[None])
    collector.save(requant.folder / "stats")
    assert f'"{key}": {json.dumps(value)}' in requant.refuse(arguments)


def test_other_spellings_of_a_setting_mean_the_same(requant):
    job, outputs = "W8A8 --calibration text", []
    for theta, heads, scaling in [(500.0, 2, None), (500, 2.0, {})]:
        parameters = {"rope_type": "linear", "factor": 4.0, "rope_theta": theta}
        changes = {"rope_parameters": parameters, "rope_scaling": scaling}
        save(requant, "llama", changes | {"num_key_value_heads": heads})
        requant.quantize(None, job)
        outputs.append(read(requant.output))
    assert outputs[0] == outputs[1]
