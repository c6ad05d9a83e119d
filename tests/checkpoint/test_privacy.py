"""An output holds nothing of the user's but the model, and replaces nothing else of theirs."""

import json
import shutil

import pytest

import llama_cpp
import texts
from checkpoints import Tensor, edit_json, join_file, read, read_json, split_file, write
from networks import Network
from program import contents, visible

SECRET = "NotForPublication"
NETWORK = Network(hidden=128, intermediate=128, layers=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return NETWORK.save(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def source(requant, saved):
    return shutil.copytree(saved, requant.source)


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def assert_no_leak(path):
    files = contents(path) if path.is_dir() else {path.name: path.read_bytes()}
    assert [name for name, data in files.items() if SECRET.encode() in data] == []


# Links


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "generation_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "additional_chat_templates",
    ],
)
def test_a_link_out_of_the_folder_is_refused(requant, source, name):
    put(source, {"chat_template.jinja": "a", "additional_chat_templates/tools.jinja": "b"})
    (source / name).symlink_to((source / name).rename(requant.folder / "private"))
    for job, output in (("Q8_0", "out.gguf"), ("W8A16", "out")):
        message = requant.refuse(job, paths=f"in {output}")
        assert name in message and "outside the model's folder" in message


def test_a_card_or_a_folder_that_a_link_reaches_is_not_taken(requant, source):
    put(requant.folder, {"private/README.md": f"---\ndescription: {SECRET}\n---\n"})
    (source / "docs").symlink_to("../private")
    assert "docs/" in requant.quantize(None, "W8A16")["warnings"][-1]
    assert_no_leak(requant.output)
    (source / "README.md").symlink_to("docs/README.md")
    assert "README.md" in requant.refuse("W8A16")
    (warning,) = requant.quantize(None, "Q8_0", "in out.gguf")["warnings"]
    assert "README.md" in warning
    assert_no_leak(requant.folder / "out.gguf")


def test_links_within_the_folder_and_to_the_cache_s_shared_blobs_are_followed(requant, source):
    requant.quantize(None, "Q8_0", "in plain.gguf")
    repository = requant.folder / "hub" / "models--me--tiny"
    for folder in (repository / "blobs", repository / "snapshots", repository.parent / "blobs/ab"):
        folder.mkdir(parents=True)
    (source / "model.safetensors").rename(repository.parent / "blobs/ab/abcd")
    (repository / "blobs" / "1234").symlink_to("../../blobs/ab/abcd")
    (source / "model.safetensors").symlink_to(repository / "blobs" / "1234")
    (source / "tokenizer.json").symlink_to((source / "tokenizer.json").rename(source / ".real"))
    requant.quantize(None, "Q8_0", "in linked.gguf")
    files = contents(requant.folder)
    assert files["linked.gguf"] == files["plain.gguf"]


# Files


def test_only_what_belongs_to_a_model_is_copied(requant, source):
    edit_json(source / "config.json", auto_map={"AutoModel": "me/tiny--net.Net"})
    own = {
        "net.py": "from .blocks.attention import Attention\nfrom . import rope\n",
        "blocks/__init__.py": "",
        "blocks/attention.py": "from ..kernels import fused\n",
        "kernels.py": "",
        "rope.py": "",
        "LICENSE-Apache-2.0": "terms",
        "preprocessor_config.json": {},
        "qformer_tokenizer/vocab.txt": "a",
        "modules.json": [{"path": "2_Dense"}],
        "2_Dense/model.safetensors": "weights",
    }
    others = [
        "train.jsonl",
        "train.py",
        "training_config.json",
        "trainer_state.json",
        "notes.txt",
        "vocab_eval.csv",
        "wandb/debug.log",
        "runs/events.out.tfevents",
        "checkpoint-500/config.json",
        "blocks/scratch.py",
        "1_epoch/model.safetensors",
        "2_Dense/eval.csv",
        "data/tokenizer.json",
    ]
    expected = set(visible(source)) | set(own)
    put(source, own | dict.fromkeys(others, SECRET))
    warning = requant.quantize(None, "W8A16")["warnings"][-1]
    assert set(visible(requant.output)) == expected
    assert all(name in warning for name in ("train.jsonl", "wandb/", "blocks/scratch.py"))


def test_a_git_lfs_pointer_is_not_copied(requant, source):
    put(source, {"tokenizer.model": "version https://git-lfs.github.com/spec/v1\n"})
    assert "tokenizer.model: it is a Git LFS pointer" in requant.refuse("W8A16")


# Paths


@pytest.mark.parametrize(
    "folder", [f"/mnt/{SECRET}/", f"~/{SECRET}/", f"D:\\{SECRET}\\", f"\\\\nas\\{SECRET}\\"]
)
def test_a_path_that_a_trainer_recorded_loses_its_folders(requant, source, folder):
    edit_json(source / "config.json", _name_or_path=f"{folder}base", teacher={"at": [f"{folder}a"]})
    texts_for_the_model = {"extra_special_tokens": ["/a/b"], "chat_template": "/no/think"}
    edit_json(source / "tokenizer_config.json", vocab_file=f"{folder}v.txt", **texts_for_the_model)
    header, data = split_file(source / "model.safetensors")
    header["__metadata__"]["data"] = f"{folder}train"
    join_file(source / "model.safetensors", header, data)
    card = "---\nbase_model: {0}base\n---\nFrom [{0}base]({0}base) on `{1}set`. Run /path/to/it."
    put(source, {"README.md": card.format(folder, f"/home/{SECRET}/")})

    requant.quantize(None, "W8A16")
    assert_no_leak(requant.output)
    assert read_json(requant.output / "config.json")["_name_or_path"] == "base"
    settings = read_json(requant.output / "tokenizer_config.json")
    assert settings.items() >= (texts_for_the_model | {"vocab_file": "v.txt"}).items()
    assert (requant.output / "README.md").read_text() == card.format("", "")
    requant.quantize(None, "Q8_0", "in out.gguf")
    assert_no_leak(requant.folder / "out.gguf")


def test_an_absolute_path_is_stored_as_its_file_name(requant, source):
    def stored(job, paths="in out.gguf"):
        requant.quantize(None, job, paths)
        keys = llama_cpp.metadata(requant.folder / paths.split()[1])
        return [keys.get(f"quantize.imatrix.{key}") for key in ("file", "dataset")]

    private, sample = requant.folder / SECRET, "--chunks 1 --context 32"
    put(private, {"text.txt": texts.text(100)})
    requant.run(f"calibrate in {private}/text.txt -o {private}/my.imatrix {sample} --backend cpu")
    assert_no_leak(private / "my.imatrix")
    assert stored(f"Q4_0 --imatrix {private}/my.imatrix") == ["my.imatrix", "text.txt"]
    assert stored(f"Q4_0 --imatrix {SECRET}/my.imatrix")[0] == f"{SECRET}/my.imatrix"
    assert stored(f"Q4_0 --calibration {private}/text.txt {sample}")[0] == "text.txt"
    stored(f"F16 --override-kv quantize.imatrix.file=str:{private}/old.dat")
    assert stored("Q8_0", "out.gguf again.gguf")[0] == "old.dat"


# Earlier outputs


def tuned(source, folder):
    """As a merged LoRA is: the same but for a small change to one matrix."""
    file = shutil.copytree(source, folder) / "model.safetensors"
    name = "model.layers.0.self_attn.q_proj.weight"
    values = NETWORK.model.state_dict()[name].numpy()
    write(file, read(file) | {name: Tensor.of(values + 0.01 * values.T, "F32")})


@pytest.mark.parametrize(
    ("job", "name"), [("Q4_0", "in-Q4_0.gguf"), ("F16", "in-F16.gguf"), ("W4A16", "in-W4A16")]
)
def test_a_chosen_name_replaces_only_the_same_model(requant, source, job, name):
    tuned(source, requant.folder / "other" / "in")
    # A list of types makes a folder of the output, and Q8_0 makes GGUF of them all.
    job += ",Q8_0" if name.endswith(".gguf") else ",W8A16"
    for effort in ("fast", "high", "reference", "reference"):
        requant.quantize(None, f"{job} --effort {effort}")
    assert "another model" in requant.refuse(job, paths="other/in out")
    assert (
        "another model"
        in requant.quantize(None, f"{job} --dry-run", "other/in out")["warnings"][-1]
    )
    before = contents(requant.output)
    requant.quantize(None, job.split(",")[0], f"other/in out/{name}")
    assert contents(requant.output) != before


def test_two_gguf_files_in_one_folder_do_not_share_their_default_output(requant, source):
    tuned(source, requant.folder / "tuned")
    for name in ("in", "tuned"):
        requant.quantize(None, "F16", f"{name} {name}.gguf")
    for _ in range(2):
        requant.quantize(None, "Q4_K_M", "in.gguf")
    assert "ggml-model-Q4_K_M.gguf" in requant.refuse("Q4_K_M", paths="tuned.gguf")


@pytest.mark.parametrize("flags", ["", "--resume"])
@pytest.mark.parametrize("name", ["README.md", "config.json"])
def test_a_file_that_the_user_has_rewritten_stops_the_next_run(requant, source, name, flags):
    put(source, {"README.md": "The source's card."})
    requant.quantize(None, f"W8A16 {flags}")
    put(requant.output, {name: "The writer's card."})
    assert f"{name} has changed" in requant.refuse(f"W4A16 {flags}")
    (requant.output / name).unlink()
    requant.quantize(None, f"W4A16 {flags}")


def test_a_manifest_with_only_names_still_opens_and_protects_the_card(requant, source):
    def write_as_before():
        requant.quantize(None, "W8A16", "in")
        files = sorted(visible(output))
        put(output, {".requant.json": {"version": 1, "files": files}})

    output = requant.folder / "in-W8A16"
    put(source, {"README.md": "The source's card."})
    write_as_before()
    write_as_before()
    put(output, {"README.md": "My own card."})
    assert "README.md has changed" in requant.refuse("W8A16", paths="in")


def test_a_path_inside_a_value_of_a_card_loses_its_folders(requant, source):
    card = rf"""---
license_link: file:///home/{SECRET}/LICENSE
output_dir: /home/{SECRET}
description: Trained on /workspace/{SECRET}/train.jsonl today
tags:
- base_model:adapter:/data/{SECRET}/base
- base_model:adapter:C:\Users\{SECRET}\base
- base_model:adapter:/mnt/My Drive/{SECRET}/base
- https://example.org/data/set
---
"""
    put(source, {"README.md": card})
    for job, output in (("Q8_0", "out.gguf"), ("W8A16", "out")):
        requant.quantize(None, job, f"in {output}")
        assert_no_leak(requant.folder / output)
    tags = llama_cpp.metadata(requant.folder / "out.gguf")["general.tags"]
    assert tags == ["base_model:adapter:base"] * 3 + ["https://example.org/data/set"]


def test_a_published_report_has_only_the_folders_that_tell_models_apart(requant, source):
    for folder in ("a", "b"):
        requant.quantize(None, "Q8_0", f"in {SECRET}/{folder}/")
    requant.quantize(None, "Q4_0", "in own.gguf")
    models = f"{SECRET}/a/in-Q8_0.gguf {requant.folder}/{SECRET}/b/in-Q8_0.gguf own.gguf"
    table = requant.run(f"compare in {models} --markdown --html page.html").stdout
    assert_no_leak(requant.folder / "page.html")
    names = [row.split(" | ")[0] for row in table.splitlines()[2:-2]]
    assert names == [r"| a/in-Q8\_0.gguf", r"| b/in-Q8\_0.gguf", "| own.gguf"]


def test_a_pruned_model_replaces_its_own_output(requant):
    Network(hidden=128, intermediate=128).save(requant.source)
    for _ in range(2):
        requant.quantize(None, "Q8_0 --prune-layers 0", paths="in")
