"""What the output folder holds, and what happens to one that is already there."""

import math
import os
import shutil
import subprocess

import pytest

from checkpoints import (
    INDEX,
    Model,
    Tensor,
    edit_json,
    heavy_tailed,
    linear_modules,
    read,
    read_json,
)
from program import FAILED_JOB, contents, quantized_modules, skip, visible

MODEL = Model()
SHARDED = Model(layers=2, shards=3)


def test_shards_keep_their_names_and_the_index_is_true(requant):
    requant.quantize(SHARDED, "W4A16 --asymmetric")
    assert set(visible(requant.output)) == set(visible(requant.source))
    index = read_json(requant.output / INDEX)
    shards = requant.output.glob("*.safetensors")
    assert index["weight_map"] == {name: shard.name for shard in shards for name in read(shard)}
    stored = read(requant.output)
    assert index["metadata"]["total_size"] == sum(len(tensor.data) for tensor in stored.values())
    Model(layers=2).save(requant.folder / "whole")
    requant.quantize(None, "W4A16 --asymmetric", "whole whole-out")
    assert read(requant.folder / "whole-out") == stored


def test_side_files_are_copied_but_not_other_copies_of_the_weights(requant):
    MODEL.save(requant.source)
    side_files = ["chat_template.jinja", "tokenizer.model", "modeling_custom.py", "LICENSE"]
    for name in [*side_files, "pytorch_model.bin"]:
        (requant.source / name).write_text(name)
    (requant.source / "original").mkdir()
    (requant.source / "original" / "consolidated.00.pth").write_text("weights")
    (warning,) = requant.quantize(None, "W4A16")["warnings"]
    assert "original/" in warning and "pytorch_model.bin" in warning
    source, output = visible(requant.source), visible(requant.output)
    assert set(source) - set(output) == {"pytorch_model.bin", "original/consolidated.00.pth"}
    assert {it for it in output if output[it] != source[it]} == {"config.json", "model.safetensors"}
    config = read_json(requant.output / "config.json")
    del config["quantization_config"]
    assert config == MODEL.config()


def test_links_of_a_download_cache_become_files(requant):
    requant.quantize(SHARDED, "W4A16")
    blobs, snapshot = requant.folder / "blobs", requant.folder / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(requant.source.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    requant.quantize(None, "W4A16", "snapshots/main linked")
    assert visible(requant.folder / "linked") == visible(requant.output)
    assert not any(path.is_symlink() for path in (requant.folder / "linked").iterdir())


def test_one_file_as_the_source(requant):
    requant.quantize(MODEL, "W4A16")
    requant.quantize(None, "W4A16", "in/model.safetensors single")
    assert read(requant.folder / "single") == read(requant.output)


def test_a_matrix_of_unknown_use_is_kept_unless_included(requant):
    module = "model.layers.0.mixer.table"
    extra = {f"{module}.weight": Tensor.of(heavy_tailed(module, 128, 128), "BF16")}
    MODEL.save(requant.source, MODEL.tensors() | extra)
    assert quantized_modules(requant.quantize(None, "W4A16")) == linear_modules(MODEL.tensors())
    assert read(requant.output).items() >= extra.items()
    assert module in quantized_modules(requant.quantize(None, "W4A16 --include table"))


def test_a_list_of_types_and_a_batch_equal_separate_runs(requant):
    names = ["W4A16", "NVFP4", "nf4"]
    requant.quantize(SHARDED, ",".join(names), "in list")
    requant.run(f"batch {','.join(names)} all in --backend cpu")
    for name in names:
        requant.quantize(None, name, f"in one-{name}")
        expected = visible(requant.folder / f"one-{name}")
        for folder in ("list", "all"):
            assert visible(requant.folder / folder / f"in-{name}") == expected


def test_a_dry_run_writes_nothing_and_foretells_the_size(requant):
    planned = requant.quantize(SHARDED, "W4A16 --dry-run")
    assert list(requant.folder.iterdir()) == [requant.source]
    assert requant.quantize(None, "W4A16")["outputs"] == planned["outputs"]


@pytest.mark.parametrize("arguments", ["W4A16", "nf4", "W4A4_MXFP4 --layout ascend"])
def test_inspect_lists_the_weights_under_their_own_names(requant, arguments):
    requant.quantize(SHARDED, arguments)
    listed = {it["name"]: sorted(it["shape"]) for it in requant.json("inspect out")["tensors"]}
    assert listed == {name: sorted(tensor.shape) for name, tensor in SHARDED.tensors().items()}


def test_an_earlier_output_is_replaced_whole(requant):
    requant.output.mkdir()
    requant.quantize(SHARDED, "W4A16")
    for arguments in ("W8A16 --layout ascend", "nf4"):
        requant.quantize(None, arguments)
    requant.quantize(None, "nf4", "in fresh")
    assert contents(requant.output) == contents(requant.folder / "fresh")
    assert {path.name for path in requant.folder.iterdir()} == {"in", "out", "fresh"}


def test_a_failed_job_leaves_the_earlier_output(requant):
    requant.quantize(MODEL, "W4A16")
    name = "model.layers.0.mlp.down_proj.weight"
    broken = Tensor.of(heavy_tailed(name, 128, 640) + float("inf"), "BF16")
    MODEL.save(requant.source, MODEL.tensors() | {name: broken})
    requant.refuse("W8A16")


@pytest.mark.parametrize("flags", ["", "--resume"])
@pytest.mark.parametrize("used_before", [False, True], ids=["foreign", "added to"])
@pytest.mark.parametrize("name", ["notes.txt", "results/run.json"])
def test_a_folder_with_other_files_is_left_alone(requant, name, used_before, flags):
    MODEL.save(requant.source)
    if used_before:
        requant.quantize(None, "W8A16")
    (requant.output / name).parent.mkdir(parents=True, exist_ok=True)
    (requant.output / name).write_text("precious")
    assert "out" in requant.refuse(f"W4A16 {flags}")


@pytest.mark.parametrize("output", ["other", "in", "link", ".", "in/config.json"])
def test_no_model_is_overwritten(requant, output):
    MODEL.save(requant.source)
    MODEL.save(requant.folder / "other")
    (requant.folder / "link").symlink_to("in")
    requant.refuse("W4A16", paths=f"in {output}")


def test_the_source_is_safe_even_if_requant_wrote_it(requant):
    requant.quantize(MODEL, "NO_QUANT")
    requant.refuse("W4A16", paths="out out")


@pytest.mark.parametrize("arguments", ["NVFP4", "W8A16 --layout ascend"])
def test_a_killed_job_shows_no_half_folder_and_resumes_to_the_same_bytes(requant, arguments):
    requant.quantize(Model(layers=6, hidden=256, intermediate=1024, shards=2), arguments, "in calm")
    expected = visible(requant.folder / "calm")
    size = 0
    for _ in range(4):
        size = requant.kill_when_progress_exceeds(arguments, size + 200)
        assert visible(requant.output) in ({}, expected)
    report = requant.quantize(None, f"{arguments} --resume")
    assert visible(requant.output) == expected
    assert report["resumed_bytes"] > 0


def test_a_run_without_the_flag_clears_away_what_a_killed_one_left(requant):
    Model(layers=6, shards=2).save(requant.source)
    requant.kill_when_progress_exceeds("W4A16", 200)
    requant.quantize(None, "nf4")
    assert set(requant.folder.iterdir()) == {requant.source, requant.output}
    assert {it.name for it in requant.output.iterdir()} == {
        *visible(requant.source),
        ".requant.json",
    }


def test_resume_mends_a_damaged_output_and_notices_a_new_scheme(requant):
    requant.quantize(SHARDED, "W4A16 --resume")
    expected = visible(requant.output)
    next(requant.output.glob("*.safetensors")).write_text("damaged")
    requant.quantize(None, "W4A16 --resume")
    assert visible(requant.output) == expected
    requant.quantize(None, "W4A16 --asymmetric --resume")
    requant.quantize(None, "W4A16 --asymmetric", "in fresh")
    assert visible(requant.output) == visible(requant.folder / "fresh")


def test_a_config_keeps_the_infinity_that_python_wrote(requant):
    odd = {"time_step_limit": [-math.inf, math.inf], "remark": 'no "NaN" or Infinity'}
    edit_json(MODEL.save(requant.source) / "config.json", **odd)
    requant.quantize(None, "W4A16")
    assert read_json(requant.output / "config.json").items() >= odd.items()


def test_a_private_folder_stays_private_and_a_link_stays_a_link(requant):
    (requant.folder / "store").mkdir(mode=0o700)
    requant.output.symlink_to("store")
    requant.quantize(MODEL, "W4A16")
    assert requant.output.is_symlink() and (requant.folder / "store" / "config.json").exists()
    assert requant.output.stat().st_mode & 0o777 == 0o700


def test_an_output_inside_its_input_does_not_copy_itself(requant):
    requant.quantize(MODEL, "W4A16", "in in/4_bit")
    first = visible(requant.source / "4_bit")
    requant.quantize(None, "W4A16", "in in/4_bit")
    assert visible(requant.source / "4_bit") == first


@pytest.mark.parametrize("from_last", range(4))
def test_a_list_of_folders_is_replaced_whole_or_not_at_all(requant, from_last):
    if not shutil.which("strace"):
        skip("tests that inject faults with strace")

    def run_traced(flags, *options):
        job = requant.command(f"in out W4A16,W8A16 {flags} --backend cpu --quiet")
        trace = ["strace", "-qq", "-e", "trace=/^rename", *options]
        return subprocess.run(trace + job, cwd=requant.folder, capture_output=True, text=True)

    requant.quantize(MODEL, "W4A16,W8A16")
    # The last four renames are two folders that step aside, and two that take their places.
    nth = run_traced("").stderr.count("rename") - from_last
    earlier = contents(requant.output)
    run = run_traced("--asymmetric", "-e", f"inject=/^rename:error=EIO:when={nth}")
    assert run.returncode == FAILED_JOB and "cannot write" in run.stderr
    assert contents(requant.output) == earlier


def test_a_file_in_the_place_of_the_folder_is_called_one(requant):
    MODEL.save(requant.source)
    requant.output.write_text("")
    assert "not a folder" in requant.refuse("W4A16")


def test_a_config_that_was_never_downloaded_is_not_taken_for_none(requant):
    config = MODEL.save(requant.source) / "config.json"
    config.unlink()
    config.symlink_to("../blobs/1f3a")
    assert "config.json" in requant.refuse("W4A16")


def test_names_need_not_be_utf8(requant):
    source, name = requant.folder / os.fsdecode(b"caf\xe9"), os.fsdecode(b"notice-\xff.txt")
    (MODEL.save(source) / name).write_text("copied")
    for _ in ("new", "replaced"):
        requant.quantize(None, "W4A16,W8A16", f"{source.name} out")
        assert (requant.output / f"{source.name}-W8A16" / name).read_text() == "copied"


def test_the_working_directory_is_not_replaced(requant):
    MODEL.save(requant.source)
    requant.output.mkdir()
    requant.folder = requant.output
    assert "working directory" in requant.refuse("W4A16", paths="../in .")
