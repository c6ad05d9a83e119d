"""Adapters for the fused experts of a MoE."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from adapters import (
    CONFIG,
    EXPERTS,
    QUIET_PEFT,
    WEIGHTS,
    assert_converts_as,
    edit_weights,
    prepare,
    train,
)
from checkpoints import edit_json
from families import NETWORKS, convert, distance, refuse

pytestmark = QUIET_PEFT


def edit_experts(folder, change):
    """`change` gets A as [experts, rank, inputs] and B as [outputs, rank, experts]."""
    tensors = load_file(folder / WEIGHTS)
    for name in [it for it in tensors if "lora_A" in it]:
        partner = name.replace("lora_A", "lora_B")
        a, b = change(tensors[name].unflatten(0, (-1, 4)), tensors[partner].unflatten(1, (4, -1)))
        tensors |= {name: a.flatten(0, 1).contiguous(), partner: b.flatten(1).contiguous()}
    save_file(tensors, folder / WEIGHTS)


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_experts_of_an_older_peft_have_their_factors_swapped(requant, is_fused):
    # Its gate_up_proj is square.
    network = NETWORKS["qwen3_moe"]
    network.save(requant.source, is_fused=is_fused)
    merged = train(network.model, requant.folder / "adapter", **EXPERTS).merge_and_unload()
    edit_experts(requant.folder, lambda a, b: (b.permute(2, 1, 0), a.permute(2, 1, 0)))
    edit_json(requant.folder / CONFIG, peft_version="0.18.1")
    assert_converts_as(requant, merged)

    edit_weights(
        requant.folder / WEIGHTS, lambda old: {it: old[it] for it in old if "base_l" in it}
    )
    assert "square experts" in refuse(requant, "Q8_0 --lora adapter")


def test_unsloth_has_to_say_how_it_packed_the_experts(requant):
    merged = prepare(requant, NETWORKS["mixtral"], **EXPERTS).merge_and_unload()
    edit_experts(requant.folder, lambda a, b: (a, b.mT))
    edit_json(requant.folder / CONFIG, auto_mapping={"unsloth_fixed": True})
    assert "lora_B_layout" in refuse(requant, "Q8_0 --lora adapter")
    edit_json(requant.folder / CONFIG, lora_B_layout="grouped_by_expert")
    assert_converts_as(requant, merged)


def test_experts_in_mxfp4_take_an_adapter(requant):
    network = NETWORKS["gpt_oss"]
    model, path = copy.deepcopy(network.model), network.save(requant.source) / "model.safetensors"
    tensors, seed = load_file(path), torch.manual_seed(0)
    for name in [it for it in tensors if it.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=seed).byte()
        scales = torch.full(codes.shape[:3], 122).byte()
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(codes, scales))
    save_file(tensors, path)
    edit_json(requant.source / "config.json", quantization_config={"quant_method": "mxfp4"})
    merged = train(model, requant.folder / "adapter", **EXPERTS).merge_and_unload()
    convert(requant, "F32 --lora adapter")
    assert distance(requant.folder, merged) < 0.02 < 0.1 < distance(requant.folder, model)
