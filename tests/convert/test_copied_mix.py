"""`--recipe OTHER.gguf` gives a model the types that llama-quantize gave another."""

import gguf
import numpy as np
import pytest

import llama_cpp
import texts
from networks import Network
from program import FAILED_JOB, WRONG_USAGE

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
UP, DOWN = "blk.0.ffn_up.weight", "blk.1.ffn_down.weight"
UNTIED = Network()
TIED = Network(settings={"tie_word_embeddings": True})
MIX = (
    "--token-embedding-type Q4_1 --tensor-type blk.1.ffn_down=Q8_0 --tensor-type attn_k=F16 "
    "--tensor-type blk.0.ffn_up=IQ4_NL"
)
OTHER = "Base-UD-Q5_K_XL.gguf"
RECIPE = f"--recipe {OTHER}"


def publish(requant, network=UNTIED):
    """Returns the types of the publisher's file."""
    network.save_gguf(requant.folder / "base.gguf", matrices="F16")
    llama_cpp.run(requant.folder, f"llama-quantize {MIX} base.gguf {OTHER} Q5_0 1")
    return llama_cpp.formats(requant.folder / OTHER)


def copy(requant, flags="", source="base.gguf"):
    report = requant.quantize(None, f"{flags} {RECIPE}", paths=f"{source} out.gguf")
    return llama_cpp.formats(requant.folder / "out.gguf"), report["warnings"]


def retype(requant, name, type_id):
    path = requant.folder / OTHER
    (tensor,) = (it for it in llama_cpp.read(path) if it.name == name)
    offset = tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4])
    data = bytearray(path.read_bytes())
    data[offset : offset + 4] = type_id.to_bytes(4, "little")
    path.write_bytes(data)


def test_the_same_source_gives_the_publishers_bytes_label_and_name(requant):
    assert len(set(publish(requant).values())) == 6
    assert not requant.quantize(None, RECIPE, paths="base.gguf out/")["warnings"]
    expected = (requant.folder / OTHER).read_bytes()
    assert (requant.output / "base-Q5_K_XL.gguf").read_bytes() == expected

    (requant.folder / OTHER).rename(requant.folder / "plain.gguf")
    (warning,) = requant.quantize(None, "Q8_0 --recipe plain.gguf", paths="base.gguf")["warnings"]
    assert "Q8_0 changes nothing" in warning
    assert (requant.folder / "ggml-model-Q5_0.gguf").read_bytes() == expected


def test_a_folder_with_a_larger_vocabulary(requant):
    expected = publish(requant)
    Network(settings={"vocab_size": texts.VOCABULARY + 32}).save(requant.source)
    assert copy(requant, "--pre-tokenizer gpt-2", "in")[0] == expected


def test_a_tied_head_where_the_other_has_its_own_and_the_reverse(requant):
    theirs = publish(requant)
    TIED.save_gguf(requant.folder / "tied.gguf")
    assert copy(requant, source="tied.gguf")[0][EMBEDDING] == theirs[OUTPUT] != theirs[EMBEDDING]
    theirs = publish(requant, TIED)
    UNTIED.save_gguf(requant.folder / "untied.gguf")
    assert copy(requant, source="untied.gguf") == (theirs | {OUTPUT: theirs[EMBEDDING]}, [])


def test_the_output_tensor_type_reaches_a_tied_embedding(requant):
    publish(requant)
    TIED.save_gguf(requant.folder / "tied.gguf")
    job = "auto --output-tensor-type Q5_0"
    for chooser in (RECIPE, "--target-bpw 7"):
        (output,) = requant.quantize(None, f"{job} {chooser}", "tied.gguf out.gguf")["outputs"]
        assert {it["name"]: it["to"] for it in output["tensors"]}[EMBEDDING] == "Q5_0"


def test_flags_come_on_top_and_the_result_can_be_saved(requant):
    expected = publish(requant) | {UP: "Q4_0", OUTPUT: "BF16"}
    flags = f"--tensor-type {UP}=Q4_0 --output-tensor-type BF16 --save-recipe mix.toml"
    assert copy(requant, flags)[0] == expected
    requant.quantize(None, "auto --recipe mix.toml", paths="base.gguf again.gguf")
    assert llama_cpp.formats(requant.folder / "again.gguf") == expected


def test_a_layer_keeps_its_types_when_another_is_pruned(requant):
    theirs = publish(requant)
    ours, _ = copy(requant, "--prune-layers 0")
    assert ours["blk.0.ffn_down.weight"] == theirs[DOWN] != theirs["blk.0.ffn_down.weight"]


def test_a_weight_that_the_other_lacks_goes_by_the_type(requant):
    theirs, extra = publish(requant), "blk.1.attn_gate.weight"
    UNTIED.save_gguf(requant.folder / "more.gguf", tensors={extra: np.ones((64, 64))})
    for type_name, expected in [("auto", "Q8_0"), ("Q4_0", "Q4_0")]:
        ours, (warning,) = copy(requant, type_name, "more.gguf")
        assert ours == theirs | {extra: expected}
        assert extra in warning


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (Network(layers=3), "2 layers"),
        (Network(layers=1), "2 layers"),
        (Network(intermediate=128), "another size"),
        (Network("qwen3"), "qwen3"),
    ],
)
def test_another_model_is_refused(requant, network, cause):
    publish(requant)
    network.save_gguf(requant.folder / "in.gguf")
    assert cause in requant.refuse(RECIPE, paths="in.gguf out.gguf")


def test_a_type_that_requant_does_not_write(requant):
    publish(requant)
    retype(requant, DOWN, gguf.GGMLQuantizationType.I8)
    message = requant.refuse(RECIPE, paths="base.gguf out.gguf")
    assert DOWN in message and "I8" in message
    assert copy(requant, f"--tensor-type {DOWN}=Q4_0")[0][DOWN] == "Q4_0"
    retype(requant, DOWN, 139)
    assert "fork" in requant.refuse(RECIPE, paths="base.gguf out.gguf")


def test_a_type_that_needs_an_imatrix(requant):
    publish(requant, Network(layers=1, intermediate=256))
    retype(requant, "blk.0.ffn_down.weight", gguf.GGMLQuantizationType.IQ2_XS)
    assert "needs an imatrix" in requant.refuse(RECIPE, paths="base.gguf out.gguf")
    (requant.folder / "text").write_bytes(texts.text(60).encode())
    report = requant.json(f"base.gguf out.gguf {RECIPE} --calibration text --dry-run")
    assert "IQ2_XS" in [tensor["to"] for tensor in report["outputs"][0]["tensors"]]


def test_what_contradicts_it_is_refused(requant):
    publish(requant)
    UNTIED.save(requant.source)
    for job, status, cause in [
        ("base.gguf out/ Q4_0,Q8_0", WRONG_USAGE, "list of types"),
        ("base.gguf out.gguf auto --target-bpw 6", WRONG_USAGE, "size target"),
        ("base.gguf out.gguf COPY", WRONG_USAGE, "auto"),
        ("in out FP8_DYNAMIC", WRONG_USAGE, "GGUF output"),
        (f"base.gguf {OTHER} auto", FAILED_JOB, "it is the input"),
    ]:
        assert cause in requant.refuse(RECIPE, status, paths=job)
