"""Mirrors, proxies and tokens."""

import pytest

from downloads import MODEL, TEMPLATE, WEIGHTS, cached, fetch, refuse
from hub import Proxy, serving
from program import WRONG_USAGE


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
