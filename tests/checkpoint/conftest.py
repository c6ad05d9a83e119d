import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("judge", "llama_cpp", "program")

from program import Requant  # noqa: E402 (the rewrite applies only to later imports)


@pytest.fixture
def requant(tmp_path: Path) -> Requant:
    return Requant(tmp_path)


@pytest.fixture(scope="session")
def adapter(tmp_path_factory: pytest.TempPathFactory) -> None:
    if not Requant(tmp_path_factory.getbasetemp()).json("devices")["devices"]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("skipped: tests that need a GPU adapter, of which there is none")
