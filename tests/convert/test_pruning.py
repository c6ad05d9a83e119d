"""A pruned model is the one that transformers runs without those layers."""

import copy

import pytest

from families import assert_predicts_as, changed, convert

PERIODIC = {
    "gemma2": changed("gemma2", layers=5),
    "qwen3_5": changed("qwen3_5", layers=4, layer_types=["linear_attention", "full_attention"] * 2),
}


def without(model, dropped):
    model = copy.deepcopy(model)
    model.config.use_cache = False
    for index in dropped:
        model.model.layers[index].register_forward_hook(lambda _, inputs, __: inputs[0])
    return model


def assert_prunes(requant, network, dropped):
    network.save(requant.source)
    convert(requant, f"F32 --prune-layers {','.join(map(str, dropped))}")
    assert_predicts_as(requant, without(network.model, dropped))


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_a_leading_dense_layer_can_go(requant, name):
    assert_prunes(requant, changed(name, layers=3), [0])


@pytest.mark.parametrize(
    ("name", "dropped"), [("gemma2", [1, 2]), ("gemma2", [4]), ("qwen3_5", [0, 1])]
)
def test_a_whole_period_or_the_last_layer_can_go(requant, name, dropped):
    assert_prunes(requant, PERIODIC[name], dropped)


@pytest.mark.parametrize("name", PERIODIC)
def test_no_layer_gets_the_number_of_another_kind(requant, name):
    PERIODIC[name].save(requant.source)
    message = requant.refuse("F32 --prune-layers 1", paths="in out.gguf")
    assert "period of 2, and layer 2 would" in message
