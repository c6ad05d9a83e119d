"""Measures what the linear layers of any PyTorch model take in, for `requant --stats FILE`.

For a language model: python collect_stats.py MODEL TEXT FILE [--moments]

For any other, run it as usual under a collector. Only W8A8_TIMESTEP needs the steps:

    collector = Collector(denoiser)
    for step, time in enumerate(timesteps):
        collector.step = step
        latents = denoiser(latents, time)
    collector.save("stats.safetensors")
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

CHUNK_LEN = 512
SPARE_TOKENS = 16


class Tally:
    """The inputs of one layer."""

    def __init__(self, columns: int, moments: bool) -> None:
        self.count = 0
        self.squares = torch.zeros(columns, dtype=torch.float64)
        self.products = torch.zeros(columns, columns) if moments else None
        self.ranges: dict[int, torch.Tensor] = {}

    def add(self, inputs: torch.Tensor, step: int) -> None:
        x = inputs.detach().reshape(-1, len(self.squares)).float()
        if not len(x):
            return
        self.count += len(x)
        self.squares += x.square().sum(0).cpu()
        if self.products is not None:
            self.products += (x.T @ x).cpu()
        extremes = torch.stack(x.aminmax(dim=0)).cpu()
        both = torch.cat([extremes, self.ranges.get(step, extremes)])
        self.ranges[step] = torch.stack(both.aminmax(dim=0))

    def tensors(self, steps: list[int]) -> dict[str, torch.Tensor]:
        # A layer that sat out a step gets the range of all the others.
        overall = torch.stack(torch.cat(list(self.ranges.values())).aminmax(dim=0))
        least, greatest = torch.stack([self.ranges.get(step, overall) for step in steps], dim=1)
        tensors = {
            "mean_square": self.squares / self.count,
            "min": least.squeeze(0),
            "max": greatest.squeeze(0),
            "count": torch.tensor([self.count]),
        }
        if self.products is not None:
            tensors["moments"] = self.products / self.count
        return tensors


def first_projection(experts: Any) -> str:
    """The parameter that reads the experts' input. Nemotron's experts have no gate."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"


class Collector:
    """Hooks every nn.Linear, and transformers' Conv1D and fused experts.

    GPTQ needs the moments: 4 K² bytes for K inputs.
    """

    def __init__(self, model: torch.nn.Module, moments: bool = False) -> None:
        self.step = 0
        self.moments = moments
        self.tallies: dict[str, Tally] = {}
        # Each module of experts with a few of its tokens, for any expert that never gets one.
        self.spare: dict[str, tuple[Any, torch.Tensor]] = {}
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
                module.register_forward_pre_hook(partial(self.on_linear, name))
            elif hasattr(module, "_apply_gate") and hasattr(module, first_projection(module)):
                module.register_forward_pre_hook(partial(self.on_experts, name))

    def add(self, name: str, x: torch.Tensor) -> None:
        if name not in self.tallies:
            self.tallies[name] = Tally(x.shape[-1], self.moments)
        self.tallies[name].add(x, self.step)

    def on_linear(self, name: str, _: object, inputs: tuple[torch.Tensor, ...]) -> None:
        self.add(name, inputs[0])

    def on_experts(self, name: str, experts: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        x, top_k = inputs[:2]
        self.spare.setdefault(name, (experts, x[:SPARE_TOKENS].detach()))
        for expert in top_k.unique().tolist():
            self.add_expert(name, experts, expert, x[(top_k == expert).any(-1)])

    def add_expert(self, name: str, experts: Any, expert: int, x: torch.Tensor) -> None:
        first = first_projection(experts)
        weight = getattr(experts, first)[expert].detach()
        projected = x @ (weight if experts.is_transposed else weight.T)
        if experts.has_bias:
            projected += getattr(experts, f"{first}_bias")[expert].detach()
        activate = experts.act_fn if first == "up_proj" else experts._apply_gate
        self.add(f"{name}.{first}.{expert}", x)
        self.add(f"{name}.down_proj.{expert}", activate(projected))

    def save(self, path: Path | str) -> None:
        for name, (experts, x) in self.spare.items():
            for expert in range(len(experts.down_proj)):
                if f"{name}.down_proj.{expert}" not in self.tallies:
                    self.add_expert(name, experts, expert, x)
        steps = sorted({step for tally in self.tallies.values() for step in tally.ranges})
        tensors = {
            f"{module}.{name}": values.float().clone()
            for module, tally in self.tallies.items()
            if tally.count
            for name, values in tally.tensors(steps).items()
        }
        save_file(tensors, path, metadata={"requant.stats": "1"})


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description="Writes a file for `requant --stats`.")
    for name in ("model", "text", "file"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--moments", action="store_true", help="also what GPTQ needs")
    parser.add_argument("--chunks", type=int, default=128, help=f"of {CHUNK_LEN} tokens, at most")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig")
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    collector = Collector(model, options.moments)
    with torch.no_grad():
        for chunk in ids.split(CHUNK_LEN, dim=1)[: options.chunks]:
            model(chunk)
    collector.save(options.file)


if __name__ == "__main__":
    main()
