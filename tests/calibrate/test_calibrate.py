"""`requant calibrate` measures what transformers and llama-imatrix measure."""

import numpy as np
import pytest

import llama_cpp
import texts
from checkpoints import Tensor, edit_json, read, read_json, write
from networks import LLAMA3, Network
from program import WRONG_USAGE

TEXT = texts.text(600, seed=1)
LINEAR = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}

LLAMA = Network()
NETWORKS = {
    "llama": LLAMA,
    "llama3 scaling": Network(settings={"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "linear scaling": Network(settings={"rope_parameters": LINEAR, "rms_norm_eps": 0.1}),
    "llama with biases": Network(settings={"attention_bias": True, "mlp_bias": True}),
    "mistral": Network("mistral", {"sliding_window": 512, "head_dim": 8}),
    "qwen2": Network("qwen2", {"rope_theta": 1e6}, starts=False),
    "qwen3": Network("qwen3", {"head_dim": 32}, starts=False),
    "gpt2": Network("gpt2", starts=False),
}


@pytest.fixture(autouse=True)
def text(requant):
    path = requant.folder / "text"
    path.write_bytes(TEXT.encode())
    return path


def calibrate(requant, flags="", model="in"):
    backend = "" if "--backend" in flags else "--backend cpu"
    requant.run(f"calibrate {model} text -o ours.gguf {flags} {backend}")
    return requant.folder / "ours.gguf"


def refuse(requant, flags="", status=1, model="in"):
    return requant.refuse(flags, status, paths=f"calibrate {model} text -o ours.gguf")


def by_hooks(network, text=TEXT, chunks=None):
    inputs = network.gguf_inputs(text, chunks)
    return {name: (np.square(x).mean(0), len(x)) for name, x in inputs.items()}


def assert_measures(path, expected, within=1e-3):
    """Column by column, which a single wrong token upsets."""
    found = llama_cpp.imatrix(path)
    assert expected
    assert set(found) == set(expected)
    for name, (mean_squares, count) in expected.items():
        assert found[name][1] == count, name
        np.testing.assert_allclose(found[name][0], mean_squares, rtol=within, err_msg=name)


def assert_measures_as_llama_imatrix(requant):
    llama_cpp.measure(requant.folder, "in.gguf", "text", "peer.gguf")
    expected = llama_cpp.imatrix(requant.folder / "peer.gguf")
    assert_measures(calibrate(requant, model="in.gguf"), expected, within=2e-3)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_checkpoint_runs_as_in_transformers(requant, name):
    NETWORKS[name].save(requant.source)
    assert_measures(calibrate(requant), by_hooks(NETWORKS[name]))


@pytest.mark.parametrize(
    ("name", "key"), [("llama3 scaling", "rope_type"), ("linear scaling", "type")]
)
def test_so_does_one_with_an_older_config(requant, name, key):
    config = NETWORKS[name].save(requant.source) / "config.json"
    scaling = read_json(config)["rope_parameters"]
    theta, scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_json(config, rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    assert_measures(calibrate(requant), by_hooks(NETWORKS[name]))


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("llama", {}, {"rope_freqs.weight": np.linspace(1, 8, 8)}),
        ("llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, {}),
        ("llama with biases", {}, {}),
        ("qwen2", {}, {}),
        ("qwen3", {}, {}),
        ("gpt2", {}, {}),
    ],
    ids=["llama3 scaling", "linear scaling", "biases", "qwen2", "qwen3", "gpt2"],
)
def test_a_gguf_file_runs_as_in_llama_cpp(requant, name, keys, tensors):
    NETWORKS[name].save_gguf(requant.folder / "in.gguf", keys=keys, tensors=tensors)
    assert_measures_as_llama_imatrix(requant)


@pytest.mark.parametrize(
    "rule", ["gpt-2", "smollm", "qwen2", "llama-bpe", "lfm2", "pixtral", "default", "tekken", None]
)
def test_a_gguf_vocabulary_gives_the_tokens_of_llama_cpp(requant, rule):
    LLAMA.save_gguf(requant.folder / "in.gguf", rule)
    assert_measures_as_llama_imatrix(requant)


def test_llama_quantize_takes_the_result_for_its_own(requant):
    network = Network(layers=1, hidden=256, intermediate=256)
    network.save(requant.source)
    source = llama_cpp.decoded(network.save_gguf(requant.folder / "in.gguf"))
    calibrate(requant)
    llama_cpp.measure(requant.folder, "in.gguf", "text", "peer.gguf")
    results = []
    for flag in ("--imatrix ours.gguf", "--imatrix peer.gguf", ""):
        llama_cpp.run(requant.folder, f"llama-quantize {flag} --pure in.gguf out.gguf Q4_0 1")
        results.append(llama_cpp.decoded(requant.folder / "out.gguf"))
    for name in (name for name in source if name.startswith("blk") and source[name].ndim == 2):
        ours, peer, plain = (it[name] for it in results)
        assert np.linalg.norm(ours - peer) < 0.2 * np.linalg.norm(plain - peer), name


def test_chunks_bounds_the_work(requant):
    LLAMA.save(requant.source)
    assert len(texts.chunks(TEXT)) > 1
    assert_measures(calibrate(requant, "--chunks 1"), by_hooks(LLAMA, chunks=1))
    assert "--chunks" in refuse(requant, "--chunks 0", WRONG_USAGE)


def test_a_short_text_is_one_short_chunk_down_to_16_tokens(requant, text):
    LLAMA.save(requant.source)
    for content in (texts.text(100), "\x01\x02\x03\x04\x05" * 3):
        text.write_bytes(content.encode())
        assert_measures(calibrate(requant), by_hooks(LLAMA, content))
    for content in ("\x01" * 14, ""):
        text.write_text(content)
        assert "16" in refuse(requant)


def test_a_byte_order_mark_and_crlf_change_nothing(requant, text):
    LLAMA.save(requant.source)
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_measures(calibrate(requant), by_hooks(LLAMA))


def test_a_tokenizer_stands_in_for_one_that_is_unknown_or_missing(requant):
    LLAMA.save_gguf(requant.folder / "in.gguf", "newfangled")
    (LLAMA.save(requant.source) / "tokenizer.json").rename(requant.folder / "words.json")
    for model, word in [("in.gguf", "newfangled"), ("in", "tokenizer.json")]:
        message = refuse(requant, model=model)
        assert word in message
        assert "--tokenizer" in message
        assert_measures(calibrate(requant, "--tokenizer words.json", model), by_hooks(LLAMA))


def test_threads_do_not_change_the_bytes(requant, text):
    Network(hidden=128, intermediate=320).save(requant.source)
    text.write_bytes(texts.text(1500).encode())
    assert len({calibrate(requant, f"--threads {count}").read_bytes() for count in (1, 2, 7)}) == 1


@pytest.mark.usefixtures("adapter")
def test_the_shader_measures_the_same(requant, text):
    network, content = Network("qwen2", hidden=72, intermediate=100), texts.text(60)
    network.save(requant.source)
    text.write_bytes(content.encode())
    assert_measures(calibrate(requant, "--backend gpu"), by_hooks(network, content))


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("llama", {"model_type": "olmoe"}, "olmoe"),
        ("llama", {"model_type": "mixtral", "num_local_experts": 4}, "block_sparse_moe"),
        ("llama", {"rope_scaling": {"type": "dynamic", "alpha": 1000}}, "dynamic"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("gpt2", {"activation_function": "relu"}, "relu"),
        ("mistral", {"sliding_window": 511}, "sliding_window"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1},
            "sliding_window",
        ),
    ],
)
def test_what_a_config_asks_for_is_not_approximated(requant, name, changes, word):
    edit_json(NETWORKS[name].save(requant.source) / "config.json", **changes)
    assert word in refuse(requant)


def test_nor_is_a_tensor_ignored(requant):
    file, name = LLAMA.save(requant.source) / "model.safetensors", "model.layers.1.self_attn.sinks"
    write(file, read(file) | {name: Tensor.of(np.ones(4), "F32")})
    assert name in refuse(requant)


@pytest.mark.parametrize(
    ("network", "keys", "tensors", "word"),
    [
        (Network("seed_oss"), {}, {}, "seed_oss"),
        (LLAMA, {"rope.scaling.type": "other", "rope.scaling.factor": 4.0}, {}, "other"),
        (LLAMA, {"expert_count": 4}, {}, "expert"),
        (LLAMA, {}, {"blk.0.attn_sinks.weight": np.ones(4)}, "blk.0.attn_sinks.weight"),
    ],
)
def test_nor_is_anything_in_a_gguf_file(requant, network, keys, tensors, word):
    network.save_gguf(requant.folder / "in.gguf", keys=keys, tensors=tensors)
    assert word in refuse(requant, model="in.gguf")


@pytest.mark.parametrize("output", ["in.gguf", "text"])
def test_no_input_is_overwritten(requant, output):
    LLAMA.save_gguf(requant.folder / "in.gguf")
    requant.refuse("", paths=f"calibrate in.gguf text -o {output}")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_nor_is_any_other_file_but_an_imatrix(requant, name):
    LLAMA.save(requant.source)
    assert "not an imatrix" in requant.refuse("", paths=f"calibrate in text -o in/{name}")
