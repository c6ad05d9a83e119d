"""A config.json is copied as it was spelt."""

import json
import resource
import subprocess

import pytest

from checkpoints import Model, read_json, split_file
from program import FAILED_JOB

NUMBERS = [
    *("1.0000000000000002e-05", "1e-05", "1E+5", "500000.0", "0.10", "-0", "-0.0"),
    *("5e-324", "1e999", "-1e-999", "NaN", "Infinity", "-Infinity"),
    *("18446744073709551615", "18446744073709551616", "-9223372036854775809"),
    *("0.1234567890123456789012345678901234567890", "123456789012345678901234567890"),
]
STRINGS = ["1.50", "NaN", "\0NaN", "\0\0", "\0001.5", 'a "1.0" \\', '"\0NaN"']


def spelt(text):
    """With a list of its spelling for each number."""
    hooks = dict.fromkeys(["parse_float", "parse_int", "parse_constant"], lambda it: [it])
    return json.loads(text, **hooks)


@pytest.fixture
def config(requant):
    path = Model().save(requant.source) / "config.json"
    numbers, strings = ", ".join(NUMBERS), json.dumps(dict(zip(STRINGS, STRINGS, strict=True)))
    path.write_text(f'{{"a": {{"numbers": [{numbers}]}}, "b": {strings}, {path.read_text()[1:]}')
    return path


@pytest.mark.parametrize("arguments", ["W4A16", "nf4", "W8A16 --layout ascend"])
def test_numbers_keep_their_spelling_and_strings_stay_strings(requant, config, arguments):
    requant.quantize(None, arguments)
    output = spelt((requant.output / "config.json").read_text())
    output.pop("quantization_config", None)
    assert list(output.items()) == list(spelt(config.read_text()).items())


def test_so_do_those_in_the_header_of_a_shard(requant):
    path = Model().save(requant.source) / "model.safetensors"
    header, data = split_file(path)
    metadata = f'{{"loss":{NUMBERS[0]},"seed":{NUMBERS[-1]}}}'
    text = json.dumps(header).replace('{"format": "pt"}', metadata).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    requant.quantize(None, "W4A16")
    assert metadata.encode() in (requant.output / path.name).read_bytes()


def test_inspect_gives_the_nearest_standard_json(requant, config):
    metadata = requant.json("inspect in")["metadata"]
    assert metadata["b"] == read_json(config)["b"]
    for found, number in zip(metadata["a"]["numbers"], NUMBERS, strict=True):
        is_finite = abs(float(number)) < float("inf")
        assert float(found) == float(number) if is_finite else found == number


def test_a_config_that_ends_inside_a_string_is_refused_in_one_pass(requant, config):
    """A scan that starts again at each of its quotes would take hours, and is killed."""
    config.write_text('{"template": "' + 'say \\"x\\" ' * 1_000_000)
    process = subprocess.run(
        requant.command("in out W4A16"),
        cwd=requant.folder,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (60, 60)),
    )
    assert process.returncode == FAILED_JOB
    assert "config.json" in process.stderr
