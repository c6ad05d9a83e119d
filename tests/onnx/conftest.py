from pathlib import Path

import pytest

pytest.register_assert_rewrite("tools")

from tools import Requant  # noqa: E402 (the rewrite applies only to later imports)


@pytest.fixture
def requant(tmp_path: Path) -> Requant:
    return Requant(tmp_path)
