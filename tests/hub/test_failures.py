"""Outages, broken transfers, a damaged cache, and wrong answers from the hub."""

import contextlib
import fcntl
import json
import os
import random
import shutil
import subprocess
import threading

import pytest

from checkpoints import INDEX
from downloads import FOLDER, MODEL, TEMPLATE, WEIGHTS, cached, fetch, refuse
from hub import sha256
from program import write_files

MIB = 1 << 20


def fetch_blob(requant, hub, data):
    """Downloads bytes that need not be a model, as a recipe whose job is then refused."""
    hub.files["blob.bin"] = data
    write_files(requant.source, {WEIGHTS: b""})
    return refuse(requant, f"in --recipe {MODEL}/blob.bin")


@contextlib.contextmanager
def started(requant):
    command = requant.command(f"{MODEL} copy.gguf F32 --backend cpu --quiet")
    with subprocess.Popen(command, cwd=requant.folder, stderr=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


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
    assert cached(home, hub) == {"blob.bin": data}


@pytest.mark.parametrize(("knows_ranges", "stalls"), [(True, False), (False, False), (True, True)])
def test_cut_connections_are_taken_up_again(requant, hub, home, monkeypatch, knows_ranges, stalls):
    data = random.Random(1).randbytes(3 * MIB)
    hub.cuts, hub.knows_ranges, hub.stalls = [1000] * 3, knows_ranges, stalls
    if stalls:
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    fetch_blob(requant, hub, data)
    assert cached(home, hub) == {"blob.bin": data}
    if knows_ranges:
        assert 1000 in {request.span.start % MIB for request in hub.transfers()}


def test_a_signed_address_that_has_expired_is_asked_for_again(requant, hub, home):
    hub.cuts = [1000]
    hub.meeting = threading.Barrier(1, action=lambda: hub.cuts and hub.storage_failures.append(403))
    fetch_blob(requant, hub, bytes(5000))
    assert len(hub.transfers()) == 3
    assert cached(home, hub) == {"blob.bin": bytes(5000)}


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_the_next_run_resumes_a_failed_download(requant, hub, home, monkeypatch, is_spoilt):
    monkeypatch.setenv("REQUANT_HUB_PATIENCE", "0")
    data = random.Random(1).randbytes(5000)
    hub.cuts = [1000, 0]
    assert "for blob.bin; try again" in fetch_blob(requant, hub, data)
    assert cached(home, hub) == {}
    if is_spoilt:
        (home / FOLDER / f"blobs/{sha256(data)}.requant.incomplete").write_bytes(bytes(1000))
    hub.requests.clear()
    fetch_blob(requant, hub, data)
    assert [request.span for request in hub.transfers()] == [range(1000, 5000)] + [None] * is_spoilt
    assert cached(home, hub) == {"blob.bin": data}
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
