"""Every test here gives a tokenizer to the same model."""

import pytest

from networks import Network
from vocabularies import (
    ROWS,
)

LLAMA = Network(settings={"vocab_size": ROWS})


@pytest.fixture
def folder(requant):
    """A Llama with no tokenizer, whose embedding has a few rows to spare."""
    LLAMA.model.save_pretrained(requant.source)
    return requant.source
