"""A multimodal folder gives an mmproj with which llama.cpp sees what transformers sees."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

import llama_cpp
from adapters import QUIET_PEFT, WEIGHTS, edit_weights, train
from checkpoints import Tensor, edit_json, read, read_json, write
from families import NETWORKS, TEXT, convert, refuse
from multimodal import PROCESSOR
from program import WRONG_USAGE
from towers import TOWERS, errors, see

SMOLVLM = TOWERS["smolvlm"]


def assert_sees_as_transformers(requant, network, report, model=None):
    embeddings, logits = errors(network, report, requant.folder, model)
    assert embeddings < 0.002
    assert logits < 0.003


def edit_tensors(folder, change):
    write(folder / "model.safetensors", change(read(folder)))


def edit_tower(folder, **changes):
    config = folder / "config.json"
    edit_json(config, vision_config=read_json(config)["vision_config"] | changes)


def paths(report):
    return [Path(output["path"]).as_posix() for output in report["outputs"]]


def test_every_tower_of_the_docs_is_tested():
    page = (Path(__file__).parents[2] / "docs" / "inputs.md").read_text()
    table = page.split("| Tower |")[1].split("\n\n")[0]
    listed = set(re.findall(r"^\| [^|`]+ \| `(\w+)`", table, re.MULTILINE))
    assert listed
    assert listed <= {it.outer_type for it in TOWERS.values()}


@pytest.mark.parametrize("name", TOWERS)
def test_llama_cpp_sees_what_transformers_sees(requant, name):
    TOWERS[name].save(requant.source)
    report = convert(requant)
    assert len(report["warnings"]) == (name == "glm_ocr")
    assert_sees_as_transformers(requant, TOWERS[name], report)


@pytest.mark.parametrize(
    ("name", "mmproj", "limit"),
    [
        ("gemma4", "F16", 0.01),
        ("qwen3_vl", "BF16", 0.03),
        ("glm_ocr", "BF16", 0.03),
        ("gemma3", "Q8_0", 0.05),
        ("mistral3", "Q8_0", 0.05),
    ],
)
def test_each_type_leaves_in_floats_what_ggml_needs(requant, name, mmproj, limit):
    TOWERS[name].save(requant.source)
    report = convert(requant, f"F32 --mmproj {mmproj}")
    formats = llama_cpp.formats(requant.folder / f"mmproj-out-{mmproj}.gguf")
    assert formats["v.blk.1.ffn_down.weight"] == mmproj
    assert errors(TOWERS[name], report, requant.folder)[0] < limit


# Folders as the hub has them


def test_qwen2_5_vl_may_have_its_text_model_at_the_top_of_its_config(requant):
    network = TOWERS["qwen2_5_vl"]
    path = network.save(requant.source) / "config.json"
    config = read_json(path)
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps(text | config | {"rope_theta": rope["rope_theta"]}))
    assert_sees_as_transformers(requant, network, convert(requant))


def test_a_siglip_may_have_its_older_names_and_a_processor_one_config(requant):
    network = TOWERS["gemma3"]
    folder = network.save(requant.source)

    def as_on_hub(name):
        return re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)

    edit_tensors(folder, lambda old: {as_on_hub(name): old[name] for name in old})
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": PROCESSOR}))
    edit_json(folder / "preprocessor_config.json", image_mean=[0, 0, 0])
    assert_sees_as_transformers(requant, network, convert(requant))


def test_mistral_small_needs_no_processor_config(requant):
    clip = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    network = dataclasses.replace(TOWERS["mistral3"], processor=clip)
    (network.save(requant.source) / "preprocessor_config.json").unlink()
    assert_sees_as_transformers(requant, network, convert(requant))


def test_smolvlm_cuts_a_picture_into_the_tiles_of_its_processor(requant):
    folder = SMOLVLM.save(requant.source)
    edit_json(folder / "config.json", model_type="idefics3")
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 48})
    files = [requant.folder / it for it in paths(convert(requant))]
    assert len(see(SMOLVLM, *files)["images"]) == 2 * 2 + 1


@QUIET_PEFT
def test_an_adapter_reaches_the_tower(requant):
    network = TOWERS["qwen3_vl"]
    network.save(requant.source)
    tuned = train(
        network.model, requant.folder / "adapter", target_modules=["qkv", "proj", "q_proj"]
    )
    report = convert(requant, "F32 --lora adapter")
    assert_sees_as_transformers(requant, network, report, tuned.merge_and_unload())

    def misplace(old):
        return {name.replace("blocks.1.", "blocks.7."): old[name] for name in old}

    edit_weights(requant.folder / WEIGHTS, misplace)
    assert "visual.blocks.7." in refuse(requant, "F32 --lora adapter")
    convert(requant, "F32 --lora adapter --mmproj none")


# Names and types


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("Q8_0", "in-Q8_0 mmproj-in-BF16"),
        ("out/ Q8_0,Q4_0", "out/in-Q8_0 out/in-Q4_0 out/mmproj-in-BF16"),
        ("out/ Q8_0 --mmproj q8_0", "out/in-Q8_0 out/mmproj-in-Q8_0"),
        ("out/ Q8_0 --mmproj none", "out/in-Q8_0"),
        ("my.gguf F16", "my mmproj-my-F16"),
        ("my.q4_0.gguf Q4_0", "my.q4_0 mmproj-my-BF16"),
        ("my-{type}.gguf Q8_0,F16", "my-Q8_0 my-F16 mmproj-my-BF16"),
        ("{type}.gguf Q8_0,F16", "Q8_0 F16 mmproj-in-BF16"),
        ("{type}/ Q8_0,Q4_0", "Q8_0/in-Q8_0 Q4_0/in-Q4_0 Q8_0/mmproj-in-BF16 Q4_0/mmproj-in-BF16"),
    ],
)
def test_the_mmproj_goes_beside_each_model(requant, arguments, expected):
    dataclasses.replace(SMOLVLM, dtype="bfloat16").save(requant.source)
    plan = requant.quantize(None, f"{arguments} --dry-run", paths="in")
    assert not list(requant.folder.rglob("*.gguf"))
    report = requant.quantize(None, arguments, paths="in")
    assert report["outputs"] == plan["outputs"]
    files = [(requant.folder / it).resolve() for it in paths(report)]
    assert files == [requant.folder / f"{it}.gguf" for it in expected.split()]
    assert set(files) == set(requant.folder.rglob("*.gguf"))
    for output, file in zip(report["outputs"], files, strict=True):
        kind = llama_cpp.metadata(file)["general.type"]
        assert kind == output.get("companion", "model")
        assert (kind == "mmproj") == file.name.startswith("mmproj")


def test_the_options_and_the_calibration_of_a_job_are_its_text_model_s(requant):
    SMOLVLM.save(requant.source)
    (requant.folder / "text").write_text(TEXT)
    convert(requant, "Q4_0", "plain.gguf")
    options = "--effort best --calibration text --chunks 4 --context 64 --tensor-type ffn_up=Q8_0"
    report = convert(requant, f"Q4_0 {options} --split-max-size 100K")
    assert ["calibration_tokens" in it for it in report["outputs"]] == [True, False]
    plain, found = (requant.folder / f"mmproj-{it}-F16.gguf" for it in ("plain", "out"))
    assert found.read_bytes() == plain.read_bytes()


def test_the_mmproj_of_another_model_goes_only_with_that_model(requant):
    TOWERS["gemma3"].save(requant.folder / "other")
    requant.quantize(None, "Q8_0", paths="other my-Q8_0.gguf")
    SMOLVLM.save(requant.source)
    message = requant.refuse("Q4_0", paths="in my-Q4_0.gguf")
    assert "mmproj-my-F16.gguf: it was made from another model" in message

    convert(requant, "Q8_0", "my-Q8_0.gguf")
    convert(requant, "Q4_0", "my-Q4_0.gguf")
    keys = llama_cpp.metadata(requant.folder / "mmproj-my-F16.gguf")
    assert keys["clip.projector_type"] == "idefics3"


def test_a_pipe_takes_the_text_model_alone(requant):
    SMOLVLM.save(requant.source)
    report = convert(requant, "Q8_0", "/dev/null")
    assert paths(report) == ["/dev/null"]
    assert "there is no mmproj" in report["warnings"][0]
    assert "several files" in requant.refuse("Q8_0 --mmproj F16", paths="in /dev/null")


# What is left out, and what is refused


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda it: (it / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda it: edit_json(it / "config.json", model_type="llava"), "the tower of 'llava'"),
    ],
)
def test_a_tower_that_cannot_be_converted_is_named_as_left_out(requant, damage, cause):
    damage(SMOLVLM.save(requant.source))
    assert cause in refuse(requant, "Q8_0 --mmproj F16")
    report = convert(requant)
    assert paths(report) == ["out.gguf"]
    (warning,) = report["warnings"]
    assert cause in warning
    assert convert(requant, "F32 --mmproj none")["warnings"] == []


def test_kimis_projector_is_no_part_of_its_text_model(requant):
    projector = {"mm_projector.pre_norm.weight": Tensor.of(np.ones(4), "F32")}
    edit_tensors(NETWORKS["deepseek_v3"].save(requant.source), lambda old: old | projector)
    (warning,) = convert(requant)["warnings"]
    assert "there is no mmproj" in warning


def test_an_audio_tower_is_named_as_left_out(requant):
    audio = {"model.audio_tower.output_proj.weight": Tensor.of(np.ones((4, 4)), "F32")}
    edit_tensors(TOWERS["gemma4"].save(requant.source), lambda old: old | audio)
    report = convert(requant)
    assert len(report["outputs"]) == 2
    assert report["warnings"] == ["the model is converted without the audio encoder"]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_vl", {"out_hidden_size": 32}, "not the text model's hidden_size (64)"),
        ("qwen3_vl", {"depth": 4}, "no tensor that ends in 'blocks.3.norm1.weight'"),
        ("qwen3_vl", {"deepstack_visual_indexes": [2, 0]}, "deepstack_visual_indexes"),
        ("qwen3_vl", {"temporal_patch_size": 1}, "temporal_patch_size"),
        ("qwen3_vl", {"num_heads": 0}, "num_heads (0)"),
        ("qwen2_5_vl", {"fullatt_block_indexes": [0, 2]}, "not evenly spaced"),
        ("qwen2_5_vl", {"window_size": 56}, "window_size"),
        ("smolvlm", {"num_hidden_layers": 1}, "the tensor 'model.vision_model.encoder.layers.1."),
        ("smolvlm", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("smolvlm", {"hidden_act": "relu"}, "'relu'"),
        ("smolvlm", {"intermediate_size": 64}, "would exchange"),
        ("gemma3", {"image_size": 28}, "patches do not pool"),
        ("gemma4", {"use_clipped_linears": False}, "input_max' has no place"),
        ("gemma4", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("mistral3", {"rope_parameters": {"rope_theta": 500}}, "rope_theta is 500"),
    ],
)
def test_a_tower_that_mtmd_would_not_compute_is_refused_by_name(requant, name, changes, cause):
    edit_tower(TOWERS[name].save(requant.source), **changes)
    message = refuse(requant)
    assert cause in message
    assert "--mmproj none" in message


def test_a_tower_has_to_fit_its_text_model(requant):
    narrow = dataclasses.replace(SMOLVLM, hidden=32)
    projector = "model.connector.modality_projection.proj.weight"
    other = read(narrow.save(requant.folder / "other"))[projector]
    edit_tensors(SMOLVLM.save(requant.source), lambda old: old | {projector: other})
    assert f"'{projector}' is [32, 576]" in refuse(requant)

    SMOLVLM.save(requant.source)
    shutil.copy(NETWORKS["llama"].save(requant.folder / "text") / "tokenizer.json", requant.source)
    assert "no token <fake_token_around_image>" in refuse(requant)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "preprocessor_config.json: it is not a JSON object"),
        ('{"image_mean": [0.5]}', "image_mean of its preprocessor_config.json"),
        ('{"image_std": 0}', "image_std"),
        ('{"rescale_factor": 1}', "rescale_factor"),
    ],
)
def test_a_bad_processor_config_is_refused_by_name(requant, text, cause):
    (SMOLVLM.save(requant.source) / "preprocessor_config.json").write_text(text)
    assert cause in refuse(requant)


def test_the_option_is_refused_where_it_cannot_apply(requant):
    NETWORKS["llama"].save(requant.source)
    assert "it has no vision tower" in refuse(requant, "Q8_0 --mmproj F16")
    assert "--mmproj applies only" in requant.refuse("W8A16 --mmproj none", WRONG_USAGE)
    for name, cause in ("IQ1_S", "imatrix"), ("auto", "not auto"), ("Q9", "Q9"):
        assert cause in requant.refuse(f"Q8_0 --mmproj {name}", WRONG_USAGE)
