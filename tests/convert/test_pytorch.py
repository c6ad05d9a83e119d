"""A file that torch.save has written gives what the same weights give as safetensors."""

import json
import os
import pickle
import shutil
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file

import llama_cpp
import texts
from adapters import QUIET_PEFT, WEIGHTS, prepare
from checkpoints import LFS_POINTER
from families import NETWORKS, assert_predicts_as, changed, convert, refuse
from networks import Network
from pickles import LEGACY, as_pickles
from program import contents

LLAMA = NETWORKS["llama"]
BIN = "in/pytorch_model.bin"


def in_one_storage(state):
    """As FSDP and DeepSpeed leave them: each tensor is at its offset in a flat buffer."""
    flat = torch.cat([it.flatten() for it in state.values()])
    parts = flat.split([it.numel() for it in state.values()])
    return {
        name: part.view(it.shape) for (name, it), part in zip(state.items(), parts, strict=True)
    }


def transposed(state):
    return {name: it.t().contiguous().t() for name, it in state.items()}


def with_gaps(state):
    """The matrices are the left halves of wider ones, and the vectors every other element."""
    return {
        name: it.repeat(1, 2)[:, : it.shape[1]] if it.dim() == 2 else it.repeat_interleave(2)[::2]
        for name, it in state.items()
    }


def as_parameters(state):
    return {name: torch.nn.Parameter(it) for name, it in state.items()}


def outputs(requant, arguments="F32"):
    convert(requant, arguments)
    requant.quantize(None, "W4A16 --block-size 32")
    found = contents(requant.output) | {"gguf": llama_cpp.stored(requant.folder / "out.gguf")}
    shutil.rmtree(requant.output)
    del found[".requant.json"]
    return found


@pytest.mark.parametrize(
    ("change", "how", "shard_size"),
    [
        (None, {}, "1GB"),
        (None, LEGACY, "1GB"),
        (None, {"pickle_protocol": 4}, "1GB"),
        (None, {}, "200KB"),
        (in_one_storage, LEGACY, "200KB"),
        (in_one_storage, {}, "1GB"),
        (transposed, {}, "1GB"),
        (with_gaps, LEGACY, "1GB"),
        (as_parameters, {}, "1GB"),
    ],
)
def test_every_output_is_that_of_safetensors(requant, change, how, shard_size):
    LLAMA.save(requant.source, shard_size)
    expected = outputs(requant)
    as_pickles(requant.source, LLAMA.model, change, **how)
    assert outputs(requant) == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_tied_head_is_not_written_twice(requant, dtype):
    network = Network(settings={"tie_word_embeddings": True}, dtype=dtype)
    network.save(requant.source)
    expected = outputs(requant, "Q8_0")
    as_pickles(requant.source, network.model)
    assert outputs(requant, "Q8_0") == expected


def test_a_head_is_tied_by_the_default_of_its_family(requant):
    network = changed("gpt2", tie_word_embeddings=True)
    config = as_pickles(network.save(requant.source), network.model, **LEGACY) / "config.json"
    settings = json.loads(config.read_text())
    del settings["tie_word_embeddings"]
    config.write_text(json.dumps(settings))
    convert(requant)
    assert "output.weight" not in llama_cpp.formats(requant.folder / "out.gguf")
    assert_predicts_as(requant, network.model)


def test_every_command_takes_it_and_transformers_loads_the_checkpoint(requant):
    as_pickles(LLAMA.save(requant.source), LLAMA.model)
    LLAMA.save(requant.folder / "plain")
    (requant.folder / "text").write_text(texts.text(600, seed=1))
    assert requant.json("inspect in")["container"] == "pytorch"
    (result,) = requant.json(f"compare plain {BIN}")["models"]
    assert {tensor["largest"] for tensor in result["tensors"]} == {0}
    for model in ("in", "plain"):
        requant.run(f"calibrate {model} text -o {model}.imatrix --backend cpu")
    ours, theirs = (llama_cpp.stored(requant.folder / f"{it}.imatrix") for it in ("in", "plain"))
    assert ours == theirs

    assert not requant.quantize(None, "F16", paths=f"{BIN} out")["warnings"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(requant.output).float()
    expected = {name: it.half().float() for name, it in LLAMA.model.state_dict().items()}
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("how", [{}, LEGACY])
def test_other_types_and_odd_shapes_are_copied(requant, how):
    counts = torch.arange(24).view(2, 3, 4)
    state = {
        "layers.0.fc.weight": torch.ones(4, 32),
        "position_ids": torch.arange(8).expand(3, -1),
        "permuted": counts.int().permute(2, 0, 1),
        "mask": counts > 5,
        "kernel": counts.view(1, 2, 3, 4).float().to(memory_format=torch.channels_last),
        "step": torch.tensor(7.5),
        "empty": torch.ones(0, 3),
        "codes": counts.to(torch.float8_e4m3fn)[1],
    }
    torch.save(state, requant.folder / "odd.pt", **how)
    requant.quantize(None, "W8A16 --block-size 32 --include fc", paths="odd.pt out")
    found = load_file(requant.output / "model.safetensors")
    del state["layers.0.fc.weight"]
    for name, expected in state.items():
        assert (found[name].dtype, found[name].shape) == (expected.dtype, expected.shape)
        assert found[name].tolist() == expected.tolist()


def test_safetensors_win_unless_they_are_an_adapters(requant):
    LLAMA.save(requant.source)
    torch.save({"other": torch.ones(1)}, requant.folder / BIN)
    assert requant.json("inspect in")["container"] == "safetensors"
    (requant.source / "model.safetensors").rename(requant.source / "adapter_model.safetensors")
    assert requant.json("inspect in")["container"] == "pytorch"


@QUIET_PEFT
def test_an_adapter_merges(requant):
    prepare(requant, LLAMA, modules_to_save=["lm_head"])
    convert(requant, "F32 --lora adapter")
    expected = llama_cpp.stored(requant.folder / "out.gguf")
    weights = requant.folder / WEIGHTS
    torch.save(transposed(load_file(weights)), weights.with_suffix(".bin"))
    weights.unlink()
    convert(requant, "F32 --lora adapter")
    assert llama_cpp.stored(requant.folder / "out.gguf") == expected
    assert "it is a LoRA adapter" in requant.refuse("Q8_0", paths="adapter other.gguf")


def test_the_pickle_of_a_dense_module_becomes_safetensors(requant):
    (LLAMA.save(requant.source) / "2_Dense").mkdir()
    (requant.source / "modules.json").write_text('[{"path": "2_Dense"}]')
    state = {"linear.weight": torch.rand(64, 8).t(), "linear.bias": torch.rand(8)}
    torch.save(state, requant.source / "2_Dense/pytorch_model.bin")
    requant.quantize(None, "W8A8")
    assert list(contents(requant.output / "2_Dense")) == ["model.safetensors"]
    found = load_file(requant.output / "2_Dense/model.safetensors")
    torch.testing.assert_close(found, state, rtol=0, atol=0)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("how", [{}, LEGACY, {"pickle_protocol": 5}, None])
def test_a_pickle_that_names_a_function_is_refused_by_that_name(requant, how):
    path = LLAMA.save(requant.source) / "model.safetensors"
    path = path.rename(requant.folder / BIN)
    state = {"weight": MakesAFolder(requant.folder / "made")}
    if how is None:
        path.write_bytes(pickle.dumps(state))
    else:
        torch.save(state, path, **how)
    assert f"its pickle names '{os.mkdir.__module__}.mkdir'" in refuse(requant)


def repack(path, compression=zipfile.ZIP_STORED, **changes):
    with zipfile.ZipFile(path) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (entries | changes).items():
            if data is not None:
                archive.writestr(f"model/{name}", data)


def test_an_archive_that_another_program_has_packed_is_read(requant):
    as_pickles(LLAMA.save(requant.source), LLAMA.model)
    repack(requant.folder / BIN)
    convert(requant)
    assert_predicts_as(requant, LLAMA.model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, 100_000), "truncated"),
        (lambda path: path.write_bytes(LFS_POINTER), "Git LFS"),
        (lambda path: repack(path, zipfile.ZIP_DEFLATED), "compressed"),
        (lambda path: repack(path, byteorder=b"big"), "big-endian"),
        (lambda path: repack(path, **{"data/0": None}), "'model.embed_tokens.weight' has no data"),
        (lambda path: repack(path, **{"data/0": b"short"}), "does not fit its storage"),
        (lambda path: repack(path, **{"data.pkl": None}), "not one that torch.save has written"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "torch.nn.modules.linear.Linear"),
        (lambda path: torch.save({"model": {}, "epoch": 3}, path), "entry 'model' is not a tensor"),
        (lambda path: torch.save([torch.ones(1)], path), "no state_dict"),
    ],
)
def test_a_file_that_is_no_sound_state_dict_is_refused(requant, damage, cause):
    as_pickles(LLAMA.save(requant.source), LLAMA.model)
    damage(requant.folder / BIN)
    message = refuse(requant)
    assert "pytorch_model.bin" in message and cause in message
