"""ComfyUI's safetensors, as diffusers and comfy-kitchen read them."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from checkpoints import Tensor, read, write
from denoisers import denoiser, matrices
from program import quantized_modules

FILES = "in.safetensors out.safetensors"
BLOCK = "double_blocks.0.img_attn.proj"
# The relative errors of Gaussian weights and of a model's output, with a tenth to spare, when
# comfy-kitchen's formulas quantize them.
ERRORS = {
    "int8-convrot": (0.0085, 0.009),
    "fp8-scaled": (0.029, 0.013),
    "MXFP8 --layout comfyui": (0.029, 0.014),
    "W4A8 --layout comfyui": (0.080, 0.027),
    "NVFP4 --layout comfyui": (0.104, 0.050),
}


def quantize(requant, tensors, arguments):
    write(requant.folder / "in.safetensors", tensors)
    return requant.quantize(None, arguments, FILES)


def compared(requant, files=FILES):
    (result,) = requant.json(f"compare {files}")["models"]
    assert not result["skipped"]
    return {tensor["name"]: tensor["relative_rms"] for tensor in result["tensors"]}


def gaussian(rows=160, columns=512):
    values = np.random.RandomState(0).standard_normal((rows, columns))
    return {f"{BLOCK}.weight": Tensor.of(0.02 * values, "BF16")}


@pytest.mark.parametrize("name", ["qwen_image", "wan"])
@pytest.mark.parametrize("arguments", ERRORS)
def test_diffusers_runs_it_with_the_weights_that_compare_decodes(requant, arguments, name):
    source = denoiser(name)
    source.save(requant.folder / "in.safetensors")
    report = requant.quantize(None, arguments, FILES)
    assert report["outputs"][0]["loaders"] == ["ComfyUI", "diffusers"]
    assert not report["warnings"]
    output = requant.folder / "out.safetensors"
    assert source.error_of(output) < ERRORS[arguments][1]

    if name == "qwen_image":
        errors = compared(requant)
        model = source.load(output)
        for module in quantized_modules(report):
            decoded = model.get_submodule(module).weight.to(torch.float32).dequantize()
            exact = source.model.get_submodule(module).weight.detach()
            error = float((decoded - exact).norm() / exact.norm())
            assert errors[f"{module}.weight"] == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("arguments", ERRORS)
def test_gaussian_weights_have_the_formats_error(requant, arguments):
    quantize(requant, gaussian(), arguments)
    (error,) = compared(requant).values()
    assert error < ERRORS[arguments][0]
    if "4" in arguments:
        requant.quantize(None, f"{arguments} --effort high", FILES)
        assert compared(requant)[f"{BLOCK}.weight"] < 0.98 * error


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("arguments", [*ERRORS, "W4A8 --layout comfyui --effort high"])
def test_the_shaders_write_the_same_file(requant, arguments):
    quantize(requant, gaussian(), arguments)
    report = requant.quantize(None, f"{arguments} --backend gpu", "in.safetensors gpu.safetensors")
    assert read(requant.folder / "gpu.safetensors") == read(requant.folder / "out.safetensors")
    assert (report["backend"], report["redone_on_cpu"]) == ("gpu", 0)


@pytest.mark.parametrize("arguments", ERRORS)
def test_zeros_stay_zeros_under_a_scale_that_diffusers_takes(requant, arguments):
    source = denoiser("qwen_image")
    tensors = source.tensors()
    module = "transformer_blocks.0.attn.to_q"
    tensors[f"{module}.weight"][3] = 0
    tensors["transformer_blocks.0.attn.to_k.weight"][:] = 0
    safetensors.torch.save_file(tensors, requant.folder / "in.safetensors")
    requant.quantize(None, arguments, FILES)
    attention = source.load(requant.folder / "out.safetensors").transformer_blocks[0].attn
    assert not attention.to_q.weight.dequantize()[3].any()
    assert not attention.to_k.weight.dequantize().any()


def test_a_width_that_256_does_not_divide_gets_a_shorter_rotation_or_stays_float(requant):
    narrow, odd = "double_blocks.0.img_mlp.0", "double_blocks.0.img_mlp.2"
    tensors = matrices(f"{BLOCK}.weight") | matrices(f"{narrow}.weight", columns=320)
    report = quantize(requant, tensors | matrices(f"{odd}.weight", columns=80), "int8-convrot")
    assert quantized_modules(report) == [BLOCK, narrow]
    (warning,) = report["warnings"]
    assert odd in warning
    marker = read(requant.folder / "out.safetensors")[f"{narrow}.comfy_quant"]
    assert json.loads(marker.data)["convrot_groupsize"] == 64
    assert max(compared(requant).values()) < 0.01


def test_only_the_denoiser_of_a_whole_checkpoint_is_quantized(requant):
    wrapper = "model.diffusion_model."
    own = matrices(f"{wrapper}{BLOCK}.weight", f"{wrapper}final_layer.linear.weight")
    others = matrices(*(f"text_encoders.t5.block.{layer}.q.weight" for layer in range(2)))
    others["text_encoders.t5.block.0.k.weight"] = Tensor("F8_E4M3", (2, 2), bytes(4))
    others["text_encoders.t5.block.0.k.scale_weight"] = Tensor.of(np.array(0.5), "F32")
    report = quantize(requant, own | others, "fp8-scaled")
    assert quantized_modules(report) == [wrapper + BLOCK]
    written = read(requant.folder / "out.safetensors")
    assert {name: written[name] for name in others} == others


def test_an_unknown_denoiser_gets_only_its_repeated_blocks_quantized(requant):
    blocks = ["stages.0.mix", "stages.1.mix"]
    spared = ["time_mlp.0", "time_mlp.1", "stages.0.only_here", "finish"]
    report = quantize(requant, matrices(*(f"{it}.weight" for it in blocks + spared)), "fp8-scaled")
    assert quantized_modules(report) == blocks
    assert any("no test has loaded" in warning for warning in report["warnings"])


def test_a_sharded_folder_gives_one_file(requant):
    source = denoiser("qwen_image")
    source.model.save_pretrained(requant.source, max_shard_size="4MB")
    assert len(list(requant.source.glob("*.safetensors"))) > 1
    requant.quantize(None, "int8-convrot", "in out.safetensors")
    assert source.error_of(requant.folder / "out.safetensors") < ERRORS["int8-convrot"][1]


@pytest.mark.parametrize("kind", ["markers", "header", "legacy", "cast"])
def test_a_source_in_fp8_is_decoded(requant, kind):
    exact = 0.02 * torch.randn(32, 256, generator=torch.manual_seed(0))
    scale = torch.tensor(1.0) if kind == "cast" else exact.abs().max() / 448
    codes = (exact / scale).to(torch.float8_e4m3fn)
    marker = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    text = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    parts = {
        "markers": {f"{BLOCK}.weight_scale": scale, f"{BLOCK}.comfy_quant": text},
        "header": {f"{BLOCK}.weight_scale": scale, f"{BLOCK}.input_scale": scale.clone()},
        "legacy": {f"{BLOCK}.scale_weight": scale, "scaled_fp8": codes[0, :2].clone()},
        "cast": {},
    }[kind]
    header = {"_quantization_metadata": json.dumps({"layers": {BLOCK: marker}})}
    source = requant.folder / "in.safetensors"
    tensors = {f"{BLOCK}.weight": codes} | parts
    safetensors.torch.save_file(tensors, source, header if kind == "header" else None)
    decoded = {f"{BLOCK}.weight": codes.float() * scale}
    safetensors.torch.save_file(decoded, requant.folder / "decoded.safetensors")

    for output, arguments in [("out.safetensors", "int8-convrot"), ("out.gguf", "Q8_0")]:
        requant.quantize(None, arguments, f"in.safetensors {output}")
        assert compared(requant, f"decoded.safetensors {output}")[f"{BLOCK}.weight"] < 0.01
        assert compared(requant, f"in.safetensors {output}")[f"{BLOCK}.weight"] < 0.01
    written = requant.folder / "out.safetensors"
    assert set(read(written)) == {
        f"{BLOCK}.{it}" for it in ("weight", "weight_scale", "comfy_quant")
    }
    assert b"_quantization_metadata" not in written.read_bytes()
    own_marker = json.loads(read(written)[f"{BLOCK}.comfy_quant"].data)
    assert ("full_precision_matrix_mult" in own_marker) == (kind in ("markers", "header"))


@pytest.mark.parametrize("arguments", ["NVFP4 --layout comfyui", "W4A8 --layout comfyui"])
def test_the_weight_that_comfyui_measures_the_text_by_keeps_its_shape(requant, arguments):
    measured, other = (f"input_blocks.4.1.transformer_blocks.{it}.attn2.to_k.weight" for it in "01")
    tensors = matrices(measured, other, "input_blocks.0.0.weight", "label_emb.0.0.weight")
    quantize(requant, tensors, arguments)
    written = read(requant.folder / "out.safetensors")
    assert (written[measured].shape, written[other].shape) == ((32, 256), (32, 128))


def test_bad_input_is_refused(requant):
    quantize(requant, gaussian(), "int8-convrot")
    again = "out.safetensors again.safetensors"
    assert "already quantized" in requant.refuse("fp8-scaled", paths=again)

    values = gaussian()[f"{BLOCK}.weight"].values()
    values[7, 7] = np.nan
    write(requant.folder / "in.safetensors", {f"{BLOCK}.weight": Tensor.of(values, "BF16")})
    for arguments in ERRORS:
        assert f"'{BLOCK}.weight' holds NaN" in requant.refuse(arguments, paths=FILES)

    write(requant.folder / "in.safetensors", matrices(f"{BLOCK}.lora_down.weight"))
    assert "it is a LoRA" in requant.refuse("int8-convrot", paths=FILES)
