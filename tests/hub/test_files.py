"""What an `hf:` name downloads, and where it goes."""

import contextlib
import copy
import json
import os
import pty
import subprocess
import sys

import peft
import pytest
import torch

import llama_cpp
import texts
from checkpoints import LFS_POINTER
from downloads import FOLDER, MODEL, TEMPLATE, WEIGHTS, cached, fetch, refuse
from hub import REPOSITORY
from networks import Network, normal
from program import FAILED_JOB, WRONG_USAGE, contents, write_files
from search_models import EMBEDDERS, WIDTH, dense, pooling, unigram_model


def test_only_the_needed_files_are_fetched_and_only_once(requant, hub, home, saved):
    extras = "README.md LICENSE chat_template.jinja merges.txt 1_Pooling/config.json"
    needed = saved["sharded"] | {name: name.encode() for name in extras.split()}
    needed["additional_chat_templates/tool use#1.jinja"] = b"{{ tools }}"
    needed["NOTICE"] = b""
    others = """pytorch_model.bin pytorch_model.bin.index.json model.gguf onnx/model.onnx
        onnx/config.json original/tokenizer.model original/model.safetensors tokenizer.onnx
        consolidated.safetensors consolidated.safetensors.index.json model.fp16.safetensors
        trainer_state.json logo.png .gitattributes"""
    hub.files = needed | dict.fromkeys(others.split(), b"unwanted")
    needed["1_Pooling/config.json"] = hub.files["1_Pooling/config.json"] = b"{}"
    requant.quantize(None, "BF16", paths=f"{MODEL} out")
    assert hub.fetched() == set(needed) - {"NOTICE"}
    assert cached(home, hub) == needed
    requant.run(f"inspect {MODEL}")
    assert len(hub.requests) == 1


def test_an_embedder_comes_with_its_dense_modules_and_its_pieces(requant, hub):
    matrix = normal("dense", WIDTH, WIDTH)
    folder = EMBEDDERS["embedding_gemma"].save(requant.source, pooling("mean"), dense(matrix))
    (folder / "tokenizer.json").unlink()
    (folder / "sentencepiece.bpe.model").write_bytes(unigram_model())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    hub.files = contents(folder)
    requant.quantize(None, "F32", paths=f"{MODEL} out.gguf")
    stored = llama_cpp.decoded(requant.folder / "out.gguf")["dense_2.weight"]
    assert (stored == matrix.astype("float32")).all()


def test_with_no_output_the_result_is_in_the_current_folder(requant, hub, home):
    for type_name in ("Q8_0", "FP8_DYNAMIC"):
        requant.quantize(None, type_name, paths=MODEL)
    assert sorted(it.name for it in requant.folder.iterdir()) == [
        "Tiny-chat-FP8_DYNAMIC",
        "Tiny-chat-Q8_0.gguf",
    ]
    assert not list(home.rglob("Tiny-chat-*"))
    metadata = llama_cpp.metadata(requant.folder / "Tiny-chat-Q8_0.gguf")
    assert (metadata["general.organization"], metadata["general.name"]) == ("Acme", "Tiny Chat")


def test_every_command_takes_it(requant):
    (requant.folder / "text").write_text(texts.text(1200, seed=1))
    requant.run(f"batch Q8_0 out {MODEL} --backend cpu")
    requant.run(f"compare {MODEL} out/Tiny-chat-Q8_0.gguf {MODEL}")
    requant.run(f"calibrate {MODEL} text -o imatrix.gguf --chunks 1 --backend cpu")


def test_a_new_commit_costs_only_what_changed(requant, hub, home):
    hub.revision = "refs/pr/1"
    fetch(requant, f"{MODEL}@refs/pr/1")
    hub.commit, hub.files["README.md"] = "2" * 40, b"new"
    hub.requests.clear()
    fetch(requant, f"{MODEL}@refs/pr/1")
    assert hub.fetched() == {"README.md"}
    assert cached(home, hub) == hub.files


def test_the_cache_is_shared_with_python_both_ways(requant, hub, home):
    job = requant.command(f"{MODEL} {requant.folder}/out.gguf F32 --backend cpu")
    script = f"""
import huggingface_hub as hub, os, shutil, subprocess
hub.snapshot_download({REPOSITORY!r}, revision={hub.commit!r})
open({str(home / FOLDER / "refs/main")!r}, "w").write({hub.commit!r})
subprocess.run({job}, check=True, env=os.environ | {{"HF_HUB_OFFLINE": "1"}})
shutil.rmtree({str(home / FOLDER)!r})
hub._tree_cache._IN_MEMORY_TREE_CACHE.clear()
subprocess.run({job}, check=True)
hub.snapshot_download({REPOSITORY!r}, local_files_only=True)
assert sorted(it.path for it in hub.get_cached_repo_tree({REPOSITORY!r})) == {sorted(hub.files)}
assert not hub.scan_cache_dir().warnings
"""
    (home / FOLDER / "refs").mkdir(parents=True)
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | quiet)
    assert cached(home, hub) == hub.files


def test_the_cache_may_be_elsewhere(requant, home, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "elsewhere")
    requant.run(f"inspect {MODEL}")
    assert (requant.folder / "elsewhere/models--acme--Tiny-chat").is_dir()
    assert not any(home.iterdir())


@pytest.mark.parametrize("quiet", [False, True])
def test_a_terminal_shows_a_bar_unless_quiet(requant, quiet):
    ours, theirs = pty.openpty()
    command = requant.command(f"inspect {MODEL}" + quiet * " --quiet")
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        # Linux reports the end of a terminal as an error.
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert shown == b"" if quiet else b"downloading" in shown


def test_a_path_wins_and_a_bare_name_gets_a_hint(requant, hub):
    assert f"write {MODEL}" in refuse(requant, REPOSITORY)
    assert "hf:" not in refuse(requant, "models/missing.gguf")
    Network().save(requant.folder / MODEL)
    requant.run(f"inspect {MODEL}")
    assert hub.requests == []


@pytest.mark.parametrize(
    "name", ["", "name", "a/b/../c", "a/b@v2/c.gguf", "../b", "a/b@", "a/b@../../c", "a/b?c"]
)
def test_a_malformed_name_is_wrong_usage(requant, hub, name):
    assert "owner/name" in refuse(requant, f"hf:{name}", WRONG_USAGE)
    assert hub.requests == []


@pytest.mark.parametrize("model", ["hf:acme/other", f"{MODEL}@other"])
def test_a_missing_repository_or_revision_is_named(requant, hub, home, model):
    assert f"{model}: the server answers 404" in refuse(requant, model)
    assert len(hub.requests) == 1
    assert not any(home.iterdir())


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("training_args.bin", "no safetensors weights, and no pytorch_model.bin"),
        ("model.gguf", f"name one of its files: {MODEL}/model.gguf"),
        ("consolidated.safetensors", "not one model"),
    ],
)
def test_a_repository_without_usable_weights_is_refused_at_once(requant, hub, other, cause):
    hub.files[other] = hub.files.pop(WEIGHTS)
    assert cause in refuse(requant)
    assert hub.fetched() == set()


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("https://huggingface.co/a/b", "hf:a/b"),
        ("hf:https://huggingface.co/a/b/tree/v2", "hf:a/b@v2"),
        ("hf.co/a/b/resolve/main/c%20d/e.gguf?download=true", "hf:a/b/c d/e.gguf"),
    ],
)
def test_the_address_of_a_page_gets_its_name(requant, hub, monkeypatch, page, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert refuse(requant, page, WRONG_USAGE).endswith(f"write {name}\n")


@pytest.mark.parametrize("is_split", [False, True])
def test_a_gguf_file_comes_with_its_shards_and_nothing_else(requant, hub, gguf_files, is_split):
    hub.files |= gguf_files
    names = sorted(name for name in gguf_files if name.startswith("F32/") == is_split)
    assert (len(names) > 1) == is_split
    write_files(requant.folder / "local", gguf_files)
    requant.quantize(None, "Q8_0", paths=f"local/{names[0]} local.gguf")
    requant.quantize(None, "Q8_0", paths=f"{MODEL}/{names[0]}")
    assert hub.fetched() == set(names)
    outputs = contents(requant.folder)
    assert outputs["tiny-Q8_0.gguf"] == outputs["local.gguf"]


def test_a_missing_file_or_shard_is_named(requant, hub, gguf_files):
    hub.files |= gguf_files
    assert "the nearest is tiny-F32.gguf" in refuse(requant, f"{MODEL}/tiny-f32.gguf")
    first, *_, last = sorted(name for name in gguf_files if name.startswith("F32/"))
    del hub.files[last]
    hub.commit = "2" * 40
    assert f"lacks its shard {last}" in refuse(requant, f"{MODEL}/{first}")
    assert hub.fetched() == set()


def test_an_imatrix_and_a_recipe_may_be_on_the_hub(requant, hub, saved):
    write_files(requant.source, saved["whole"])
    write_files(requant.folder, {"text": texts.text(1200, seed=1).encode()})
    requant.run("calibrate in text -o imatrix.gguf --chunks 1 --backend cpu")
    requant.quantize(
        None,
        "Q4_0 --imatrix imatrix.gguf --tensor-type attn_q=Q8_0 --save-recipe mix.toml",
        paths="in local.gguf",
    )
    hub.files = {
        name: (requant.folder / name).read_bytes() for name in ("imatrix.gguf", "mix.toml")
    }
    options = f"--imatrix {MODEL}/imatrix.gguf --recipe {MODEL}/mix.toml"
    requant.quantize(None, f"Q4_0 {options}", paths="in out.gguf")
    ours, local = (llama_cpp.stored(requant.folder / name) for name in ("out.gguf", "local.gguf"))
    assert ours == local
    requant.run(f"compare in out.gguf --imatrix {MODEL}/imatrix.gguf")
    assert "name a file" in refuse(requant, f"in --imatrix {MODEL}")


@pytest.mark.parametrize("split", ["", "--split-max-size 200K"])
def test_of_a_gguf_recipe_only_the_headers_are_fetched(requant, hub, home, saved, split):
    write_files(requant.source, saved["whole"])
    mix = f"F32 --recipe generic --tensor-type attn_q=Q5_1 --tensor-type ffn_down=Q4_0 {split}"
    requant.quantize(None, mix, paths="in out/tiny.gguf")
    hub.files = contents(requant.output)
    assert (len(hub.files) > 1) == bool(split)
    expected = {}
    for name in hub.files:
        expected |= llama_cpp.formats(requant.output / name)
    assert set(expected.values()) >= {"F32", "Q5_1", "Q4_0"}

    first = min(hub.files)
    report = requant.quantize(None, f"--recipe {MODEL}/{first}@main", paths="in copy.gguf")
    assert llama_cpp.formats(requant.folder / "copy.gguf") == expected
    assert report["outputs"][0]["recipe"] == f"{first} over llama.cpp"
    assert not list(home.rglob("*.gguf"))
    assert hub.bytes_asked_for() < sum(map(len, hub.files.values())) / 3


@pytest.mark.parametrize(
    ("folder", "side_folder"), [("", ""), ("checkpoint-5/", "checkpoint-5/"), ("sft/", "")]
)
def test_an_adapter_may_be_on_the_hub(requant, hub, saved, folder, side_folder):
    write_files(requant.source, saved["whole"])
    torch.manual_seed(1)
    tuned = peft.get_peft_model(
        copy.deepcopy(Network().model), peft.LoraConfig(r=2, target_modules=["q_proj"])
    )
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)
    tuned.save_pretrained(requant.folder / "adapter")
    write_files(
        requant.folder / "adapter", {it: hub.files[it] for it in ("tokenizer.json", TEMPLATE)}
    )
    needed = {
        (folder if name.startswith("adapter") else side_folder) + name: data
        for name, data in contents(requant.folder / "adapter").items()
    }
    hub.files = needed | {f"{folder}optimizer.pt": b"", f"other/adapter_{WEIGHTS}": b""}
    requant.quantize(None, "F32 --lora adapter", paths="in local.gguf")
    requant.quantize(None, f"F32 --lora {MODEL}/{folder}", paths="in out.gguf")
    assert hub.fetched() == set(needed)
    ours, local = (llama_cpp.stored(requant.folder / name) for name in ("out.gguf", "local.gguf"))
    assert ours == local
    metadata = llama_cpp.metadata(requant.folder / "out.gguf")
    assert metadata["tokenizer.chat_template"] == hub.files[side_folder + TEMPLATE].decode()
    assert folder.strip("/").replace("-", " ") in metadata["general.name"].lower()
    assert "pass this to --lora" in refuse(requant, f"{MODEL}/{folder}")


def test_messages_use_the_name_that_was_typed(requant, hub, home):
    hub.files["config.json"] = b"{"
    hub.files["a/b.gguf"] = LFS_POINTER
    for typed, named in {MODEL: f"{MODEL}/config.json", f"{MODEL}/a/b.gguf@main": None}.items():
        done = requant.run(f"inspect {typed} --json", FAILED_JOB)
        assert done.stderr.startswith(f"requant: {named or typed}: ")
        assert json.loads(done.stdout)["error"]["path"] == (named or typed)
        assert str(home) not in done.stdout
