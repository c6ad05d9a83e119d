"""A name that requant chose never takes the place of another model's file."""

import subprocess

import onnx
import pytest

from onnx_models import build, weights
from program import FAILED_JOB, PROGRAM

GRAPH = "(float[M, 64] x) => (float[M, 32] y) { h = MatMul(x, w)  y = Add(h, b) }"


@pytest.mark.parametrize("type_name", ["int2", "nf4", "int8-dynamic", "fp16", "q4f16"])
def test_two_models_of_one_name_do_not_share_an_output(tmp_path, type_name):
    def quantize(name, w, b):
        (tmp_path / name).mkdir()
        onnx.save(build(GRAPH, w=w, b=b), tmp_path / name / "model.onnx")
        job = [str(PROGRAM), f"{name}/model.onnx", "out/", type_name, "--backend", "cpu"]
        return subprocess.run(job, cwd=tmp_path, capture_output=True, text=True)

    w, b = weights(64, 32), weights(32)
    for name in ("first", "again"):
        assert quantize(name, w, b).returncode == 0
    for run in (quantize("other", weights(64, 32, seed=1), b), quantize("tuned", w, 1.01 * b)):
        assert run.returncode == FAILED_JOB and "another model" in run.stderr
