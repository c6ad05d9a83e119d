"""--ops gather: embedding tables, alone or tied to a product."""

import numpy as np
import pytest

from onnx_models import (
    BF16,
    F16,
    F32,
    TYPE_NAMES,
    beside,
    build,
    constant_inputs,
    float_weights,
    integer_weights,
    matmul,
    nodes,
    op_counts,
    opsets,
    weights,
)
from onnx_tools import Blocks, assert_same_bytes, evaluate

ROWS = 70
# Every row, half of them counted from the end.
IDS = np.arange(-ROWS // 2, ROWS // 2).reshape(2, -1)


def lookup(table, opset=11):
    real, width = TYPE_NAMES[table.dtype], table.shape[1]
    text = f"(int64[B, T] ids) => ({real}[B, T, {width}] y) {{ y = Gather(table, ids) }}"
    return build(text, opset=opset, table=table)


def tied(width, product):
    return build(
        f"""(int64[B, T] ids, float[M, {width}] x)
            => (float[B, T, {width}] y, float[M, {ROWS}] z) {{
            y = Gather(table, ids)
            {product}
        }}""",
        opset=21,
        table=weights(ROWS, width),
    )


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize(
    "blocks", [Blocks(2, 16), Blocks(), Blocks(4, 32, True), Blocks(8)], ids=str
)
def test_a_table_has_the_peers_bytes_for_its_transpose(requant, blocks, dtype):
    table = weights(ROWS, 96, dtype=dtype)
    ours = requant.convert(lookup(table), f"{blocks} --ops gather", ids=IDS).model
    peer = blocks.by_peer(matmul(table.T))
    assert_same_bytes(
        [t.reshape(ROWS, -1) for t in constant_inputs(ours, *nodes(ours, "GatherBlockQuantized"))],
        [t.reshape(ROWS, -1) for t in constant_inputs(peer, *nodes(peer, "MatMulNBits"))],
    )


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("width", [17, 50])
@pytest.mark.parametrize("type_name", ["int2", "int4", "int8"])
def test_the_padding_of_ragged_rows_is_cut_off(requant, type_name, width, opset):
    source = lookup(weights(ROWS, width), opset)
    model = requant.convert(source, f"{type_name} --ops gather", ids=IDS).model
    assert float_weights(model) == []
    assert (opsets(model)[""], model.ir_version) == (opset, source.ir_version)


def test_ragged_rows_are_refused_where_slice_is_too_old(requant):
    assert "opset" in requant.refuse(lookup(weights(ROWS, 50), opset=9), "int4 --ops gather")


@pytest.mark.parametrize("type_name", ["int8", "int8-dynamic"])
def test_indices_may_be_int32_or_a_scalar(requant, type_name):
    source = build(
        """(int32[B, T] ids, int64 id) => (float[B, T, 50] rows, float[50] row) {
            rows = Gather(table, ids)
            row = Gather<axis = -2>(table, id)
        }""",
        table=weights(ROWS, 50),
    )
    given = {"ids": IDS.astype(np.int32), "id": np.array(5)}
    model = requant.convert(source, f"{type_name} --ops gather", **given).model
    assert (float_weights(model), len(integer_weights(model))) == ([], 1)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_int8_dynamic_gives_each_row_a_scale_and_uses_standard_operators(requant, dtype, opset):
    # One scale for the whole table would erase the smaller rows.
    table = (weights(ROWS, 50) * np.geomspace(0.1, 100, ROWS)[:, None]).astype(dtype)
    model = requant.convert(lookup(table, opset), "int8-dynamic --ops gather", ids=IDS).model
    assert (opsets(model), float_weights(model)) == ({"": opset}, [])
    rows = table[IDS].astype(F32)
    step = np.abs(rows).max(axis=-1, keepdims=True) / 127
    # Half a step for the code, and up to an eighth for f16's two roundings.
    assert (np.abs(evaluate(model, ids=IDS)["y"] - rows) <= 0.625 * step).all()


@pytest.mark.parametrize("arguments", ["int4", "int8 --symmetric", "int8 --qdq"])
@pytest.mark.parametrize("width", [64, ROWS])
@pytest.mark.parametrize(
    "product",
    ["z = Gemm<transB = 1>(x, table)", "head = Transpose(table) z = MatMul(x, head)"],
    ids=["Gemm", "Transpose"],
)
def test_a_table_tied_to_the_output_layer_is_stored_once(requant, product, width, arguments):
    model = requant.convert(tied(width, product), f"{arguments} --ops all", ids=IDS).model
    assert (float_weights(model), len(integer_weights(model))) == ([], 1)


def test_a_tied_table_works_with_int8_dynamic(requant):
    source = tied(64, "z = Gemm<transB = 1>(x, table)")
    model = requant.convert(source, "int8-dynamic --ops all", ids=IDS).model
    assert (float_weights(model), len(integer_weights(model))) == ([], 1)


def test_a_table_read_along_both_axes_is_stored_once_for_each(requant):
    model = requant.convert(tied(ROWS, "z = MatMul(x, table)"), "int8 --ops all", ids=IDS).model
    assert (float_weights(model), len(integer_weights(model))) == ([], 2)


def test_a_tied_table_stays_exact_for_a_gather_that_was_not_asked_for(requant):
    source = tied(64, "z = Gemm<transB = 1>(x, table)")
    model = requant.convert(source, "int4", ids=IDS).model
    assert op_counts(model)["MatMulNBits"] == 1
    assert_same_bytes([evaluate(model, ids=IDS)["y"]], [weights(ROWS, 64)[IDS]])


@pytest.mark.parametrize("type_name", ["int8", "int8-dynamic"])
@pytest.mark.parametrize(
    ("table", "axis", "output"),
    [
        pytest.param(weights(2000), 0, "float[B, T]", id="vector"),
        pytest.param(weights(ROWS, ROWS), 1, f"float[{ROWS}, B, T]", id="columns"),
        pytest.param(weights(ROWS, 4, 32), 0, "float[B, T, 4, 32]", id="three dimensions"),
        pytest.param(np.arange(ROWS * 64).reshape(ROWS, 64), 0, "int64[B, T, 64]", id="integers"),
    ],
)
def test_other_gathers_stay(requant, table, axis, output, type_name):
    text = f"(int64[B, T] ids) => ({output} y) {{ y = Gather<axis = {axis}>(table, ids) }}"
    source = beside(build(text, table=table), matmul(weights(64, 64)))
    model = requant.convert(source, f"{type_name} --ops all", ids=IDS).model
    assert nodes(model, "Gather") == nodes(source, "Gather")


def test_nodes_in_the_form_of_an_older_opset_still_load(requant):
    source = build(
        """(int64[B, T] ids) => (float[B, 1, T, 64] y) {
            rows = Gather(table, ids)
            y = Unsqueeze<axes = [1]>(rows)
        }""",
        opset=11,
        table=weights(ROWS, 64),
    )
    model = requant.convert(source, "int4 --ops all", ids=IDS).model
    assert op_counts(model)["GatherBlockQuantized"] == 1
    assert opsets(model)[""] == 11


def test_a_bfloat_table_stays_runnable_on_the_cpu(requant):
    nodes = "rows = Gather(table, ids) y = Cast<to = 1>(rows)"
    text = f"(int64[3] ids) => (float[3, 64] y) {{ {nodes} }}"
    source = build(text, table=weights(40, 64, dtype=BF16))
    result = requant.convert(source, "int8 --ops all", ids=np.array([0, 39, 7]))
    assert float_weights(result.model) == []
