"""diffusers loads and runs a quantized denoiser, alone or in its pipeline."""

import re
import shutil

import diffusers
import pytest
import torch
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer

import sweep
from checkpoints import edit_json, read
from program import contents, quantized_modules

HEADS = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 4}
TEXT = {"joint_attention_dim": 128, "pooled_projection_dim": 128}
AXES = {"axes_dims_rope": (8, 12, 12)}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).bfloat16()


# The settings of each class, and its inputs besides the text and the time step.
DENOISERS = {
    "FluxTransformer2DModel": (
        HEADS | TEXT | AXES | {"num_single_layers": 1},
        {"hidden_states": noise(1, 4, 64), "pooled_projections": noise(1, 128)}
        | {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(6, 3)},
    ),
    "SD3Transformer2DModel": (
        HEADS | TEXT | {"num_layers": 2, "caption_projection_dim": 128, "pos_embed_max_size": 8},
        {"hidden_states": noise(1, 16, 4, 4), "pooled_projections": noise(1, 128)},
    ),
    "WanTransformer3DModel": (
        HEADS | {"text_dim": 128, "ffn_dim": 128},
        {"hidden_states": noise(1, 16, 1, 4, 4)},
    ),
    "QwenImageTransformer2DModel": (
        HEADS | AXES | {"joint_attention_dim": 128},
        {"hidden_states": noise(1, 4, 64), "img_shapes": [(1, 2, 2)]},
    ),
    "UNet2DConditionModel": (
        {
            "block_out_channels": (64, 64),
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 128,
            "layers_per_block": 1,
            "use_linear_projection": True,
        },
        {"sample": noise(1, 4, 8, 8)},
    ),
}
FLUX, UNET = "FluxTransformer2DModel", "UNet2DConditionModel"


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    """bitsandbytes has kernels for the CPU, but diffusers insists on a GPU."""
    quantizer = BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(quantizer, "update_device_map", lambda *_: {"": "cpu"})


def build(name):
    torch.manual_seed(0)
    return getattr(diffusers, name)(**DENOISERS[name][0]).bfloat16().eval()


def assert_runs_as(model, source):
    inputs = DENOISERS[type(source).__name__][1] | {"encoder_hidden_states": noise(1, 6, 128)}
    with torch.no_grad():
        found, expected = (it(**inputs, timestep=torch.ones(1))[0] for it in (model, source))
    assert 0 < sweep.distance(found, expected) < 0.2


def assert_loads(folder, source, report, **options):
    model, loading = type(source).from_pretrained(
        folder, torch_dtype=torch.bfloat16, output_loading_info=True, **options
    )
    assert not any(loading.values()), loading
    replaced = [name for name, it in model.named_modules() if type(it).__name__ == "Linear4bit"]
    assert sorted(replaced) == quantized_modules(report)
    assert_runs_as(model, source)


def test_every_class_that_counts_as_tested_is_here():
    assert set(re.findall(r"^[A-Z]\w+", sweep.LIST.read_text(), re.MULTILINE)) == set(DENOISERS)


@pytest.mark.parametrize("name", DENOISERS)
def test_a_denoiser_loads_as_nf4(requant, name):
    source = build(name)
    source.save_pretrained(requant.source)
    report = requant.quantize(None, "nf4")
    assert (report["outputs"][0]["loaders"], report["warnings"]) == (["diffusers"], [])
    assert_loads(requant.output, source, report)


def test_a_module_that_diffusers_cannot_skip_alone_is_refused(requant):
    source = build(FLUX)
    source.save_pretrained(requant.source)
    remedy = re.search("--exclude '.*'", requant.refuse("nf4 --exclude proj_out"))[0]
    assert_loads(requant.output, source, requant.quantize(None, f"nf4 {remedy}"))


def test_a_type_that_diffusers_cannot_read_says_so(requant):
    build(FLUX).save_pretrained(requant.source)
    report = requant.quantize(None, "FP8_DYNAMIC")
    assert report["outputs"][0]["loaders"] == []
    assert "nf4" in report["warnings"][0]
    with pytest.raises(ValueError, match="compressed-tensors"):
        diffusers.FluxTransformer2DModel.from_pretrained(requant.output)


@pytest.mark.parametrize("shard_size", ["1GB", "500KB"])
@pytest.mark.parametrize("variants", [[None, "fp16"], ["fp16"]])
def test_of_several_variants_the_plain_one_is_taken(requant, variants, shard_size):
    source = build(UNET)
    for variant in variants:
        source.save_pretrained(requant.source, variant=variant, max_shard_size=shard_size)
    assert_loads(requant.output, source, requant.quantize(None, "nf4"), variant=variants[0])


def test_a_pipeline_gets_its_denoisers_quantized_and_the_rest_copied(requant):
    source = build(FLUX)
    parts = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), diffusers.AutoencoderKL()
    pipeline = diffusers.FluxPipeline(scheduler, vae, transformer=source, **parts)
    pipeline.save_pretrained(requant.source)
    (requant.source / "all-in-one.safetensors").write_bytes(b"")
    (warning,) = requant.quantize(None, "nf4")["warnings"]
    assert "all-in-one" in warning
    for part in ("vae", "scheduler"):
        assert contents(requant.output / part) == contents(requant.source / part)
    loaded = diffusers.FluxPipeline.from_pretrained(
        requant.output, torch_dtype=torch.bfloat16, **parts
    )
    assert_runs_as(loaded.transformer, source)

    shutil.copytree(requant.source / "transformer", requant.source / "transformer_2")
    edit_json(requant.source / "model_index.json", transformer_2=["diffusers", FLUX])
    requant.quantize(None, "nf4")
    assert read(requant.output / "transformer_2") == read(requant.output / "transformer")
