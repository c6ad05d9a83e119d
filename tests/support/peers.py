#!/usr/bin/env python3
"""Records what llmcompressor and msModelSlim write, so that the tests need neither installed.

Run it once for each peer, with an interpreter that has that peer:

    python tests/support/peers.py llmcompressor    # llmcompressor==0.15.0
    python tests/support/peers.py msmodelslim      # msmodelslim==26.1.0

A digest is the start of the SHA-256 of a tensor's type, shape and bytes. Each line of a record has
one kind of tensor, with a digest for each linear module in alphabetical order.
"""

import argparse
import functools
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from checkpoints import Json, Model, linear_modules, read, read_json

RECORDS = Path(__file__).resolve().with_name("digests")
DIGEST_LENGTH = 10
EVERY_DTYPE = ("BF16", "F16", "F32")
MEANINGFUL_KEYS = ("type", "num_bits", "strategy", "group_size", "block_structure", "dynamic")


@dataclass(frozen=True)
class Case:
    arguments: str
    """requant's type and flags."""
    scheme: str
    """The peer's name for the same thing."""
    dtypes: tuple[str, ...] = ("BF16",)
    changes: Json = field(default_factory=dict)
    """How the weights' settings differ from those of the peer's preset."""


CHANNEL = {"strategy": "channel", "group_size": None}
ASYMMETRIC = {"symmetric": False}

CASES = {
    "llmcompressor": [
        Case("W4A16", "W4A16", EVERY_DTYPE),
        Case("W4A16 --block-size 16", "W4A16", changes={"group_size": 16}),
        Case("W4A16 --per-channel", "W4A16", changes=CHANNEL),
        Case("W4A16 --asymmetric", "W4A16_ASYM", EVERY_DTYPE),
        Case("W8A16", "W8A16", EVERY_DTYPE),
        Case("W8A16 --asymmetric", "W8A16", changes=ASYMMETRIC),
        Case("W4A8", "W4A8"),
        Case("sym_int4_rtn", "W4A16", changes=CHANNEL),
        Case("sym_int8_rtn", "W8A16", changes=CHANNEL),
        Case("asym_int4_rtn", "W4A16", changes=CHANNEL | ASYMMETRIC),
        Case("W8A8_DYNAMIC", "W8A8", EVERY_DTYPE),
        Case("W8A8_PER_TENSOR_PER_TOKEN", "W8A8", changes={"strategy": "tensor"}),
        Case("W4A4_DYNAMIC", "W4A4", changes=CHANNEL),
        Case("FP8_DYNAMIC", "FP8_DYNAMIC", EVERY_DTYPE),
        Case("FP8_BLOCK", "FP8_BLOCK", EVERY_DTYPE),
        Case("MXFP4", "MXFP4A16", EVERY_DTYPE),
        Case("W4A4_MXFP4", "MXFP4"),
        Case("MXFP6", "MXFP6A16", EVERY_DTYPE),
        Case("MXFP8", "MXFP8A16", EVERY_DTYPE),
        Case("W8A8_MXFP8", "MXFP8"),
        Case("NVFP4", "NVFP4A16", EVERY_DTYPE),
    ],
    # The scope and type of the weights, then of the activations.
    "msmodelslim": [
        Case("W8A16", "per_channel int8 per_tensor float"),
        Case("W8A8_DYNAMIC", "per_channel int8 per_token int8", EVERY_DTYPE),
        Case("W4A4_DYNAMIC", "per_channel int4 per_token int4", EVERY_DTYPE),
        Case("W8A8_MXFP8", "per_block mxfp8 per_block mxfp8", EVERY_DTYPE),
        Case("W4A4_MXFP4", "per_block mxfp4 per_block mxfp4", EVERY_DTYPE),
        Case("W4A4_MXFP4_DUALSCALE", "dual_scale mxfp4 dual_scale mxfp4", EVERY_DTYPE),
    ],
}


def runs(peer: str) -> Iterator[tuple[str, Case, Model]]:
    for case in CASES[peer]:
        for dtype in case.dtypes:
            yield f"{case.arguments} from {dtype}", case, Model(dtype, biases=True)


def digests(folder: Path, model: Model) -> dict[str, str]:
    tensors = read(folder)
    kinds: dict[str, list[str]] = {}
    for module in linear_modules(model.tensors()):
        for name, tensor in tensors.items():
            if name.startswith(f"{module}."):
                content = f"{tensor.dtype}{list(tensor.shape)}".encode() + tensor.data
                digest = hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]
                kinds.setdefault(name.removeprefix(f"{module}."), []).append(digest)
    return {kind: " ".join(kinds[kind]) for kind in sorted(kinds)}


def compressed_tensors_settings(folder: Path) -> dict[str, str]:
    config = read_json(folder / "config.json")["quantization_config"]
    (group,) = config["config_groups"].values()
    settings = {"format": config["format"]}
    for side in ("weights", "input_activations"):
        if given := group.get(side):
            words = [f"{key}={given[key]}" for key in MEANINGFUL_KEYS if given.get(key)]
            settings[side] = " ".join([*words, f"symmetric={given['symmetric']}"])
    return settings


def ascend_settings(folder: Path) -> dict[str, str]:
    """The labels, by the last part of the tensors' names."""
    (path,) = folder.glob("quant_model_description*.json")
    description = read_json(path)
    labels: dict[str, set[str]] = {}
    for name in ["model_quant_type", *read(folder)]:
        labels.setdefault(name.rpartition(".")[2], set()).add(description[name])
    return {kind: " ".join(sorted(labels[kind])) for kind in sorted(labels)}


SETTINGS = {"llmcompressor": compressed_tensors_settings, "msmodelslim": ascend_settings}


def run_llmcompressor(case: Case, source: Path, output: Path) -> None:
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from llmcompressor import model_free_ptq

    scheme = preset_name_to_scheme(case.scheme, ["Linear"])
    if case.changes:
        preset = scheme.weights.model_dump(exclude={"zp_dtype"})
        scheme.weights = QuantizationArgs(**preset | case.changes)
    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(source, output, scheme=scheme, ignore=ignore, max_workers=1, device="cpu")


@functools.cache
def allow_int4_activations() -> None:
    """msModelSlim can save W4A4_DYNAMIC, but lists no plain quantizer for its activations. They
    leave nothing in the file, so the one for int8 stands in."""
    from msmodelslim.core.quantizer.base import AutoActQuantizer
    from msmodelslim.core.quantizer.impl.minmax import ActPerTokenMinmax
    from msmodelslim.ir import int4_per_token_sym
    from msmodelslim.ir.qal.qregistry import QABCRegistry

    keys = [(int4_per_token_sym, "minmax")]
    QABCRegistry.multi_register(dispatch_key=keys, abc_type=AutoActQuantizer)(ActPerTokenMinmax)


def run_msmodelslim(case: Case, source: Path, output: Path) -> None:
    from msmodelslim.cli.__main__ import main as command_line

    allow_int4_activations()

    def side(scope: str, dtype: str) -> Json:
        method = "none" if dtype == "float" else "minmax"
        settings = {"scope": scope, "dtype": dtype, "symmetric": True, "method": method}
        dual = {"method": "dualscale", "ext": {"dual_block_size": 512}}
        return settings | dual if scope == "dual_scale" else settings

    words = case.scheme.split()
    qconfig = {"weight": side(*words[:2]), "act": side(*words[2:])}
    # MindIE-SD's own saver lacks these two.
    saver = "ascendv1" if case.arguments in ("W8A16", "W4A4_DYNAMIC") else "mindie_format"
    # It insists on a data set, which these schemes do not use.
    prompts = source.with_name("prompts.jsonl")
    prompts.write_text(json.dumps({"inputs_pretokenized": "w1 w2 w3"}) + "\n")
    spec = {
        "process": [{"type": "linear_quant", "qconfig": qconfig, "include": ["*layers.*"]}],
        "save": [{"type": f"{saver}_saver", "part_file_size": 0}],
        "dataset": str(prompts),
    }
    recipe = source.with_name("recipe.yaml")
    recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
    sys.argv = ["msmodelslim", "quant", "--model_type", "default", "--device", "cpu"]
    sys.argv += ["--model_path", str(source), "--save_path", str(output)]
    sys.argv += ["--config_path", str(recipe), "--trust_remote_code", "False"]
    command_line()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", choices=CASES)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the peer's files here")
    arguments = parser.parse_args()
    run = run_llmcompressor if arguments.peer == "llmcompressor" else run_msmodelslim
    # msModelSlim refuses files that others can read.
    os.umask(0o027)
    records = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        for name, case, model in runs(arguments.peer):
            output = folder / "-".join(name.replace("--", "").split())
            run(case, model.save(folder / f"source-{model.dtype}"), output)
            settings = SETTINGS[arguments.peer](output)
            records[name] = {"settings": settings, "tensors": digests(output, model)}
    (RECORDS / f"{arguments.peer}.json").write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
