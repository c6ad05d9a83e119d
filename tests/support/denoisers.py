"""Tiny denoisers as single files, and diffusers as the judge of what requant makes of them."""

import functools
from pathlib import Path
from typing import Any

import diffusers
import safetensors.torch
import torch

from checkpoints import Tensor, Tensors, heavy_tailed

torch.set_num_threads(1)

# The parts of Wan's names in diffusers, and in its makers' checkpoint.
WAN_NAMES = [
    ("condition_embedder.time_embedder.linear_1", "time_embedding.0"),
    ("condition_embedder.time_embedder.linear_2", "time_embedding.2"),
    ("condition_embedder.text_embedder.linear_1", "text_embedding.0"),
    ("condition_embedder.text_embedder.linear_2", "text_embedding.2"),
    ("condition_embedder.time_proj", "time_projection.1"),
    (".attn1.", ".self_attn."),
    (".attn2.", ".cross_attn."),
    (".to_out.0.", ".o."),
    (".to_", "."),
    (".ffn.net.0.proj.", ".ffn.0."),
    (".ffn.net.2.", ".ffn.2."),
    (".scale_shift_table", ".modulation"),
    ("scale_shift_table", "head.modulation"),
    ("proj_out.", "head.head."),
    (".norm2.", ".norm3."),
]


class Denoiser:
    def __init__(self, name: str) -> None:
        self.name = name
        torch.manual_seed(0)
        shared = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 64}
        model: Any
        if name == "qwen_image":
            own = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32}
            model = diffusers.QwenImageTransformer2DModel(
                axes_dims_rope=(16, 24, 24), **shared | own
            )
            self.inputs = {
                "hidden_states": torch.randn(1, 16, 16),
                "encoder_hidden_states": torch.randn(1, 5, 32),
                "timestep": torch.tensor([0.5]),
                "img_shapes": [(1, 4, 4)],
            }
        else:
            own = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 512}
            model = diffusers.WanTransformer3DModel(**shared | own)
            self.inputs = {
                "hidden_states": torch.randn(1, 4, 2, 4, 4),
                "encoder_hidden_states": torch.randn(1, 5, 32),
                "timestep": torch.tensor([500.0]),
            }
        # Rounded, so that the file in BF16 has exactly these weights.
        self.model = model.to(torch.bfloat16).to(torch.float32).eval()

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, values in self.model.state_dict().items():
            for own, original in WAN_NAMES if self.name == "wan" else []:
                name = name.replace(own, original)
            tensors[name] = values.to(torch.bfloat16)
        return tensors

    def save(self, path: Path, prefix: str = "") -> Path:
        tensors = {prefix + name: values for name, values in self.tensors().items()}
        safetensors.torch.save_file(tensors, path)
        return path

    def load(self, path: Path) -> Any:
        """As a user of diffusers loads a file of ComfyUI's or a GGUF file."""
        folder = path.with_name("config")
        self.model.save_config(folder)
        config: Any = diffusers.ComfyQuantizationConfig(compute_dtype=torch.bfloat16)
        if path.suffix == ".gguf":
            config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
        return type(self.model).from_single_file(
            str(path), config=str(folder), local_files_only=True, quantization_config=config
        )

    def run(self, model: Any, dtype: torch.dtype) -> torch.Tensor:
        inputs = {
            name: value.to(dtype) if isinstance(value, torch.Tensor) else value
            for name, value in self.inputs.items()
        }
        with torch.no_grad():
            output: torch.Tensor = model(**inputs).sample.float()
        return output

    def error_of(self, path: Path) -> float:
        """The relative error of the file's output."""
        expected = self.run(self.model, torch.float32)
        dtype = torch.float32 if path.suffix == ".gguf" else torch.bfloat16
        return float((self.run(self.load(path), dtype) - expected).norm() / expected.norm())


@functools.cache
def denoiser(name: str) -> Denoiser:
    return Denoiser(name)


def matrices(*names: str, rows: int = 32, columns: int = 256) -> Tensors:
    """A file that has only the names of a model."""
    return {name: Tensor.of(heavy_tailed(name, rows, columns), "BF16") for name in names}
