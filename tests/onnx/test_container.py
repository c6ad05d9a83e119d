"""How tensors are stored on the way in and out, and what must pass through untouched."""

import copy

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_models import (
    BF16,
    F16,
    F32,
    build,
    matmul,
    nodes,
    point_outside,
    subgraph,
    tensors,
    weights,
    with_constant_nodes,
)
from onnx_tools import TOLERANCE, Blocks, assert_computes, assert_same_nodes, load, relative_error

FOREIGN_FIELD_KEY = b"\xc2\x3e"  # Field 1000, of variable length.


def affine():
    """One tensor to quantize, and a large and a small one to carry over."""
    return build(
        """(float[64, 96] x) => (float[64, 40] y) {
            product = MatMul(x, w)
            y = Sum(product, offsets, bias)
        }""",
        w=weights(96, 40),
        offsets=weights(64, 40),
        bias=weights(40),
    )


def save_external(requant, source, location, gap=0, with_length=True):
    """Saves every tensor in one data file, each after `gap` bytes of filler."""
    model, data = copy.deepcopy(source), b""
    for _, tensor in tensors(model):
        data += b"\xff" * gap
        length = {"length": len(tensor.raw_data)} if with_length else {}
        data += point_outside(tensor, location=location, offset=len(data), **length)
    path = requant.source.parent / location
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    requant.save(model)
    return path


def assert_converted(model, source):
    assert_same_nodes(model, Blocks().by_peer(source), "MatMulNBits")
    assert_computes(model, Blocks().by_peer(source), within=1e-6)


def locations(path):
    model = onnx.load(path, load_external_data=False)
    entries = (entry for _, tensor in tensors(model) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


@pytest.mark.parametrize("flags", ["", "--external-data"])
@pytest.mark.parametrize(
    "layout",
    [
        {"location": "weights.bin"},
        {"location": "weights.bin", "gap": 3},
        {"location": "weights.bin", "gap": 4096, "with_length": False},
        {"location": "sub/folder/weights.bin"},
    ],
    ids=["packed", "unaligned", "no length", "subfolder"],
)
def test_external_data_is_read_and_not_needed_afterwards(requant, layout, flags):
    data = save_external(requant, affine(), **layout)
    model = requant.quantize(None, f"int4 {flags}").model
    data.unlink()
    load(requant.output, optimize=True)
    assert_converted(model, affine())
    assert locations(requant.output) == ({"out.onnx.data"} if flags else set())


def test_each_tensor_may_have_a_file_of_its_own(requant):
    source = affine()
    for name, tensor in tensors(source):
        (requant.folder / name).write_bytes(point_outside(tensor, location=name))
    requant.save(source)
    assert_converted(requant.quantize(None, "int4").model, affine())


@pytest.mark.parametrize("flags", ["", "--external-data"])
def test_constant_nodes_may_hold_external_data(requant, flags):
    data = save_external(requant, with_constant_nodes(affine()), "weights.bin")
    model = requant.quantize(None, f"int4 {flags}").model
    data.unlink()
    load(requant.output, optimize=True)
    assert_converted(model, affine())


def test_a_function_may_hold_external_data(requant):
    source = build(
        """(float[M, 96] x) => (float[M, 40] y) { product = MatMul(x, w) y = local.Shift(product) }
        <domain: "local", opset_import: ["" : 17]>
        Shift(a) => (b) { bias = Constant<value = float {0}>() b = Add(a, bias) }""",
        w=weights(96, 40),
    )
    source.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(weights(40)))
    stored, data = copy.deepcopy(source), requant.folder / "bias.bin"
    data.write_bytes(point_outside(stored.functions[0].node[0].attribute[0].t, location=data.name))
    requant.save(stored)
    requant.run("int4")
    data.unlink()
    assert_converted(onnx.load(requant.output), source)


def test_external_data_is_not_parted_from_its_graph_by_a_link(requant):
    link, real = requant.output, requant.folder / "store" / "real.onnx"
    requant.output = real
    requant.quantize(affine(), "int8 --external-data")
    link.symlink_to(real)
    requant.output = link
    assert "store/real.onnx" in requant.refuse(None, "int4 --external-data")


def test_the_links_of_the_hugging_face_cache_are_followed(requant):
    blobs, snapshot = requant.folder / "blobs", requant.folder / "snapshots" / "abc" / "onnx"
    blobs.mkdir()
    requant.source = snapshot / "model.onnx"
    data = save_external(requant, affine(), "model.onnx_data")
    for link, blob in [(requant.source, "1f3a"), (data, "9c0d")]:
        link.rename(blobs / blob)
        link.symlink_to(f"../../../blobs/{blob}")
    assert_converted(requant.quantize(None, "int4").model, affine())


@pytest.mark.parametrize("flags", ["", "--external-data"])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_values_in_float_data_and_int32_data(requant, dtype, flags):
    source = build(
        "(float[64, 96] x) => (float[64, 40] y) {"
        " b = Cast<to = 1>(w) c = Cast<to = 1>(offsets) y = Gemm(x, b, c) }"
    )
    w, offsets = weights(96, 40, dtype=dtype), weights(64, 40, dtype=dtype)
    data_type = helper.np_dtype_to_tensor_dtype(dtype)
    for name, values in {"w": w, "offsets": offsets}.items():
        source.graph.initializer.append(helper.make_tensor(name, data_type, values.shape, values))
    assert not any(tensor.raw_data for tensor in source.graph.initializer)
    model = requant.convert(source, f"int4 {flags}").model
    assert_same_nodes(model, Blocks().by_peer(matmul(w.astype(F32))), "MatMulNBits")


def test_bf16_values_in_int32_data(requant):
    w = weights(96, 40, dtype=BF16)
    source = matmul(w)
    source.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.BFLOAT16, w.shape, w))
    model = requant.quantize(source, "int4").model
    assert_same_nodes(model, Blocks().by_peer(matmul(w)), "MatMulNBits")


@pytest.mark.parametrize("shift", range(4))
def test_inline_data_at_any_alignment(requant, shift):
    source = affine()
    source.producer_name = "p" * (1 + shift)
    assert_converted(requant.quantize(source, "int4").model, source)


def test_metadata_and_other_tensors_are_kept_exactly(requant):
    source = affine()
    source.producer_name, source.doc_string, source.model_version = "exporter", "résumé", 7
    helper.set_model_props(source, {"language": "en", "author": ""})
    source.graph.initializer.append(helper.make_tensor("labels", TensorProto.STRING, [1], [b"cat"]))
    source.graph.output.append(helper.make_tensor_value_info("labels", TensorProto.STRING, [1]))
    model = requant.quantize(source, "int4").model
    for field in ("producer_name", "doc_string", "model_version", "metadata_props"):
        assert getattr(model, field) == getattr(source, field)
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    for name in ("offsets", "bias", "labels"):
        assert dict(tensors(model))[name] == dict(tensors(source))[name]


@pytest.mark.parametrize("flags", ["", "--external-data"])
def test_unknown_fields_are_kept_where_they_were(requant, flags):
    source = build(
        """(bool flag, float[64, 96] x) => (float[64, 40] y) {
            y = If<
                then_branch = yes () => (float[64, 40] a) { p = MatMul(x, w) a = Add(p, offsets) },
                else_branch = no () => (float[64, 40] b) { b = Neg(offsets) }
            >(flag)
        }""",
        w=weights(96, 40),
        offsets=weights(64, 40),
    )

    def messages(model):
        return {
            "model": model,
            "opset": next(entry for entry in model.opset_import if entry.domain == ""),
            "graph": model.graph,
            "input": model.graph.input[1],
            "dimension": model.graph.input[1].type.tensor_type.shape.dim[0],
            "tensor": dict(tensors(model))["offsets"],
            "node": nodes(model, "If")[0],
            "attribute": nodes(model, "If")[0].attribute[0],
            "subgraph": subgraph(model, "yes"),
            "inner node": nodes(model, "Add")[0],
        }

    def foreign_field(text):
        return FOREIGN_FIELD_KEY + bytes([len(text)]) + text.encode()

    for level, message in messages(source).items():
        message.MergeFromString(foreign_field(level))
    model = requant.convert(source, f"int4 {flags}", flag=np.array(True)).model
    for level, message in messages(model).items():
        # Python writes a message's own unknown fields last.
        assert message.SerializeToString().endswith(foreign_field(level)), level


@pytest.mark.parametrize("flags", ["", "--external-data"])
def test_a_second_run_gives_the_same_files(requant, flags):
    requant.convert(affine(), f"int4 {flags}")
    first = requant.files()
    requant.run(f"int4 {flags} --threads 1")
    assert requant.files() == first
    assert len(first) == (3 if flags else 2)


def test_a_smaller_result_replaces_both_files(requant):
    requant.convert(matmul(weights(256, 256)), "int4 --external-data")
    fresh = requant.files()
    requant.convert(matmul(weights(256, 256)), "int8 --external-data")
    requant.run("int4 --external-data")
    assert requant.files() == fresh


def test_a_data_file_that_cannot_be_replaced_leaves_the_earlier_model(requant):
    requant.convert(affine(), "int8")
    (requant.folder / "out.onnx.data").mkdir()
    assert "out.onnx.data" in requant.refuse(None, "int4 --external-data")


@pytest.mark.parametrize(
    ("location", "output"),
    [("weights.bin", "in.onnx"), ("weights.bin", "weights.bin"), ("out.onnx.data", "out.onnx")],
)
def test_no_file_of_the_input_is_overwritten(requant, location, output):
    save_external(requant, affine(), location)
    requant.output = requant.folder / output
    assert "input" in requant.refuse(None, "int4 --external-data")


def test_an_output_over_2_gib_switches_to_external_data(requant):
    rows, width = 2**23 + 1, 64
    source = build(
        """(int64[1] ids) => (float[1, 40] y) { x = Gather(table, ids) y = MatMul(x, w) }""",
        table=weights(1, width),
        w=weights(width, 40),
    )
    table = source.graph.initializer[0]
    last_row = point_outside(table, location="table.bin")
    table.dims[0] = rows
    # The rows before it are a hole in the file, which costs neither time nor space.
    with (requant.folder / "table.bin").open("wb") as file:
        file.seek((rows - 1) * len(last_row))
        file.write(last_row)
    requant.save(source)
    requant.run("int8")
    assert locations(requant.output) == {"out.onnx.data"}
    onnx.checker.check_model(requant.output, full_check=True)
    (y,) = load(requant.output, optimize=False).run(None, {"ids": np.array([rows - 1])})
    assert relative_error(y, weights(1, width) @ weights(width, 40)) <= TOLERANCE["int8"]


def test_a_long_list_of_integers_stays_where_shape_inference_can_read_it(requant):
    parts = [f"part{index}" for index in range(128)]
    nodes = f"p = MatMul(x, w) {', '.join(parts)} = Split<axis = 1>(p, sizes) y = Sum(part0, part9)"
    text = f"(float[64, 64] x) => (float[64, 2] y) {{ {nodes} }}"
    source = build(text, w=weights(64, 256), sizes=np.full(128, 2, np.int64))
    requant.convert(source, "int8 --external-data")
