"""Loads requant's outputs into vLLM's own model classes, on a CPU. Nothing is computed.

    micromamba create -p ENV -c conda-forge python=3.12 pip \\
        'pytorch=2.13=cpu_generic*' 'torchvision=0.28=cpu*'
    ENV/bin/pip install -r tests/requirements-vllm.txt
    ENV/bin/pip install --no-deps vllm==0.36.0 xgrammar==0.2.9
    ENV/bin/python tests/support/vllm_sweep.py [MODEL_TYPE...] [--types W4A16,FP8_DYNAMIC]

The choice of kernel is stubbed, so a GPU may still refuse a shape or a group size that loads here.
"""

import argparse
import importlib
import json
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from checkpoints import Json
from program import PROGRAM

Parameters = dict[str, torch.Tensor]

MODEL_TYPES = """llama mistral qwen2 qwen3 qwen3_next gemma2 gemma3 gemma4_text phi3 glm4 opt falcon
    gpt2 bloom mixtral qwen2_moe qwen3_moe qwen3_5_moe deepseek_v3 deepseek_v32 glm4_moe gpt_oss
    granitemoe llama4 mamba2 nemotron_h bert roberta modernbert whisper llava mistral3
    qwen2_5_vl qwen3_vl_moe"""
KERNEL_CHOICE = re.compile(r"(choose|init)_\w+_linear_kernel|select_\w+_moe_(backend|experts)")
CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn)
# Attention's cache scales have defaults, and NVFP4 experts have input scales even if unused.
OPTIONAL = re.compile(r"\.([qkv]|prob)_(scale|zero_point)$|\.w\d+_input_global_scale$")
# What published configs have, and vLLM needs, beyond transformers' defaults.
DEEPSEEK: Json = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LFM2: Json = {"block_dim": tiny.WIDTH, "conv_dim": tiny.WIDTH, "block_auto_adjust_ff_dim": False}
LFM2 |= {"block_multiple_of": 1, "block_ffn_dim_multiplier": 1}
PUBLISHED: dict[str, Json] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK,
    "glm4_moe": {"head_dim": tiny.WIDTH // 4},
    "glm4_moe_lite": DEEPSEEK | {"first_k_dense_replace": 1},
    "glm_moe_dsa": DEEPSEEK,
    "lfm2": LFM2,
    "lfm2_moe": LFM2,
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True, "num_experts": 4},
}
OWN_SETTINGS: dict[str, Json] = {
    "falcon": {"ffn_hidden_size": 4 * tiny.WIDTH},
    "llama4_text": {"moe_layers": [0, 1]},
}


def vllm(module: str) -> Any:
    """Imported late, since vLLM reads its environment as it is imported."""
    return importlib.import_module(f"vllm.{module}")


def stub_kernel(name: str) -> Any:
    if name.endswith("backend"):
        oracle = vllm("model_executor.layers.fused_moe.oracle.int_wna16")
        backend = oracle.WNA16MoEBackend.MARLIN if "wna16" in name else MagicMock()
        return lambda *_, **__: (backend, MagicMock())
    return lambda *_, **__: MagicMock(__name__="Kernel")


def start_vllm(scratch: Path) -> None:
    """As the only rank, with no network and no kernels."""
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CACHE_ROOT=str(scratch), HF_HUB_OFFLINE="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    platform = type(vllm("platforms").current_platform)
    platform.check_and_update_config = classmethod(lambda *_: None)
    choose_attention = platform.get_attn_backend_cls

    def allow_sparse(backend: Any, attn_selector_config: Any, **more: Any) -> Any:
        name = choose_attention(backend, attn_selector_config._replace(use_sparse=False), **more)
        if attn_selector_config.use_mla:
            pkgutil.resolve_name(name).get_impl_cls().is_sparse = attn_selector_config.use_sparse
        return name

    platform.get_attn_backend_cls = staticmethod(allow_sparse)
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, activation, MagicMock())
    vllm("model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
    vllm("model_executor.kernels.linear")
    vllm("model_executor.model_loader.utils")
    oracles = "model_executor.layers.fused_moe.oracle"
    for oracle in pkgutil.iter_modules(vllm(oracles).__path__):
        vllm(f"{oracles}.{oracle.name}")
    for module in [it for name, it in sys.modules.items() if name.startswith("vllm.")]:
        for name in filter(KERNEL_CHOICE.fullmatch, list(vars(module))):
            setattr(module, name, stub_kernel(name))
    alone = MagicMock(world_size=1, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    alone.device_group.size.return_value, alone.device_group.rank.return_value = 1, 0
    state = vllm("distributed.parallel_state")
    for group in ("_WORLD", "_TP", "_PP", "_DP", "_EP", "_DCP", "_PCP"):
        setattr(state, group, alone)


class WatchCopies(TorchDispatchMode):  # type: ignore[misc]
    """`copy_` would silently cast codes to float weights or to other codes, and the reverse."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[int] = set()

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.copy_.default:
            self.written.add(args[0].untyped_storage().data_ptr())
            to, source = args[0].dtype, args[1].dtype
            if to != source and (to in CODES or source in CODES):
                raise TypeError(f"a {source} tensor is copied into a {to} parameter")
        return function(*args, **(kwargs or {}))


def is_misplaced(codes: torch.Tensor, source: torch.Tensor | None) -> bool:
    """Codes that are transposed or out of order do not correlate with the source's weights."""
    if source is None or codes.dtype not in (torch.int32, torch.int8, torch.float8_e4m3fn):
        return False
    if codes.dtype == torch.int32:
        bits = 32 * codes.numel() // source.numel()
        codes = (codes[..., None] >> torch.arange(0, 32, bits)) % 2**bits
    pair = torch.stack([codes.float().flatten(), source.float().flatten()])
    return not torch.corrcoef(pair)[0, 1] > 0.8


def load(folder: Path, source: Parameters) -> Iterator[str]:
    """Yields what is wrong with the loaded model. Fills `source` if it is empty."""
    configs = vllm("config")
    settings = configs.ModelConfig(
        str(folder), skip_tokenizer_init=True, enforce_eager=True, model_impl="vllm"
    )
    config = configs.VllmConfig(model_config=settings)
    default_dtype = vllm("utils.torch_utils").set_default_torch_dtype(settings.dtype)
    with default_dtype, configs.set_current_vllm_config(config), torch.no_grad():
        model = vllm("model_executor.model_loader.utils").initialize_model(config)
        parameters = {n: it for n, it in model.named_parameters() if not OPTIONAL.search(n)}
        # A fused layer counts as loaded with any one of its parts, but then some NaN is left.
        scales = {n: it for n, it in parameters.items() if re.search("weight.*_scale$", n)}
        for scale in scales.values():
            if scale.is_floating_point():
                scale.fill_(torch.nan)
        files = sorted(folder.glob("*.safetensors"))
        weights = [item for file in files for item in load_file(file).items()]
        with WatchCopies() as copies:
            loaded = model.load_weights(iter(weights))
    aliases = model.named_parameters(remove_duplicate=False)
    # Some models do not list all that they load.
    filled = copies.written | {it.data_ptr() for name, it in aliases if name in (loaded or ())}
    for name, parameter in parameters.items():
        is_shared = name.endswith("weight_global_scale") and "w2_" not in name
        if parameter.data_ptr() not in filled and parameter.numel():
            yield f"{name} is not loaded"
        elif name in scales and parameter.float().isnan().any():
            yield f"{name} is not wholly loaded"
        elif is_shared and (parameter != parameter[..., :1]).any():
            yield f"{name} holds several scales"
        elif is_misplaced(parameter, source.get(name.removesuffix("_packed"))):
            yield f"{name} does not resemble the source's"
    if not source:
        source.update(parameters)


def fault(folder: Path, source: Parameters) -> str | None:
    try:
        faults = list(load(folder, source))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        inside = [it for it in frames if "vllm" in Path(it.filename).parts]
        place = " > ".join(f"{Path(it.filename).name}:{it.lineno}" for it in inside[-3:])
        return f"{place}: {type(error).__name__}: {' '.join(str(error).split())[:240]}"
    return f"{faults[0]} (1 of {len(faults)} faults)" if faults else None


def judge(source: Path, floats: Parameters, arguments: list[str]) -> tuple[str, str]:
    """The verdict, and its reason."""
    output = source.with_name(f"{source.name}-{len(list(source.parent.iterdir()))}")
    command = [str(PROGRAM), str(source), str(output), *arguments, "--backend", "cpu", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if process.returncode:
        verdict = "refused" if process.returncode in (1, 2) else "FAILED"
        return verdict, " ".join(process.stderr.split())[:240]
    is_claimed = "vLLM" in json.loads(process.stdout)["outputs"][0].get("loaders", [])
    if reason := fault(output, floats):
        return "FAILED" if is_claimed else "unsupported", reason
    return ("loaded", "") if is_claimed else ("unclaimed", "it loads, but requant does not say so")


def save_as_published(model_type: str, folder: Path) -> None:
    model = tiny.build(model_type)
    if model_type == "modernbert":
        model = model.model
    text = model.config.get_text_config()
    text.update(PUBLISHED.get(text.model_type, {}))
    model.save_pretrained(folder)
    tower = getattr(getattr(model.config, "vision_config", None), "model_type", None)
    file, weights = folder / "model.safetensors", {}
    for name, weight in load_file(file).items():
        if tower in ("clip_vision_model", "siglip_vision_model"):
            name = re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name)
        is_transposed = model_type == "qwen3_vl_moe" and ".experts." in name
        weights[name] = (weight.mT.contiguous() if is_transposed else weight).clone()
    save_file(weights, file, {"format": "pt"})


def sweep(model_type: str, jobs: list[list[str]]) -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, model_type)
        save_as_published(model_type, source)
        floats: Parameters = {}
        if reason := fault(source, floats):
            yield "source", "skipped", reason
            return
        for job in jobs:
            yield shlex.join(job), *judge(source, floats, job)


def main() -> int:
    parser = argparse.ArgumentParser(description="Loads requant's outputs with vLLM, on a CPU.")
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES.split())
    parser.add_argument(
        "--types", default="W4A16,FP8_DYNAMIC", help="each may be followed by flags"
    )
    options = parser.parse_args()
    jobs = [shlex.split(job) for job in options.types.split(",")]
    for model_type, own in OWN_SETTINGS.items():
        tiny.OWN_SETTINGS[model_type] = tiny.OWN_SETTINGS.get(model_type, {}) | own
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        start_vllm(Path(scratch))
        for model_type in options.model_types:
            for job, verdict, reason in sweep(model_type, jobs):
                verdicts[verdict] += 1
                print(f"{model_type} {job}: {verdict} {reason}".strip(), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return int("FAILED" in verdicts or set(verdicts) <= {"skipped", "refused"})


if __name__ == "__main__":
    sys.exit(main())
