"""`hf:owner/name`, against a hub that the test runs."""

import contextlib
import copy
import fcntl
import json
import os
import pty
import random
import shutil
import subprocess
import sys
import threading
from unittest import mock

import peft
import pytest
import torch

import llama_cpp
import texts
from hub import REPOSITORY, Proxy, serving, sha256
from networks import Network
from program import FAILED_JOB, WRONG_USAGE, Requant, contents

MODEL = f"hf:{REPOSITORY}"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATE = "chat_template.jinja"
FOLDER = "hub/models--acme--Tiny-chat"
MIB = 1 << 20


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    network = Network()
    sizes = {"whole": "1GB", "sharded": "200KB"}
    return {it: contents(network.save(tmp_path_factory.mktemp(it), sizes[it])) for it in sizes}


@pytest.fixture(scope="module")
def gguf_files(saved, tmp_path_factory):
    requant = Requant(tmp_path_factory.mktemp("gguf"))
    write(requant.source, saved["whole"])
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


def cached(home, hub):
    return contents(home / FOLDER / "snapshots" / hub.commit)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def fetch(requant, model=MODEL):
    """Runs a job that needs the weights, and returns its warnings."""
    return requant.run(f"{model} copy.gguf F32 --backend cpu --quiet").stderr


def fetch_blob(requant, hub, data):
    """Downloads bytes that need not be a model, as a recipe whose job is then refused."""
    hub.files["blob.gguf"] = data
    write(requant.source, {WEIGHTS: b""})
    return refuse(requant, f"in --recipe {MODEL}/blob.gguf")


def refuse(requant, model=MODEL, status=FAILED_JOB):
    return requant.refuse("Q8_0", status, paths=f"{model} out.gguf")


def header_len(safetensors):
    return 8 + int.from_bytes(safetensors[:8], "little")


def assert_has_no_weights(home):
    assert not [path for path in home.rglob("*") if path.suffix in (".safetensors", ".gguf")]
    assert not list(home.rglob("*.incomplete"))


@contextlib.contextmanager
def started(requant):
    command = requant.command(f"{MODEL} copy.gguf F32 --backend cpu --quiet")
    with subprocess.Popen(command, cwd=requant.folder, stderr=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


# What is fetched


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


def test_a_gated_model_needs_the_token_which_storage_never_sees(requant, hub, home, monkeypatch):
    hub.gate = "right"
    assert "set HF_TOKEN" in refuse(requant)
    (home / "token").write_text("right\n")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    message = refuse(requant)
    assert "403" in message and "accept the terms" in message and "wrong" not in message
    monkeypatch.delenv("HF_TOKEN")
    fetch(requant)
    assert {request.token for request in hub.transfers()} == {None}


@pytest.mark.parametrize("model", ["hf:acme/other", f"{MODEL}@other"])
def test_a_missing_repository_or_revision_is_named(requant, hub, home, model):
    assert f"{model}: the server answers 404" in refuse(requant, model)
    assert len(hub.requests) == 1
    assert not any(home.iterdir())


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("pytorch_model.bin", "no safetensors weights, only PyTorch pickles"),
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
    write(requant.folder / "local", gguf_files)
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
    write(requant.source, saved["whole"])
    write(requant.folder, {"text": texts.text(1200, seed=1).encode()})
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


@pytest.mark.parametrize(
    ("folder", "side_folder"), [("", ""), ("checkpoint-5/", "checkpoint-5/"), ("sft/", "")]
)
def test_an_adapter_may_be_on_the_hub(requant, hub, saved, folder, side_folder):
    write(requant.source, saved["whole"])
    torch.manual_seed(1)
    tuned = peft.get_peft_model(
        copy.deepcopy(Network().model), peft.LoraConfig(r=2, target_modules=["q_proj"])
    )
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)
    tuned.save_pretrained(requant.folder / "adapter")
    write(requant.folder / "adapter", {it: hub.files[it] for it in ("tokenizer.json", TEMPLATE)})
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
    hub.files["a/b.gguf"] = b"version https://git-lfs.github.com/spec/v1"
    for typed, named in {MODEL: f"{MODEL}/config.json", f"{MODEL}/a/b.gguf@main": None}.items():
        done = requant.run(f"inspect {typed} --json", FAILED_JOB)
        assert done.stderr.startswith(f"requant: {named or typed}: ")
        assert json.loads(done.stdout)["error"]["path"] == (named or typed)
        assert str(home) not in done.stdout


# The plan comes first


@pytest.mark.parametrize("is_plain_mirror", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        "inspect {}",
        "{} out.gguf Q4_K_M --dry-run",
        "{} out W4A16 --block-size 32 --dry-run",
        "{} out NVFP4A16 --dry-run",
    ],
)
def test_a_look_needs_only_the_headers(requant, hub, home, saved, command, is_plain_mirror):
    hub.files = dict(saved["sharded"])
    hub.knows_ranges = hub.knows_tree = hub.knows_blobs = not is_plain_mirror
    early = requant.json(command.format(MODEL))
    assert_has_no_weights(home)
    shards = [data for name, data in hub.files.items() if name.endswith(".safetensors")]
    assert hub.bytes_asked_for() <= sum(header_len(shard) + 4096 for shard in shards)
    fetch(requant)
    late = requant.json(command.format(MODEL))
    assert early | {"seconds": 0} == late | {"seconds": 0}


@pytest.mark.parametrize("knows_ranges", [False, True])
def test_a_look_at_gguf_needs_only_its_header(requant, hub, home, gguf_files, knows_ranges):
    hub.files, hub.knows_ranges = gguf_files, knows_ranges
    write(requant.folder, gguf_files)
    assert requant.json(f"inspect {MODEL}/tiny-F32.gguf") == requant.json("inspect tiny-F32.gguf")
    assert_has_no_weights(home)
    assert hub.bytes_asked_for() < len(gguf_files["tiny-F32.gguf"]) / 4


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("out.gguf Q4_KM_", WRONG_USAGE, "Q4_K_M"),
        ("out.gguf Q8_0 --symmetric", WRONG_USAGE, "--symmetric"),
        ("out.gguf Q8_0 --imatrix missing", FAILED_JOB, "missing"),
        ("taken FP8_DYNAMIC", FAILED_JOB, "taken"),
    ],
)
def test_a_refusal_costs_no_weights(requant, hub, home, arguments, status, cause):
    write(requant.folder, {"taken/notes.txt": b"the user's"})
    assert cause in requant.refuse(arguments, status, paths=MODEL)
    assert_has_no_weights(home)
    assert hub.bytes_asked_for() <= header_len(hub.files[WEIGHTS]) + 4096


def test_a_comparison_with_a_missing_model_costs_no_weights(requant, home):
    assert "missing.gguf" in requant.run(f"compare {MODEL} missing.gguf", FAILED_JOB).stderr
    assert_has_no_weights(home)


def test_a_plan_gets_the_small_tensors_that_it_reads(requant, hub, home):
    """A model in nf4 has its shapes in tensors."""
    write(requant.source, hub.files)
    requant.quantize(None, "nf4")
    hub.files = contents(requant.output)
    dry_run = "out.gguf Q8_0 --allow-requantize --dry-run"
    remote, local = (requant.json(f"{model} {dry_run}") for model in (MODEL, "out"))
    assert remote["outputs"][0]["tensors"] == local["outputs"][0]["tensors"]
    assert_has_no_weights(home)


def test_a_size_target_is_planned_from_the_real_weights_or_not_at_all(
    requant, hub, home, gguf_files
):
    hub.files = gguf_files
    write(requant.folder, gguf_files)
    model, target = f"{MODEL}/tiny-F32.gguf", "auto --target-bpw 7"
    message = requant.refuse(f"{target} --dry-run", WRONG_USAGE, f"{model} out.gguf")
    assert "needs the weights" in message
    assert_has_no_weights(home)
    requant.quantize(None, target, paths=f"{model} out.gguf")
    requant.quantize(None, target, paths="tiny-F32.gguf local.gguf")
    outputs = contents(requant.folder)
    assert outputs["out.gguf"] == outputs["local.gguf"]


def test_a_download_that_will_not_fit_is_not_begun(requant, hub, home, gguf_files):
    hub.files = gguf_files
    hub.sizes["tiny-F32.gguf"] = shutil.disk_usage(home).free + (50 << 30)
    model = f"{MODEL}/tiny-F32.gguf"
    message = refuse(requant, model)
    assert "and the outputs 1 MiB" in message and "HF_HUB_CACHE" in message
    assert "MiB free" in requant.run(f"{model} out.gguf Q8_0 --dry-run").stderr
    assert "MiB free" in requant.run(f"compare {model} {model}", FAILED_JOB).stderr
    assert_has_no_weights(home)


# Mirrors, proxies and tokens


@pytest.mark.parametrize("redirects", ["usual", "absolute", "relative", "followed"])
def test_a_mirror_with_no_tree_still_has_its_files_checked(requant, hub, home, redirects):
    hub.redirects, hub.knows_tree, hub.knows_blobs = redirects, False, redirects == "followed"
    hub.bodies[WEIGHTS] = hub.files[WEIGHTS][:-4] + bytes(4)
    assert f"SHA-256 for {WEIGHTS}" in refuse(requant)
    assert not list(home.rglob(f"blobs/{hub.etag(WEIGHTS)}*"))
    hub.bodies.clear()
    assert fetch(requant) == ""
    assert cached(home, hub) == hub.files


def test_the_etag_of_the_cdn_is_not_taken_for_a_sha256(requant, hub, home):
    hub.redirects, hub.knows_tree, hub.knows_blobs = "followed", False, False
    hub.states_lengths = False
    assert f"no hash of {WEIGHTS}" in fetch(requant)
    assert cached(home, hub) == hub.files


def test_a_wrong_hash_from_a_mirror_is_not_remembered(requant, hub):
    hub.knows_tree = hub.knows_blobs = False
    hub.etags[TEMPLATE] = "0" * 40
    assert "Git blob hash" in refuse(requant)
    hub.etags.clear()
    fetch(requant)


def test_the_next_page_is_asked_of_the_mirror_whatever_its_link_says(requant, hub, home):
    with serving({}) as upstream:
        hub.next_page_at = upstream.url
        fetch(requant)
        assert upstream.requests == []
    assert sum("/tree/" in request.path for request in hub.requests) > 1
    assert "HEAD" not in {request.method for request in hub.requests}
    assert cached(home, hub) == hub.files


@pytest.mark.parametrize(
    ("variables", "protocols"),
    [
        ({"ALL_PROXY": "socks5://{}", "HTTP_PROXY": "http://{}"}, {"http"}),
        ({"all_proxy": "socks5://{}"}, {"socks5"}),
        ({"HTTP_PROXY": "{}", "NO_PROXY": "localhost, 127.0.0.1"}, set()),
    ],
)
def test_the_proxy_is_the_one_that_python_takes(requant, hub, monkeypatch, variables, protocols):
    with Proxy(hub) as proxy:
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(proxy.address))
        fetch(requant)
        proxy.shutdown()
    assert proxy.protocols == protocols


def test_a_malformed_proxy_is_not_gone_past(requant, hub, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "htp://me:secret@127.0.0.1")
    message = refuse(requant, status=WRONG_USAGE)
    assert "HTTP_PROXY" in message and "secret" not in message
    assert hub.requests == []


def test_an_expired_token_stops_only_a_gated_model(requant, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_old")
    hub.expired, hub.gate = "hf_old", "hf_new"
    error = refuse(requant).splitlines()[-1]
    assert "has expired" in error and "hf auth login" in error and "hf_old" not in error
    hub.gate = None
    assert fetch(requant).count("has expired") == 1
    hub.failures = [(401, {})] * 2
    assert "using the copy in the cache" in fetch(requant)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_may_be_saved_as_windows_saves_text(requant, hub, home, encoding):
    hub.gate = "right"
    (home / "token").write_bytes("right\r\n".encode(encoding))
    requant.run(f"inspect {MODEL}")
    (home / "token").write_bytes("“right”".encode(encoding))
    assert "the token in" in refuse(requant, status=WRONG_USAGE)


# Failures


def test_an_outage_is_waited_out_and_told(requant, hub):
    hub.failures = [(503, {}), (408, {}), (502, {})]
    hub.storage_failures = [500]
    assert "502 Bad Gateway; trying again" in fetch(requant)


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=290'}, {"Retry-After": "290"}])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(requant, hub, headers):
    hub.failures = [(429, headers)]
    with started(requant) as job:
        assert "a pause of 290 s; waiting" in job.stderr.readline()
    assert len(hub.requests) == 1


def test_patience_has_an_end(requant, hub, monkeypatch):
    monkeypatch.setenv("REQUANT_HUB_PATIENCE", "60")
    hub.failures = [(429, {"Retry-After": "1"}), (429, {"Retry-After": "290"})]
    assert "a pause of 290 s; check" in refuse(requant)


def test_a_failing_hub_gives_way_only_to_a_whole_copy(requant, hub, home, monkeypatch):
    hub.knows_tree = hub.knows_blobs = False
    fetch(requant)
    hub.failures = [(429, {"Retry-After": "290"})]
    assert "using the copy in the cache" in fetch(requant)
    (home / FOLDER / "snapshots" / hub.commit / TEMPLATE).unlink()
    monkeypatch.setenv("REQUANT_HUB_PATIENCE", "0")
    hub.failures = [(503, {})]
    assert "503" in refuse(requant)


def test_offline_only_a_whole_copy_is_used(requant, hub, home, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in refuse(requant)
    assert hub.requests == []
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    fetch(requant)
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    requant.run(f"inspect {MODEL}")
    requant.run(f"inspect {MODEL}@{hub.commit}")
    snapshot = home / FOLDER / "snapshots" / hub.commit
    os.truncate(snapshot / TEMPLATE, 3)
    assert f"no whole copy of {TEMPLATE}" in refuse(requant)
    shutil.rmtree(home / FOLDER / "trees")
    assert f"name the path {snapshot}" in refuse(requant)
    assert hub.requests == []


def test_a_damaged_file_in_the_cache_is_fetched_again(requant, hub, home):
    fetch(requant)
    snapshot = home / FOLDER / "snapshots" / hub.commit
    os.truncate(snapshot / WEIGHTS, 1000)
    (snapshot / TEMPLATE).write_bytes(hub.files[TEMPLATE].upper())
    hub.requests.clear()
    assert fetch(requant).count("damaged in the cache") == 2
    assert hub.fetched() == {WEIGHTS, TEMPLATE}
    assert cached(home, hub) == hub.files


@pytest.mark.parametrize(("padding", "cause"), [(0, "Git blob hash"), (100, "sign-in page")])
def test_a_page_in_place_of_a_small_file_never_enters_the_cache(requant, hub, home, padding, cause):
    hub.bodies[TEMPLATE] = b"<html>Sign in".ljust(len(hub.files[TEMPLATE]) + padding)
    assert f"{cause} for {TEMPLATE}" in refuse(requant)
    assert TEMPLATE not in cached(home, hub)
    hub.bodies.clear()
    fetch(requant)
    assert cached(home, hub) == hub.files


def test_ranges_come_side_by_side_and_each_byte_once(requant, hub, home):
    data = random.Random(1).randbytes(8 * MIB - 5)
    hub.largest_without_range = MIB
    hub.meeting = threading.Barrier(8, timeout=60)
    fetch_blob(requant, hub, data)
    assert not hub.meeting.broken
    assert hub.bytes_asked_for() == len(data)
    assert cached(home, hub) == {"blob.gguf": data}


@pytest.mark.parametrize(("knows_ranges", "stalls"), [(True, False), (False, False), (True, True)])
def test_cut_connections_are_taken_up_again(requant, hub, home, monkeypatch, knows_ranges, stalls):
    data = random.Random(1).randbytes(3 * MIB)
    hub.cuts, hub.knows_ranges, hub.stalls = [1000] * 3, knows_ranges, stalls
    if stalls:
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    fetch_blob(requant, hub, data)
    assert cached(home, hub) == {"blob.gguf": data}
    if knows_ranges:
        assert 1000 in {request.span.start % MIB for request in hub.transfers()}


def test_a_signed_address_that_has_expired_is_asked_for_again(requant, hub, home):
    hub.cuts = [1000]
    hub.meeting = threading.Barrier(1, action=lambda: hub.cuts and hub.storage_failures.append(403))
    fetch_blob(requant, hub, bytes(5000))
    assert len(hub.transfers()) == 3
    assert cached(home, hub) == {"blob.gguf": bytes(5000)}


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_the_next_run_resumes_a_failed_download(requant, hub, home, monkeypatch, is_spoilt):
    monkeypatch.setenv("REQUANT_HUB_PATIENCE", "0")
    data = random.Random(1).randbytes(5000)
    hub.cuts = [1000, 0]
    assert "for blob.gguf; try again" in fetch_blob(requant, hub, data)
    assert cached(home, hub) == {}
    if is_spoilt:
        (home / FOLDER / f"blobs/{sha256(data)}.requant.incomplete").write_bytes(bytes(1000))
    hub.requests.clear()
    fetch_blob(requant, hub, data)
    assert [request.span for request in hub.transfers()] == [range(1000, 5000)] + [None] * is_spoilt
    assert cached(home, hub) == {"blob.gguf": data}
    assert not list(home.rglob("*.incomplete"))


def test_a_wait_for_another_download_is_told(requant, hub, home):
    locks = home / "hub/.locks/models--acme--Tiny-chat"
    locks.mkdir(parents=True)
    with (locks / f"{hub.etag(WEIGHTS)}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with started(requant) as job:
            assert f"waiting for another download of {WEIGHTS}" in job.stderr.readline()
            fcntl.flock(lock, fcntl.LOCK_UN)
            assert job.wait() == 0
    assert {path.stat().st_mode & 0o777 for path in locks.iterdir()} == {0o664}


def test_no_name_from_the_server_leads_outside_the_cache(requant, hub, home):
    needed, outside = dict(hub.files), "../../../../escaped"
    for name in (f"{outside}_config.json", f"{home}/escaped.py", "..\\escaped.py", "C:escaped.py"):
        hub.files[name] = b"hostile"
    hub.etags[WEIGHTS] = "../../../escaped"
    assert "ETag" in refuse(requant)
    assert hub.fetched() <= set(needed)

    hub.commit = "2" * 40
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
