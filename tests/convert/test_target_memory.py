"""A memory target is met by llama.cpp's own account of its buffers."""

import dataclasses

import pytest

import llama_cpp
from families import changed, convert
from program import WRONG_USAGE
from towers import TOWERS

RECURRENT = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MODELS = {
    "dense": changed("llama"),
    "sliding": changed("gemma3", head_dim=128, sliding_window=1000),
    "shared KV": changed("gemma4", head_dim=128, vocab_size_per_layer_input=8192),
    "MLA": changed("deepseek_v3", kv_lora_rank=256),
    "DeltaNet": changed("qwen3_5", **RECURRENT),
    "Mamba-2": changed("granite4_h", mamba_d_state=64),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_output_runs_in_the_target_by_llama_cpps_account(requant, kind):
    settings = MODELS[kind].settings | {"vocab_size": 8192}
    dataclasses.replace(MODELS[kind], settings=settings, hidden=256).save(requant.source)
    context = 30_000
    loose = convert(requant, f"auto --target-memory 1GB --target-context {context} --dry-run")
    (largest,) = loose["outputs"]
    beside = largest["run_memory"]["cache_bytes"] + largest["run_memory"]["buffer_bytes"]
    target = beside + largest["bytes"] // 3
    (output,) = convert(requant, f"auto --target-memory {target} --target-context {context}")[
        "outputs"
    ]
    assert output["bytes"] + beside <= target

    reported = llama_cpp.memory(requant.folder, "out.gguf", context)
    cache = reported["KV"] + reported.get("RS", 0)
    assert output["run_memory"]["cache_bytes"] == pytest.approx(cache, abs=2**14)
    assert sum(reported.values()) == pytest.approx(target, rel=0.05)


def test_an_mmproj_counts_too(requant):
    TOWERS["smolvlm"].save(requant.source)
    model, mmproj = convert(requant, "auto --target-memory 1GB --dry-run")["outputs"]
    memory = model["run_memory"]
    target = model["bytes"] + memory["cache_bytes"] + memory["buffer_bytes"]
    smaller, _ = convert(requant, f"auto --target-memory {target + mmproj['bytes'] // 2}")[
        "outputs"
    ]
    assert smaller["bytes"] <= model["bytes"] - mmproj["bytes"] // 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("auto --target-memory 1MB", "no room is left for the weights"),
        ("auto --target-context 512", "only with --target-memory"),
        ("auto --target-memory 1GB --target-context 0", "must be from 1"),
        ("auto --target-memory 1GB --target-size 1GB", "cannot be combined"),
        ("Q4_K_M --target-memory 1GB", "must be auto"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused(requant, arguments, cause):
    MODELS["dense"].save(requant.source)
    assert cause in requant.refuse(arguments, WRONG_USAGE, "in out.gguf")
