"""From a checkpoint to GGUF: llama-quantize's tensors, and every option of a GGUF input."""

import numpy as np
import pytest
import safetensors.numpy

import llama_cpp
from families import NETWORKS, TEXT, assert_predicts_as, convert
from networks import Network
from program import WRONG_USAGE, visible

LLAMA = NETWORKS["llama"]
WIDE = Network(hidden=256, intermediate=256, dtype="bfloat16")


@pytest.mark.parametrize(
    ("model_type", "dtype", "half", "type_name"),
    [
        ("llama", "bfloat16", "BF16", "Q4_K_M"),
        ("llama", "float32", "F16", "Q8_0"),
        ("mistral", "float16", "F16", "IQ4_XS"),
        ("qwen2", "bfloat16", "BF16", "F16"),
        ("qwen3", "bfloat16", "BF16", "Q3_K_M"),
        ("gpt2", "float32", "F16", "Q4_K_M"),
    ],
)
def test_the_tensors_are_llama_quantize_s_from_the_16_bit_file(
    requant, model_type, dtype, half, type_name
):
    settings = {"attention_bias": True} if dtype == "float32" else {}
    network = Network(model_type, settings, hidden=256, intermediate=288, dtype=dtype)
    network.save(requant.source, shard_size="1MB")
    network.save_gguf(requant.folder / "half.gguf", matrices=half)
    llama_cpp.run(requant.folder, f"llama-quantize half.gguf peer.gguf {type_name} 1")
    convert(requant, type_name)
    ours, peer = (llama_cpp.stored(requant.folder / it) for it in ("out.gguf", "peer.gguf"))
    assert [it[:3] for it in ours] == [it[:3] for it in peer]
    assert [a[0] for a, b in zip(ours, peer, strict=True) if a != b] == []


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("Q2_K_L", "Q2_K"),
        ("Q3_K_XL", "Q3_K_L"),
        ("Q4_K_L", "Q4_K_M"),
        ("Q5_K_L", "Q5_K_M"),
        ("Q6_K_L", "Q6_K"),
    ],
)
def test_a_publisher_s_type_is_a_mix_with_large_ends(requant, name, mix):
    WIDE.save_gguf(requant.folder / "in.gguf")
    requant.quantize(None, name, "in.gguf out.gguf")
    ends = "--token-embedding-type q8_0 --output-tensor-type q8_0"
    llama_cpp.run(requant.folder, f"llama-quantize {ends} in.gguf peer.gguf {mix} 1")
    assert (requant.folder / "out.gguf").read_bytes() == (requant.folder / "peer.gguf").read_bytes()


def test_a_float_type_is_rounded_once(requant):
    LLAMA.save(requant.source)
    convert(requant, "BF16")
    expected = LLAMA.save_gguf(requant.folder / "peer.gguf", matrices="BF16")
    ours = llama_cpp.stored(requant.folder / "out.gguf")
    assert sorted(ours) == sorted(llama_cpp.stored(expected))


@pytest.fixture
def both_forms(requant):
    """The folder `in`, the same model as `in.gguf`, a text and an imatrix."""
    WIDE.save(requant.source, shard_size="1MB")
    (requant.folder / "text").write_bytes(TEXT.encode())
    convert(requant, "COPY", "in.gguf")
    requant.run("calibrate in text -o imatrix --backend cpu")


@pytest.mark.usefixtures("both_forms")
@pytest.mark.parametrize(
    "arguments",
    [
        "Q4_K_M,Q8_0,BF16",
        "IQ2_XS --imatrix imatrix",
        "Q4_K_S --calibration text",
        "auto --target-size 900K --imatrix imatrix",
        "Q6_K --split-max-size 400K",
        "Q4_0 --prune-layers 0 --tensor-type attn_q=Q8_0 --leave-output-tensor --effort high",
        "Q5_K_M --effort fast --override-kv general.name=str:other",
    ],
)
def test_every_option_does_from_a_folder_what_it_does_from_a_file(requant, arguments):
    requant.quantize(None, arguments, paths="in from-folder/")
    requant.quantize(None, arguments, paths="in.gguf from-file/")
    written = visible(requant.folder / "from-folder")
    assert written
    assert written == visible(requant.folder / "from-file")


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("name", ["biases", "gpt2", "qwen3_5_moe", "deepseek_v3", "gpt_oss"])
def test_a_gpu_writes_the_same_bytes(requant, name):
    NETWORKS[name].save(requant.source)
    convert(requant, "Q4_0", "cpu.gguf")
    assert convert(requant, "Q4_0 --backend gpu", "gpu.gguf")["backend"] == "gpu"
    assert (requant.folder / "gpu.gguf").read_bytes() == (requant.folder / "cpu.gguf").read_bytes()


def test_a_killed_conversion_resumes(requant):
    WIDE.save(requant.source)
    convert(requant, "Q4_K_M", "whole.gguf")
    requant.kill_when_progress_exceeds("Q4_K_M", 400, paths="in out.gguf")
    assert convert(requant, "Q4_K_M --resume")["resumed_bytes"] > 100_000
    assert (requant.folder / "out.gguf").read_bytes() == (
        requant.folder / "whole.gguf"
    ).read_bytes()


def test_keep_split_gives_a_shard_for_each_of_the_checkpoint_s(requant):
    count = len(list(LLAMA.save(requant.source, shard_size="200KB").glob("*.safetensors")))
    convert(requant, "F32 --keep-split")
    assert count > 2
    assert len(list(requant.folder.glob("out-*.gguf"))) == count
    first = f"out-00001-of-{count:05}.gguf"
    llama_cpp.run(requant.folder, f"llama-gguf-split --merge {first} out.gguf")
    assert_predicts_as(requant, LLAMA.model)


def test_statistics_may_go_by_the_checkpoint_s_names(requant):
    LLAMA.save(requant.source)
    for name, rename in (("own", str), ("gguf", LLAMA.gguf_name)):
        squares = {
            f"{rename(module)}.mean_square": np.square(x).mean(0)
            for module, x in LLAMA.inputs(TEXT).items()
        }
        arrays = {key: it.astype(np.float32) for key, it in squares.items()}
        safetensors.numpy.save_file(arrays, requant.folder / name, {"requant.stats": "1"})
        convert(requant, f"Q4_0 --stats {name}", f"{name}.gguf")
    convert(requant, "Q4_0")
    own, by_gguf, plain = (
        llama_cpp.stored(requant.folder / f"{name}.gguf") for name in ("own", "gguf", "out")
    )
    assert own == by_gguf != plain


@pytest.mark.parametrize("name", ["biases", "gpt2"])
def test_compare_holds_a_gguf_file_against_its_folder(requant, name):
    NETWORKS[name].save(requant.source)
    peer = NETWORKS[name].save_gguf(requant.folder / "peer.gguf")
    (result,) = requant.json("compare in peer.gguf")["models"]
    assert len(result["tensors"]) == len(llama_cpp.read(peer))
    assert {tensor["largest"] for tensor in result["tensors"]} == {0}


@pytest.mark.parametrize(
    ("words", "written"),
    [
        ("in Q8_0", "in-Q8_0.gguf"),
        ("in/model.safetensors sym_int4", "in/in-Q4_0.gguf"),
        ("in out/ 15", "out/in-Q4_K_M.gguf"),
        ("in out.GGUF BF16", "out.GGUF"),
        ("in out BF16", "out/model.safetensors"),
        ("batch Q8_0 out in", "out/in-Q8_0.gguf"),
    ],
)
def test_the_type_and_the_name_choose_the_container(requant, words, written):
    LLAMA.save(requant.source)
    requant.run(f"{words} --backend cpu")
    is_gguf = (requant.folder / written).read_bytes().startswith(b"GGUF")
    assert is_gguf == written.lower().endswith(".gguf")


def test_types_and_options_for_checkpoints_do_not_mix_with_gguf(requant):
    LLAMA.save(requant.source)
    assert "W4A16" in requant.refuse("W4A16", WRONG_USAGE, "in out.gguf")
    assert "W4A16" in requant.refuse("Q8_0,W4A16", WRONG_USAGE)
    assert "--per-channel" in requant.refuse("Q8_0 --per-channel", WRONG_USAGE)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_no_file_that_was_read_is_replaced(requant, name):
    LLAMA.save(requant.source)
    assert "it is the input" in requant.refuse("Q8_0", paths=f"in in/{name}")


def test_a_name_does_not_make_llama_cpp_take_a_model_for_phi_3(requant):
    LLAMA.save(requant.folder / "Phi3-like")
    requant.quantize(None, "F32", paths="Phi3-like out.gguf")
    assert_predicts_as(requant, LLAMA.model)
