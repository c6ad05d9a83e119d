"""Bad input ends in exit status 1 and a clear message, with every file left as it was."""

import numpy as np
import pytest
from onnx import AttributeProto

from onnx_models import F16, F32, build, matmul, matmuls, point_outside, weights

WEIGHT_BYTES = 64 * 64 * 4


@pytest.fixture(autouse=True)
def earlier_output(requant):
    requant.output.write_bytes(b"an earlier model")
    (requant.folder / "out.onnx.data").write_bytes(b"its data")


def with_external_weight(path, **entries):
    """Writes the weight to `path`, and returns a model that looks for it where `entries` say."""
    model = matmul(weights(64, 64))
    path.write_bytes(point_outside(model.graph.initializer[0], **entries))
    return model


def field(number, payload):
    """A length-delimited protobuf field with a number below 16."""
    length, varint = len(payload), b""
    while length >= 0x80:
        varint += bytes([length & 0x7F | 0x80])
        length >>= 7
    return bytes([number << 3 | 2]) + varint + bytes([length]) + payload


def test_a_file_cut_anywhere_is_refused(requant):
    whole = matmul(weights(64, 64)).SerializeToString()
    # The headers are at both ends, around the weight.
    for length in [*range(100), *range(100, len(whole), 997), *range(len(whole) - 70, len(whole))]:
        requant.source.write_bytes(whole[:length])
        assert "in.onnx" in requant.refuse(None, "int4"), f"cut to {length} bytes"


@pytest.mark.parametrize("length", [20, 8000, -10])
def test_a_file_cut_inside_the_graph_is_called_truncated(requant, length):
    requant.source.write_bytes(matmul(weights(64, 64)).SerializeToString()[:length])
    assert "truncated" in requant.refuse(None, "int4")


@pytest.mark.parametrize(
    "content",
    [
        b"version https://git-lfs.github.com/spec/v1\n",
        np.random.default_rng(0).bytes(4096),
        b"\x08\x08\x3a" + b"\xff" * 8 + b"\x7f",
        b"\x08\x08\x3a" + b"\xff" * 20,
    ],
    ids=["text", "noise", "huge length", "endless varint"],
)
def test_what_is_no_model_is_refused(requant, content):
    requant.source.write_bytes(content)
    assert "in.onnx" in requant.refuse(None, "int4")


@pytest.mark.parametrize(
    "dims", [[64, 65], [64, 63], [-64, -64], [2**40, 2**40], [2**62 + 64, 64]], ids=str
)
def test_a_shape_that_disagrees_with_the_data_is_refused(requant, dims):
    source = matmuls([weights(64, 64)])
    source.graph.initializer[0].dims[:] = dims
    assert "w0" in requant.refuse(source, "int4")


def test_too_few_values_in_float_data_are_refused(requant):
    source = matmuls([weights(64, 64)])
    source.graph.initializer[0].ClearField("raw_data")
    source.graph.initializer[0].float_data.extend([1.0] * 100)
    assert "w0" in requant.refuse(source, "int4")


@pytest.mark.parametrize(
    "entries",
    [
        {"location": "missing.bin"},
        {"location": "."},
        {},
        {"location": "w.bin", "offset": 1},
        {"location": "w.bin", "offset": 1, "length": WEIGHT_BYTES},
        {"location": "w.bin", "length": WEIGHT_BYTES - 4},
        {"location": "w.bin", "offset": 2**64 - 1, "length": WEIGHT_BYTES},
        {"location": "w.bin", "offset": -1},
        {"location": "w.bin", "length": "many"},
    ],
    ids=str,
)
def test_missing_or_short_external_data_is_refused(requant, entries):
    source = with_external_weight(requant.folder / "w.bin", **entries)
    assert "external data" in requant.refuse(source, "int4 --external-data")


@pytest.mark.parametrize(
    "location", ["../w.bin", "sub/../../w.bin", "{folder}/w.bin", "link.bin", "linked/w.bin"]
)
def test_external_data_outside_the_models_folder_is_refused(requant, location):
    inside = requant.folder / "model"
    (inside / "sub").mkdir(parents=True)
    (inside / "link.bin").symlink_to("../w.bin")
    (requant.folder / "elsewhere").mkdir()
    (requant.folder / "elsewhere" / "w.bin").write_bytes(bytes(WEIGHT_BYTES))
    (inside / "linked").symlink_to("../elsewhere")
    requant.source = inside / "in.onnx"
    location = location.format(folder=requant.folder)
    source = with_external_weight(requant.folder / "w.bin", location=location)
    assert "outside" in requant.refuse(source, "int4")


def test_a_tensor_that_is_only_copied_cannot_come_from_outside_either(requant):
    source = matmuls([weights(64, 64), weights(96, 40)])
    data = point_outside(source.graph.initializer[1], location="../private.bin")
    (requant.folder / "private.bin").write_bytes(data)
    requant.source = requant.folder / "model" / "in.onnx"
    requant.source.parent.mkdir()
    assert "outside" in requant.refuse(source, "int4 --exclude w1")


def test_deep_nesting_is_refused(requant):
    # Framed by hand, since protobuf itself will not handle such a depth.
    branch = AttributeProto(name="then_branch", type=AttributeProto.GRAPH).SerializeToString()
    graph = b""
    for _ in range(10_000):
        graph = field(1, field(4, b"If") + field(5, branch + field(6, graph)))
    source = matmul(weights(64, 64))
    graph += source.graph.SerializeToString()
    source.ClearField("graph")
    requant.source.write_bytes(source.SerializeToString() + field(7, graph))
    assert "nest" in requant.refuse(None, "int4")


def test_a_cycle_before_a_weight_is_not_followed_for_ever(requant):
    text = (
        "(float[M, 64] x) => (float[M, 64] y) { a = Identity(b) b = Identity(a) y = MatMul(x, b) }"
    )
    assert "in.onnx" in requant.refuse(build(text), "int4")


@pytest.mark.parametrize(
    "arguments", ["int4", "int8 --symmetric --external-data", "int4 --qdq", "int8-dynamic"]
)
@pytest.mark.parametrize(
    ("value", "dtype"), [(np.nan, F32), (np.inf, F32), (-np.inf, F16)], ids=str
)
def test_a_weight_that_is_not_finite_is_refused_by_name(requant, value, dtype, arguments):
    spoiled = weights(77, 33, dtype=dtype)
    spoiled[-1, -1] = value
    message = requant.refuse(matmuls([weights(64, 64), spoiled], opset=21), arguments)
    assert "NaN or infinity" in message
    assert "w1" in message


@pytest.mark.parametrize(
    ("node", "shape"),
    [("y = Gather(w, x)", (70, 64)), ("y = Conv(x, w)", (24, 16, 3))],
    ids=["table", "kernel"],
)
def test_nan_in_a_table_or_kernel_is_refused(requant, node, shape):
    w = weights(*shape)
    w.flat[100] = np.nan
    x = "int64[1, 5]" if "Gather" in node else "float[1, 16, 9]"
    source = build(f"({x} x) => (float[?, ?, ?] y) {{ {node} }}", w=w)
    assert "NaN or infinity" in requant.refuse(source, "int4 --ops all")


def test_a_range_too_wide_for_a_scale_is_refused_by_name(requant):
    w = weights(64, 64)
    w[:2, 0] = [3e38, -3e38]
    assert "w0" in requant.refuse(matmuls([w]), "int4")


def test_a_model_without_weights_has_nothing_to_quantize(requant):
    source = build("(float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }")
    assert "nothing to" in requant.refuse(source, "int4")


def test_a_quantized_model_has_nothing_to_quantize(requant):
    quantized = requant.convert(matmul(weights(64, 64)), "int4").model
    assert "nothing to" in requant.refuse(quantized, "int4")


@pytest.mark.parametrize("flags", ["--ops gather", "--exclude w", "--include absent"])
def test_the_flag_that_left_nothing_to_quantize_is_named(requant, flags):
    message = requant.refuse(matmul(weights(64, 64)), f"int4 {flags}")
    assert "nothing to" in message
    assert flags.split()[0] in message
