"""LSTM and Attention become the operators that `quantize_dynamic` makes of them."""

import pytest
from onnx import helper

from onnx_models import build, constant_inputs, nodes, weights
from onnx_tools import assert_same_bytes, assert_same_nodes, dynamic_by_peer


def lstm(directions, more=""):
    direction = "bidirectional" if directions == 2 else "forward"
    return build(
        f"""(float[5, 5, 40] x) => (float[5, ?, ?, 24] y, float[?, ?, 24] h) {{
            y, h = LSTM<hidden_size = 24, direction = "{direction}" {more}>(x, w, r, b)
        }}""",
        w=weights(directions, 96, 40) / 8,
        r=weights(directions, 96, 24) / 8,
        b=weights(directions, 192) / 8,
    )


def attention(more=""):
    model = build(
        f"""(float[2, 7, 64] x) => (float[2, 7, 64] y) {{
            y = com.microsoft.Attention<num_heads = 4, unidirectional = 1 {more}>(x, w, b)
        }}""",
        w=weights(64, 192),
        b=weights(192),
    )
    if all(it.domain != "com.microsoft" for it in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("flags", ["", "--per-tensor"])
@pytest.mark.parametrize("directions", [1, 2])
def test_an_lstm_has_the_peer_s_weights_and_computes_the_same(requant, directions, flags):
    source, job = lstm(directions), f"int8-dynamic --ops lstm {flags}"
    requant.convert(source, job, within=0.03)
    ours = requant.quantize(source, f"{job} --signed-weights").model
    assert_same_nodes(ours, dynamic_by_peer(source, requant.folder, flags), "DynamicQuantizeLSTM")


def test_attention_has_the_peer_s_weights_and_computes_the_same(requant):
    requant.convert(attention(), "int4 --ops all", within=0.03)
    ours = requant.quantize(attention(), "int8-dynamic --ops attention --reduce-range").model
    peer = dynamic_by_peer(attention(), requant.folder, "--reduce-range")
    assert_same_bytes(*(constant_inputs(it, *nodes(it, "QAttention")) for it in (ours, peer)))


def test_what_the_quantized_operators_lack_is_named(requant):
    assert "layout" in requant.refuse(lstm(1, ", layout = 1"), "q8")
    assert "qkv_hidden_sizes" in requant.refuse(
        attention(", qkv_hidden_sizes = [64, 64, 64]"), "q8"
    )
    assert "--ops lacks lstm" in requant.refuse(lstm(1), "int8-dynamic")
