"""llama.cpp's programs as peers, and GGUF files as its Python package reads them."""

import http.client
import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

from checkpoints import Array, Json
from program import skip

EXACT = "--flash-attn off --cache-type-k f32 --cache-type-v f32"


def command_line(command: str) -> list[str]:
    programs = os.environ.get("REQUANT_LLAMA_BIN", "")
    if not programs:
        skip("tests that need llama.cpp (tests/run sets REQUANT_LLAMA_BIN)")
    program, *arguments = shlex.split(command)
    return [str(Path(programs).absolute() / program), *arguments]


def run(folder: Path, command: str) -> str:
    # A program that cannot load its model may end before its log says so.
    for _ in range(50):
        process = subprocess.run(
            command_line(command), cwd=folder, capture_output=True, errors="replace", timeout=300
        )
        if process.returncode != 1 or "error" in process.stderr:
            break
    assert process.returncode == 0, process.stderr
    return process.stdout


def logged(folder: Path, command: str) -> str:
    """A program may end before its log is flushed, so this one is run until that is whole."""
    outputs = (run(folder, command) for _ in range(50))
    return next(it for it in outputs if "Same top p:" in it)


def measure(folder: Path, model: str, text: str, output: str, chunks: int = -1) -> None:
    """llama-imatrix, with attention in f32."""
    flags = f"--chunks {chunks} --ctx-size 512 --batch-size 512 --threads 1 --no-ppl {EXACT}"
    run(folder, f"llama-imatrix -m {model} -f {text} -o {output} {flags}")


def tokenize(folder: Path, model: str, text: str) -> list[int]:
    (folder / "prompt").write_bytes(text.encode())
    ids: list[int] = json.loads(
        run(folder, f"llama-tokenize -m {model} -f prompt --ids --no-escape")
    )
    return ids


def predict(folder: Path, model: str, text: str, context: int = 256) -> tuple[list[int], Array]:
    """The tokens of one context, and the log-probabilities after each of its second half but the
    last. They are cut off 16 below the best."""
    (folder / "prompt").write_bytes(text.encode())
    flags = f"-c {context} -b {context} --chunks 1 --threads 1 {EXACT}"
    run(folder, f"llama-perplexity -m {model} -f prompt {flags} --kl-divergence-base predictions")
    saved = (folder / "predictions").read_bytes()
    _, vocabulary, _, *tokens = np.frombuffer(saved, np.int32, 3 + context, offset=8).tolist()
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(saved, row, offset=8 + 4 * (3 + context))
    return tokens, rows["least"][:, None] + rows["scale"][:, None] * rows["codes"][:, :vocabulary]


def embed(folder: Path, model: str, text: str) -> Array:
    """Pooled as the file says, and not normalized."""
    # llama-embedding prints through a log that it may not flush.
    flags = f"--embedding --embd-normalize -1 --save-logits --logits-output-dir saved {EXACT}"
    run(folder, f"llama-debug -m {model} -p {shlex.quote(text)} --threads 1 {flags}")
    return np.fromfile(folder / "saved" / f"llamacpp-{Path(model).stem}-embeddings.bin", np.float32)


def drafts(folder: Path, models: str, prompt: str) -> tuple[list[int], dict[int, int]]:
    """The generated tokens, and the first token of each draft by how many had come before it."""
    (folder / "prompt").write_bytes(prompt.encode())
    flags = "--spec-type draft-mtp --temp 0 --predict 24 --ctx-size 256 --single-turn --no-escape"
    flags += f" --ignore-eos --no-warmup --threads 1 --verbose --log-file log {EXACT}"
    # llama-cli aborts if a random model's answer is not UTF-8. A grammar leaves the drafts alone.
    flags += r" --grammar 'root ::= [\x00-\x7f]*'"
    run(folder, f"llama-cli {models} -f prompt {flags}")
    log = (folder / "log").read_text(errors="replace")
    generated: list[int] = []
    drafted = {}
    for token, draft in re.findall(r"next token: +(\d+)|candidate +0, pos +0: +(\d+)", log):
        if token:
            generated.append(int(token))
        else:
            drafted[len(generated)] = int(draft)
    return generated, drafted


def ask_server(folder: Path, arguments: str, path: str, request: Json) -> Json:
    """Starts llama-server for one request."""
    with tempfile.TemporaryDirectory() as scratch:
        address = f"{scratch}/server.sock"
        flags = f"--host {address} --threads 1 --parallel 1 --no-warmup --log-disable"
        command = command_line(f"llama-server {arguments} {flags}")
        with subprocess.Popen(command, cwd=folder) as server:
            try:
                while (reply := post(address, path, json.dumps(request))) is None:
                    assert server.poll() is None, "llama-server has ended"
                    time.sleep(0.05)
            finally:
                server.kill()
    return reply


def memory(folder: Path, model: str, context: int) -> dict[str, float]:
    """The bytes of each kind of buffer that llama.cpp reports: model, KV, RS, compute, output."""
    flags = f"-c {context} -n 1 -p a -no-cnv --no-repack --no-warmup --fit off --threads 1"
    # It may end before its log is flushed.
    for _ in range(50):
        run(folder, f"llama-completion -m {model} {flags} --verbose --log-file log")
        log = (folder / "log").read_text(errors="replace")
        if "compute buffer size =" in log:
            break
    sizes: dict[str, float] = {}
    for kind, mebibytes in re.findall(r"(\w+) buffer size = +([\d.]+) MiB", log):
        sizes[kind] = sizes.get(kind, 0) + float(mebibytes) * 2**20
    return sizes


def rerank(folder: Path, model: str, query: str, documents: list[str]) -> Array:
    """The scores of llama-server, which puts a pair together in a way of its own."""
    request = {"query": query, "documents": documents}
    reply = ask_server(folder, f"-m {model} --embedding --reranking {EXACT}", "/rerank", request)
    scores = {it["index"]: it["relevance_score"] for it in reply["results"]}
    return np.array([scores[index] for index in range(len(documents))])


def post(address: str, path: str, body: str) -> Json | None:
    """To a server at a Unix socket. None until it has loaded its model."""
    with socket.socket(socket.AF_UNIX) as channel:
        if channel.connect_ex(address) != 0:
            return None
        channel.settimeout(300)
        connection = http.client.HTTPConnection("localhost")
        connection.sock = channel
        connection.request("POST", path, body)
        response = connection.getresponse()
        reply: Json = json.load(response)
    if response.status == http.client.SERVICE_UNAVAILABLE:
        return None
    assert response.status == http.client.OK, reply
    return reply


def reader(path: Path) -> gguf.GGUFReader:
    # The reader takes thousands of slices, and those of a plain array cost far less.
    with mock.patch("numpy.memmap", return_value=np.fromfile(path, np.uint8)):
        return gguf.GGUFReader(path)


def metadata(path: Path) -> Json:
    return {key: field.contents() for key, field in reader(path).fields.items()}


def stored(path: Path) -> list[tuple[str, str, list[int], bytes]]:
    return [(it.name, it.tensor_type.name, list(it.shape), it.data.tobytes()) for it in read(path)]


def decoded(path: Path) -> dict[str, Array]:
    return {it.name: gguf.dequantize(it.data, it.tensor_type) for it in read(path)}


def formats(path: Path) -> dict[str, str]:
    return {it.name: it.tensor_type.name for it in read(path)}


def read(path: Path) -> list[gguf.ReaderTensor]:
    return reader(path).tensors


def imatrix(path: Path) -> dict[str, tuple[Array, int]]:
    """The mean square of each input of each weight, and the number of tokens."""
    tensors, entries = decoded(path), {}
    for name in (it.removesuffix(".counts") for it in tensors if it.endswith(".counts")):
        count = int(tensors[f"{name}.counts"].item())
        entries[name] = tensors[f"{name}.in_sum2"].ravel() / count, count
    return entries
