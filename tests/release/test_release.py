"""`requant release` writes a folder that the hub, llama.cpp, Ollama and mlx-lm take as it is."""

import dataclasses
import json
import re
import shlex
import subprocess
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub import ModelCard

import llama_cpp
import mlx_judge
import texts
from checkpoints import edit_json, read_json
from networks import Network
from program import FAILED_JOB, WRONG_USAGE, contents, visible
from towers import TOWERS

QUICK = "--chunks 2 --context 64 --backend cpu"
WIDE = Network(hidden=256, intermediate=256, layers=1)
SOURCE_CARD = "---\nlicense: apache-2.0\nlanguage: [en, 'no']\n---\nIts own text.\n"
CHAT = "{% for turn in messages %}{{ turn.content }}{% endfor %}{{ bos_token }}"


@dataclasses.dataclass(frozen=True, eq=False)
class Terse(Network):
    """Answers anything with the word `the`, and then ends its turn."""

    def values(self, name, shape):
        values = super().values(name, shape)
        return values / 8 if "layers" in name and len(shape) == 2 else values

    def build(self, config):
        config.tie_word_embeddings = False
        return super().build(config)

    def save(self, folder):
        embedding, head = self.model.model.embed_tokens.weight, self.model.lm_head.weight
        word = texts.tokenizer(True).token_to_id("the")
        head[word], head[texts.START + 1] = embedding[texts.START] / 16, embedding[word] / 16
        super().save(folder)
        tokens = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT}
        edit_json(folder / "tokenizer_config.json", **tokens)
        return folder


def release(requant, arguments, source="in"):
    return requant.json(f"release {source} out {arguments} {QUICK}")


def refuse(requant, arguments, status=FAILED_JOB):
    return requant.refuse(f"{arguments} {QUICK}", status, paths="release in out")


def card(requant):
    return ModelCard.load(requant.output / "README.md")


def types(report):
    return [model["type"] for model in report["models"]]


def test_llama_server_answers_a_chat_with_each_file_and_stops(requant):
    Terse(hidden=256, intermediate=256, layers=1).save(requant.source)
    report = release(requant, "--keep-all")
    assert len(report["models"]) == 8
    chat = {"messages": [{"role": "user", "content": "of"}], "temperature": 0, "max_tokens": 9}
    for model in report["models"]:
        reply = llama_cpp.ask_server(
            requant.folder, f"-m {model['path']}", "/v1/chat/completions", chat
        )
        (choice,) = reply["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("the", "stop")


def test_the_folder_has_what_separate_commands_give_and_a_card_of_it(requant):
    (WIDE.save(requant.source) / "README.md").write_text(SOURCE_CARD)
    report = release(requant, "Q8_0,Q4_K_M,IQ2_M --base-model maker/in --repo me/in-GGUF")
    assert report["warnings"] == []
    assert report["upload"] == ["hf", "upload", "me/in-GGUF", "out", "."]
    models = ["in-Q8_0.gguf", "in-Q4_K_M.gguf", "in-IQ2_M.gguf"]
    others = ["in-imatrix.gguf", "Modelfile", "README.md", "quality.svg"]
    written = contents(requant.output)
    assert sorted(written) == sorted(models + others)
    assert [Path(path).name for path in report["files"]] == sorted(written)

    requant.run(f"calibrate in -o in-imatrix.gguf {QUICK}")
    requant.quantize(None, "Q8_0,Q4_K_M,IQ2_M --imatrix in-imatrix.gguf", "in alone/")
    assert visible(requant.folder / "alone") == {name: written[name] for name in models}
    compared = requant.json(f"compare in {' '.join(f'out/{it}' for it in models)} --text {QUICK}")

    page = card(requant)
    assert page.data.to_dict() == {
        "license": "apache-2.0",
        "language": ["en", "no"],
        "pipeline_tag": "text-generation",
        "tags": ["gguf", "imatrix", "quantized"],
        "base_model": "maker/in",
        "base_model_relation": "quantized",
    }
    rows = [line for line in page.text.splitlines() if line.startswith("| [")]
    for row, name, model in zip(rows, models, compared["models"], strict=True):
        found = model["predictions"]
        assert f"({name})" in row and f"{found['kld']:.5f}" in row
        assert f"{found['top1']:.1%}" in row
    assert "62 tokens of requant's built-in judging text" in page.text
    assert "llama-server -hf me/in-GGUF:Q4_K_M" in page.text
    chart = ElementTree.fromstring(written["quality.svg"])
    assert len(chart.findall(".//{*}circle")) == 3
    assert written["Modelfile"].startswith(b'FROM "./in-Q4_K_M.gguf"\n#')


def test_a_twin_and_a_file_that_is_larger_and_no_better_are_left_out_and_named(requant):
    # Rows of 64 weights fall back, and the head is tied, so that Q4_K_L is Q4_K_M. F32 holds the
    # same values as the source's BF16.
    Network(settings={"tie_word_embeddings": True}, dtype="bfloat16").save(requant.source)
    report = release(requant, "Q4_K_L,Q4_K_M,F32,BF16")
    assert types(report) == ["BF16", "Q4_K_M"]
    assert report["left_out"] == [
        {"type": "Q4_K_L", "reason": "the same as Q4_K_M"},
        {"type": "F32", "reason": "no smaller than BF16, and no better"},
    ]
    assert not [name for name in contents(requant.output) if "_L" in name or "F32" in name]
    assert "F32 is left out" in card(requant).text

    plain = requant.quantize(None, "Q4_K_M,Q4_K_L", "in plain/")
    assert plain["warnings"] == ["in this model Q4_K_L is the same as Q4_K_M, so one is enough"]
    first, second = (llama_cpp.stored(path) for path in (requant.folder / "plain").iterdir())
    assert first == second


def test_text_from_the_source_stays_text(requant):
    name = "a `b` <img src=x> [c](d) $(touch ran) 'e'"
    licence = 'x"\ntags: [gone]\n---\n<script>'
    folder = Network().save(requant.folder / name)
    (folder / "README.md").write_text(f"---\nlicense_name: {json.dumps(licence)}\n---\n")
    release(requant, "Q8_0", shlex.quote(name))
    page = card(requant)
    assert page.data.tags == ["gguf", "quantized"]
    assert page.data.license_name == licence.replace("\n", "\\n")
    prose, _, commands = page.text.partition("```sh\n")
    assert not re.search(r"(?<!\\)(<|`|\[c\])", prose)
    (link,) = re.findall(r"\]\((\S+\.gguf)\)", prose)
    assert (requant.output / unquote(link)).is_file()
    echo = commands.splitlines()[0].replace("llama-completion -m", "printf '%s\\n'")
    words = subprocess.run(["sh", "-c", echo], cwd=requant.folder, capture_output=True, text=True)
    assert words.stdout.splitlines()[0] == unquote(link)


def test_a_multimodal_release_has_its_mmproj_and_compare_passes_over_it(requant):
    TOWERS["smolvlm"].save(requant.source)
    release(requant, "Q8_0,Q4_0")
    (mmproj,) = requant.output.glob("mmproj-*")
    assert card(requant).data.pipeline_tag == "image-text-to-text"
    assert f"--mmproj {mmproj.name}" in card(requant).text
    assert f'FROM "./{mmproj.name}"' in (requant.output / "Modelfile").read_text()
    compared = requant.json("compare in out/*.gguf")
    assert [model["path"] for model in compared["models"]] == [
        "out/in-Q4_0.gguf",
        "out/in-Q8_0.gguf",
    ]


def test_shards_are_one_model_and_get_no_modelfile(requant):
    WIDE.save(requant.source)
    (model,) = release(requant, "Q4_K_M --split-max-size 200K")["models"]
    assert "-00001-of-" in model["path"] and not (requant.output / "Modelfile").exists()
    assert len(requant.json("compare in out/*.gguf")["models"]) == 1


def test_mlx_and_gguf_with_the_best_effort(requant):
    source = mlx_judge.network("llama")
    source.save(requant.source)
    report = release(requant, "mlx-8bit,Q8_0 --effort best")
    assert sorted(types(report)) == ["Q8_0", "mlx-8bit"]
    with torch.no_grad():
        assert mlx_judge.distance(requant.output / "in-mlx-8bit", source) < 0.05
    assert "mlx_lm.generate --model in-mlx-8bit" in card(requant).text
    assert "had 64 tokens" in card(requant).text
    assert not list(requant.output.rglob("*.resume"))


def test_it_goes_on_from_the_steps_that_are_done(requant):
    WIDE.save(requant.source)
    # No mix is that small, which shows only after the imatrix and the first type are written.
    arguments = f"release in out Q4_K_M,auto {QUICK} --target-bpw"
    requant.run(f"{arguments} 0.5", WRONG_USAGE)
    times = {path: path.stat().st_mtime_ns for path in requant.output.glob("*.gguf")}
    assert len(times) == 2 and not (requant.output / "README.md").exists()
    assert requant.run(f"{arguments} 0.5", WRONG_USAGE).stderr.count("from an earlier run") == 2
    assert {path: path.stat().st_mtime_ns for path in times} == times

    assert "from an earlier run" not in requant.run(f"{arguments} 3").stderr
    assert contents(requant.output) == visible(requant.output)


def test_an_edited_card_is_never_replaced_and_other_files_are_named(requant):
    Network().save(requant.source)
    release(requant, "Q8_0,Q4_0")
    warnings = release(requant, "Q8_0")["warnings"]
    assert "also holds in-Q4_0.gguf, in-imatrix.gguf" in warnings[-1]
    readme = requant.output / "README.md"
    readme.write_text(readme.read_text().replace("## Files", "Mine.\n\n## Files"))
    assert "README.md is not from an earlier release, or has been changed" in refuse(
        requant, "Q8_0"
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("Q4_K_M,Q4KM", WRONG_USAGE, "Q4KM"),
        ("Q4_K_M --block-size 64", WRONG_USAGE, "--block-size"),
        ("Q4_K_M --text missing.txt", FAILED_JOB, "missing.txt"),
        ("Q4_K_M --repo 'a b'", WRONG_USAGE, "--repo"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(requant, arguments, status, cause):
    Network().save(requant.source)
    assert cause in refuse(requant, arguments, status)


@pytest.mark.parametrize(
    "command", ["in out/ Q4_0", f"calibrate in -o out/in-imatrix.gguf {QUICK}"]
)
def test_a_file_that_no_release_wrote_is_neither_replaced_nor_removed(requant, command):
    Network().save(requant.source)
    requant.run(command)
    assert "is not from an earlier release" in refuse(requant, "Q8_0,Q4_0")


def test_each_option_goes_to_the_types_that_take_it(requant):
    (mlx_judge.network("llama").save(requant.source) / "LICENSE").write_text("Terms.")
    options = "--block-size 32 --output-tensor-type Q8_0 --target-bpw 6 --keep-all"
    report = release(requant, f"F16,auto,mlx-4bit,W4A16 {options}")
    assert sorted(types(report)) == ["F16", "W4A16", "auto", "mlx-4bit"]
    assert read_json(requant.output / "in-mlx-4bit/config.json")["quantization"]["group_size"] == 32
    assert (requant.output / "in-F16.gguf").is_file()
    assert (requant.output / "LICENSE").read_text() == "Terms."


def test_the_modelfile_frames_a_chat_as_the_template_does(requant):
    template = (
        "{{ bos_token }}"
        "{% if messages[0].role != 'system' %}[system]Say \"{{ '{{' }}\".\n{% endif %}"
        "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}\n{% endfor %}[assistant]"
    )
    Network().save(requant.source)
    edit_json(requant.source / "tokenizer_config.json", chat_template=template, bos_token="<s>")
    release(requant, "Q8_0")
    modelfile = (requant.output / "Modelfile").read_text()
    assert [json.loads(text) for text in re.findall(r'\{\{ ("[^"]*") \}\}', modelfile)] == [
        "[system]",
        "\n[user]",
        '[system]Say "{{".\n[user]',
        "\n[assistant]",
        "\n[assistant]",
        "\n[user]",
    ]


def test_a_dry_run_gives_the_sizes_and_writes_nothing(requant):
    WIDE.save(requant.source)
    planned = release(requant, "Q4_K_M,IQ2_M --dry-run")
    assert not requant.output.exists()
    for plan, model in zip(
        planned["models"], release(requant, "Q4_K_M,IQ2_M")["models"], strict=True
    ):
        assert (plan["path"], plan["bytes"]) == (model["path"], pytest.approx(model["bytes"], 0.01))
