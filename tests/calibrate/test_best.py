"""`--effort best` and measured size targets, judged on text that calibration never saw."""

import dataclasses
import json
import re
import subprocess

import pytest
import transformers

import llama_cpp
import texts
from families import NETWORKS, changed, convert
from networks import Network
from program import WRONG_USAGE, visible

NETWORK = Network(layers=3, hidden=256, intermediate=256, outliers=True)
TEXT = "--calibration text --context 128 --chunks 16"
BEST = f"{TEXT} --effort best"
FLOAT_ENDS = "--token-embedding-type F16 --output-tensor-type F16"


@pytest.fixture(autouse=True)
def text(requant):
    (requant.folder / "text").write_bytes(texts.text(2000).encode())
    (requant.folder / "unseen").write_bytes(texts.text(1000, seed=2).encode())


def klds(requant, *models):
    report = requant.json(f"compare in {' '.join(models)} --text unseen --context 128 --chunks 8")
    return [it["predictions"]["kld"] for it in report["models"]]


@pytest.mark.parametrize("name", ["IQ2_XS", "Q3_K_M", "Q4_0"])
def test_it_is_closer_to_the_source_than_one_pass(requant, name):
    NETWORK.save(requant.source)
    requant.quantize(None, f"{name} {FLOAT_ENDS} {TEXT}", "in once.gguf")
    requant.quantize(None, f"{name} {FLOAT_ENDS} {BEST}", "in best.gguf")
    once, best = klds(requant, "once.gguf", "best.gguf")
    assert best < once


# A model for each kind of layer, and the tensors that stay F16 so that only this kind can gain.
# With random weights, DeltaNet's gated norm and Gemma 4's QK norm magnify any rounding into noise
# that no fit can predict. A large epsilon damps them.
KINDS = {
    "MoE": (
        changed(
            "qwen2_moe", layers=3, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
        ),
        "attn|shexp",
    ),
    "DeltaNet": (changed("qwen3_5", layers=3, full_attention_interval=4, rms_norm_eps=0.1), "ffn"),
    "short convolution": (
        changed("lfm2", layers=3, layer_types=["conv", "conv", "full_attention"]),
        "ffn|attn",
    ),
    "Mamba-2": (
        changed("nemotron_h", layers=4, layers_block_type=["mamba"] * 3 + ["attention"]),
        "attn",
    ),
    "latent MoE": (
        changed("nemotron_h_moe", layers=5, layers_block_type=["mamba", "attention"] + ["moe"] * 3),
        "ssm|attn|shexp",
    ),
    "MLA": (
        changed(
            "deepseek_v3",
            layers=3,
            first_k_dense_replace=3,
            # Rows that Q4_0's blocks divide.
            **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], 32),
        ),
        "ffn",
    ),
    "shared KV": (changed("gemma4", rms_norm_eps=1.0), None),
    "MoE beside a dense FFN": (changed("gemma4_moe", rms_norm_eps=1.0), None),
    "attention sinks": (NETWORKS["gpt_oss"], None),
    "parallel residual": (NETWORKS["gpt_neox"], None),
    "one norm for both halves": (NETWORKS["cohere"], None),
    "a norm after each half": (NETWORKS["olmo2"], None),
    "LayerNorm with GQA": (NETWORKS["starcoder2"], None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_gains_over_plain_gptq(requant, kind):
    network, floats = KINDS[kind]
    network.save(requant.source)
    job = f"Q4_0 {FLOAT_ENDS} --tensor-type {floats}=F16" if floats else f"Q4_0 {FLOAT_ENDS}"
    requant.quantize(None, f"{job} {TEXT}", "in once.gguf")
    requant.quantize(None, f"{job} {BEST}", "in best.gguf")
    once, best = klds(requant, "once.gguf", "best.gguf")
    # Over these models and three texts, the ratio is from 0.7 to 0.9.
    assert best < 0.92 * once


@pytest.mark.parametrize("grouping", ["--block-size 32 --asymmetric", "--per-channel"])
def test_a_checkpoint_gains_and_resumes_to_the_same_files(requant, grouping):
    dataclasses.replace(NETWORK, settings={"attention_bias": True}).save(requant.source)
    job = f"W4A16_GPTQ {grouping} {BEST}"
    requant.quantize(None, f"W4A16_GPTQ {grouping} {TEXT}", "in once")
    requant.quantize(None, job, "in calm")
    once, best = klds(requant, "once", "calm")
    assert best < once
    transformers.AutoModelForCausalLM.from_pretrained(requant.folder / "calm")

    requant.kill_when_progress_exceeds(job, 1200)
    assert requant.quantize(None, f"{job} --resume")["resumed_bytes"] > 0
    assert visible(requant.output) == visible(requant.folder / "calm")


def test_a_resumed_job_fits_only_the_layers_that_are_left(requant):
    NETWORK.save(requant.source)
    job, paths = f"IQ3_XXS {BEST}", "in out.gguf"
    whole = requant.run(f"in calm.gguf {job} --backend cpu --verbose --threads 3").stderr
    requant.kill_when_progress_exceeds(job, 700, paths)
    rest = requant.run(f"{paths} {job} --backend cpu --verbose --resume").stderr
    assert 0 < rest.count("factoring") < whole.count("factoring")
    assert (requant.folder / "out.gguf").read_bytes() == (requant.folder / "calm.gguf").read_bytes()


def test_experts_with_few_tokens_resume_to_the_same_bytes(requant):
    NETWORKS["qwen3_moe"].save(requant.source)
    job = "Q4_0 --calibration text --context 32 --chunks 3 --effort best"
    assert "experts got fewer than" in str(requant.quantize(None, job, "in calm.gguf")["warnings"])
    requant.kill_when_progress_exceeds(job, 1100, "in out.gguf")
    requant.quantize(None, f"{job} --resume", "in out.gguf")
    assert (requant.folder / "out.gguf").read_bytes() == (requant.folder / "calm.gguf").read_bytes()


def test_a_target_that_the_source_fits_is_no_error(requant):
    NETWORKS["llama"].save(requant.source)
    report = requant.quantize(None, f"auto --target-size 100MB {BEST}", "in out.gguf")
    assert report["held_out"][0]["kld"] < 1e-6


def test_the_summary_has_llama_perplexity_s_kld_for_the_last_chunks(requant):
    dataclasses.replace(NETWORK, starts=False).save(requant.source)
    convert(requant, output="source.gguf")
    report = requant.quantize(None, f"Q2_K,Q4_0 {BEST}", "source.gguf {type}.gguf")
    assert report["outputs"][0]["calibration_tokens"] == 14 * 128
    flags = f"-f text -c 128 -b 128 --chunks 16 -t 1 {llama_cpp.EXACT} --kl-divergence-base base"
    llama_cpp.run(requant.folder, f"llama-perplexity -m source.gguf {flags}")
    said = llama_cpp.logged(
        requant.folder, f"llama-perplexity -m Q2_K.gguf {flags} --kl-divergence"
    )
    # Each line has the mean so far, as its third figure with an error.
    lines = re.findall(r"^ *(14|16) +\S+ ± +\S+ +\S+ ± +\S+ +(\S+) ±", said, re.MULTILINE)
    fitted, everything = (int(chunks) * float(mean) for chunks, mean in lines)
    coarse, fine = report["held_out"]
    assert coarse["kld"] == pytest.approx((everything - fitted) / 2, rel=0.05)
    assert fine["kld"] < coarse["kld"]


@pytest.mark.usefixtures("adapter")
def test_the_gpu_gives_as_good_a_model(requant):
    NETWORKS["mixtral"].save(requant.source)
    for it in ("cpu", "gpu"):
        assert requant.json(f"in {it}.gguf Q4_0 {BEST} --backend {it}")["backend"] == it
    on_cpu, on_gpu = klds(requant, "cpu.gguf", "gpu.gguf")
    assert on_gpu == pytest.approx(on_cpu, rel=0.2)


def test_a_size_target_measures_the_model_and_predicts_its_kld(requant):
    NETWORK.save(requant.source)
    (mix,) = requant.quantize(None, f"Q4_K_M {TEXT}", "in mix.gguf")["outputs"]
    job = f"auto --target-size {mix['bytes']} {TEXT}"
    (auto,) = requant.quantize(None, job, "in auto.gguf")["outputs"]
    of_mix, of_auto = klds(requant, "mix.gguf", "auto.gguf")
    assert auto["bytes"] <= mix["bytes"]
    assert of_auto < of_mix
    assert 0.5 < auto["predicted_kld"] / of_auto < 2


@pytest.mark.usefixtures("adapter")
def test_the_probes_find_the_same_on_the_gpu(requant):
    NETWORKS["mixtral"].save(requant.source)
    job = "in out.gguf auto --target-bpw 6 --calibration text --context 32 --chunks 4 --dry-run"
    on_cpu, on_gpu = (
        requant.json(f"{job} --backend {backend}")["outputs"][0]["predicted_kld"]
        for backend in ("cpu", "gpu")
    )
    # Only the last bits differ, which shows that the CPU has not run both.
    assert on_gpu != on_cpu
    assert on_gpu == pytest.approx(on_cpu, rel=0.1)


def test_with_no_text_the_built_in_one_goes_through_the_chat_template(requant):
    NETWORKS["llama"].save(requant.source)

    def tokens(paths):
        job = f"calibrate {paths} -o imatrix --context 16 --chunks 99999 --backend cpu"
        return requant.json(job)["outputs"][0]["calibration_tokens"]

    plain, path = tokens("in"), requant.source / "tokenizer_config.json"
    template = "{% for it in messages %}{{ it.content + eos_token * 8 }}{% endfor %}"
    settings = {"chat_template": template, "eos_token": "</s>"}
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    convert(requant)
    assert plain != tokens("in") == tokens("out.gguf")
    report = requant.quantize(None, "auto --target-bpw 6 --effort best --chunks 4", "in auto.gguf")
    assert report["held_out"][0]["kld"] > 0


def test_what_it_cannot_serve_is_refused(requant):
    NETWORKS["llama"].save(requant.source)
    assert "W4A16_GPTQ" in requant.refuse(f"W4A16_AWQ --block-size 32 {BEST}", WRONG_USAGE)
    assert "--stats" in requant.refuse("Q4_0 --effort best --stats text", WRONG_USAGE)
    assert "hold out" in requant.refuse("Q4_0 --effort best --chunks 1")


def test_the_memory_estimate_counts_the_vocabulary(requant):
    Network(hidden=256, layers=1, settings={"vocab_size": 50_000}).save(requant.source)
    job = "in out.gguf Q8_0 --effort best --chunks 2 --context 32 --threads 1 --backend cpu"
    estimate = requant.json(f"{job} --dry-run")["memory_bytes"]
    # The margin is what docs/safety.md advises for a thread.
    limit = f'ulimit -d {(estimate >> 10) + 100_000} && exec "$@"'
    subprocess.run(["sh", "-c", limit, "sh", *requant.command(job)], cwd=requant.folder, check=True)
    assert estimate < 250 << 20
