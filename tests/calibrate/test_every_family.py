"""Calibration reaches every module of every family, under a checkpoint's names and GGUF's."""

import copy
import dataclasses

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
from families import NETWORKS, convert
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
    "gemma4_moe": "input_layernorm pre_feedforward_layernorm pre_feedforward_layernorm_2",
    "qwen2_moe": "post_attention_layernorm v_proj.bias",
    "mixtral": "post_attention_layernorm",
    "qwen3_next": "input_layernorm linear_attn.norm",
    "qwen3_5": "input_layernorm linear_attn.norm",
    "deepseek_v3": "input_layernorm q_a_layernorm kv_a_layernorm",
    "gpt_neox": "input_layernorm.bias query_key_value.bias",
    "starcoder": "ln_1.bias ln_2 c_attn.bias",
    "cohere": "input_layernorm",
    "olmo2": "",
}


@pytest.mark.parametrize("name", FOLDS)
def test_scales_fold_without_changing_the_model(requant, name):
    network = with_uneven_channels(name)
    network.save(requant.source, is_fused=name == "mixtral")
    report = requant.quantize(None, f"W8A8 {CALIBRATION}")
    assert not any("smooth" in warning for warning in report["warnings"])
    before, after = read(requant.source), read(requant.output)
    for producer in FOLDS[name].split():
        names = [it for it in before if it.endswith((producer, f"{producer}.weight"))]
        assert names and all(after[it] != before[it] for it in names), producer

    requant.quantize(None, "W8A8", "in unfolded")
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
    stored = {name: it.values() for name, it in read(requant.output).items()}
    before = {name: it.values() for name, it in read(requant.source).items()}
    decoded = decode(requant.output, quantized_modules(report))

    name = "transformer.h.1.attn"
    growth = stored[f"{name}.c_attn.weight"] / before[f"{name}.c_attn.weight"]
    np.testing.assert_allclose(growth / growth[0], 1, rtol=1e-5)
    np.testing.assert_allclose(growth[0, : 2 * network.hidden], 1)
    of_values = growth[0, 2 * network.hidden :]
    assert of_values.max() > 1.2 * of_values.min()
    expected = before[f"{name}.c_proj.weight"].T / of_values
    error = np.linalg.norm(decoded[f"{name}.c_proj"] - expected)
    assert error < 0.1 * np.linalg.norm(expected)


def tensors_of(path):
    return {it.name: it.data.tobytes() for it in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    "name",
    ["phi3", "gpt2", "gpt_neox", "mixtral", "gemma4_moe", "gpt_oss", "qwen3_5", "qwen3_next"],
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
