"""A job that runs the model tells how long it takes, and a long one keeps its progress unasked."""

import re
import signal
import subprocess

import pytest

import texts
from networks import Network
from program import visible

NETWORK = Network(layers=3, intermediate=64)
TEXT = "--calibration text --context 32"
JOBS = {"out.gguf": "Q4_0", "out": "W4A16_GPTQ --block-size 32"}


@pytest.fixture(autouse=True)
def inputs(requant):
    NETWORK.save(requant.source)
    (requant.folder / "text").write_bytes(texts.text(600).encode())


def hidden(requant):
    names = {path.name for path in requant.folder.rglob(".*")}
    return sorted(names - {".requant.json"})


def interrupted_at_its_first_line(requant, job):
    """Attention over such chunks would take one thread of any machine many minutes."""
    (requant.folder / "long").write_bytes(texts.text(600).encode() * 200)
    text = "--calibration long --context 131072 --chunks 2 --effort best"
    command = requant.command(f"{job} {text} --threads 1 --backend cpu")
    with subprocess.Popen(
        command, cwd=requant.folder, stderr=subprocess.PIPE, text=True
    ) as process:
        first = next(line for line in process.stderr if not line.startswith("warning"))
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130, first + rest
    return first, rest


@pytest.mark.parametrize("output", JOBS)
def test_a_long_job_says_so_and_keeps_its_progress_at_ctrl_c(requant, output):
    first, rest = interrupted_at_its_first_line(requant, f"in {output} {JOBS[output]}")
    assert re.fullmatch(r"this will take about [\d.]+ \w+; fewer --chunks .*\n", first)
    assert f".{output}.partial; run the same command again" in rest
    assert f".{output}.partial" in hidden(requant)
    assert not (requant.folder / output).exists()

    requant.quantize(None, f"{JOBS[output]} {TEXT} --chunks 2", f"in {output}")
    assert hidden(requant) == []


def test_a_size_target_says_so_before_its_probes(requant):
    first, rest = interrupted_at_its_first_line(requant, "in out.gguf auto --target-bpw 5")
    assert re.match(r"measuring .* will take about .* and quantizing it about", first)
    assert "progress is kept" not in rest
    assert hidden(requant) == []


@pytest.mark.parametrize("output", JOBS)
def test_the_same_command_goes_on_and_leaves_only_its_output(requant, output):
    job = f"{JOBS[output]} {TEXT} --chunks 4 --verbose --backend cpu"
    # Only `--resume` makes so short a job keep its progress.
    whole = requant.run(f"in {output} {job} --resume").stderr
    expected = visible(requant.folder)
    partial = (requant.folder / output).rename(requant.folder / f".{output}.partial")
    if partial.is_dir():
        partial = (partial / "model.safetensors").rename(partial / ".model.safetensors.partial")
    partial.write_bytes(partial.read_bytes()[:-3000] + bytes(3000))

    rest = requant.run(f"in {output} {job}").stderr
    assert "from an earlier run" in rest
    assert 0 < rest.count("factoring") < whole.count("factoring")
    assert visible(requant.folder) == expected
    assert hidden(requant) == []


def test_piped_a_quick_job_has_one_line_for_each_layer_and_no_estimate(requant):
    said = requant.run(f"in out.gguf Q4_0 {TEXT} --chunks 2 --effort best --backend cpu").stderr
    lines = [line for line in said.splitlines() if line.startswith("calibrating")]
    assert lines == [f"calibrating layer {layer} of 4" for layer in range(1, 5)]
    assert "will take" not in said


def test_a_dry_run_has_an_estimate_if_the_job_runs_the_model(requant):
    job = "in out.gguf Q4_0 --dry-run --backend cpu"
    assert "estimated_seconds" not in requant.json(job)
    assert requant.json(f"{job} {TEXT}")["estimated_seconds"] > 0
    assert "would take about" in requant.run(f"{job} {TEXT}").stderr
