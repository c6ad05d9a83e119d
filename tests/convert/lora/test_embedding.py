"""Adapters that change the embedding or the head, tied or not."""

import numpy as np
import pytest
import torch

import judge
import llama_cpp
import texts
from adapters import (
    LLAMA,
    QUIET_PEFT,
    WEIGHTS,
    edit_weights,
    load,
    prepare,
    train,
)
from checkpoints import edit_json, read_json
from families import convert, refuse
from networks import Network

pytestmark = QUIET_PEFT


TIED = Network(settings={"tie_word_embeddings": True})


def assert_checkpoint_predicts_as(requant, expected):
    requant.quantize(None, "F16 --lora adapter")
    model = load(requant.output)
    with torch.no_grad():
        ours, peer = (it(judge.PROMPT).logits for it in (model, expected))
    assert (ours - peer).norm() < 0.005 * peer.norm()
    return model


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "tokens": 776}, False),
        ({"modules_to_save": ["embed_tokens"], "tokens": 776}, False),
        ({"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"], "tokens": 776}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"tokens": 776}, True),
        ({"trainable_token_indices": [7, 3]}, True),
        ({"trainable_token_indices": [770, 3], "tokens": 776}, True),
        ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}}, False),
    ],
)
def test_a_tied_model_computes_what_was_trained(requant, settings, stays_tied):
    # merge_and_unload() would add a LoRA of one end to both, and PEFT warns of that.
    tuned = prepare(requant, TIED, **settings)
    model = assert_checkpoint_predicts_as(requant, tuned)
    assert model.config.tie_word_embeddings == stays_tied
    convert(requant, "F32 --lora adapter")
    ends = llama_cpp.decoded(requant.folder / "out.gguf")
    assert ("output.weight" not in ends) == stays_tied
    head = ends.get("output.weight", ends["token_embd.weight"])
    np.testing.assert_allclose(head, model.lm_head.weight.detach(), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("network", [LLAMA, TIED])
@pytest.mark.parametrize("tokens", [None, 776])
def test_new_tokens_may_come_with_a_whole_head_as_trl_trains_them(requant, network, tokens):
    settings = {"trainable_token_indices": {"embed_tokens": [3]}, "modules_to_save": ["lm_head"]}
    tuned = prepare(requant, network, tokens=tokens, **settings)
    requant.quantize(None, "F16 --lora adapter")
    model = load(requant.output)
    # PEFT cannot run the tied head, but TRL trains it through these weights.
    for name in "model.embed_tokens", "lm_head":
        ours, trained = (it.get_submodule(name).weight for it in (model, tuned.base_model.model))
        torch.testing.assert_close(ours, trained, atol=1e-6, rtol=1e-3)


def test_a_new_head_joins_a_shard_and_the_index(requant):
    TIED.save(requant.source, shard_size="100KB")
    tuned = train(TIED.model, requant.folder / "adapter", modules_to_save=["lm_head"])
    assert_checkpoint_predicts_as(requant, tuned)
    assert (
        "lm_head.weight" in read_json(requant.output / "model.safetensors.index.json")["weight_map"]
    )


@pytest.mark.parametrize("tokens", [700, 776])
def test_a_vocabulary_may_shrink_or_grow(requant, tokens):
    tuned = prepare(requant, LLAMA, tokens=tokens, modules_to_save=["embed_tokens"])
    edit_json(requant.source / "config.json", pad_token_id=767)
    model = assert_checkpoint_predicts_as(requant, tuned)
    assert model.config.pad_token_id == (767 if tokens > 767 else None)

    # Without the head, the rows that remain are known, and new ones are not.
    edit_weights(
        requant.folder / WEIGHTS, lambda old: {it: old[it] for it in old if "lm_h" not in it}
    )
    if tokens < texts.VOCABULARY:
        assert_checkpoint_predicts_as(requant, tuned)
    else:
        assert "leaves 'lm_head.weight' with 768" in refuse(requant, "Q8_0 --lora adapter")
