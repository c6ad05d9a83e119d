"""A job is planned from the headers, before any weights are downloaded."""

import shutil

import pytest

from downloads import MODEL, WEIGHTS, fetch, refuse
from program import FAILED_JOB, WRONG_USAGE, contents, write_files
from towers import TOWERS


def header_len(safetensors):
    return 8 + int.from_bytes(safetensors[:8], "little")


def assert_has_no_weights(home):
    assert not [path for path in home.rglob("*") if path.suffix in (".safetensors", ".gguf")]
    assert not list(home.rglob("*.incomplete"))


@pytest.mark.parametrize("is_plain_mirror", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        "inspect {}",
        "{} out.gguf Q4_K_M --dry-run",
        "{} out W4A16 --block-size 32 --dry-run",
        "{} out NVFP4A16 --dry-run",
    ],
)
def test_a_look_needs_only_the_headers(requant, hub, home, saved, command, is_plain_mirror):
    hub.files = dict(saved["sharded"])
    hub.knows_ranges = hub.knows_tree = hub.knows_blobs = not is_plain_mirror
    early = requant.json(command.format(MODEL))
    assert_has_no_weights(home)
    shards = [data for name, data in hub.files.items() if name.endswith(".safetensors")]
    assert hub.bytes_asked_for() <= sum(header_len(shard) + 4096 for shard in shards)
    fetch(requant)
    late = requant.json(command.format(MODEL))
    assert early | {"seconds": 0} == late | {"seconds": 0}


def test_a_look_at_a_multimodal_model_plans_its_mmproj(requant, hub, home, tmp_path_factory):
    hub.files = contents(TOWERS["gemma3"].save(tmp_path_factory.mktemp("gemma3")))
    early = requant.quantize(None, "Q8_0 --dry-run", paths=f"{MODEL} out/")
    assert_has_no_weights(home)
    late = requant.quantize(None, "Q8_0", paths=f"{MODEL} out/")
    assert [output.get("companion") for output in late["outputs"]] == [None, "mmproj"]
    assert early["outputs"] == late["outputs"]


@pytest.mark.parametrize("knows_ranges", [False, True])
def test_a_look_at_gguf_needs_only_its_header(requant, hub, home, gguf_files, knows_ranges):
    hub.files, hub.knows_ranges = gguf_files, knows_ranges
    write_files(requant.folder, gguf_files)
    assert requant.json(f"inspect {MODEL}/tiny-F32.gguf") == requant.json("inspect tiny-F32.gguf")
    assert_has_no_weights(home)
    assert hub.bytes_asked_for() < len(gguf_files["tiny-F32.gguf"]) / 4


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("out.gguf Q4_KM_", WRONG_USAGE, "Q4_K_M"),
        ("out.gguf Q8_0 --symmetric", WRONG_USAGE, "--symmetric"),
        ("out.gguf Q8_0 --imatrix missing", FAILED_JOB, "missing"),
        ("taken FP8_DYNAMIC", FAILED_JOB, "taken"),
    ],
)
def test_a_refusal_costs_no_weights(requant, hub, home, arguments, status, cause):
    write_files(requant.folder, {"taken/notes.txt": b"the user's"})
    assert cause in requant.refuse(arguments, status, paths=MODEL)
    assert_has_no_weights(home)
    assert hub.bytes_asked_for() <= header_len(hub.files[WEIGHTS]) + 4096


def test_a_comparison_with_a_missing_model_costs_no_weights(requant, home):
    assert "missing.gguf" in requant.run(f"compare {MODEL} missing.gguf", FAILED_JOB).stderr
    assert_has_no_weights(home)


def test_a_plan_gets_the_small_tensors_that_it_reads(requant, hub, home):
    """A model in nf4 has its shapes in tensors."""
    write_files(requant.source, hub.files)
    requant.quantize(None, "nf4")
    hub.files = contents(requant.output)
    dry_run = "out.gguf Q8_0 --allow-requantize --dry-run"
    remote, local = (requant.json(f"{model} {dry_run}") for model in (MODEL, "out"))
    assert remote["outputs"][0]["tensors"] == local["outputs"][0]["tensors"]
    assert_has_no_weights(home)


def test_a_size_target_is_planned_from_the_real_weights_or_not_at_all(
    requant, hub, home, gguf_files
):
    hub.files = gguf_files
    write_files(requant.folder, gguf_files)
    model, target = f"{MODEL}/tiny-F32.gguf", "auto --target-bpw 7"
    message = requant.refuse(f"{target} --dry-run", WRONG_USAGE, f"{model} out.gguf")
    assert "needs the weights" in message
    assert_has_no_weights(home)
    requant.quantize(None, target, paths=f"{model} out.gguf")
    requant.quantize(None, target, paths="tiny-F32.gguf local.gguf")
    outputs = contents(requant.folder)
    assert outputs["out.gguf"] == outputs["local.gguf"]


def test_a_download_that_will_not_fit_is_not_begun(requant, hub, home, gguf_files):
    hub.files = gguf_files
    hub.sizes["tiny-F32.gguf"] = shutil.disk_usage(home).free + (50 << 30)
    model = f"{MODEL}/tiny-F32.gguf"
    message = refuse(requant, model)
    assert "and the outputs 1 MiB" in message and "HF_HUB_CACHE" in message
    assert "MiB free" in requant.run(f"{model} out.gguf Q8_0 --dry-run").stderr
    assert "MiB free" in requant.run(f"compare {model} {model}", FAILED_JOB).stderr
    assert_has_no_weights(home)
