"""requant runs every decoder as transformers and llama.cpp do, and tells how good a file is."""

import dataclasses
import re

import numpy as np
import pytest
import torch
import transformers

import llama_cpp
import texts
from checkpoints import edit_json, read_json
from families import NETWORKS, TEXT, VARIANTS, assert_predicts_as, changed, convert
from networks import Network
from program import FAILED_JOB, WRONG_USAGE

CONTEXT = 256
SAMPLE = f"--context {CONTEXT} --chunks 2"
MIXTURE = dataclasses.replace(
    NETWORKS["mixtral"],
    settings={"num_local_experts": 12, "num_experts_per_tok": 2},
    hidden=256,
    intermediate=256,
)


@pytest.fixture(autouse=True)
def text(requant):
    (requant.folder / "text").write_bytes(TEXT.encode())
    (requant.folder / "unseen").write_bytes(texts.text(1500, seed=2).encode())


def predictions(requant, models, flags=f"--text text {SAMPLE}"):
    return [it["predictions"] for it in requant.json(f"compare {models} {flags}")["models"]]


def log_probabilities(model, starts):
    """Where llama-perplexity scores: after each token of a chunk's second half but the last."""
    ids = torch.tensor(texts.tokenizer(starts).encode(TEXT).ids[: 2 * CONTEXT]).view(2, -1)
    if starts:
        ids[:, 0] = texts.START
    with torch.no_grad():
        logits = model(ids).logits[:, CONTEXT // 2 : -1]
    return logits.double().log_softmax(-1), ids[:, CONTEXT // 2 + 1 :, None]


def perplexity(network):
    expected, following = log_probabilities(network.model, network.starts)
    return float((-expected.gather(2, following).mean()).exp())


@pytest.mark.parametrize("name", NETWORKS | VARIANTS)
def test_a_family_runs_as_in_transformers_from_either_container(requant, name):
    network = (NETWORKS | VARIANTS)[name]
    network.save(requant.source)
    convert(requant)
    (found,) = predictions(requant, "in out.gguf")
    assert found["source_perplexity"] == pytest.approx(perplexity(network), rel=3e-4)
    assert abs(found["kld"]) < 1e-6


def test_command_r_plus_has_a_qk_norm_for_each_head(requant):
    """llama.cpp looks for these norms only in a Cohere of 64 layers or more."""
    shallow = changed("cohere", use_qk_norm=True)
    shallow.save(requant.output)
    assert "use_qk_norm" in requant.refuse("F32", paths="out out.gguf")
    network = dataclasses.replace(shallow, layers=64, hidden=32, intermediate=32)
    network.save(requant.source)
    convert(requant)
    assert_predicts_as(requant, network.model)
    (found,) = predictions(requant, "in out.gguf")
    assert found["source_perplexity"] == pytest.approx(perplexity(network), rel=3e-4)
    assert abs(found["kld"]) < 1e-6


@pytest.mark.parametrize("name", NETWORKS)
def test_its_imatrix_is_llama_imatrix_s(requant, name):
    NETWORKS[name].save(requant.source)
    convert(requant)
    llama_cpp.measure(requant.folder, "out.gguf", "text", "peer.gguf", chunks=1)
    requant.run("calibrate in text -o ours.gguf --chunks 1 --backend cpu")
    ours, peer = (llama_cpp.decoded(requant.folder / it) for it in ("ours.gguf", "peer.gguf"))
    assert peer
    for entry in (it.removesuffix(".counts") for it in peer if it.endswith(".counts")):
        counts = peer[f"{entry}.counts"].ravel()
        found, expected = (it[f"{entry}.in_sum2"].reshape(len(counts), -1) for it in (ours, peer))
        seen = counts >= 16
        assert np.abs(ours[f"{entry}.counts"].ravel() - np.maximum(counts, 16)).max() <= 2, entry
        error = np.linalg.norm((found - expected)[seen]) / np.linalg.norm(expected[seen])
        assert error < 0.01, entry


# These differ from another network only in RoPE's angles, which the host computes.
ROPE_VARIANTS = {"llama3", "linear", "yarn", "long_rope", "short_rope", "smollm3"}


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("name", [name for name in NETWORKS if name not in ROPE_VARIANTS])
def test_the_shaders_run_it_as_transformers_does(requant, name):
    network = NETWORKS[name]
    network.save(requant.source)
    (found,) = predictions(requant, "in in", f"--text text {SAMPLE} --backend gpu")
    assert found["perplexity"] == pytest.approx(perplexity(network), rel=3e-4)


@pytest.mark.usefixtures("adapter")
def test_quantized_experts_are_calibrated_on_the_gpu_as_on_the_cpu(requant):
    MIXTURE.save(requant.source)
    convert(requant, "Q5_K_M")
    for it in ("cpu", "gpu"):
        job = f"out.gguf {it}.gguf Q4_0 --allow-requantize --calibration text {SAMPLE}"
        assert requant.json(f"{job} --backend {it}")["backend"] == it
    on_cpu, on_gpu = predictions(requant, "out.gguf cpu.gguf gpu.gguf", "--text unseen")
    assert on_gpu["kld"] == pytest.approx(on_cpu["kld"], rel=0.15)


def test_an_expert_with_few_tokens_leans_on_its_layer(requant):
    MIXTURE.save(requant.source)
    report = requant.json("calibrate in text -o imatrix --context 16 --chunks 1 --backend cpu")
    assert "24 experts" in report["warnings"][0]
    sums = llama_cpp.decoded(requant.folder / "imatrix")["blk.0.ffn_down_exps.weight.in_sum2"]
    assert sums.shape == (12, 256)
    assert sums.min() > 0
    convert(requant, "COPY")
    llama_cpp.run(requant.folder, "llama-quantize --imatrix imatrix out.gguf peer.gguf Q2_K_S 1")


@pytest.mark.parametrize(
    ("plain", "calibrated"), [("Q3_K_S", "Q3_K_S"), ("W4A16", "W4A16_GPTQ")], ids=["gguf", "folder"]
)
def test_calibrated_experts_are_closer_to_their_source(requant, plain, calibrated):
    dataclasses.replace(MIXTURE, outliers=True).save(requant.source)
    (requant.folder / "text").write_bytes(texts.text(6000).encode())
    for_gguf = "--tensor-type attn=F16 --token-embedding-type F16"
    only = "--include experts" if plain == "W4A16" else for_gguf
    requant.quantize(None, f"{plain} {only}", paths="in plain")
    requant.quantize(None, f"{calibrated} {only} --calibration text", paths="in better")
    before, after = predictions(requant, "in plain better", "--text unseen")
    assert after["kld"] < 0.8 * before["kld"]


def test_the_figures_are_llama_perplexity_s(requant):
    Network(hidden=256, intermediate=256).save(requant.source)
    convert(requant, output="source.gguf")
    convert(requant, "Q3_K_S --output-tensor-type F32")
    # From floats, since llama.cpp also rounds what it multiplies by quantized weights.
    requant.run("out.gguf decoded.gguf F32 --allow-requantize --backend cpu")
    flags = f"-f text -c {CONTEXT} -b {CONTEXT} --chunks 2 -t 1 {llama_cpp.EXACT}"
    flags += " --kl-divergence-base base"
    llama_cpp.run(requant.folder, f"llama-perplexity -m source.gguf {flags}")
    said = llama_cpp.logged(
        requant.folder, f"llama-perplexity -m decoded.gguf {flags} --kl-divergence"
    )
    (found,) = predictions(requant, "source.gguf out.gguf")
    for field, label in {
        "kld": r"Mean +KLD:",
        "kld_standard_error": r"Mean +KLD: +\S+ ±",
        "kld_p99": r"99.0% +KLD:",
        "perplexity": r"Mean PPL\(Q\) +:",
    }.items():
        expected = float(re.search(rf"{label} +([\d.]+)", said)[1])
        assert found[field] == pytest.approx(expected, rel=0.01), field


def test_rows_that_are_multiplied_as_integers_give_transformers_figures_too(requant):
    network = Network(hidden=320, intermediate=600)
    network.save(requant.source)
    (found,) = predictions(requant, "in in")
    assert found["perplexity"] == pytest.approx(perplexity(network), rel=3e-4)


def test_quantized_conv1d_modules_are_read_the_right_way_round(requant):
    NETWORKS["gpt2"].save(requant.source)
    requant.quantize(None, "W8A16 --block-size 32")
    assert 0 < predictions(requant, "in out")[0]["kld"] < 0.01


def test_a_quantized_checkpoint_is_scored_as_transformers_runs_it(requant):
    network = Network(hidden=128, intermediate=128)
    network.save(requant.source)
    requant.quantize(None, "W4A16")
    model = transformers.AutoModelForCausalLM.from_pretrained(requant.output)
    p, q = (log_probabilities(it, starts=True)[0] for it in (network.model, model))
    (found,) = predictions(requant, "in out")
    assert found["kld"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    assert found["top1"] == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).double().mean()))


def kld_in_transformers(network, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    p, q = (log_probabilities(it, starts=True)[0] for it in (network.model, model))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize(
    "arguments",
    ["W4A4_DYNAMIC", "W8A8_DYNAMIC", "FP8_BLOCK", "FP8 --calibration text", "W4A4_MXFP4"],
)
def test_quantized_activations_count_as_in_transformers(requant, arguments):
    network = Network(hidden=128, intermediate=128)
    network.save(requant.source)
    requant.quantize(None, arguments)
    expected = kld_in_transformers(network, requant.output)
    for backend in ("cpu", "gpu"):
        (found,) = predictions(requant, "in out", f"--text text {SAMPLE} --backend {backend}")
        assert found["kld"] == pytest.approx(expected, rel=0.08), backend

    config = read_json(requant.output / "config.json")["quantization_config"]
    (group,) = config["config_groups"].values()
    group["input_activations"]["symmetric"] = False
    edit_json(requant.output / "config.json", quantization_config=config)
    assert "cannot simulate" in requant.run("compare in out --text text", FAILED_JOB).stderr
    group["input_activations"] = None
    edit_json(requant.output / "config.json", quantization_config=config)
    assert predictions(requant, "in out")[0]["kld"] < 0.85 * expected


def test_with_a_text_models_are_ranked_by_kld_and_without_one_the_reader_is_told(requant):
    NETWORKS["llama"].save(requant.source)
    convert(requant, "Q4_0", "a|coarse.gguf")
    convert(requant, "Q8_0", "fine.gguf")
    models = "compare in 'a|coarse.gguf' fine.gguf --html page.html"
    assert "--text" in requant.run(models).stdout.splitlines()[0]
    assert "--text" in (requant.folder / "page.html").read_text()
    lines = requant.run(f"{models} --text text --markdown").stdout.splitlines()
    heading, _, best, worst, _, method = lines
    assert "tokens of text." in method
    assert "KLD" in heading
    assert best.startswith("| fine.gguf |")
    assert worst.startswith(r"| a\|coarse.gguf |")
    assert "Size against KL divergence" in (requant.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("name", "key", "cause"),
    [
        ("gemma4", "gemma4.attention.shared_kv_layers=int:4", "to share"),
        ("gemma4", "gemma4.attention.key_length_swa=int:8", "RoPE"),
        ("deepseek_v3", "deepseek2.rope.dimension_count=int:64", "RoPE"),
        ("qwen3_next", "qwen3next.ssm.group_count=int:4", "heads"),
    ],
)
def test_keys_that_do_not_fit_the_tensors_are_refused(requant, name, key, cause):
    NETWORKS[name].save(requant.source)
    convert(requant, f"F32 --override-kv {key}")
    assert cause in requant.refuse("", paths="calibrate out.gguf text -o imatrix")


def test_what_cannot_be_compared_is_refused(requant):
    NETWORKS["llama"].save(requant.source)
    Network(settings={"vocab_size": 800}).save(requant.output)
    assert "vocabulary" in requant.run("compare in out --text text", 1).stderr
    assert "--text" in requant.run("compare in in --chunks 1", WRONG_USAGE).stderr
    assert "--context" in requant.run("compare in in --text text --context 1", WRONG_USAGE).stderr
