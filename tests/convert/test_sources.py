"""Sources that are not plain floats: quantized checkpoints."""

import copy
import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import judge
import llama_cpp
from checkpoints import edit_json, read_json
from families import NETWORKS, assert_predicts_as, changed, convert, distance, refuse
from networks import Network, normal

LLAMA = NETWORKS["llama"]
WIDE = Network(hidden=128, intermediate=256)


def recode(folder, network, encode, config):
    """`encode` gives the tensors that stand for a weight, and its values. Returns their model."""
    tensors, values = {}, load_file(network.save(folder) / "model.safetensors")
    for name, weight in values.items():
        if name.endswith("_proj.weight"):
            parts, values[name] = encode(weight)
            stem = name.removesuffix("weight")
            tensors |= {stem + suffix: it.contiguous() for suffix, it in parts.items()}
        else:
            tensors[name] = weight
    save_file({name: it.contiguous() for name, it in values.items()}, folder / "model.safetensors")
    model = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder))
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return model


def seeded(name, bound, *shape):
    return torch.from_numpy((normal(name, *shape) * 1e6).astype(np.int64) % bound)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek_v3"])
def test_fp8_in_blocks_needs_no_flag(requant, name):
    def encode(weight):
        """The blocks at the edges are cut short."""
        rows, columns = weight.shape
        scales = (1 + seeded("scales", 9, -(-rows // 24), -(-columns // 40))) / 300
        each = scales.repeat_interleave(24, 0).repeat_interleave(40, 1)[:rows, :columns]
        codes = (weight / each).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each

    config = {"quant_method": "fp8", "weight_block_size": [24, 40]}
    model = recode(requant.source, NETWORKS[name], encode, config)
    convert(requant)
    assert_predicts_as(requant, model)


def test_ministral_3_converts_as_it_is_published(requant):
    """That is in FP8 with one scale for each tensor, and as the text model of a multimodal one."""

    def encode(weight):
        scale = torch.tensor(2.0**-8, dtype=torch.bfloat16)
        codes = (weight / scale).to(torch.float8_e4m3fn)
        parts = {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale.clone()}
        return parts, codes.float() * scale

    method = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    model = recode(requant.source, changed("ministral3", tie_word_embeddings=True), encode, None)
    config, weights = requant.source / "config.json", requant.source / "model.safetensors"
    outer = {"model_type": "mistral3", "quantization_config": method}
    config.write_text(json.dumps(outer | {"text_config": read_json(config)}))
    save_file({f"language_model.{name}": it for name, it in load_file(weights).items()}, weights)
    convert(requant)
    assert_predicts_as(requant, model)


def packed(codes, bits):
    """Along the first axis, the low bits first."""
    runs = codes.reshape(-1, 32 // bits, codes.shape[1])
    return (runs << torch.arange(0, 32, bits)[:, None]).sum(1).to(torch.int32)


@pytest.mark.parametrize(("bits", "version"), [(4, "gptq"), (8, "gptq_v2"), (2, "gptq")])
def test_gptq_is_decoded_with_its_groups_and_zero_points(requant, bits, version):
    def encode(weight):
        outputs, inputs = weight.shape
        groups = seeded("order", 1000, inputs).argsort() // 32
        zeros = 1 + seeded("zeros", 2**bits - 1, inputs // 32, outputs)
        scales = (4 + seeded("scales", 4, *zeros.shape)) / 2 ** (bits + 4)
        codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1).long()
        parts = {
            "qweight": packed(codes, bits),
            "qzeros": packed((zeros - int(version == "gptq")).T, bits).T,
            "scales": scales.half(),
            "g_idx": groups.int(),
            "bias": torch.zeros(outputs),
        }
        return parts, ((codes - zeros[groups]) * scales[groups]).half().float().T

    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "checkpoint_format": version}
    model = recode(requant.source, LLAMA, encode, config)
    assert "--allow-requantize" in refuse(requant)
    convert(requant, "F32 --allow-requantize")
    assert_predicts_as(requant, model)


@pytest.mark.parametrize("tiling", [0, 2])
def test_llm_int8_is_decoded_as_bitsandbytes_does(requant, tiling):
    def encode(weight):
        codes, absmax, _ = int8_vectorwise_quant(weight.half())
        parts = {"weight": codes, "SCB": absmax, "weight_format": torch.tensor(tiling).byte()}
        return parts, int8_vectorwise_dequant(codes, absmax)

    config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    model = recode(requant.source, LLAMA, encode, config)
    if tiling:
        assert "I8" in refuse(requant, "F32 --allow-requantize")
    else:
        assert "--allow-requantize" in refuse(requant)
        convert(requant, "F32 --allow-requantize")
        assert_predicts_as(requant, model)


def test_compressed_tensors_may_have_activation_ordering(requant):
    def encode(weight):
        groups = seeded("order", 1000, weight.shape[1]).argsort() // 32
        scales = (4 + seeded("scales", 4, len(weight), weight.shape[1] // 32)) / 256
        codes = (weight / scales[:, groups]).round().clamp(-8, 7).long()
        parts = {
            "weight_packed": packed(codes.T + 8, 4).T,
            "weight_scale": scales,
            "weight_shape": torch.tensor(weight.shape),
            "weight_g_idx": groups.int(),
        }
        return parts, codes * scales[:, groups]

    model = recode(requant.source, LLAMA, encode, {"quant_method": "compressed-tensors"})
    convert(requant, "F32 --allow-requantize")
    assert_predicts_as(requant, model)


@pytest.mark.parametrize("type_name", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_have_the_values_that_transformers_gives_them(requant, type_name):
    WIDE.save(requant.folder / "floats")
    requant.quantize(None, type_name, paths="floats in")
    needs_flag = not type_name.startswith("FP8")
    if needs_flag:
        assert "--allow-requantize" in refuse(requant)
    convert(requant, "F32 --allow-requantize" if needs_flag else "F32")
    model, weights = copy.deepcopy(WIDE.model), judge.load_and_run(requant.source).weights
    for name, parameter in model.named_parameters():
        parameter.copy_(judge.to_torch(weights[name]))
    assert_predicts_as(requant, model)
    assert distance(requant.folder, WIDE.model) > 0.003


@pytest.mark.parametrize("type_name", ["F32", "COPY", "MXFP4_MOE", "Q4_K_M"])
def test_gpt_oss_s_mxfp4_passes_through(requant, type_name):
    network = NETWORKS["gpt_oss"]
    model, path = copy.deepcopy(network.model), network.save(requant.source) / "model.safetensors"
    tensors = load_file(path)
    for name in [it for it in tensors if it.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = seeded(name, 256, experts, outputs, inputs // 32, 16).byte()
        scales = 121 + seeded(name, 3, *codes.shape[:3]).byte()
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(codes, scales))
    save_file(tensors, path)
    edit_json(requant.source / "config.json", quantization_config={"quant_method": "mxfp4"})
    convert(requant, type_name)
    tensors = {it.name: it for it in llama_cpp.read(requant.folder / "out.gguf")}
    up = tensors["blk.1.ffn_up_exps.weight"]
    assert up.tensor_type.name == "MXFP4"
    fused = model.model.layers[1].mlp.experts.gate_up_proj
    assert (gguf.dequantize(up.data, up.tensor_type) == fused[..., 1::2].mT.numpy()).all()
    # llama.cpp rounds what it multiplies by MXFP4 to 8 bits.
    assert distance(requant.folder, model) < (0.3 if type_name == "Q4_K_M" else 0.1)
