"""Each test has a hub of its own on 127.0.0.1, and an empty cache."""

import os
from unittest import mock

import pytest

from downloads import TEMPLATE
from hub import serving
from networks import Network
from program import Requant, contents, write_files


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    network = Network()
    sizes = {"whole": "1GB", "sharded": "200KB"}
    return {it: contents(network.save(tmp_path_factory.mktemp(it), sizes[it])) for it in sizes}


@pytest.fixture(scope="module")
def gguf_files(saved, tmp_path_factory):
    requant = Requant(tmp_path_factory.mktemp("gguf"))
    write_files(requant.source, saved["whole"])
    requant.quantize(None, "F32", paths="in out/tiny-F32.gguf")
    requant.quantize(None, "F32 --split-max-size 200K", paths="in out/F32/tiny.gguf")
    return contents(requant.output)


@pytest.fixture(autouse=True)
def hub(saved, home):
    files = saved["whole"] | {TEMPLATE: b"{{ messages[0].content }}"}
    with serving(files) as hub, mock.patch.dict(os.environ, hub.environment(home), clear=True):
        yield hub


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")
