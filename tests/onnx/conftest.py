from pathlib import Path

import pytest

from onnx_tools import Requant


@pytest.fixture
def requant(tmp_path: Path) -> Requant:
    return Requant(tmp_path)
