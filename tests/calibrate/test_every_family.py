"""Calibration reaches every module of every family, under a checkpoint's names and GGUF's."""

import copy
import dataclasses
import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import disable_quantization
from safetensors.numpy import load_file, save_file

import texts
from checkpoints import read
from collect_stats import Collector
from decoders import decode
from families import NETWORKS, changed, convert, distance
from judge import PROMPT, load_and_run
from program import quantized_modules

TEXT = texts.text(600, seed=1)
CALIBRATION = "--calibration text --chunks 2"


@pytest.fixture(autouse=True)
def text(requant):
    (requant.folder / "text").write_bytes(TEXT.encode())


def collect(requant, network, moments=False):
    """Writes `stats`, from the chunks that CALIBRATION has."""
    model = copy.deepcopy(network.model)
    collector = Collector(model, moments)
    with torch.no_grad():
        model(torch.tensor(texts.chunks(TEXT, network.starts)[:2]))
    collector.save(requant.folder / "stats")
    return load_file(requant.folder / "stats")


def error_of_logits(model, source):
    with torch.no_grad():
        found, expected = (it(PROMPT).logits for it in (model, source))
    return float((found - expected).norm() / expected.norm())


def with_uneven_channels(name):
    """Its norms and its rows differ in size, so that every fold has scales far from 1."""
    network = dataclasses.replace(NETWORKS[name])
    for name, weight in network.model.named_parameters():
        if ".layers." in name or ".h." in name:
            is_rows = weight.dim() > 1 and not any(it in name for it in ("conv1d", ".c_"))
            rows = weight.transpose(-1, -2) if is_rows else weight
            rows[..., 1::3] *= 0.25
    return network


# A family for each way of folding, and the producers whose values have to change.
FOLDS = {
    "phi3": "input_layernorm post_attention_layernorm",
    "gemma2": "input_layernorm pre_feedforward_layernorm",
    "gemma4_moe": "pre_feedforward_layernorm",
    "qwen2_moe": "post_attention_layernorm v_proj.bias",
    "mixtral": "post_attention_layernorm",
    "qwen3_next": "input_layernorm linear_attn.norm",
    "qwen3_5": "input_layernorm linear_attn.norm",
    "deepseek_v3": "input_layernorm q_a_layernorm kv_a_layernorm",
    "gpt_neox": "input_layernorm.bias query_key_value.bias",
    "starcoder": "ln_1.bias ln_2 c_attn.bias",
    "granite4": "post_attention_layernorm",
    "lfm2": "operator_norm",
    "nemotron_h_moe": "0.norm 1.norm mixer.norm",
    "cohere": "input_layernorm",
    "olmo2": "",
}


@pytest.mark.parametrize("name", FOLDS)
def test_scales_fold_without_changing_the_model(requant, name):
    network = with_uneven_channels(name)
    network.save(requant.source, is_fused=name == "mixtral")
    plain = folded = "W8A8"
    if name == "gemma4_moe":
        # transformers reads no quantized experts of Gemma 4. Its attention scores are not scaled,
        # so in a random model any rounding of Q and K decides the result.
        plain = folded = "W8A8 --exclude experts --exclude self_attn"
    elif any(".experts." in it for it, _ in network.model.named_parameters()):
        # No loader reads experts with static activations, so AWQ folds theirs.
        plain, folded = "W4A16 --per-channel", "W4A16_AWQ --per-channel"
    report = requant.quantize(None, f"{folded} {CALIBRATION}")
    assert not any("smooth" in warning for warning in report["warnings"])
    before, after = read(requant.source), read(requant.output)
    for producer in FOLDS[name].split():
        names = [it for it in before if it.endswith((producer, f"{producer}.weight"))]
        assert names and all(after[it] != before[it] for it in names), producer

    requant.quantize(None, plain, "in unfolded")
    errors = []
    for folder in (requant.output, requant.folder / "unfolded"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model(PROMPT)
        model.apply(disable_quantization)
        errors.append(error_of_logits(model, network.model))
    # Smoothing moves some of the inputs' range into the weights.
    assert errors[0] < max(0.05, 2 * errors[1])


def test_awq_folds_into_conv1d_weights_that_stay_transposed(requant):
    network = with_uneven_channels("gpt2")
    network.save(requant.source)
    report = requant.quantize(None, f"W4A16_AWQ --block-size 32 --exclude c_attn {CALIBRATION}")
    stored, before = read(requant.output), read(requant.source)
    decoded = decode(requant.output, quantized_modules(report))

    name = "transformer.h.1.attn"
    growth = stored[f"{name}.c_attn.weight"].values() / before[f"{name}.c_attn.weight"].values()
    np.testing.assert_allclose(growth / growth[0], 1, rtol=1e-5)
    np.testing.assert_allclose(growth[0, : 2 * network.hidden], 1)
    of_values = growth[0, 2 * network.hidden :]
    assert of_values.max() > 1.2 * of_values.min()
    expected = before[f"{name}.c_proj.weight"].values().T / of_values
    error = np.linalg.norm(decoded[f"{name}.c_proj"] - expected)
    assert error < 0.1 * np.linalg.norm(expected)


def tensors_of(path):
    return {it.name: it.data.tobytes() for it in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    "name",
    [
        "phi3",
        "gpt2",
        "gpt_neox",
        "mixtral",
        "gemma4_moe",
        "gpt_oss",
        "qwen3_5",
        "qwen3_next",
        "granite4_h",
        "nemotron_h_moe",
    ],
)
def test_statistics_of_a_checkpoint_give_what_an_imatrix_gives(requant, name):
    network = NETWORKS[name]
    network.save(requant.source)
    collect(requant, network)
    requant.run("calibrate in text --chunks 2 -o imatrix --backend cpu")
    ends = "--token-embedding-type F16 --output-tensor-type F16"
    report = convert(requant, f"Q4_1 {ends} --stats stats")
    assert not any("no statistics" in it or "imatrix" in it for it in report["warnings"])
    convert(requant, f"Q4_1 {ends} --imatrix imatrix", "expected.gguf")
    found, expected = (tensors_of(requant.folder / it) for it in ("out.gguf", "expected.gguf"))
    # Another entry for a tensor changes a quarter of its bytes or more.
    for tensor, data in expected.items():
        differing = np.frombuffer(data, np.uint8) != np.frombuffer(found[tensor], np.uint8)
        assert differing.mean() < 0.12, tensor


def test_a_tensor_without_statistics_is_named_with_their_file(requant):
    NETWORKS["phi3"].save(requant.source)
    stats = collect(requant, NETWORKS["phi3"])
    stats = {name: values for name, values in stats.items() if "1.mlp.down_proj" not in name}
    save_file(stats, requant.folder / "stats", {"requant.stats": "1"})
    (warning,) = [it for it in convert(requant, "Q4_1 --stats stats")["warnings"] if "ffn" in it]
    assert warning.startswith("stats gives no statistics for") and "blk.1.ffn_down" in warning


@pytest.mark.parametrize(
    ("name", "module", "inputs"),
    [
        ("qwen3_moe", "1.mlp.experts.5.down_proj", "1.mlp.experts.down_proj.5"),
        ("qwen3_moe", "1.mlp.experts.9.up_proj", "1.mlp.experts.gate_up_proj.9"),
        ("deepseek_v3", "1.self_attn.kv_b_proj", "1.self_attn.kv_b_proj"),
        ("qwen3_5", "0.linear_attn.out_proj", "0.linear_attn.out_proj"),
    ],
)
def test_gptq_reaches_what_gguf_has_in_another_form(requant, name, module, inputs):
    network = NETWORKS[name]
    exact = load_and_run(network.save(requant.source, is_fused=True))
    hessian = collect(requant, network, moments=True)[f"model.layers.{inputs}.moments"]
    weight = f"model.layers.{module}.weight"

    def error_and_values(arguments):
        requant.quantize(None, f"{arguments} --per-channel")
        values = decode(requant.output, [f"model.layers.{module}"])[f"model.layers.{module}"]
        error = values - exact.weights[weight].values()
        return np.trace(error @ hessian @ error.T), values

    plain, _ = error_and_values("W4A16")
    by_text, values = error_and_values(f"W4A16_GPTQ {CALIBRATION}")
    _, by_stats = error_and_values("W4A16_GPTQ --stats stats")
    assert by_text < plain
    # transformers has measured the one Hessian, and requant the other.
    assert (values == by_stats).mean() > 0.97
    requant.quantize(None, f"W4A16_GPTQ --per-channel {CALIBRATION} --effort best")
    assert load_and_run(requant.output).error_against(exact) < 0.7


def test_awq_takes_an_imatrix_in_the_order_of_gguf(requant):
    with_uneven_channels("qwen3_5_moe").save(requant.source, is_fused=True)
    requant.run("calibrate in text --chunks 2 -o imatrix --backend cpu")
    requant.quantize(None, "W4A16_AWQ --per-channel --imatrix imatrix")
    requant.quantize(None, f"W4A16_AWQ --per-channel {CALIBRATION}", "in expected")
    found, expected = read(requant.output), read(requant.folder / "expected")
    for name in ("0.linear_attn.out_proj.weight_scale", "1.mlp.experts.7.down_proj.weight_scale"):
        scales = (it[f"model.layers.{name}"].values() for it in (found, expected))
        np.testing.assert_allclose(*scales, rtol=1e-3)


def test_each_expert_of_a_gguf_file_has_its_own_hessian(requant):
    """Q8_0 has no use for an imatrix, which elsewhere parts the experts."""
    NETWORKS["mixtral"].save(requant.source)
    convert(requant, "F16", "f16.gguf")
    convert(requant, f"Q8_0 {CALIBRATION}")
    requant.quantize(None, f"Q8_0 {CALIBRATION}", "f16.gguf again.gguf")
    assert tensors_of(requant.folder / "again.gguf") == tensors_of(requant.folder / "out.gguf")


SHORT_CALIBRATION = "--calibration text --chunks 2 --context 16"


def test_command_r_has_the_context_of_model_max_length(requant):
    changed("cohere", model_max_length=131072).save(requant.source)
    convert(requant)
    fields = gguf.GGUFReader(requant.folder / "out.gguf").fields
    assert fields["command-r.context_length"].contents() == 131072


def test_the_statistics_of_a_tied_head_reach_the_embedding(requant):
    network = changed("qwen2", tie_word_embeddings=True)
    network.save(requant.source)
    head = network.model.lm_head.weight.numpy()
    mean_squares = np.where(np.arange(network.hidden) % 8 == 0, 1e4, 1).astype(np.float32)
    stats = {"model.layers.0.self_attn.q_proj.mean_square": mean_squares}
    errors = []
    for more in ({}, {"lm_head.mean_square": mean_squares}):
        save_file(stats | more, requant.folder / "stats", {"requant.stats": "1"})
        convert(requant, "Q4_1 --token-embedding-type Q4_1 --stats stats")
        data = tensors_of(requant.folder / "out.gguf")["token_embd.weight"]
        found = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType.Q4_1)
        errors.append(((found.reshape(head.shape) - head) ** 2 @ mean_squares).sum())
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize("name", ["gemma4_moe", "granite_moe", "lfm2_moe", "qwen3_moe"])
def test_experts_that_requant_has_split_are_read_back(requant, name):
    NETWORKS[name].save(requant.source, is_fused=True)
    report = requant.quantize(None, r"W8A16 --block-size 32 --include '\.experts'")
    decoded = decode(requant.output, quantized_modules(report))
    # transformers cannot fuse the split experts of every family, so that is done here.
    model = copy.deepcopy(NETWORKS[name].model)
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    for parameter, stack in model.named_parameters():
        experts, _, projection = parameter.rpartition(".")
        for expert in range(len(stack)) if projection in parts else ():
            rows = [decoded[f"{experts}.{expert}.{part}"] for part in parts[projection]]
            stack[expert] = torch.from_numpy(np.concatenate(rows))

    requant.quantize(None, "F32 --allow-requantize", "out out.gguf")
    assert distance(requant.folder, model) < 0.01
    (found,) = requant.json("compare in out --text text --chunks 2 --context 16")["models"]
    assert found["predictions"]["kld"] < 0.02


def test_an_imatrix_without_kv_b_proj_leads_to_calibration(requant):
    NETWORKS["deepseek_v3"].save(requant.source)
    requant.run("calibrate in text --chunks 2 --context 16 -o imatrix --backend cpu")
    job = "W4A16_AWQ --per-channel --imatrix imatrix"
    message = requant.refuse(job)
    assert all(word in message for word in ("kv_b_proj", "--calibration", "--exclude"))
    requant.quantize(None, f"{job} --exclude kv_b_proj")


def test_group_options_go_to_the_types_of_a_list_that_have_groups(requant):
    NETWORKS["phi3"].save(requant.source)
    assert "--block-size" in requant.refuse("W8A8,FP8_DYNAMIC --block-size 32", status=2)
    report = requant.quantize(None, "W8A8,W4A16 --block-size 32")
    sizes = []
    for output in report["outputs"]:
        config = json.loads((requant.folder / output["path"] / "config.json").read_text())
        (group,) = config["quantization_config"]["config_groups"].values()
        sizes.append(group["weights"].get("group_size"))
    assert sizes == [None, 32]


@pytest.mark.parametrize("method", ["W4A16_AWQ --per-channel", "W4A16_GPTQ --per-channel"])
def test_a_refusal_lists_the_families_only_if_the_family_is_unknown(requant, method):
    NETWORKS["qwen2"].save(requant.source)
    collect(requant, NETWORKS["qwen2"])
    data = "--stats stats" if "AWQ" in method else SHORT_CALIBRATION
    path = requant.source / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"num_hidden_layers": 3}))
    message = requant.refuse(f"{method} {data}")
    assert "layer" in message and "Mixtral" not in message
    path.write_text(json.dumps(config | {"model_type": "stablelm"}))
    assert "Mixtral" in requant.refuse(f"{method} {data}")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cohere", {"use_qk_norm": True}),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_a_limit_of_llama_cpp_refuses_only_a_conversion(requant, name, settings):
    changed(name, **settings).save(requant.source)
    assert "llama.cpp" in requant.refuse("F32", paths="in out.gguf")
    requant.quantize(None, f"W8A8 {SHORT_CALIBRATION}")


def test_only_quantized_experts_are_said_to_have_few_tokens(requant):
    NETWORKS["qwen3_moe"].save(requant.source)
    job = f"W4A16_AWQ --per-channel {SHORT_CALIBRATION}"
    (warning,) = [it for it in requant.quantize(None, job)["warnings"] if "got fewer" in it]
    assert "imatrix" not in warning
    warnings = requant.quantize(None, f"W8A8 {SHORT_CALIBRATION} --exclude experts")["warnings"]
    assert not any("got fewer" in it for it in warnings)
