"""mlx-lm loads a tiny model of each family that both programs have, and predicts as its source."""

import json

import numpy as np
import pytest

import mlx_judge
from checkpoints import Tensor, edit_json, read, read_json, write
from families import NETWORKS, VARIANTS
from program import quantized_modules
from towers import TOWERS

NOT_IN_MLX = {"bloom", "glm_ocr", "smolvlm"}
SETTINGS = {"gpt2": {"tie_word_embeddings": True}, "granite4_h": {"mamba_n_groups": 1}}
FAMILIES = sorted(set(NETWORKS | VARIANTS) - NOT_IN_MLX)
WITH_EXPERTS = [name for name in FAMILIES if "expert" in str((NETWORKS | VARIANTS)[name].settings)]
# Its `sanitize` does not take what transformers 5 saves for these.
PEER_FAILS = {"gemma4_unified", "gpt2", "gpt_oss", "qwen2_moe", "qwen3_vl_moe"}
# mlx-lm has only LongRoPE's long factors, which transformers takes beyond the original context.
LENGTHS = {"long_rope": 140, "short_rope": 270}


def network(name):
    return mlx_judge.network(name, settings=SETTINGS.get(name, {}))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_runs_and_has_the_peers_tensors(requant, name):
    source = network(name)
    source.save(requant.source, is_fused=name == "qwen3_5_moe")
    report = requant.quantize(None, "mlx-8bit")
    assert report["outputs"][0]["loaders"] == ["mlx-lm"]
    assert mlx_judge.distance(requant.output, source, LENGTHS.get(name, 36)) < 0.2

    # With one module quantized, no wrong setting can hide in the rounding.
    last = [module for module in quantized_modules(report) if "experts." not in module][-1]
    requant.quantize(None, f"mlx-8bit --include {last}", "in nearly")
    assert mlx_judge.distance(requant.folder / "nearly", source, LENGTHS.get(name, 36)) < 0.02

    # requant reads it back under mlx-lm's names.
    (requant.folder / "text").write_text(mlx_judge.TEXT)
    (compared,) = requant.json("compare in out --text text --context 36 --chunks 2")["models"]
    assert not compared["skipped"]
    assert compared["overall"]["relative_rms"] < 0.01
    assert 0 < compared["predictions"]["kld"] < 0.03

    if name not in PEER_FAILS:
        assert read(requant.output) == mlx_judge.converted(requant.source, requant.output, q_bits=8)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_fused_experts_give_the_same_stacks(requant, name):
    network(name).save(requant.source)
    network(name).save(requant.folder / "fused", is_fused=True)
    requant.quantize(None, "mlx-4bit")
    requant.quantize(None, "mlx-4bit", "fused other")
    assert read(requant.folder / "other") == read(requant.output)


@pytest.mark.parametrize("name", sorted(set(TOWERS) - NOT_IN_MLX))
def test_a_multimodal_model_gives_its_text_model(requant, name):
    source = mlx_judge.widened(TOWERS[name])
    source.save(requant.source)
    report = requant.quantize(None, "mlx-8bit")
    assert any("tower is left out" in warning for warning in report["warnings"])
    assert "vision_config" not in read_json(requant.output / "config.json")
    assert mlx_judge.distance(requant.output, source) < 0.2


@pytest.mark.parametrize("name", sorted(NOT_IN_MLX))
def test_another_model_type_is_refused(requant, name):
    (NETWORKS | TOWERS)[name].save(requant.source)
    assert "cannot write the model_type" in requant.refuse("mlx-4bit")


def test_gpt_oss_keeps_its_experts_in_mxfp4(requant):
    network("gpt_oss").save(requant.source)
    tensors = read(requant.source)
    random = np.random.RandomState(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        codes = random.randint(0, 256, (experts, rows, columns // 32, 16))
        tensors[f"{name}_blocks"] = Tensor.of(codes, "U8")
        tensors[f"{name}_scales"] = Tensor.of(random.randint(120, 123, codes.shape[:3]), "U8")
    write(requant.source / "model.safetensors", tensors)
    edit_json(requant.source / "config.json", quantization_config={"quant_method": "mxfp4"})
    requant.quantize(None, "mlx-8bit")
    (compared,) = requant.json("compare in out")["models"]
    experts = [it for it in compared["tensors"] if "experts" in it["name"] and it["shape"][2:]]
    assert {(it["type"], it["largest"]) for it in experts} == {("fp4_e2m1-mx", 0)}

    # mlx-lm runs the published file as it is, once its config has RoPE in the older form.
    config = read_json(requant.output / "config.json")
    edit_json(requant.source / "config.json", rope_scaling=config["rope_scaling"])
    found, expected = (mlx_judge.predict(it, [3, 5, 7]) for it in (requant.output, requant.source))
    assert np.abs(found - expected).mean() < 0.05 * expected.std()


def test_what_mlx_lm_would_ignore_is_refused(requant):
    NETWORKS["gpt_neox"].save(requant.folder / "narrow")
    assert "four times as wide" in requant.refuse("mlx-4bit", paths="narrow out")
    mlx_judge.network("granite4_h").save(requant.folder / "grouped")
    assert "mamba_n_groups of 1" in requant.refuse("mlx-4bit", paths="grouped out")
    mlx_judge.network("gpt2").save(requant.source)
    assert "LM head of its own" in requant.refuse("mlx-4bit")
    scaled = {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}
    mlx_judge.network("mixtral", settings=scaled).save(requant.folder / "scaled")
    assert "RoPE is scaled" in requant.refuse("mlx-4bit", paths="scaled out")


def test_a_head_that_differs_from_the_embedding_is_kept_whatever_the_config_says(requant):
    source = network("llama")
    source.save(requant.source)
    edit_json(requant.source / "config.json", tie_word_embeddings=True)
    requant.quantize(None, "mlx-8bit")
    assert mlx_judge.distance(requant.output, source) < 0.1


YARN = {"rope_type": "yarn", "factor": 4.0}
SPARSE = ["attn_logit_softcapping", "final_logit_softcapping", "_sliding_window_pattern"]


@pytest.mark.parametrize(
    ("name", "settings", "left_out"),
    [
        ("gemma2", {"attn_logit_softcapping": 50.0}, SPARSE),
        ("gemma3", {}, [*SPARSE, "sliding_window_pattern"]),
        ("glm4_moe", {"routed_scaling_factor": 1.0}, ["routed_scaling_factor"]),
        ("qwen3_5", {"rope_theta": 300.0}, []),
        ("ministral3", {}, []),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 3.0}}, []),
    ],
)
def test_a_sparse_config_with_the_rope_of_transformers_4(requant, name, settings, left_out):
    source = mlx_judge.network(name, settings=settings)
    path = source.save(requant.source) / "config.json"
    config = {key: value for key, value in read_json(path).items() if key not in left_out}
    if "rope_theta" in config["rope_parameters"]:
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = rope if rope["rope_type"] != "default" else None
    path.write_text(json.dumps(config))
    requant.quantize(None, "mlx-8bit --include layers.1.self_attn.o_proj --include layers.2.mlp")
    assert mlx_judge.distance(requant.output, source) < 0.02


@pytest.mark.parametrize(
    ("name", "settings", "lack"),
    [
        ("qwen3", {"attention_bias": True}, "attention without biases"),
        ("gpt_neox", {"attention_bias": False}, "attention with biases"),
        ("gemma3", {"final_logit_softcapping": 2.0}, "no final_logit_softcapping"),
    ],
)
def test_a_setting_that_the_class_lacks_is_refused(requant, name, settings, lack):
    mlx_judge.network(name, settings=settings).save(requant.source)
    assert lack in requant.refuse("mlx-4bit")


def test_a_window_that_mlx_lm_ignores_gets_a_warning(requant):
    mlx_judge.network("phi3", settings={"sliding_window": 100}).save(requant.source)
    (warning,) = requant.quantize(None, "mlx-4bit")["warnings"]
    assert "within 100 tokens" in warning
