"""A denoiser straight to GGUF."""

import gguf
import pytest

from checkpoints import Tensor, write
from denoisers import denoiser, matrices
from program import WRONG_USAGE

FILES = "in.safetensors out.gguf"
DECODED = "F32 F16 BF16 Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"


def types_in(requant):
    reader = gguf.GGUFReader(requant.folder / "out.gguf")
    return {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}


def architecture_in(requant):
    return gguf.GGUFReader(requant.folder / "out.gguf").fields["general.architecture"].contents()


@pytest.mark.parametrize("name", ["qwen_image", "wan"])
@pytest.mark.parametrize(
    ("arguments", "error"),
    [("Q8_0", 0.0025), ("Q4_0", 0.03), ("Q4_K_M", 0.03), ("auto --target-bpw 7", 0.03)],
)
def test_diffusers_runs_it(requant, name, arguments, error):
    source = denoiser(name)
    source.save(requant.folder / "in.safetensors", prefix="model.diffusion_model.")
    requant.quantize(None, arguments, FILES)
    assert source.error_of(requant.folder / "out.gguf") < error
    assert architecture_in(requant) == name
    types = types_in(requant)
    assert set(types) == set(source.tensors())
    assert set(types.values()) <= set(DECODED.split())
    for tensor, values in source.tensors().items():
        assert values.ndim == 2 or types[tensor] == "F32", tensor


@pytest.mark.parametrize(
    ("mix", "values", "qkv", "down"),
    [
        ("Q2_K", "Q3_K Q3_K Q3_K Q3_K Q3_K", "Q2_K", "Q2_K"),
        ("Q3_K_M", "Q5_K Q5_K Q4_K Q4_K Q4_K", "Q4_K", "Q4_K"),
        ("Q4_K_S", "Q5_K Q5_K Q5_K Q5_K Q4_K", "Q4_K", "Q5_K"),
        ("Q4_K_M", "Q6_K Q6_K Q6_K Q6_K Q6_K", "Q5_K", "Q6_K"),
        ("Q5_0", "Q5_0 Q5_0 Q5_0 Q5_0 Q5_0", "Q5_0", "Q5_1"),
    ],
)
def test_the_mixes_are_comfyui_ggufs(requant, mix, values, qkv, down):
    names = [f"double_blocks.{layer}.attn.to_v.weight" for layer in range(5)]
    names += ["double_blocks.0.img_attn.qkv.weight", "double_blocks.0.ff.net.2.weight"]
    write(requant.folder / "in.safetensors", matrices(*names, "img_in.weight"))
    requant.quantize(None, mix, FILES)
    types = types_in(requant)
    assert [types[name] for name in names] == [*values.split(), qkv, down]
    assert types["img_in.weight"] == "BF16"


def test_other_components_are_left_out_and_named(requant):
    own = "double_blocks.0.img_attn.proj.weight"
    tensors = matrices(f"model.diffusion_model.{own}", "vae.decoder.0.weight")
    write(requant.folder / "in.safetensors", tensors)
    (warning,) = requant.quantize(None, "Q8_0", FILES)["warnings"]
    assert "leaves out vae" in warning.replace("'", "")
    assert types_in(requant) == {own: "Q8_0"}


def test_an_unknown_denoiser_gets_only_its_repeated_blocks_quantized(requant):
    blocks = ["stages.0.mix.weight", "stages.1.mix.weight"]
    write(requant.folder / "in.safetensors", matrices(*blocks, "timestep.0.weight", "last.weight"))
    (warning,) = requant.quantize(None, "Q8_0", FILES)["warnings"]
    assert "does not know this denoiser" in warning
    assert [name for name, kind in types_in(requant).items() if kind == "Q8_0"] == blocks


def test_what_the_loaders_would_not_take_is_refused(requant):
    source = requant.folder / "in.safetensors"
    own = "double_blocks.0.img_attn.proj.weight"
    write(source, matrices(own))
    assert "cannot decode IQ3_S" in requant.refuse("IQ3_S", WRONG_USAGE, FILES)
    write(source, matrices(own, f"double_blocks.0.{'x' * 105}.weight"))
    assert "over 127 bytes" in requant.refuse("Q8_0", paths=FILES)
    names = "transformer_blocks.0.attn.add_q_proj.weight", "single_transformer_blocks.0.mlp.weight"
    write(source, matrices(*names))
    assert "diffusers' names" in requant.refuse("Q8_0", paths=FILES)
    write(source, matrices(own))
    assert ".gguf" in requant.refuse("Q8_0", WRONG_USAGE, "in.safetensors out.safetensors")


def test_flags_and_bare_parameters_are_f32_and_the_state_of_training_is_dropped(requant):
    own = "double_blocks.0.img_attn.proj.weight"
    bare = ["motion_encoder.enc.fc.0.weight", "motion_encoder.dec.direction.weight"]
    tensors = matrices(own, *bare) | {
        "__x0__": Tensor("F32", (0,), b""),
        "accum_video_sample_counter": Tensor("I64", (), bytes(8)),
    }
    tensors = {f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}
    write(requant.folder / "in.safetensors", tensors | {"v_pred": Tensor("F32", (0,), b"")})
    assert not requant.quantize(None, "Q8_0", FILES)["warnings"]
    assert types_in(requant) == {own: "Q8_0"} | dict.fromkeys([*bare, "__x0__", "v_pred"], "F32")
