"""Quantizes a tiny model of every type in model_types.txt, and has transformers load and run it.

tests/support/sweep.py [MODEL_TYPE ...] [--types W8A16,FP8_DYNAMIC,nf4]

An output has to load rightly, or be refused, or carry a warning. The remedy that a refusal or a
warning names is tried too.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers

import bnb
import judge
import tiny
from checkpoints import read_json
from program import Requant

LIST = Path(__file__).parents[2] / "src" / "model" / "anatomy" / "model_types.txt"
MODEL_TYPES = re.findall(r"^[a-z]\S*", LIST.read_text(), re.MULTILINE)
TYPES = ["W8A16", "FP8_DYNAMIC", "nf4"]
REMEDY = re.compile(
    r"--exclude (experts|'.*')|--block-size \d+|--per-channel|(?<=choose )\w+|(?<=only as )nf4"
)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(1e-9))


def assert_loads(folder: Path, source: Any, bound: float) -> None:
    """Each weight has to be within the bound of the source's, and the output near."""
    model, loading = tiny.auto_class(source.config.model_type).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values()), loading
    bnb.run_odd_shapes_portably(model)
    # The first pass unpacks compressed-tensors, but may repack bitsandbytes for the processor.
    weights = {name: judge.decoded(it).clone() for name, it in model.named_parameters()}
    error = distance(tiny.run(model), tiny.run(source))
    if read_json(folder / "config.json")["quantization_config"]["quant_method"] != "bitsandbytes":
        weights = dict(model.named_parameters())
    for name, expected in source.named_parameters():
        module, _, kind = name.rpartition(".")
        if isinstance(source.get_submodule(module), transformers.Conv1D) and kind == "weight":
            is_replaced = not isinstance(model.get_submodule(module), transformers.Conv1D)
            expected = expected.T if is_replaced else expected
        if name in weights or "experts" not in name:
            assert distance(weights[name], expected) <= bound, name
    # Rounding may send a token to other experts.
    assert error < 0.4 + 2 * bound, f"the output is {error:.2f} off"


def outcome(requant: Requant, source: Any, arguments: str, may_retry: bool = True) -> str:
    """Fails if the output of the saved `source` is wrong."""
    shutil.rmtree(requant.output, ignore_errors=True)
    command = requant.command(f"in out {arguments} --backend cpu")
    process = subprocess.run(command, cwd=requant.folder, capture_output=True, text=True)
    said, bound = process.stderr, 0.15 if "4" in arguments.split()[0] else 0.06
    assert process.returncode in (0, 1), said
    if "loads in transformers" in said:
        assert "no test has loaded" not in said, said
        assert_loads(requant.output, source, bound)
        return "loads"
    if remedy := REMEDY.search(said):
        assert may_retry, said
        is_flag = remedy[0].startswith("--")
        mended = f"{arguments} {remedy[0]}" if is_flag else remedy[0]
        assert outcome(requant, source, mended, may_retry=False) != "refused", said
    else:
        assert "nothing to quantize" in said, said
    return "refused" if process.returncode else "warns"


def save(requant: Requant, model_type: str) -> Any:
    """Returns the model as transformers loads it, which keeps some weights in F32."""
    tiny.build(model_type).save_pretrained(requant.source)
    return tiny.auto_class(model_type).from_pretrained(requant.source)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES, metavar="MODEL_TYPE")
    parser.add_argument("--types", type=lambda it: it.split(","), default=TYPES)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for model_type in arguments.model_types:
        with tempfile.TemporaryDirectory() as folder:
            requant = Requant(Path(folder))
            source = save(requant, model_type)
            for type_name in arguments.types:
                try:
                    result, cause = outcome(requant, source, type_name), ""
                except Exception as error:
                    result, cause = "WRONG", repr(error)[:200]
                counts[result] += 1
                print(model_type, type_name, result, cause, flush=True)
    print(dict(counts))
    sys.exit(counts["WRONG"] > 0 or counts["refused"] > counts.total() / 10)


if __name__ == "__main__":
    main()
