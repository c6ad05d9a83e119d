import gc
from pathlib import Path

import pytest

pytest.register_assert_rewrite(
    "adapters", "families", "judge", "llama_cpp", "onnx_tools", "program"
)

from program import Requant, skip  # noqa: E402 (the rewrite applies only to later imports)


def pytest_collection_finish() -> None:
    """Spares the garbage collector the million objects that PyTorch and transformers import."""
    gc.freeze()


@pytest.fixture
def requant(tmp_path: Path) -> Requant:
    return Requant(tmp_path)


@pytest.fixture(scope="session")
def adapter(tmp_path_factory: pytest.TempPathFactory) -> None:
    if not Requant(tmp_path_factory.getbasetemp()).json("devices")["devices"]:
        skip("tests that need a GPU adapter, of which there is none")
