"""Has llama.cpp's mtmd read a picture, through its C API.

The work is done in a process of its own, since ggml aborts on a file that it cannot run.
"""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, TypedDict

PROMPT = b"the <__media__> of a scale"
IMAGE_CHUNK = 1
FLASH_ATTENTION_OFF = 0
F32 = 0
BATCH = 512


class Reading(TypedDict):
    tokens: list[int | None]
    """The prompt, with None for each embedding of the picture."""
    images: list[list[float]]
    """The embeddings of each of the picture's tiles, one after another."""
    logits: list[float]
    """After the prompt."""


def read(model: Path, mmproj: Path, pixels: bytes, width: int) -> Reading:
    """`pixels` are RGB, row after row."""
    command = [sys.executable, "-S", __file__, str(model), str(mmproj), str(width)]
    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}
    process = subprocess.run(command, input=pixels, env=quiet, capture_output=True, timeout=300)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-1000:]
    reading: Reading = json.loads(process.stdout)
    return reading


def structure(**fields: Any) -> Any:
    """The first fields of a C struct, and room for the rest."""
    members = [*fields.items(), ("rest", c_void_p * 32)]
    return type("Structure", (ctypes.Structure,), {"_fields_": members})


ModelParams = structure(devices=c_void_p, overrides=c_void_p, n_gpu_layers=c_int)
ContextParams = structure(
    n_ctx=c_int,
    batches_and_sequences=c_int * 4,
    n_threads=c_int,
    n_threads_batch=c_int,
    types=c_int * 4,
    flash_attn_type=c_int,
    rope=c_float * 8,
    callback=c_void_p * 2,
    type_k=c_int,
    type_v=c_int,
)
MtmdParams = structure(
    use_gpu=c_bool,
    print_timings=c_bool,
    n_threads=c_int,
    markers=c_char_p * 2,
    flash_attn_type=c_int,
    warmup=c_bool,
    image_min_tokens=c_int,
)
InputText = structure(text=c_char_p, add_special=c_bool, parse_special=c_bool)


class Pointer(c_void_p):
    """ctypes would turn a plain c_void_p into an int, and pass that on in 32 bits."""


def read_here(model_path: bytes, mmproj_path: bytes, pixels: bytes, width: int) -> Reading:
    library = ctypes.CDLL(f"{os.environ['REQUANT_LLAMA_BIN']}/../lib/libmtmd.so")

    def call(name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(library, name)
        function.restype = result
        value = function(*arguments)
        assert value or result is not Pointer, f"{name} failed"
        return value

    def params(name: str, kind: Any, **changes: object) -> Any:
        defaults = call(name, kind)
        for field, value in changes.items():
            setattr(defaults, field, value)
        return defaults

    call("llama_backend_init", None)
    settings = params("llama_model_default_params", ModelParams, n_gpu_layers=0)
    model = call("llama_model_load_from_file", Pointer, model_path, settings)
    exact = {"n_threads": 1, "flash_attn_type": FLASH_ATTENTION_OFF}
    cache = {"n_ctx": BATCH, "type_k": F32, "type_v": F32, "n_threads_batch": 1}
    settings = params("llama_context_default_params", ContextParams, **exact, **cache)
    context = call("llama_init_from_model", Pointer, model, settings)
    small = {"use_gpu": False, "warmup": False, "image_min_tokens": 1}
    settings = params("mtmd_context_params_default", MtmdParams, **exact, **small)
    tower = call("mtmd_init_from_file", Pointer, mmproj_path, model, settings)

    bitmap = call("mtmd_bitmap_init", Pointer, width, len(pixels) // (3 * width), pixels)
    chunks = call("mtmd_input_chunks_init", Pointer)
    prompt = byref(InputText(PROMPT, True, True))
    assert call("mtmd_tokenize", c_int, tower, chunks, prompt, byref(bitmap), c_size_t(1)) == 0

    reading = Reading(tokens=[], images=[], logits=[])
    for index in range(call("mtmd_input_chunks_size", c_size_t, chunks)):
        chunk = call("mtmd_input_chunks_get", Pointer, chunks, c_size_t(index))
        count = call("mtmd_input_chunk_get_n_tokens", c_size_t, chunk)
        if call("mtmd_input_chunk_get_type", c_int, chunk) == IMAGE_CHUNK:
            assert call("mtmd_encode_chunk", c_int, tower, chunk) == 0
            values = count * call("llama_model_n_embd_inp", c_int, model)
            reading["images"].append(call("mtmd_get_output_embd", POINTER(c_float), tower)[:values])
            reading["tokens"] += [None] * count
        else:
            ids = call("mtmd_input_chunk_get_tokens_text", POINTER(c_int), chunk, byref(c_size_t()))
            reading["tokens"] += ids[:count]

    arguments = tower, context, chunks, 0, 0, BATCH, True, byref(c_int())
    assert call("mtmd_helper_eval_chunks", c_int, *arguments) == 0
    vocabulary = call("llama_model_get_vocab", Pointer, model)
    logits = call("llama_get_logits_ith", POINTER(c_float), context, -1)
    reading["logits"] = logits[: call("llama_vocab_n_tokens", c_int, vocabulary)]
    return reading


if __name__ == "__main__":
    model, mmproj, width = map(os.fsencode, sys.argv[1:])
    json.dump(read_here(model, mmproj, sys.stdin.buffer.read(), int(width)), sys.stdout)
