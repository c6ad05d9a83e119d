"""A layer for multi-token prediction (MTP) is kept, and llama.cpp drafts with it."""

import copy
import dataclasses
import functools
import re

import gguf
import numpy as np
import pytest
import torch

import llama_cpp
import texts
from checkpoints import Tensor, edit_json, read, write
from families import NETWORKS, TEXT, VARIANTS, assert_predicts_as, changed, convert, refuse
from networks import normal
from program import WRONG_USAGE

# By their names in GGUF: what Qwen calls an MTP layer's own modules, and what DeepSeek and GLM do.
OWN_MODULES = {
    "enorm": ("pre_fc_norm_embedding", "enorm"),
    "hnorm": ("pre_fc_norm_hidden", "hnorm"),
    "eh_proj": ("fc", "eh_proj"),
    "shared_head_norm": ("norm", "shared_head.norm"),
}
# Its rows are whole blocks of every format.
WIDE = dataclasses.replace(
    changed("glm4_moe", head_dim=64, moe_intermediate_size=256, n_routed_experts=4),
    hidden=256,
    intermediate=256,
)


def is_qwen(network):
    return network.model_type.startswith("qwen")


@functools.cache
def deeper(network):
    """The same with a third layer, of full attention, which serves as its MTP layer."""
    kinds = ["linear_attention", "full_attention", "full_attention"]
    settings = network.settings | ({"layer_types": kinds} if is_qwen(network) else {})
    return dataclasses.replace(network, layers=3, settings=settings)


def own_weights(module, width):
    if module == "eh_proj":
        return np.float32(normal(module, width, 2 * width) / np.sqrt(width))
    return np.float32(1 + 0.4 * normal(module, width))


def save_with_mtp(folder, network):
    third = read(deeper(network).save(folder))
    tensors = read(network.save(folder))
    layer = "mtp.layers.0." if is_qwen(network) else "model.layers.2."
    for name in (it for it in third if it.startswith("model.layers.2.")):
        tensors[name.replace("model.layers.2.", layer)] = third[name]
    for module, (in_qwen, in_deepseek) in OWN_MODULES.items():
        name = f"mtp.{in_qwen}" if is_qwen(network) else layer + in_deepseek
        tensors[f"{name}.weight"] = Tensor.of(own_weights(module, network.hidden), "F32")
    if not is_qwen(network):
        tensors[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"]
    write(folder / "model.safetensors", tensors)
    (folder / "chat_template.jinja").write_text(
        "{% for it in messages %}{{ it.content }}{% endfor %}"
    )
    return folder


def draft_logits(network, tokens):
    """By transformers' own layers. Row i is the draft for the token after `tokens[i]`."""
    model = copy.deepcopy(deeper(network).model)
    ids = torch.tensor([tokens])
    own = {it: torch.from_numpy(own_weights(it, network.hidden)) for it in OWN_MODULES}

    def norm(module):
        result = copy.deepcopy(model.model.norm)
        result.weight.data = own[module]
        return result

    def join(_, arguments):
        # Build 9222 takes the hidden state from before the last norm, and zeros before the first.
        previous = torch.nn.functional.pad(arguments[0], (0, 0, 1, -1))
        halves = [norm("enorm")(model.model.embed_tokens(ids)), norm("hnorm")(previous)]
        return (torch.cat(halves, -1) @ own["eh_proj"].T, *arguments[1:])

    model.model.layers[2].register_forward_pre_hook(join)
    model.model.norm = norm("shared_head_norm")
    with torch.no_grad():
        return model(ids).logits[0]


def assert_drafts_as(requant, network, flags=""):
    """llama.cpp logs no logits of a draft, so each has to be the best token, or tie with it."""
    prompt = texts.text(12, seed=3)
    tokens = texts.tokenizer(network.starts).encode(prompt).ids
    generated, drafted = llama_cpp.drafts(requant.folder, f"-m out.gguf {flags}", prompt)
    logits = draft_logits(network, tokens + generated)[len(tokens) - 1 :]
    assert len(drafted) > 15
    for count, token in drafted.items():
        assert logits[count].max() - logits[count, token] < 0.01, count


def files(report):
    return [output["path"].removeprefix("./") for output in report["outputs"]]


def in_mtp_layer(by_name):
    return {name: it for name, it in by_name.items() if name.startswith("blk.2.")}


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_llama_cpp_drafts_what_transformers_layers_compute(requant, name):
    save_with_mtp(requant.source, NETWORKS[name])
    report = convert(requant)
    assert (files(report), report["warnings"]) == (["out.gguf"], [])
    assert_predicts_as(requant, NETWORKS[name].model)
    assert_drafts_as(requant, NETWORKS[name])


def test_a_separate_file_drafts_the_same_and_leaves_the_model_as_with_none(requant):
    save_with_mtp(requant.source, NETWORKS["qwen3_5"])
    assert files(convert(requant, "F32 --mtp separate")) == ["out.gguf", "mtp-out-F32.gguf"]
    assert_drafts_as(requant, NETWORKS["qwen3_5"], "-md mtp-out-F32.gguf")

    assert convert(requant, "F32 --mtp none", "none.gguf")["warnings"] == []
    assert (requant.folder / "none.gguf").read_bytes() == (requant.folder / "out.gguf").read_bytes()
    for _ in range(2):
        report = convert(requant, "Q4_0,Q5_0 --mtp separate", "all/")
    assert files(report) == [f"all/{it}.gguf" for it in ("in-Q4_0", "in-Q5_0", "mtp-in-Q8_0")]


@pytest.mark.parametrize(
    ("name", "holder"),
    [
        ("glm4_moe", "out.gguf"),
        ("qwen3_next", "mtp-out-F32.gguf"),
        ("deepseek_v3", "mtp-out-F32.gguf"),
        ("glm4_moe_lite", "mtp-out-F32.gguf"),
    ],
)
def test_where_only_later_builds_draft_the_layer_is_converted_as_any_other(requant, name, holder):
    network = (NETWORKS | VARIANTS)[name]
    edit_json(save_with_mtp(requant.source, network) / "config.json", num_nextn_predict_layers=0)
    assert files(convert(requant))[-1] == holder
    assert_predicts_as(requant, network.model)
    keys = llama_cpp.metadata(requant.folder / holder)
    architecture = keys["general.architecture"]
    assert keys[f"{architecture}.block_count"] == 3
    assert keys[f"{architecture}.nextn_predict_layers"] == 1

    # The third layer of an ordinary model, which only for Qwen has to be at the end of a period.
    plain = dataclasses.replace(network, layers=3)
    if is_qwen(network):
        plain = changed(name, layers=3, full_attention_interval=3)
    plain.save(requant.output)
    requant.quantize(None, "F32", paths="out plain.gguf")
    expected = in_mtp_layer(llama_cpp.decoded(requant.folder / "plain.gguf"))
    for module in OWN_MODULES:
        gguf_name = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR[f"NEXTN_{module.upper()}"]].format(bid=2)
        stores_gain_minus_one = is_qwen(network) and "norm" in module
        expected[f"{gguf_name}.weight"] = own_weights(module, 64) + stores_gain_minus_one
    np.testing.assert_equal(in_mtp_layer(llama_cpp.decoded(requant.folder / holder)), expected)

    if holder != "out.gguf":
        (warning,) = convert(requant, "F32 --mtp inside")["warnings"]
        assert "after build 9222" in warning
        with pytest.raises(AssertionError, match="error loading model"):
            llama_cpp.predict(requant.folder, "out.gguf", TEXT)


def test_a_config_that_counts_a_layer_which_the_weights_lack_is_not_believed(requant):
    edit_json(NETWORKS["qwen3_5"].save(requant.source) / "config.json", mtp_num_hidden_layers=1)
    assert convert(requant)["warnings"] == []
    assert_predicts_as(requant, NETWORKS["qwen3_5"].model)
    assert "no layer for multi-token prediction" in refuse(requant, "Q8_0 --mtp separate")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_5", {"mtp.fc.weight": None}, "no tensor 'mtp.fc.weight'"),
        ("qwen3_5", {"mtp.fc.weight": (64, 64)}, "'mtp.fc.weight' (64 by 64"),
        ("qwen3_5", {"mtp.gate.weight": (64, 64)}, "'mtp.gate.weight' has no place"),
        ("glm4_moe", {"model.layers.2.mlp.gate.weight": (9, 64)}, "mlp.gate.weight' (9 by 64"),
        ("deepseek_v2", {}, "none for DeepSeek V2"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_left_out_by_name(requant, name, changes, cause):
    tensors = read(save_with_mtp(requant.source, NETWORKS[name]))
    for tensor, shape in changes.items():
        tensors.pop(tensor, None)
        if shape:
            tensors[tensor] = Tensor.of(np.ones(shape), "F32")
    write(requant.source / "model.safetensors", tensors)
    assert cause in refuse(requant, "Q8_0 --mtp inside")
    (warning,) = convert(requant)["warnings"]
    assert cause in warning
    assert_predicts_as(requant, NETWORKS[name].model)


# Formats

SAMPLE = "--chunks 2 --context 64"


@pytest.fixture
def wide(requant):
    save_with_mtp(requant.source, WIDE)
    (requant.folder / "text").write_bytes(TEXT.encode())


def mtp_formats(report):
    """The formats of the MTP layer's routed experts, and those of its other matrices."""
    by_name = {it["name"]: it["to"] for it in report["outputs"][0]["tensors"] if it["quantized"]}
    found = in_mtp_layer(by_name)
    return [{to for name, to in found.items() if ("_exps" in name) == it} for it in (True, False)]


@pytest.mark.usefixtures("wide")
def test_no_mix_or_size_target_takes_the_layer_below_four_bits(requant):
    requant.run(f"calibrate in text -o imatrix {SAMPLE} --backend cpu")
    for job, experts in [
        ("Q2_K", "Q4_K"),
        ("Q6_K", "Q8_0"),
        ("IQ2_XS --imatrix imatrix", "Q4_K"),
        ("auto --target-bpw 4 --imatrix imatrix", "Q4_K"),
        (f"auto --target-bpw 5 --effort best {SAMPLE}", "Q4_K"),
    ]:
        report = convert(requant, f"{job} --dry-run")
        assert mtp_formats(report) == [{experts}, {"Q8_0"}], job
        assert "blk.2." not in str(report["warnings"])
    report = convert(requant, r"Q2_K --dry-run --tensor-type 'blk\.2\.=Q5_0'")
    assert mtp_formats(report) == [{"Q5_0"}, {"Q5_0"}]


def test_the_runtime_calibrates_and_compares_a_file_that_has_the_layer(requant):
    save_with_mtp(requant.source, NETWORKS["qwen3_5"])
    (requant.folder / "text").write_bytes(TEXT.encode())
    convert(requant, output="whole.gguf")
    convert(requant, "F32 --mtp none", "none.gguf")
    for result in requant.json(f"compare in whole.gguf none.gguf --text text {SAMPLE}")["models"]:
        assert result["skipped"] == []
        assert abs(result["predictions"]["kld"]) < 1e-6

    report = requant.quantize(None, f"Q4_0 --effort best {SAMPLE}", paths="whole.gguf out.gguf")
    assert mtp_formats(report) == [set(), {"Q8_0"}]
    assert "blk.2." not in str(report["warnings"])
    _, drafted = llama_cpp.drafts(requant.folder, "-m out.gguf", "the scale")
    assert drafted


@pytest.mark.usefixtures("wide")
def test_a_gguf_source_gets_llama_quantize_s_bytes_wherever_that_has_any(requant):
    convert(requant, "COPY", "half.gguf")
    llama_cpp.run(requant.folder, "llama-quantize half.gguf peer.gguf Q4_0 1")
    requant.quantize(None, "Q4_0", paths="half.gguf out.gguf")
    assert (requant.folder / "out.gguf").read_bytes() == (requant.folder / "peer.gguf").read_bytes()

    requant.run(f"calibrate half.gguf text -o imatrix {SAMPLE} --backend cpu")
    with pytest.raises(AssertionError, match=re.escape("blk.2.")):
        llama_cpp.run(requant.folder, "llama-quantize --imatrix imatrix half.gguf x.gguf IQ2_XS 1")
    report = requant.quantize(None, "IQ2_XS --imatrix imatrix --dry-run", "half.gguf out.gguf")
    assert set.union(*mtp_formats(report)) <= {"Q4_K", "Q8_0"}


@pytest.mark.parametrize("flag", ["--mtp none", "--prune-layers 2"])
def test_the_layer_can_be_dropped_from_a_gguf_file(requant, flag):
    save_with_mtp(requant.source, NETWORKS["qwen3_5"])
    convert(requant, output="whole.gguf")
    requant.quantize(None, f"COPY {flag}", paths="whole.gguf out.gguf")
    assert not in_mtp_layer(llama_cpp.formats(requant.folder / "out.gguf"))
    assert_predicts_as(requant, NETWORKS["qwen3_5"].model)
    assert "folder" in requant.refuse("Q8_0 --mtp separate", WRONG_USAGE, "whole.gguf new.gguf")
