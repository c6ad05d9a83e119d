import json
import os
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tools")

from tools import PROGRAM, Requant  # noqa: E402 (the rewrite applies only to later imports)


@pytest.fixture
def requant(tmp_path: Path) -> Requant:
    return Requant(tmp_path)


@pytest.fixture(scope="session")
def adapter() -> None:
    listing = subprocess.run([PROGRAM, "devices", "--json"], capture_output=True, check=True)
    if not json.loads(listing.stdout)["devices"]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("skipped: tests that need a GPU adapter, of which there is none")
