"""A Hugging Face hub on 127.0.0.1 with one repository, and faults to order."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote

REPOSITORY = "acme/Tiny-chat"


class Request(NamedTuple):
    method: str
    path: str
    token: str | None
    start: int


class Hub(ThreadingHTTPServer):
    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = files
        self.requests: list[Request] = []
        self.revision = "main"
        self.commit = "1" * 40
        self.gate: str | None = None
        """The token without which files are refused."""
        self.statuses: list[int] = []
        """The answers to the next requests."""
        self.cuts: list[int] = []
        """After how many bytes the next transfers of weights break."""
        self.stalls = False
        """Whether they fall silent instead."""
        self.resumes = True
        self.etags: dict[str, str] = {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def fetched(self) -> set[str]:
        """The files that were asked about since the last call."""
        paths, self.requests = [it.path for it in self.requests], []
        return {unquote(it.split("/", 5)[5]) for it in paths if "/resolve/" in it}

    def transfers(self) -> list[Request]:
        return [it for it in self.requests if it.path.startswith("/storage/")]


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        hub = self.server
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        hub.requests.append(Request(self.command, self.path, token, start))
        name = unquote(self.path.removeprefix(f"/{REPOSITORY}/resolve/{hub.commit}/"))
        revisions = (quote(hub.revision, safe=""), hub.commit)
        if hub.statuses:
            self.answer(hub.statuses.pop(0))
        elif self.path in [f"/api/models/{REPOSITORY}/revision/{it}" for it in revisions]:
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer(200, json.dumps({"sha": hub.commit, "siblings": siblings}).encode())
        elif self.path.startswith("/storage/"):
            start = start if hub.resumes else 0
            data = hub.files[name.removeprefix("/storage/")][start:]
            self.answer(206 if start else 200, data, cut=hub.cuts.pop(0) if hub.cuts else None)
        elif self.path.startswith("/small/"):
            name = name.removeprefix("/small/")
            etag = hub.etags.get(name, hashlib.sha1(hub.files[name]).hexdigest())
            self.answer(200, hub.files[name], {"ETag": f'W/"{etag}"'})
        elif name not in hub.files:
            self.answer(404)
        elif hub.gate not in (None, token):
            self.answer(403 if token else 401)
        else:
            self.redirect(name)

    do_HEAD = do_GET

    def redirect(self, name: str) -> None:
        """As on the real hub, weights go to another host and small files to another path."""
        hub, data = self.server, self.server.files[name]
        if not name.endswith(".safetensors"):
            return self.answer(307, headers={"Location": f"/small/{quote(name)}"})
        headers = {
            "Location": f"http://localhost:{hub.server_port}/storage/{quote(name)}",
            "X-Linked-Etag": f'"{hub.etags.get(name, hashlib.sha256(data).hexdigest())}"',
            "X-Linked-Size": str(len(data)),
        }
        self.answer(302, headers=headers)

    def answer(
        self,
        status: int,
        body: bytes = b"",
        headers: dict[str, str] | None = None,
        cut: int | None = None,
    ) -> None:
        self.send_response(status)
        usual = {"Content-Length": str(len(body)), "X-Repo-Commit": self.server.commit}
        for name, value in (usual | {"Connection": "close"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])
        if cut is not None and self.server.stalls:
            self.rfile.read()
