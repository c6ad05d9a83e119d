"""An adapter that requant does not understand, or that does not fit, is refused."""

import numpy as np
import pytest

from adapters import (
    CONFIG,
    LLAMA,
    QUIET_PEFT,
    WEIGHTS,
    WIDE,
    assert_converts_as,
    edit_weights,
    prepare,
    train,
)
from checkpoints import edit_json
from families import convert, refuse
from networks import Network
from program import WRONG_USAGE

pytestmark = QUIET_PEFT


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "astra"}, "astra"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"of_a_later_peft": 2}, "of_a_later_peft"),
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"r": 8}, "has the rank 4"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {r"((?=.).|.)*x": 1}}, "alpha_pattern"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused(requant, settings, cause):
    prepare(requant, LLAMA)
    edit_json(requant.folder / CONFIG, **settings)
    assert cause in refuse(requant, "Q8_0 --lora adapter")


def test_a_setting_that_is_off_or_matches_nothing_is_harmless(requant):
    merged = prepare(requant, LLAMA).merge_and_unload()
    edit_json(requant.folder / CONFIG, of_a_later_peft=None, alpha_pattern={"(.|.)*x": 1})
    assert_converts_as(requant, merged)


@pytest.mark.parametrize(
    ("network", "cause"), [(WIDE, "made for another model"), (Network(layers=3), "layers.2")]
)
def test_an_adapter_for_another_model_is_refused(requant, network, cause):
    LLAMA.save(requant.source)
    train(network.model, requant.folder / "adapter")
    assert cause in refuse(requant, "Q8_0 --lora adapter")


@pytest.mark.parametrize("end", ["q_proj.lora_B.weight", "magnitude_vector", "lm_head.weight"])
def test_nan_is_blamed_on_the_adapter(requant, end):
    prepare(requant, LLAMA, use_dora=True, modules_to_save=["lm_head"])

    def spoil(old):
        return old | {name: old[name] * np.nan for name in old if name.endswith(end)}

    edit_weights(requant.folder / WEIGHTS, spoil)
    message = refuse(requant, "Q8_0 --lora adapter")
    assert WEIGHTS in message
    assert "NaN" in message


def test_an_adapter_must_be_there_and_go_with_a_checkpoint(requant):
    prepare(requant, LLAMA)
    assert "adapter_config.json" in refuse(requant, "Q8_0 --lora in")
    assert "--lora" in requant.refuse("Q8_0", paths="adapter out.gguf")
    assert "input" in requant.refuse("F16 --lora adapter", paths="in adapter")
    convert(requant, output="in.gguf")
    assert "--lora" in requant.refuse("Q8_0 --lora adapter", WRONG_USAGE, "in.gguf out.gguf")
    requant.quantize(None, "F32 --lora adapter", paths="in adapter/beside.gguf")
