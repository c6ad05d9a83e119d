"""A Hugging Face hub on 127.0.0.1 with one repository, faults to order, and a proxy for it."""

import contextlib
import functools
import hashlib
import json
import os
import select
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "acme/Tiny-chat"
IN_LFS = (".safetensors", ".bin", ".gguf", ".onnx", "_data")
PAGE_LEN = 4
SENT_AT_ONCE = 1 << 16


@functools.cache
def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def git_hash(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Request:
    method: str
    path: str
    token: str | None
    span: range | None
    """What its Range header asks for."""


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.requests: list[Request] = []
        self.revision = "main"
        self.commit = "1" * 40
        self.gate: str | None = None
        """The token without which files are refused."""
        self.expired: str | None = None
        """The token with which everything is refused."""
        self.failures: list[tuple[int, dict[str, str]]] = []
        """The statuses and headers of the next answers."""
        self.storage_failures: list[int] = []
        self.cuts: list[int] = []
        """After how many bytes the next transfers of weights break."""
        self.stalls = False
        """Whether they fall silent instead."""
        self.knows_ranges = True
        self.knows_tree = True
        self.knows_blobs = True
        """Whether `?blobs=true` adds sizes and hashes to the names of the files."""
        self.states_lengths = True
        """False if small files come with no Content-Length."""
        self.next_page_at = self.url
        self.redirects = "usual"
        """Or `absolute` or `relative`; or `followed`, as behind a proxy that follows them."""
        self.etags: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self.bodies: dict[str, bytes] = {}
        """What is sent in place of a file."""
        self.largest_without_range: int | None = None
        self.bytes_per_second: float | None = None
        """The speed of each connection."""
        self.meeting: threading.Barrier | None = None
        """Each transfer of weights waits here."""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """A client may hang up."""

    def environment(self, home: Path) -> dict[str, str]:
        """Leads to no real hub, no proxy, and not to the user's cache or token."""
        own = ("HF_", "HUGGING", "TRANSFORMERS_", "REQUANT_HUB")
        others = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(own) and not name.upper().endswith("_PROXY")
        }
        return others | {"HF_ENDPOINT": self.url, "HF_HOME": str(home)}

    def fetched(self) -> set[str]:
        """The files that were asked about since the last call."""
        paths, self.requests = [request.path for request in self.requests], []
        return {unquote(path.split("/", 5)[5]) for path in paths if "/resolve/" in path}

    def transfers(self) -> list[Request]:
        """The requests for bytes of weights."""
        stored = [request for request in self.requests if request.path.startswith("/storage/")]
        return [request for request in stored if request.method == "GET"]

    def bytes_asked_for(self) -> int:
        return sum(
            len(request.span or self.files[unquote(request.path.removeprefix("/storage/"))])
            for request in self.transfers()
        )

    def etag(self, name: str) -> str:
        hash_of = sha256 if name.endswith(IN_LFS) else git_hash
        return self.etags.get(name, hash_of(self.files[name]))

    def size(self, name: str) -> int:
        return self.sizes.get(name, len(self.files[name]))

    def tree_item(self, name: str) -> dict[str, Any]:
        item = {"type": "file", "path": name, "size": self.size(name), "oid": self.etag(name)}
        if not name.endswith(IN_LFS):
            return item
        lfs = {"oid": self.etag(name), "size": self.size(name), "pointerSize": 130}
        return item | {"oid": git_hash(b"a pointer"), "lfs": lfs}

    def sibling(self, name: str) -> dict[str, Any]:
        item = self.tree_item(name)
        sibling = {"rfilename": name, "size": item["size"], "blobId": item["oid"]}
        if "lfs" in item:
            sibling["lfs"] = {"sha256": self.etag(name), "size": item["size"], "pointerSize": 130}
        return sibling


@contextlib.contextmanager
def serving(files: dict[str, bytes]) -> Iterator[Hub]:
    with Hub(files) as hub:
        try:
            yield hub
        finally:
            hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    server: Hub
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        hub, url = self.server, urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        self.span = None
        if "Range" in self.headers:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            self.span = range(int(first), int(last) + 1)
        hub.requests.append(Request(self.command, url.path, token, self.span))
        name = unquote(url.path.removeprefix(f"/{REPOSITORY}/resolve/{hub.commit}/"))
        if hub.failures:
            status, headers = hub.failures.pop(0)
            self.answer(status, headers=headers)
        elif token and token == hub.expired:
            self.answer(401, headers={"X-Error-Message": "OAuth token has expired"})
        elif url.path.startswith("/api/"):
            self.api(url.path.removeprefix(f"/api/models/{REPOSITORY}/"), parse_qs(url.query))
        elif url.path.startswith("/storage/"):
            self.stored_file(name.removeprefix("/storage/"))
        elif url.path.startswith("/small/"):
            self.small_file(name.removeprefix("/small/"))
        elif name not in hub.files:
            self.answer(404)
        elif hub.gate not in (None, token):
            self.answer(403 if token else 401)
        else:
            self.redirect(name)

    do_HEAD = do_GET

    def api(self, route: str, query: dict[str, list[str]]) -> None:
        hub = self.server
        if route in (f"revision/{quote(hub.revision, safe='')}", f"revision/{hub.commit}"):
            is_detailed = "blobs" in query and hub.knows_blobs
            siblings = [hub.sibling(it) if is_detailed else {"rfilename": it} for it in hub.files]
            info = {"id": REPOSITORY, "sha": hub.commit, "siblings": siblings}
            self.answer(200, json.dumps(info).encode())
        elif route == f"tree/{hub.commit}" and hub.knows_tree:
            folders = sorted({name.rpartition("/")[0] for name in hub.files} - {""})
            items = [
                {"type": "directory", "path": it, "size": 0, "oid": "0" * 40} for it in folders
            ]
            items += map(hub.tree_item, hub.files)
            start = int(query.get("cursor", ["0"])[0])
            end = start + PAGE_LEN
            link = f'<{hub.next_page_at}/api/models/{REPOSITORY}/{route}?cursor={end}>; rel="next"'
            headers = {"Link": link} if end < len(items) else {}
            self.answer(200, json.dumps(items[start:end]).encode(), headers)
        else:
            self.answer(404)

    def redirect(self, name: str) -> None:
        """As on the real hub, weights go to another host and small files to another path."""
        hub, is_large = self.server, name.endswith(IN_LFS)
        if hub.redirects == "followed":
            return self.stored_file(name) if is_large else self.small_file(name)
        usual = f"http://localhost:{hub.server_port}" if is_large else ""
        origin = {"usual": usual, "absolute": hub.url, "relative": ""}[hub.redirects]
        headers = {"Location": f"{origin}/{'storage' if is_large else 'small'}/{quote(name)}"}
        if is_large:
            headers |= {
                "X-Linked-Etag": f'"{hub.etag(name)}"',
                "X-Linked-Size": str(hub.size(name)),
            }
        self.answer(302 if is_large else 307, headers=headers)

    def small_file(self, name: str) -> None:
        hub = self.server
        body = hub.bodies.get(name, hub.files[name]) if self.command == "GET" else hub.files[name]
        headers = {"ETag": f'W/"{hub.etag(name)}"'}
        self.answer(200, body, headers, states_length=hub.states_lengths)

    def stored_file(self, name: str) -> None:
        hub = self.server
        data = memoryview(hub.bodies.get(name, hub.files[name]))
        # Xet's own hash looks like a SHA-256, and is none.
        headers = {"ETag": f'"{sha256(name.encode())}"'}
        if self.command == "HEAD":
            return self.answer(200, data, headers)
        if hub.storage_failures:
            return self.answer(hub.storage_failures.pop(0))
        if hub.meeting:
            hub.meeting.wait()
        cut = hub.cuts.pop(0) if hub.cuts else None
        if self.span and hub.knows_ranges:
            start, end = self.span.start, min(self.span.stop, len(data))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{hub.size(name)}"
            self.answer(206, data[start:end], headers, cut)
        elif len(data) > (hub.largest_without_range or len(data)):
            self.answer(400)
        else:
            self.answer(200, data, headers, cut)

    def answer(
        self,
        status: int,
        body: bytes | memoryview = b"",
        headers: dict[str, str] | None = None,
        cut: int | None = None,
        states_length: bool = True,
    ) -> None:
        hub = self.server
        self.send_response(status)
        framing = {"Content-Length": str(len(body))} if states_length else {"Connection": "close"}
        for name, value in (framing | {"X-Repo-Commit": hub.commit} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        body = body[:cut] if self.command == "GET" else b""
        for start in range(0, len(body), SENT_AT_ONCE):
            part = body[start : start + SENT_AT_ONCE]
            if hub.bytes_per_second:
                time.sleep(len(part) / hub.bytes_per_second)
            self.wfile.write(part)
        if cut is not None:
            self.close_connection = True
            if hub.stalls:
                self.rfile.read()


class Proxy(socketserver.ThreadingTCPServer):
    """Speaks HTTP and SOCKS5, and leads only to the hub."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, hub: Hub) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.hub = hub
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.protocols: set[str] = set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class Relay(socketserver.BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        client = self.request
        is_socks = client.recv(1, socket.MSG_PEEK) == b"\5"
        self.server.protocols.add("socks5" if is_socks else "http")
        if is_socks:
            # RFC 1928: no authentication, and then success with an address of zeros.
            for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                client.recv(512)
                client.sendall(reply)
        hub = socket.create_connection(("127.0.0.1", self.server.hub.server_port))
        with hub, contextlib.suppress(OSError):
            while True:
                sender = select.select([client, hub], [], [])[0][0]
                if not (data := sender.recv(SENT_AT_ONCE)):
                    return
                (hub if sender is client else client).sendall(data)
