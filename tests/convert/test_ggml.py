"""A file from before GGUF becomes the GGUF model that computes what transformers computes."""

import json
import struct

import pytest

import llama_cpp
from families import TEXT, distance
from ggml_files import FAMILIES, file_of
from networks import Network
from program import WRONG_USAGE

PATHS = "in.bin out.gguf"
UNGROUPED = {"num_key_value_heads": 4}
LLAMA = Network(settings=UNGROUPED)
BLOOM = Network("bloom", UNGROUPED, starts=False)
NEOX = Network("gpt_neox", UNGROUPED, starts=False)
STARCODER = Network("gpt_bigcode", starts=False)
NETWORKS = {
    "llama": LLAMA,
    "grouped": Network(),
    "misgrouped": Network(settings={"num_attention_heads": 8}),
    "bloom": BLOOM,
    "neox": NEOX,
    "serial": Network(
        "gpt_neox", {"use_parallel_residual": False, "rotary_pct": 0.5}, starts=False
    ),
    "starcoder": STARCODER,
}


def save(requant, network, **how):
    """Returns the flags that it needs."""
    (requant.folder / "in.bin").write_bytes(file_of(network, **how).to_bytes())
    if network.model_type == "llama":
        return ""
    network.save(requant.source)
    return f"--family {FAMILIES[network.model_type]} --tokenizer in"


def convert(requant, arguments, output="out.gguf"):
    return requant.quantize(None, arguments, paths=f"in.bin {output}")


def refuse(requant, data, arguments=""):
    (requant.folder / "in.bin").write_bytes(data)
    return requant.refuse(f"Q8_0 {arguments}", paths=PATHS)


def assert_predicts_as(requant, network):
    assert distance(requant.folder, network.model) < 0.01


@pytest.mark.parametrize("name", NETWORKS)
def test_llama_cpp_predicts_what_transformers_predicts(requant, name):
    report = convert(requant, f"F32 {save(requant, NETWORKS[name])}")
    assert_predicts_as(requant, NETWORKS[name])
    assert any("rows of K" in it for it in report["warnings"]) == (name == "misgrouped")


@pytest.mark.parametrize("network", [LLAMA, BLOOM, NEOX, STARCODER], ids=FAMILIES.values())
def test_a_16_bit_file_gives_the_tensors_that_its_folder_gives(requant, network):
    network.save(requant.source)
    convert(requant, f"Q4_0 {save(requant, network, half=True)}")
    requant.quantize(None, "Q4_0", paths="in folder.gguf")
    ours, expected = (llama_cpp.stored(requant.folder / it) for it in ("out.gguf", "folder.gguf"))
    assert ours == expected


def test_starcoder_keeps_heads_that_are_no_copies(requant):
    flags, file = save(requant, STARCODER), file_of(STARCODER)
    file.tensors["model/h1/attn/c_attn/b"][-1] += 1
    (requant.folder / "in.bin").write_bytes(file.to_bytes())
    convert(requant, f"F32 {flags}")
    assert llama_cpp.metadata(requant.folder / "out.gguf")["starcoder.attention.head_count_kv"] == 4


@pytest.mark.parametrize("magic", ["ggml", "ggmf", "ggjt"])
def test_llama_needs_no_tokenizer(requant, magic):
    report = convert(requant, f"F16 {save(requant, LLAMA, magic=magic)}")
    assert any("no scores" in it for it in report["warnings"]) == (magic == "ggml")
    peer = LLAMA.save_gguf(requant.folder / "peer.gguf", rule=None)
    ours, expected = llama_cpp.metadata(requant.folder / "out.gguf"), llama_cpp.metadata(peer)
    assert {key for key in expected if "tokenizer" in key and ours[key] != expected[key]} == set()


def test_a_warning_lists_the_defaults_until_they_are_overridden(requant):
    save(requant, LLAMA)
    (warning,) = convert(requant, "F32")["warnings"]
    assert "llama.rope.freq_base=float:10000" in warning and "--override-kv" in warning
    keys = ["context_length=int:512", "rope.freq_base=float:500"]
    keys.append("attention.layer_norm_rms_epsilon=float:0.1")
    network = Network(settings={"rope_theta": 500.0, "rms_norm_eps": 0.1})
    save(requant, network)
    report = convert(requant, "F32 " + " ".join(f"--override-kv llama.{it}" for it in keys))
    assert report["warnings"] == []
    assert_predicts_as(requant, network)


def test_the_options_of_gguf_apply(requant):
    save(requant, LLAMA, half=True)
    (requant.folder / "text").write_text(TEXT)
    convert(requant, "COPY", "half.gguf")
    flags = "Q4_0 --calibration text --chunks 1 --tensor-type attn_q=Q8_0"
    convert(requant, flags)
    requant.quantize(None, flags, paths="half.gguf peer.gguf")
    ours, expected = (llama_cpp.stored(requant.folder / it) for it in ("out.gguf", "peer.gguf"))
    assert ours == expected
    (result,) = requant.json("compare in.bin out.gguf")["models"]
    assert result["tensors"] and not result["skipped"]


def test_the_output_is_named_after_the_file(requant):
    (requant.folder / "tiny-f16.bin").write_bytes(file_of(LLAMA, half=True).to_bytes())
    requant.quantize(None, "Q4_0,Q8_0", paths="tiny-f16.bin")
    assert {it.name for it in requant.folder.glob("*.gguf")} == {"tiny-Q4_0.gguf", "tiny-Q8_0.gguf"}


def test_inspect_tells_the_family(requant):
    save(requant, NEOX)
    report = requant.json("inspect in.bin")
    assert (report["container"], report["metadata"]["family"]) == ("ggmf", "gptneox")
    assert [it["name"] for it in report["tensors"]] == list(file_of(NEOX).tensors)


@pytest.mark.parametrize("network", [LLAMA, BLOOM, NEOX, STARCODER], ids=FAMILIES.values())
def test_a_truncated_file(requant, network):
    file = file_of(network)
    data, head = file.to_bytes(), len(file.head())
    file.tensors.popitem()
    for size in (4, 20, head // 2, head, head + 14, len(file.to_bytes()), len(data) - 1):
        assert "truncated" in refuse(requant, data[:size])


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (0, 2**32 - 1, "damaged"),
        (1, 32, "heads"),
        (3, 0, "attention heads (0)"),
        (4, 2**32 - 1, "layers"),
        (4, 1, "the tensor 'layers.1."),
    ],
)
def test_a_damaged_header(requant, field, value, words):
    file = file_of(LLAMA)
    file.header[field] = value
    assert words in refuse(requant, file.to_bytes())


@pytest.mark.parametrize(
    ("offset", "numbers", "words"),
    [(8, [2], "already quantized"), (12, [2**32 - 1] * 2, "claims up to")],
)
def test_a_tensor_that_cannot_be_read(requant, offset, numbers, words):
    file = file_of(LLAMA)
    data = bytearray(file.to_bytes())
    struct.pack_into(f"<{len(numbers)}I", data, len(file.head()) + offset, *numbers)
    message = refuse(requant, data)
    assert words in message and "tok_embeddings.weight" in message


def test_a_wrong_family(requant):
    assert "bloom's, not llama's" in refuse(requant, file_of(BLOOM).to_bytes(), "--family llama")
    assert "gptneox" in requant.refuse("Q8_0 --family gptj", WRONG_USAGE, PATHS)
    LLAMA.save(requant.source)
    assert "before GGUF" in requant.refuse("Q8_0 --family llama", WRONG_USAGE, "in out.gguf")


def test_a_missing_tokenizer_and_that_of_another_model(requant):
    data = file_of(BLOOM).to_bytes()
    message = refuse(requant, data)
    assert "no merges" in message and "--tokenizer" in message
    path = BLOOM.save(requant.source) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    assert "another model" in refuse(requant, data, "--tokenizer in/tokenizer.json")
