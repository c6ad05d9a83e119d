"""Better GGUF files of the same size: by GPTQ, and by a wider search."""

import numpy as np
import pytest
import torch

import llama_cpp
import texts
from collect_stats import Collector
from networks import Network, output_error
from program import Requant, contents

NETWORK = Network(layers=1, hidden=256, intermediate=512)
TEXT = texts.text(600, seed=1)
FILES = "in.gguf out.gguf"
FORMATS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("feedback")
    NETWORK.save_gguf(folder / "in.gguf")
    (folder / "text").write_bytes(TEXT.encode())
    return folder


@pytest.fixture(scope="module")
def imatrix(prepared):
    llama_cpp.measure(prepared, "in.gguf", "text", "imatrix.gguf")
    return prepared / "imatrix.gguf"


@pytest.fixture(scope="module")
def inputs():
    """Of a text that calibration never sees."""
    return NETWORK.gguf_inputs(texts.text(600, seed=3))


@pytest.fixture
def requant(tmp_path, prepared):
    for name in ("in.gguf", "text"):
        (tmp_path / name).write_bytes((prepared / name).read_bytes())
    return Requant(tmp_path)


def quantize(requant, arguments, output="out.gguf"):
    requant.quantize(None, arguments, f"in.gguf {output}")
    return requant.folder / output


def by_peer(requant, name, imatrix=None):
    flags = f"--imatrix {imatrix}" if imatrix else ""
    llama_cpp.run(requant.folder, f"llama-quantize {flags} --pure in.gguf peer.gguf {name} 1")
    return requant.folder / "peer.gguf"


def error_ratios(ours, theirs, inputs):
    """Of the output of each layer, between two files with the same formats."""
    assert llama_cpp.formats(ours) == llama_cpp.formats(theirs)
    exact, files = NETWORK.gguf_tensors(), [llama_cpp.decoded(it) for it in (ours, theirs)]
    errors = (
        [output_error(it[name], exact[name], x) for it in files] for name, x in inputs.items()
    )
    return np.array([first / second for first, second in errors])


@pytest.mark.parametrize("name", FORMATS.split())
def test_every_layer_errs_less_than_with_the_peers_imatrix(requant, imatrix, inputs, name):
    ours = quantize(requant, f"{name} --pure --calibration text")
    ratios = error_ratios(ours, by_peer(requant, name, imatrix), inputs)
    assert max(ratios) < 0.9


@pytest.mark.usefixtures("adapter")
def test_given_moments_give_the_same_bytes_on_both_backends(requant):
    write_stats(requant)
    on_cpu, on_gpu = (
        quantize(requant, f"Q4_0 --pure --stats stats --backend {it}", f"{it}.gguf")
        for it in ("cpu", "gpu")
    )
    assert on_gpu.read_bytes() == on_cpu.read_bytes()


def write_stats(requant, massive=None):
    """From stand-ins for the layers, under the names that GGUF has for them."""
    layers = torch.nn.ModuleDict({"blk": torch.nn.ModuleList([torch.nn.ModuleDict()])})
    inputs = {name.split(".")[2]: x for name, x in NETWORK.gguf_inputs(TEXT).items()}
    layers.blk[0].update({name: torch.nn.Linear(x.shape[1], 1) for name, x in inputs.items()})
    collector = Collector(layers, moments=True)
    for name, x in inputs.items():
        rows = torch.from_numpy(x).float().clone()
        if massive is not None:
            rows[0, massive] = 1000 * rows.abs().max()
        layers.blk[0][name](rows)
    collector.save(requant.folder / "stats")


def test_statistics_from_a_file_gain_as_much(requant, inputs):
    write_stats(requant)
    from_file = quantize(requant, "Q4_K --pure --stats stats", "file.gguf")
    from_text = quantize(requant, "Q4_K --pure --calibration text")
    np.testing.assert_allclose(error_ratios(from_file, from_text, inputs), 1, atol=0.02)


@pytest.mark.parametrize(
    "name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S"]
)
def test_a_lattice_type_gains_too_and_needs_no_imatrix(requant, imatrix, inputs, name):
    flags = f"{name} --pure --token-embedding-type q8_0 --output-tensor-type q8_0"
    ours = quantize(requant, f"{flags} --calibration text")
    weighted = quantize(requant, f"{flags} --imatrix {imatrix}", "weighted.gguf")
    assert max(error_ratios(ours, weighted, inputs)) < 0.9


@pytest.mark.usefixtures("adapter")
def test_a_lattice_keeps_the_column_of_a_massive_activation(requant):
    write_stats(requant, massive=77)
    flags = "IQ2_XS --pure --token-embedding-type q8_0 --output-tensor-type q8_0 --stats stats"
    on_cpu, on_gpu = (
        quantize(requant, f"{flags} --backend {it}", f"{it}.gguf") for it in ("cpu", "gpu")
    )
    assert on_gpu.read_bytes() == on_cpu.read_bytes()
    name = "blk.0.ffn_down.weight"
    exact, found = (it[name][:, 77] for it in (NETWORK.gguf_tensors(), llama_cpp.decoded(on_cpu)))
    # Two bits leave an ordinary column 30% off.
    assert np.linalg.norm(found - exact) < 0.06 * np.linalg.norm(exact)


def test_a_list_of_types_equals_separate_runs_on_other_threads(requant):
    names = ["Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_NL"]
    quantize(requant, f"{','.join(names)} --calibration text --threads 5", "{type}.gguf")
    for name in names:
        alone = quantize(requant, f"{name} --calibration text --threads 1")
        assert alone.read_bytes() == (requant.folder / f"{name}.gguf").read_bytes(), name


def test_a_killed_job_resumes_to_the_same_bytes_but_not_with_another_text(requant):
    Network(layers=4, hidden=256, intermediate=256).save_gguf(requant.folder / "in.gguf")
    job = "Q4_0 --calibration text --chunks 1"
    expected = quantize(requant, job, "calm.gguf").read_bytes()
    requant.kill_when_progress_exceeds(job, 600, FILES)
    assert requant.quantize(None, f"{job} --resume", FILES)["resumed_bytes"] > 0
    assert (requant.folder / "out.gguf").read_bytes() == expected

    requant.kill_when_progress_exceeds(job, 600 + progress(requant), "in.gguf second.gguf")
    (requant.folder / "text").write_bytes(TEXT[::-1].encode())
    changed = quantize(requant, job, "calm.gguf").read_bytes()
    assert changed != expected
    for output in ("second.gguf", "out.gguf"):
        assert quantize(requant, f"{job} --resume", output).read_bytes() == changed, output


def progress(requant):
    return sum(path.stat().st_size for path in requant.folder.glob(".*.resume"))


@pytest.mark.parametrize("words", [10, 60])
def test_few_tokens_bring_a_warning_and_do_no_harm(requant, inputs, words):
    job = f"{FILES} Q4_K --pure --calibration text --backend cpu"
    (requant.folder / "text").write_bytes(texts.text(words, seed=2).encode())
    assert "a longer text" in requant.run(job).stderr
    ratios = error_ratios(requant.folder / "out.gguf", by_peer(requant, "Q4_K"), inputs)
    assert max(ratios) < 1


def test_enough_tokens_bring_none(requant):
    job = f"{FILES} Q4_0 --calibration text --backend cpu --quiet"
    assert not requant.run(job).stderr


def test_a_dry_run_writes_nothing(requant):
    before = set(requant.folder.iterdir()), contents(requant.folder)
    quantize(requant, "IQ2_XXS --calibration text --dry-run")
    assert (set(requant.folder.iterdir()), contents(requant.folder)) == before


def test_more_effort_lowers_the_error_of_the_weights(requant):
    names = FORMATS.split()
    for effort in ("reference", "high"):
        quantize(requant, f"{','.join(names)} --pure --effort {effort}", f"{effort}-{{type}}.gguf")
    # With these inputs, the error of the output is that of the weights.
    plain = {"blk.0.attn_q.weight": np.eye(256), "blk.0.ffn_down.weight": np.eye(512)}
    for usual in sorted(requant.folder.glob("reference-*")):
        high = usual.with_name(usual.name.replace("reference", "high"))
        assert high.stat().st_size == usual.stat().st_size
        ratios = error_ratios(high, usual, plain)
        if "Q5_K" in usual.name or "Q6_K" in usual.name:
            assert high.read_bytes() == usual.read_bytes()
        else:
            assert max(ratios) < 1, usual.name
    assert len(list(requant.folder.glob("high-*"))) == len(names)


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_more_effort_gives_the_same_bytes_on_both_backends(requant, name):
    job = f"{name} --pure --effort high"
    report = requant.quantize(None, f"{job} --backend gpu", "in.gguf gpu.gguf")
    assert (requant.folder / "gpu.gguf").read_bytes() == quantize(requant, job).read_bytes()
    assert (report["backend"], report["redone_on_cpu"]) == ("gpu", 0)
