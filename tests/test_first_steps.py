"""What a newcomer sees."""

import re

import numpy as np
import pytest

import llama_cpp
from checkpoints import Tensor, read, write
from families import convert
from networks import Network
from program import WRONG_USAGE

WIDE = Network(hidden=256, intermediate=256, layers=1)


def test_requant_alone_fits_a_screen_and_starts_with_examples(requant):
    lines = requant.run("", WRONG_USAGE).stderr.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert lines[2].startswith("  requant hf:")


def test_fallbacks_are_one_line_and_the_summary_ends_with_a_command_that_runs(requant):
    Network().save(requant.source)
    lines = requant.run("in 'my model.gguf' Q4_K_M --backend cpu").stderr.splitlines()
    assert not [line for line in lines if line.startswith("warning")]
    assert len([line for line in lines if "fallback" in line]) == 1
    assert lines[-1].startswith("run it: llama-completion")
    llama_cpp.run(requant.folder, lines[-1].removeprefix("run it: ") + " -t 1")


@pytest.mark.parametrize("name", ["Q4", "4bit", "4-BIT", "int4"])
def test_a_bare_width_is_the_usual_mix_in_gguf(requant, name):
    Network().save(requant.source)
    assert convert(requant, f"{name} --dry-run")["outputs"][0]["type"] == "Q4_K_M"
    assert "take Q4_K_M for llama.cpp" in requant.refuse(name, WRONG_USAGE)


def test_a_ternary_type_is_warned_of_once_by_name_unless_the_model_is_ternary(requant):
    WIDE.save(requant.source)
    (warning,) = convert(requant, "Q8_0,TQ2_0", "out/")["warnings"]
    assert warning.startswith("TQ2_0") and "ruins" in warning
    ternary = {
        name: Tensor.of(np.sign(tensor.values()), "F32") if "proj" in name else tensor
        for name, tensor in read(requant.source).items()
    }
    write(requant.source / "model.safetensors", ternary)
    assert convert(requant, "TQ2_0")["warnings"] == []


def test_a_warning_names_the_outputs_that_it_is_about(requant):
    WIDE.save(requant.source)
    convert(requant, "Q8_0", "in.gguf")
    report = requant.quantize(None, "Q8_0,Q4_0,Q5_0 --allow-requantize", "in.gguf out/")
    assert [warning.split(": ")[0] for warning in report["warnings"]] == ["Q8_0", "Q4_0, Q5_0"]


@pytest.mark.parametrize(
    "command", ["calibrate in -o imatrix.gguf", "compare in in --text", "compare in in --imatrix t"]
)
def test_a_message_names_only_the_flags_of_its_command(requant, command):
    Network("bloom" if "--imatrix" in command else "opt").save(requant.source)
    (requant.folder / "t").write_text("some text")
    message = requant.run(command, 1).stderr
    help_text = requant.run(f"{command.split()[0]} --help").stdout
    assert [flag for flag in re.findall(r"--[a-z-]+", message) if flag not in help_text] == []
