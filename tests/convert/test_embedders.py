"""An embedder becomes the GGUF model that gives the embeddings of sentence-transformers."""

import json

import numpy as np
import pytest

import llama_cpp
import texts
from checkpoints import edit_json, read_json
from families import convert, refuse
from networks import normal
from program import WRONG_USAGE
from search_models import EMBEDDERS, RERANKERS, WIDTH, dense, pooling

# Several times as long as the sliding windows.
TEXT = texts.text(30, seed=2)
MEAN = pooling("mean")
NORMALIZE = "Normalize", {}
UP = normal("up", 96, WIDTH) / 8
DOWN = normal("down", WIDTH, 96) / 10
SQUARE = normal("square", WIDTH, WIDTH) / 8


def assert_embeds_as(requant, expected):
    found = llama_cpp.embed(requant.folder, "out.gguf", TEXT).reshape(expected.shape)
    assert np.linalg.norm(found - expected) < 0.003 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_llama_cpp_embeds_as_transformers_does(requant, name):
    EMBEDDERS[name].save(requant.source, MEAN, NORMALIZE)
    assert convert(requant)["warnings"] == []
    assert_embeds_as(requant, EMBEDDERS[name].states(TEXT).mean(0))


@pytest.mark.parametrize(
    ("name", "config", "token"),
    [
        ("bert", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 0),
        ("qwen3", {"pooling_mode": "lasttoken"}, -1),
    ],
)
def test_the_pooling_may_take_one_token(requant, name, config, token):
    EMBEDDERS[name].save(requant.source, ("Pooling", config))
    convert(requant)
    assert_embeds_as(requant, EMBEDDERS[name].states(TEXT)[token])


@pytest.mark.parametrize("name", ["bert", "xlm_roberta", "nomic_bert", "modern_bert"])
def test_a_pretrained_encoder_loses_its_head_and_pools_by_the_mean(requant, name):
    encoder = EMBEDDERS[name].changed("AutoModelForMaskedLM")
    encoder.save(requant.source)
    assert convert(requant)["warnings"] == []
    assert_embeds_as(requant, encoder.states(TEXT).mean(0))


def test_a_decoder_may_be_bidirectional_by_the_key_of_gemma(requant):
    encoder = EMBEDDERS["bidirectional_qwen3"]
    config = encoder.save(requant.source, MEAN) / "config.json"
    edit_json(config, is_causal=True, use_bidirectional_attention=True)
    convert(requant)
    assert_embeds_as(requant, encoder.states(TEXT).mean(0))


def test_a_decoder_with_no_head_needs_a_pooling(requant):
    EMBEDDERS["qwen3"].save(requant.source)
    assert "--pooling last" in refuse(requant)
    convert(requant, "F32 --pooling last")
    assert_embeds_as(requant, EMBEDDERS["qwen3"].states(TEXT)[-1])
    assert "--pooling" in requant.refuse("Q8_0 --pooling cls", WRONG_USAGE, "out.gguf again.gguf")


def test_a_chosen_pooling_takes_the_place_of_a_classifier(requant):
    RERANKERS["bert"].save(requant.source)
    assert convert(requant, "F32 --pooling cls")["warnings"] == []
    assert_embeds_as(requant, RERANKERS["bert"].states(TEXT)[0])


@pytest.mark.parametrize("matrices", [[UP, DOWN], [SQUARE]])
def test_embedding_gemma_keeps_its_dense_modules(requant, matrices):
    gemma = EMBEDDERS["embedding_gemma"]
    gemma.save(requant.source, MEAN, *map(dense, matrices), NORMALIZE)
    assert convert(requant)["warnings"] == []
    expected = gemma.states(TEXT).mean(0)
    for matrix in matrices:
        expected = matrix @ expected
    assert_embeds_as(requant, expected)
    (compared,) = requant.json("compare in out.gguf")["models"]
    assert compared["skipped"] == []
    assert "dense_2.weight" in {tensor["name"] for tensor in compared["tensors"]}


@pytest.mark.parametrize(
    ("name", "modules", "cause"),
    [
        ("bert", [MEAN, dense(SQUARE)], "'2_Dense'"),
        ("qwen3", [MEAN, dense(SQUARE)], "'2_Dense'"),
        ("bert", [pooling("max")], "pools only"),
        ("bert", [MEAN, ("LayerNorm", {})], "'2_LayerNorm'"),
        ("embedding_gemma", [MEAN, dense(UP)], "length of an embedding"),
        ("embedding_gemma", [dense(SQUARE), MEAN], "after the pooling"),
        ("embedding_gemma", [MEAN, *[dense(SQUARE)] * 3], "'4_Dense'"),
        ("embedding_gemma", [MEAN, NORMALIZE, dense(SQUARE)], "'2_Normalize'"),
        ("embedding_gemma", [MEAN, dense(SQUARE, activation_function="Tanh")], "activation"),
        ("embedding_gemma", [MEAN, dense(SQUARE, **{"linear.bias": SQUARE[0]})], "bias"),
        ("embedding_gemma", [MEAN, dense(UP), dense(SQUARE)], "3_Dense"),
    ],
)
def test_a_module_that_llama_cpp_would_not_apply_is_refused(requant, name, modules, cause):
    EMBEDDERS[name].save(requant.source, *modules)
    assert cause in refuse(requant)


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_with_no_pooling_the_caller_gets_each_token(requant, name):
    EMBEDDERS[name].save(requant.source, MEAN, dense(UP))
    (warning,) = convert(requant, "F32 --pooling none")["warnings"]
    assert "2_Dense" in warning
    assert_embeds_as(requant, EMBEDDERS[name].states(TEXT))


def test_what_sentence_transformers_does_to_a_text_is_left_to_the_caller(requant):
    folder = EMBEDDERS["xlm_roberta"].save(requant.source, pooling("mean", include_prompt=False))
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    warnings = " ".join(convert(requant)["warnings"])
    assert all(it in warnings for it in ('"query: "', "include_prompt", "do_lower_case"))


def test_nomic_s_own_config_gives_the_context_of_its_training(requant):
    nomic = EMBEDDERS["nomic_bert"].changed(rope_theta=500.0, layer_norm_eps=0.1)
    config = {
        "model_type": "nomic_bert",
        "activation_function": "swiglu",
        "n_embd": WIDTH,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 8192,
        "layer_norm_epsilon": 0.1,
        "rotary_emb_base": 500,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "prenorm": False,
    }
    (nomic.save(requant.source, MEAN) / "config.json").write_text(json.dumps(config))
    convert(requant)
    assert_embeds_as(requant, nomic.states(TEXT).mean(0))
    assert llama_cpp.metadata(requant.folder / "out.gguf")["nomic-bert.context_length"] == 2048


def test_modern_bert_s_config_may_have_the_older_keys(requant):
    modern = EMBEDDERS["modern_bert"]
    path = modern.save(requant.source, MEAN) / "config.json"
    newer = ("layer_types", "rope_parameters")
    settings = {key: it for key, it in read_json(path).items() if key not in newer}
    path.write_text(json.dumps(settings | modern.settings))
    convert(requant)
    assert_embeds_as(requant, modern.states(TEXT).mean(0))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("qwen3", {"architectures": ["Qwen3BidirectionalModel"]}, "bidirectional"),
        ("roberta", {"pad_token_id": texts.CHUNK_LEN}, "pad_token_id"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic_bert", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ("modern_bert", {"layer_types": ["sliding_attention"] * 5}, "layer_types"),
        ("modern_bert", {"hidden_activation": "silu"}, "silu"),
        ("embedding_gemma", {"use_bidirectional_attention": False, "is_causal": False}, "causal"),
    ],
)
def test_what_llama_cpp_would_not_compute_is_refused_by_name(requant, name, changes, cause):
    edit_json(EMBEDDERS[name].save(requant.source, MEAN) / "config.json", **changes)
    assert cause in refuse(requant)
