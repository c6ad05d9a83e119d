from pathlib import Path

import pytest

pytest.register_assert_rewrite("judge", "program")

from program import Requant  # noqa: E402 (the rewrite applies only to later imports)


@pytest.fixture
def requant(tmp_path: Path) -> Requant:
    return Requant(tmp_path)
