"""A config.json is copied as it was spelt, and none of its settings is mistaken for another."""

import copy
import json
import resource
import subprocess

import pytest
import torch

import texts
from checkpoints import Model, edit_json, read, read_json, split_file
from collect_stats import Collector
from networks import Network
from program import FAILED_JOB

NUMBERS = [
    *("1.0000000000000002e-05", "1e-05", "1E+5", "500000.0", "0.10", "-0", "-0.0"),
    *("5e-324", "1e999", "-1e-999", "NaN", "Infinity", "-Infinity"),
    *("18446744073709551615", "18446744073709551616", "-9223372036854775809"),
    *("0.1234567890123456789012345678901234567890", "123456789012345678901234567890"),
]
STRINGS = ["1.50", "NaN", "\0NaN", "\0\0", "\0001.5", 'a "1.0" \\', '"\0NaN"']

NETWORKS = {name: Network(name, layers=1) for name in ("llama", "mistral", "qwen2", "gpt2")}


def spelt(text):
    """With a list of its spelling for each number."""
    hooks = dict.fromkeys(["parse_float", "parse_int", "parse_constant"], lambda it: [it])
    return json.loads(text, **hooks)


@pytest.fixture
def config(requant):
    path = Model().save(requant.source) / "config.json"
    numbers, strings = ", ".join(NUMBERS), json.dumps(dict(zip(STRINGS, STRINGS, strict=True)))
    path.write_text(f'{{"a": {{"numbers": [{numbers}]}}, "b": {strings}, {path.read_text()[1:]}')
    return path


@pytest.mark.parametrize("arguments", ["W4A16", "nf4", "W8A16 --layout ascend"])
def test_numbers_keep_their_spelling_and_strings_stay_strings(requant, config, arguments):
    requant.quantize(None, arguments)
    output = spelt((requant.output / "config.json").read_text())
    output.pop("quantization_config", None)
    assert list(output.items()) == list(spelt(config.read_text()).items())


def test_so_do_those_in_the_header_of_a_shard(requant):
    path = Model().save(requant.source) / "model.safetensors"
    header, data = split_file(path)
    metadata = f'{{"loss":{NUMBERS[0]},"seed":{NUMBERS[-1]}}}'
    text = json.dumps(header).replace('{"format": "pt"}', metadata).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    requant.quantize(None, "W4A16")
    assert metadata.encode() in (requant.output / path.name).read_bytes()


def test_inspect_gives_the_nearest_standard_json(requant, config):
    metadata = requant.json("inspect in")["metadata"]
    assert metadata["b"] == read_json(config)["b"]
    for found, number in zip(metadata["a"]["numbers"], NUMBERS, strict=True):
        is_finite = abs(float(number)) < float("inf")
        assert float(found) == float(number) if is_finite else found == number


def test_a_config_that_ends_inside_a_string_is_refused_in_one_pass(requant, config):
    """A scan that starts again at each of its quotes would take hours, and is killed."""
    config.write_text('{"template": "' + 'say \\"x\\" ' * 1_000_000)
    process = subprocess.run(
        requant.command("in out W4A16"),
        cwd=requant.folder,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (60, 60)),
    )
    assert process.returncode == FAILED_JOB
    assert "config.json" in process.stderr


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
