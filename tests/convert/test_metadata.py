"""A converted file says what gguf-py would say of the model."""

import json
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest

import llama_cpp
from checkpoints import LFS_POINTER, read_json
from networks import Network

CARD = """---
license: [apache-2.0, other]
license_name: acme-1
license_link: https://example.com/licence
model_creator: Acme Labs
description: >
  Two
  lines
base_model:
- meta-llama/Llama-3.1-8B-Instruct-v0.2
- https://huggingface.co/acme/first_draft-v2
- https://example.com/weights
- gpt2
datasets: HuggingFaceFW/fineweb-edu
language:
- en
- no
pipeline_tag: text-generation
shared: &tags
\t- chat
\t- "größe: 小"
tags: *tags
model-index: [{name: nested, results: []}]
---
# Title

---
license: not this
"""
NAMES = """
    tiny gpt_oss_mxfp4 Mixtral-8x7B-Instruct-v0.1 Qwen3-0.2m-A3B-Thinking-2507 Llama-3.1-200K
    bloom-0m2-petals Phi-4-mini-128B-instruct stablelm-2-zephyr-0_2m gpt2-medium falcon-v2-1.5
    mini-coder-200k-large-200K-chat-chat 7B-first Orca--2-Q4_K_M-bf16 smol-iter3-2nd-DPO 2-3 été-x
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Network().save(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def source(requant, saved):
    return shutil.copytree(saved, requant.source)


def convert(requant, source):
    return requant.quantize(None, "Q8_0", paths=f"'{source.name}' out.gguf")["warnings"]


def general(path):
    """With types and in order, but for the two keys that quantizing adds."""
    fields = gguf.GGUFReader(path).fields.values()
    added = ("general.file_type", "general.quantization_version")
    chosen = (it for it in fields if it.name.startswith("general.") and it.name not in added)
    return {it.name: (it.types, it.contents()) for it in chosen}


def assert_says_what_gguf_py_says(requant, source):
    assert convert(requant, source) == []
    ours, peer = requant.folder / "out.gguf", requant.folder / "peer.gguf"
    weights = sum(int(it.n_elements) for it in llama_cpp.read(ours))
    metadata = gguf.Metadata.load(model_path=source, total_params=weights)
    metadata.size_label = metadata.size_label or gguf.size_label(weights, weights, 0, 0)
    for dataset in metadata.datasets or []:
        dataset["repo_url"] = dataset["repo_url"].replace(".co/", ".co/datasets/")
    writer = gguf.GGUFWriter(peer, "llama")
    writer.add_type("model")
    metadata.set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert list(general(ours).items()) == list(general(peer).items())


@pytest.mark.parametrize("name", [*NAMES.split(), "A name-7B with spaces"])
def test_a_name_is_taken_apart(requant, source, name):
    assert_says_what_gguf_py_says(requant, source.rename(source.with_name(name)))


@pytest.mark.parametrize("name", ["acme-labs/Base-0.2M", "./run-v3", "/data/runs/7"])
def test_the_name_in_the_config_comes_first_unless_it_is_a_path(requant, source, name):
    config = source / "config.json"
    config.write_text(json.dumps(read_json(config) | {"_name_or_path": name}))
    assert_says_what_gguf_py_says(requant, source.rename(source.with_name("Tuned-chat")))


@pytest.mark.parametrize(
    "card", [CARD, "---\nmodel_name: Its own\nlicense: mit\n---", "# No card\n", "---\n---\n", ""]
)
def test_the_card_and_the_sampling_settings_are_read(requant, source, card):
    (source / "README.md").write_text(card)
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.95, "min_p": None, "mirostat": 2}
    (source / "generation_config.json").write_text(json.dumps(settings | {"sequence": "top_k"}))
    assert_says_what_gguf_py_says(requant, source)


def test_what_gguf_py_misses_is_read_too(requant, source):
    card = "\ufeff---\r\nlanguage: [no, sv]\r\nversion: 1.10\r\ntags: [2024, {a: b}]\r\n---\r\n"
    (source / "README.md").write_bytes(card.encode())
    (source / "generation_config.json").write_text('{"repetition_penalty": 1.05}')
    assert convert(requant, source) == []
    metadata = llama_cpp.metadata(requant.folder / "out.gguf")
    assert metadata["general.languages"] == ["no", "sv"]
    assert metadata["general.version"] == "1.10"
    assert metadata["general.tags"] == ["2024"]
    assert metadata["general.sampling.penalty_repeat"] == np.float32(1.05)


@pytest.mark.parametrize("card", ["\n \n---\nlicense: mit\n---\n", "---\rlicense: mit\r---\r"])
def test_a_card_is_found_where_huggingface_hub_finds_it(requant, source, card):
    (source / "README.md").write_bytes(card.encode())
    assert convert(requant, source) == []
    expected = huggingface_hub.ModelCard((source / "README.md").read_text()).data.license
    assert llama_cpp.metadata(requant.folder / "out.gguf")["general.license"] == expected == "mit"


BROKEN = {
    "pointer": ("README.md", LFS_POINTER, "Git LFS"),
    "syntax": ("README.md", b"---\nlicense: [mit\n---\n", "not YAML"),
    "list": ("README.md", b"---\n- mit\n---\n", "not a mapping"),
    "latin-1": ("README.md", b"---\nlicense: \xe9\n---\n", "UTF-8"),
    "long": ("README.md", b"---\n" + b"# comment\n" * 500_000 + b"---\n", "4 MiB"),
    "aliases": ("README.md", f"---\n{BOMB}---\n".encode(), "too large"),
    "deep": ("README.md", b"---\na:\n" + b"- " * 100_000 + b"x\n---\n", "deeply nested"),
    "json": ("generation_config.json", b"{", "not a JSON object"),
    "setting": ("generation_config.json", b'{"top_k": 1e99}', "top_k"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_is_only_a_warning(requant, source, case):
    name, content, cause = BROKEN[case]
    (source / name).write_bytes(content)
    (warning,) = convert(requant, source)
    assert name in warning and cause in warning
    assert llama_cpp.metadata(requant.folder / "out.gguf")["general.name"] == "In"


@pytest.mark.parametrize("name", ["README.md", "generation_config.json"])
def test_no_output_replaces_a_file_that_was_read(requant, source, name):
    (source / "README.md").write_text(CARD)
    assert "input" in requant.refuse("Q8_0", paths=f"in in/{name}")
