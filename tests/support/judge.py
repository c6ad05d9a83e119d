"""transformers as the judge of a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import bitsandbytes
import torch
import transformers

import bnb
from checkpoints import TORCH_NAMES, Tensor, Tensors, read_json

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

DTYPES = {getattr(torch, name): dtype for dtype, name in TORCH_NAMES.items()} | {torch.uint8: "U8"}
PROMPT = torch.arange(3, 51, 2)[None]


def from_torch(values: torch.Tensor) -> Tensor:
    data = values.detach().contiguous().view(torch.uint8).numpy().tobytes()
    return Tensor(DTYPES[values.dtype], tuple(values.shape), data)


def to_torch(tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(tensor.values()).to(getattr(torch, TORCH_NAMES[tensor.dtype]))


@dataclass(frozen=True)
class Verdict:
    logits: torch.Tensor
    weights: Tensors
    """Decoded, under the names of the unquantized source."""

    def error_against(self, other: "Verdict") -> float:
        return float((self.logits - other.logits).norm() / other.logits.norm())


def decoded(parameter: torch.Tensor) -> torch.Tensor:
    if isinstance(parameter, bitsandbytes.nn.Params4bit):
        return bnb.dequantize(parameter.data, parameter.quant_state)
    return parameter


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parts the experts that transformers joins while loading."""
    weights = {}
    for name, parameter in model.named_parameters():
        module, _, kind = name.rpartition(".")
        if kind in ("weight", "bias"):
            weights[name] = decoded(parameter)
        elif module.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for index, expert in enumerate(parameter):
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    weights[f"{module}.{index}.{part}.weight"] = matrix
    return weights


def load_and_run(folder: Path) -> Verdict:
    """Loads a folder as a user would. Every tensor must find its place, and none be missing."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values()), loading
    bnb.run_odd_shapes_portably(model)
    # The first pass unpacks compressed-tensors, but may repack bitsandbytes for the processor.
    method = read_json(folder / "config.json").get("quantization_config", {}).get("quant_method")
    before = weights_of(model) if method == "bitsandbytes" else None
    with torch.no_grad():
        logits = model(PROMPT).logits.float()
    assert logits.isfinite().all()
    weights = before or weights_of(model)
    return Verdict(logits, {name: from_torch(values) for name, values in weights.items()})
