"""`hf:owner/name/path/model.onnx`, against a hub that the test runs."""

import json
import os
from pathlib import Path
from unittest import mock

import onnx
import pytest

from hub import REPOSITORY, serving
from onnx_models import matmuls, weights, with_constant_nodes
from program import FAILED_JOB, WRONG_USAGE, run

MODEL = f"hf:{REPOSITORY}/onnx/model.onnx"
DATA = "onnx/weights_data"


@pytest.fixture
def hub(tmp_path_factory):
    with serving({"onnx/other.onnx": b""}) as hub:
        environment = hub.environment(tmp_path_factory.mktemp("home"))
        with mock.patch.dict(os.environ, environment, clear=True):
            yield hub


def publish(requant, hub, storage):
    """Saves the same files in the folder `onnx` and on the hub, and returns their names."""
    model = matmuls(weights(256, 256, seed=seed) for seed in range(3))
    folder = requant.folder / "onnx"
    folder.mkdir()
    onnx.save(
        with_constant_nodes(model) if storage == "constants" else model,
        folder / "model.onnx",
        save_as_external_data=storage == "external",
        location=Path(DATA).name,
    )
    files = {f"onnx/{path.name}": path.read_bytes() for path in folder.iterdir()}
    hub.files |= files
    return set(files)


@pytest.mark.parametrize("storage", ["initializers", "constants", "external"])
def test_the_graph_comes_first_and_then_the_weights(requant, hub, storage):
    names = publish(requant, hub, storage)
    for command in ("inspect {} --json", "{} out.onnx int4 --dry-run --json"):
        hub.requests.clear()
        remote, local = (
            json.loads(run(requant.folder, command.format(model)).stdout)
            | {"input": "", "seconds": 0}
            for model in (MODEL, "onnx/model.onnx")
        )
        assert remote == local
        assert hub.bytes_asked_for() < 256 * 256
    run(requant.folder, f"{MODEL} out.onnx int4 --backend cpu")
    assert hub.fetched() == names
    run(requant.folder, "onnx/model.onnx local/out.onnx int4 --backend cpu")
    ours, local = (requant.folder / name for name in ("out.onnx", "local/out.onnx"))
    assert ours.read_bytes() == local.read_bytes()


def test_with_no_ranges_only_a_real_run_fetches_weights_that_lie_in_the_graph(requant, hub):
    publish(requant, hub, "initializers")
    hub.knows_ranges = False
    assert "needs the weights" in run(requant.folder, f"inspect {MODEL}", WRONG_USAGE).stderr
    run(requant.folder, f"{MODEL} int4 --backend cpu")
    assert (requant.folder / "model-int4.onnx").is_file()


def test_missing_external_data_is_named(requant, hub):
    publish(requant, hub, "external")
    del hub.files[DATA]
    message = run(requant.folder, f"{MODEL} out.onnx int4", FAILED_JOB).stderr
    assert f"{MODEL}: its graph names weights_data, which the repository lacks" in message


def test_the_data_may_be_in_the_store_that_python_shares_between_repositories(requant, hub):
    publish(requant, hub, "external")
    run(requant.folder, f"{MODEL} out.onnx int4 --backend cpu")
    cache = Path(os.environ["HF_HOME"], "hub")
    blob = cache / "models--acme--Tiny-chat/blobs" / hub.etag(DATA)
    (cache / "blobs/ab").mkdir(parents=True)
    blob.rename(cache / "blobs/ab/abcd")
    blob.symlink_to("../../blobs/ab/abcd")
    hub.requests.clear()
    run(requant.folder, f"{MODEL} out.onnx int4 --backend cpu")
    assert hub.fetched() == set()
