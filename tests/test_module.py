"""The Python module, laid out as pip installs the wheel."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

from program import PROGRAM

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "samples" / "tiny-llama-bf16.gguf"


@pytest.fixture
def module(tmp_path, monkeypatch):
    site = tmp_path / "environment" / "site-packages"
    shutil.copytree(ROOT / "python", site)
    (site.parent / "requant").symlink_to(PROGRAM)
    (site / "requant-0.dist-info").mkdir()
    (site / "requant-0.dist-info" / "METADATA").write_text("Name: requant\nVersion: 0\n")
    (site / "requant-0.dist-info" / "RECORD").write_text("requant/__init__.py,,\n../requant,,\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    yield importlib.import_module("requant")
    del sys.modules["requant"]


def test_keywords_are_flags(module, requant):
    report = module.quantize(
        SAMPLE,
        "-module.gguf",
        "Q4_K_M",
        tensor_type=["ffn_up=q8_0", "attn_q=q5_0"],
        leave_output_tensor=True,
        pure=False,
        imatrix=None,
        threads=1,
        backend="cpu",
    )
    flags = "--tensor-type ffn_up=q8_0 --tensor-type attn_q=q5_0 --leave-output-tensor"
    requant.quantize(None, f"Q4_K_M {flags}", f"{SAMPLE} program.gguf")
    assert Path(report["outputs"][0]["path"]).read_bytes() == Path("program.gguf").read_bytes()


def test_every_command(module):
    quick = {"chunks": 1, "context": 32, "backend": "cpu"}
    module.calibrate(SAMPLE, "imatrix.gguf", **quick)
    report = module.quantize(SAMPLE, "out", ["Q8_0", "IQ2_M"], imatrix=Path("imatrix.gguf"))
    paths = [output["path"] for output in report["outputs"]]
    assert module.inspect(paths[0])["types"][0]["type"] == "Q8_0"
    fine, coarse = module.compare(SAMPLE, *paths, text=True, **quick)["models"]
    assert fine["predictions"]["kld"] < coarse["predictions"]["kld"]
    assert module.release(SAMPLE, "folder", "Q8_0", **quick)["upload"][:2] == ["hf", "upload"]


@pytest.mark.parametrize(
    ("model", "options", "kind", "path"),
    [
        ("types", {}, "read", "types"),
        (SAMPLE, {"no_such_option": 1}, "usage", None),
        (ROOT / "README.md", {}, "input", str(ROOT / "README.md")),
    ],
)
def test_an_error_has_its_kind(module, model, options, kind, path):
    with pytest.raises(module.Error) as raised:
        module.quantize(model, "out.gguf", "Q8_0", **options)
    assert (raised.value.kind, raised.value.path) == (kind, path)
