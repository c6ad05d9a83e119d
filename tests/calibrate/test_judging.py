"""A calibrated output is run on text of other kinds, and refused if calibration has harmed it."""

import subprocess
from pathlib import Path

import pytest
import torch

import texts
from families import NETWORKS, convert
from networks import Network

NETWORK = Network(intermediate=64)
JUDGING_TEXT = Path(__file__).parents[2] / "src" / "runtime" / "judging" / "text.txt"
TEXT = "--calibration text --context 32 --chunks 8"


@pytest.fixture(autouse=True)
def text(requant):
    (requant.folder / "text").write_bytes(texts.text(600).encode())


def by_compare(requant, source, *models):
    """What the check has to find: `compare` is held against llama-perplexity elsewhere."""
    sample = f"--text {JUDGING_TEXT.as_posix()} --context 32 --chunks 12 --backend cpu"
    found = requant.json(f"compare {source} {' '.join(models)} {sample}")["models"]
    klds = {model["path"]: model["predictions"]["kld"] for model in found}
    return [pytest.approx(klds[model], rel=1e-3) for model in models]


def figures(report):
    return [report[key][0]["kld"] for key in ("other_text", "uncalibrated")]


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_gguf_file_is_judged_beside_the_one_that_no_calibration_gives(requant, name):
    NETWORKS[name].save(requant.source)
    convert(requant, output="source.gguf")
    requant.quantize(None, "Q4_0 --pure", "source.gguf plain.gguf")
    report = requant.quantize(None, f"Q4_0 --pure {TEXT}", "source.gguf out.gguf")
    assert figures(report) == by_compare(requant, "source.gguf", "out.gguf", "plain.gguf")


@pytest.mark.parametrize(
    ("name", "calibrated", "plain"),
    [
        ("llama", "W4A16_GPTQ --effort best", "W4A16"),
        ("mixtral", "W4A16_GPTQ", "W4A16"),
        ("llama", "W4A8_AWQ", "W4A8"),
    ],
)
def test_so_is_a_checkpoint(requant, name, calibrated, plain):
    NETWORKS[name].save(requant.source, shard_size="200KB")
    requant.quantize(None, f"{plain} --block-size 32", "in plain")
    report = requant.quantize(None, f"{calibrated} --block-size 32 {TEXT}")
    assert figures(report) == by_compare(requant, "in", "out", "plain")


def test_shards_and_a_stream_are_judged_as_one_file_is(requant):
    NETWORK.save(requant.source)
    job = f"Q4_0 {TEXT} --backend cpu"
    expected = figures(requant.json(f"in out.gguf {job}"))
    assert figures(requant.json(f"in shards.gguf {job} --split-max-size 60K")) == expected
    assert len(list(requant.folder.glob("shards-*"))) > 1
    command = requant.command(f"in/ /dev/stdout Q4_K_S {TEXT} --backend cpu")
    said = subprocess.run(command, cwd=requant.folder, capture_output=True, check=True).stderr
    assert b"tokens of other text; 0." in said


def test_where_no_rival_can_matter_or_be_made_only_the_output_is_run(requant):
    NETWORK.save(requant.source)
    for job in ("in out.gguf Q4_0 --effort best --context 32 --chunks 2", f"in out FP8 {TEXT}"):
        report = requant.json(f"{job} --backend cpu")
        assert report["other_text"][0]["kld"] > 0
        assert report["uncalibrated"] == [None]


def test_static_scales_that_clip_other_text_are_warned_of(requant):
    (requant.folder / "narrow").write_text(NARROW_TEXT)
    job = "W8A8 --calibration narrow --context 32 --chunks 8"
    warnings = requant.quantize(with_blind_spot(), job)["warnings"]
    assert any("static activation scales" in warning for warning in warnings)


def test_an_output_that_cannot_be_run_says_that_it_was_not_checked(requant):
    NETWORK.save(requant.source)
    report = requant.quantize(None, f"W8A8 --layout ascend {TEXT}")
    assert report["other_text"] == [None]
    assert any("not checked" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    "job",
    [
        "in out.gguf Q4_0 --calibration text --effort best",
        "in out W4A16_GPTQ --block-size 32 --calibration text --dry-run",
        "calibrate in text -o imatrix",
    ],
)
def test_a_repeated_word_is_refused_at_once(requant, job):
    NETWORK.save(requant.source)
    (requant.folder / "text").write_text(" the" * 200)
    message = requant.refuse("--context 64", paths=job)
    assert "pass a varied text" in message
    assert "calibrating layer" not in message


NARROW_TEXT = "the quick brown fox jumps over a lazy dog. " * 40


def with_blind_spot():
    """Two channels matter most for every token but those of NARROW_TEXT, which leave them at 0.
    Calibration then gives up the large weights that read those channels. Most others are 0 there
    too, or GPTQ's damping by the median channel would protect them."""
    network = Network(layers=1, intermediate=64, starts=False)
    embedding = network.model.get_input_embeddings().weight
    embedding[:, ::32] *= 20
    for token in texts.tokenizer(False).encode(NARROW_TEXT).ids:
        embedding[token, torch.arange(network.hidden) % 4 != 1] = 0
    values = network.model.model.layers[0].self_attn.v_proj.weight
    values[:, ::32] = values[:, ::32].sign()
    return network


@pytest.mark.parametrize(
    ("output", "plain", "calibrated"),
    [
        ("out.gguf", "Q4_0 --pure", "Q4_0 --pure"),
        ("out.gguf", "Q4_0 --pure", "Q4_0 --pure --effort best"),
        ("out", "W4A16 --block-size 32", "W4A16_GPTQ --block-size 32 --effort best"),
        ("out", "W4A16 --block-size 32", "W4A16_AWQ --block-size 32"),
    ],
)
def test_a_model_that_calibration_has_made_worse_replaces_nothing(
    requant, output, plain, calibrated
):
    paths = f"in {output}"
    requant.quantize(with_blind_spot(), plain, paths)
    (requant.folder / "narrow").write_text(NARROW_TEXT)
    job = f"{calibrated} --context 32 --chunks 8"
    message = requant.refuse(f"{job} --calibration narrow", paths=paths)
    assert "narrow: calibrating on it makes the model worse" in message
    assert "progress is kept" not in message

    # The model itself is not at fault.
    better, worse = figures(requant.quantize(None, f"{job} --calibration text", paths))
    assert better < worse
