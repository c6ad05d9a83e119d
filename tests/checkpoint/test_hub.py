"""`hf:owner/name`, against a hub that the test runs."""

import contextlib
import hashlib
import json
import os
import pty
import subprocess
import sys

import pytest

import llama_cpp
import texts
from hub import REPOSITORY, Hub
from networks import Network
from program import FAILED_JOB, WRONG_USAGE, contents

MODEL = f"hf:{REPOSITORY}"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    network = Network()
    sizes = {"whole": "1GB", "sharded": "200KB"}
    return {it: contents(network.save(tmp_path_factory.mktemp(it), sizes[it])) for it in sizes}


@pytest.fixture(autouse=True)
def hub(saved, home, monkeypatch):
    """No test can reach the real hub, a proxy, or the user's cache or token."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    with Hub(dict(saved["whole"])) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(home))
        yield hub
        hub.shutdown()


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


def cached(home, hub):
    return contents(home / "hub/models--acme--Tiny-chat/snapshots" / hub.commit)


def refuse(requant, model=MODEL, status=FAILED_JOB):
    return requant.refuse("Q8_0", status, paths=f"{model} out.gguf")


def test_only_the_needed_files_are_fetched_and_only_once(requant, hub, home, saved):
    extras = "README.md LICENSE chat_template.jinja tokenizer.model 1_Pooling/config.json"
    needed = saved["sharded"] | {name: name.encode() for name in extras.split()}
    needed["additional_chat_templates/tool use#1.jinja"] = b""
    others = """pytorch_model.bin pytorch_model.bin.index.json model.gguf onnx/model.onnx
        onnx/config.json original/tokenizer.model original/model.safetensors tokenizer.onnx
        consolidated.safetensors consolidated.safetensors.index.json model.fp16.safetensors
        trainer_state.json logo.png .gitattributes"""
    hub.files = needed | dict.fromkeys(others.split(), b"unwanted")
    requant.run(f"inspect {MODEL}")
    assert hub.fetched() == set(needed)
    assert cached(home, hub) == needed
    requant.run(f"inspect {MODEL}")
    assert hub.fetched() == set()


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
    requant.run(f"inspect {MODEL}@refs/pr/1")
    hub.commit, hub.files["README.md"] = "2" * 40, b"new"
    requant.run(f"inspect {MODEL}@refs/pr/1")
    assert len(hub.transfers()) == 1
    assert cached(home, hub) == hub.files


def test_the_cache_is_shared_with_python_both_ways(requant, hub, home):
    script = f"""
import huggingface_hub as hub, subprocess
hub.hf_hub_download({REPOSITORY!r}, {WEIGHTS!r}, revision={hub.commit!r})
subprocess.run({requant.command(f"inspect {MODEL}")}, check=True)
hub.hf_hub_download({REPOSITORY!r}, "config.json", local_files_only=True)
assert not hub.scan_cache_dir().warnings
"""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | quiet)
    assert [it.method for it in hub.transfers()].count("GET") == 1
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


@pytest.mark.parametrize("name", ["", "name", "a/b/c", "../b", "a/b@", "a/b@../../c", "a/b?c"])
def test_a_malformed_name_is_wrong_usage(requant, hub, name):
    assert "owner/name" in refuse(requant, f"hf:{name}", WRONG_USAGE)
    assert hub.requests == []


def test_a_gated_model_needs_the_token_which_storage_never_sees(requant, hub, home, monkeypatch):
    hub.gate = "right"
    assert "set HF_TOKEN" in refuse(requant)
    (home / "token").write_text("right\n")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    message = refuse(requant)
    assert "403" in message and "accept the terms" in message and "wrong" not in message
    monkeypatch.delenv("HF_TOKEN")
    requant.run(f"inspect {MODEL}")
    assert [it.token for it in hub.transfers()] == [None]


@pytest.mark.parametrize("model", ["hf:acme/other", f"{MODEL}@other"])
def test_a_missing_repository_or_revision_is_named(requant, hub, home, model):
    assert f"{model}: the server answers 404" in refuse(requant, model)
    assert len(hub.requests) == 1
    assert not any(home.iterdir())


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("pytorch_model.bin", "no safetensors weights, only PyTorch pickles"),
        ("model.gguf", "no safetensors weights"),
        ("consolidated.safetensors", "not one model"),
    ],
)
def test_a_repository_without_usable_weights_is_refused_at_once(requant, hub, other, cause):
    hub.files[other] = hub.files.pop(WEIGHTS)
    assert cause in refuse(requant)
    assert hub.fetched() == set()


def test_a_failing_server_is_tried_three_times_and_then_the_cache(requant, hub):
    hub.statuses = [500] * 4
    assert "500" in refuse(requant)
    requant.run(f"inspect {MODEL}")
    hub.statuses = [503] * 3
    requant.run(f"inspect {MODEL}")


@pytest.mark.parametrize(("resumes", "stalls"), [(True, False), (False, False), (True, True)])
def test_a_cut_connection_is_taken_up_again(requant, hub, home, monkeypatch, resumes, stalls):
    hub.cuts, hub.resumes, hub.stalls = [1000], resumes, stalls
    if stalls:
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    requant.run(f"inspect {MODEL}")
    assert [it.start for it in hub.transfers()] == [0, 1000]
    assert cached(home, hub) == hub.files


def test_the_next_run_resumes_a_failed_download(requant, hub, home):
    hub.cuts = [1000] + [0] * 5
    assert f"for {WEIGHTS}; try again" in refuse(requant)
    assert WEIGHTS not in cached(home, hub)
    requant.run(f"inspect {MODEL}")
    assert hub.transfers()[-1].start == 1000
    assert cached(home, hub) == hub.files


def test_damaged_weights_never_enter_the_cache(requant, hub, home):
    hub.etags[WEIGHTS] = hashlib.sha256(b"other").hexdigest()
    assert "SHA-256" in refuse(requant)
    assert not list(home.rglob(f"blobs/{hub.etags[WEIGHTS]}*"))


def test_offline_only_the_cache_is_used(requant, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in refuse(requant)
    assert hub.requests == []
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    requant.run(f"inspect {MODEL}")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    requant.run(f"inspect {MODEL}")
    requant.run(f"inspect {MODEL}@{hub.commit}")
    assert hub.requests == []


def test_no_name_from_the_server_leads_outside_the_cache(requant, hub, home):
    needed, outside = dict(hub.files), "../../../../escaped"
    for name in (f"{outside}_config.json", f"{home}/escaped.py", "..\\escaped.py", "C:escaped.py"):
        hub.files[name] = b"hostile"
    hub.etags[WEIGHTS] = "../../../escaped"
    assert "ETag" in refuse(requant)
    assert hub.fetched() == set(needed)

    hub.files[f"{outside}.safetensors"] = hub.files.pop(WEIGHTS)
    hub.files[INDEX] = json.dumps({"weight_map": {"a": f"{outside}.safetensors"}}).encode()
    assert "not a file in its folder" in refuse(requant)

    hub.commit = "../../../escaped"
    assert "list of files" in refuse(requant)
    assert not list(home.rglob("*escaped*"))


def test_an_index_that_names_a_missing_shard_is_refused_before_any_weights(requant, hub, saved):
    hub.files = dict(saved["sharded"])
    shard = max(name for name in hub.files if name.endswith(".safetensors"))
    del hub.files[shard]
    assert f"its index names {shard}" in refuse(requant)
    assert hub.fetched() == {INDEX}
