"""ACE-Step's checkpoints, with the names and keys that acestep.cpp reads."""

import json

import gguf
import numpy as np
import torch

from checkpoints import Model, write
from denoisers import matrices

DOWN = "decoder.layers.0.mlp.down_proj.weight"


def opened(requant):
    reader = gguf.GGUFReader(requant.folder / "out.gguf")
    keys = {name: field.contents() for name, field in reader.fields.items()}
    return keys, {tensor.name: tensor for tensor in reader.tensors}


def test_the_dit_has_its_config_and_its_silence(requant):
    config = {"model_type": "acestep", "num_hidden_layers": 1, "patch_size": 2, "is_turbo": True}
    config |= {"fsq_input_levels": [8, 5], "rope_theta": 1000000}
    requant.source.mkdir()
    (requant.source / "config.json").write_text(json.dumps(config))
    write(requant.source / "model.safetensors", matrices(DOWN, "decoder.proj.weight"))
    assert "no silence_latent.pt" in requant.refuse("Q4_K_M", paths="in out.gguf")

    silence = torch.randn(1, 64, 30)
    torch.save(silence, requant.source / "silence_latent.pt")
    requant.quantize(None, "Q4_K_M", "in out.gguf")
    keys, tensors = opened(requant)
    assert keys["general.architecture"] == "acestep-dit"
    assert json.loads(keys["acestep.config_json"]) == config
    assert (keys["acestep-dit.block_count"], keys["acestep-dit.rope.freq_base"]) == (1, 1e6)
    assert (keys["acestep.patch_size"], keys["acestep.is_turbo"]) == (2, True)
    assert keys["acestep.fsq_input_levels"] == [8, 5]
    assert np.array_equal(tensors["silence_latent"].data, silence[0].T.numpy())
    assert tensors[DOWN].tensor_type.name == "Q6_K"
    assert tensors["decoder.proj.weight"].tensor_type.name == "Q4_K"


def test_a_qwen3_is_for_acestep_cpp_on_request(requant):
    tensors = {name.removeprefix("model."): it for name, it in Model(tied=True).tensors().items()}
    for folder, architecture, embedding in [
        ("acestep-5Hz-lm", "acestep-lm", "model.embed_tokens.weight"),
        ("Qwen3-Embedding", "acestep-text-enc", "embed_tokens.weight"),
    ]:
        source = Model(tied=True).save(requant.folder / folder, tensors)
        (source / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
        (source / "vocab.json").write_text(json.dumps({"b": 1, "a": 0, "ab": 2}))
        (source / "merges.txt").write_text("#version: 0.2\r\na b\r\n")
        requant.quantize(None, "Q8_0 --recipe acestep", f"{folder} out.gguf")
        keys, written = opened(requant)
        assert keys["general.architecture"] == architecture
        assert keys["tokenizer.ggml.tokens"] == ["a", "b", "ab"]
        assert keys["tokenizer.ggml.merges"] == ["a b"]
        assert embedding in written
