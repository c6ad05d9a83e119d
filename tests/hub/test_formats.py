"""Repositories whose weights are PyTorch files, or in Mistral's own format."""

import pytest
import torch
from safetensors.torch import load_file

import llama_cpp
from adapters import QUIET_PEFT, train
from downloads import MODEL
from families import NETWORKS
from mistral import save_native
from pickles import LEGACY, as_pickles
from program import contents

MISTRAL = NETWORKS["mistral"]


def assert_converts_as_the_folder(requant, name=MODEL):
    requant.quantize(None, "F32", paths=f"{name} fetched.gguf")
    requant.quantize(None, "F32", paths="in local.gguf")
    fetched, local = (
        llama_cpp.stored(requant.folder / f"{it}.gguf") for it in ("fetched", "local")
    )
    assert fetched == local


@pytest.mark.parametrize(("how", "shard_size"), [({}, "1GB"), ({}, "200KB"), (LEGACY, "1GB")])
def test_pickles_are_planned_from_their_headers_and_then_fetched(requant, hub, how, shard_size):
    needed = contents(as_pickles(MISTRAL.save(requant.source, shard_size), MISTRAL.model, **how))
    hub.files = needed | {"training_args.bin": b"unwanted", "onnx/model.onnx": b"unwanted"}
    assert requant.json(f"inspect {MODEL}")["tensors"] == requant.json("inspect in")["tensors"]
    weights = sum(len(data) for name, data in needed.items() if name.endswith(".bin"))
    assert hub.bytes_asked_for() < weights / 10
    assert_converts_as_the_folder(requant)
    assert hub.fetched() == set(needed)


def test_a_preview_finds_the_small_tensors_of_an_archive(requant, hub):
    """Gemma's norms are read while planning, which refuses a NaN and names its tensor."""

    def poison(state):
        norm = state["model.norm.weight"].clone()
        norm[0] = torch.nan
        return state | {"model.norm.weight": norm}

    network = NETWORKS["gemma2"]
    hub.files = contents(as_pickles(network.save(requant.source), network.model, poison))
    assert "model.norm.weight" in requant.refuse("Q8_0 --dry-run", paths=f"{MODEL} out.gguf")


@QUIET_PEFT
def test_an_adapter_and_a_dense_module_may_be_pickles(requant, hub):
    train(NETWORKS["llama"].model, adapter := requant.folder / "adapter")
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    hub.files |= {f"tuned/{name}": data for name, data in contents(adapter).items()}
    modules = [
        "2_Dense/pytorch_model.bin",
        "3_Dense/model.safetensors",
        "3_Dense/pytorch_model.bin",
    ]
    hub.files |= {name: name.encode() for name in modules}
    requant.quantize(None, f"F32 --lora {MODEL}/tuned", paths=f"{MODEL} out.gguf")
    assert hub.fetched() == set(hub.files) - {"3_Dense/pytorch_model.bin"}


@pytest.mark.parametrize("has_both", [False, True])
def test_mistrals_format_is_taken_if_it_is_the_only_one_or_is_named(requant, hub, has_both):
    needed = contents(save_native(MISTRAL.save(requant.folder / "twin"), requant.source))
    hub.files = needed | {"model.safetensors" if has_both else "pytorch_model.bin": b"unwanted"}
    assert_converts_as_the_folder(requant, MODEL + has_both * "/consolidated.safetensors")
    assert hub.fetched() == set(needed)
