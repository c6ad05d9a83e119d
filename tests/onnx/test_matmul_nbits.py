"""int2, int4 and int8: MatMulNBits with the peer's bytes."""

import numpy as np
import pytest

from onnx_models import (
    BF16,
    F16,
    F32,
    SQUARE_AND_OBLONG,
    attributes,
    awkward_weights,
    build,
    float_weights,
    heavy_tailed_weights,
    matmul,
    matmuls,
    nodes,
    op_counts,
    opsets,
    weights,
)
from onnx_tools import TOLERANCE, Blocks, assert_computes, assert_same_nodes

EVERY_FORMAT = [
    Blocks(bits, size, symmetric)
    for bits in (2, 4, 8)
    for size in (16, 32, 64, 128, 256)
    for symmetric in (False, True)
]


def edge_shapes(block):
    return [
        (2 * block, 2 * block),
        (3 * block, 7),  # An odd count of blocks leaves spare slots among the zero points.
        (5 * block, 1),
        (1, 5),
        (block - 1, 19),
        # The spare slots of a ragged column's last byte depend on where that byte falls.
        *((block + extra, 11) for extra in (1, 2, 3, 6)),
        *((blocks * block + 1, 5) for blocks in (2, 4)),
        (block + 8, 1031),
        (1283, 17),
    ]


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("blocks", EVERY_FORMAT, ids=str)
def test_bytes_equal_the_peers(requant, blocks, dtype):
    shapes = edge_shapes(blocks.size)
    source = matmuls(awkward_weights(k, n, blocks.size, dtype) for k, n in shapes)
    ours, peer = requant.quantize(source, str(blocks)).model, blocks.by_peer(source)
    assert_same_nodes(ours, peer, "MatMulNBits")
    assert_computes(ours, peer, within=1e-3)


@pytest.mark.parametrize("blocks", [Blocks(2, 16), Blocks(4, 32, True), Blocks(8, 128)], ids=str)
def test_bf16_bytes_equal_the_peers(requant, blocks):
    # ONNX Runtime has no bf16 product on the CPU, so neither source nor output can run.
    source = matmuls(awkward_weights(k, n, blocks.size, BF16) for k, n in edge_shapes(blocks.size))
    ours = requant.quantize(source, str(blocks)).model
    assert_same_nodes(ours, blocks.by_peer(source), "MatMulNBits")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("blocks", [Blocks(), Blocks(symmetric=True), Blocks(2, 16)], ids=str)
def test_a_weight_of_many_chunks_has_the_peers_bytes(requant, blocks, threads):
    # Millions of values also expose the rarest slips, such as a fused multiply-add.
    source = matmul(heavy_tailed_weights(1541, 2051))
    ours = requant.quantize(source, f"{blocks} --threads {threads}").model
    assert_same_nodes(ours, blocks.by_peer(source), "MatMulNBits")


@pytest.mark.parametrize("symmetric", [False, True])
def test_zeros_of_either_sign_have_the_peers_bytes(requant, symmetric):
    # Pruning by a mask leaves such zeros behind.
    w = weights(64, 40) * np.float32(0)
    w[:, 0], w[:, 1] = 0.0, -0.0
    blocks = Blocks(symmetric=symmetric)
    ours = requant.quantize(matmul(w), str(blocks)).model
    assert_same_nodes(ours, blocks.by_peer(matmul(w)), "MatMulNBits")


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("mode", ["", "--symmetric"])
@pytest.mark.parametrize("type_name", ["int2", "int4", "int8"])
def test_the_product_is_within_the_formats_error(requant, type_name, mode, dtype):
    source = matmuls(weights(k, n, dtype=dtype) for k, n in [*SQUARE_AND_OBLONG, (77, 33)])
    model = requant.convert(source, f"{type_name} {mode}").model
    assert op_counts(model) == {"MatMulNBits": 3}
    assert float_weights(model) == []


def test_the_default_is_asymmetric_blocks_of_32_under_the_peers_names(requant):
    source = matmul(weights(96, 40))
    ours, peer = requant.convert(source, "int4").model, Blocks(4, 32, False).by_peer(source)
    assert_same_nodes(ours, peer, "MatMulNBits")
    assert ours.graph.node[0].input == peer.graph.node[0].input


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("level", [0, 1, 4])
def test_accuracy_level_is_written_as_the_peer_writes_it(requant, level, bits):
    source = matmul(weights(96, 40))
    ours = requant.convert(source, f"int{bits} --accuracy-level {level}").model
    assert_same_nodes(ours, Blocks(bits).by_peer(source, accuracy_level=level), "MatMulNBits")


def test_the_default_accuracy_level_goes_by_each_node_s_type(requant):
    source = matmuls(weights(64, 64, seed=seed) for seed in range(3))
    model = requant.quantize(source, "int4 --tensor-type w1=int8 --tensor-type w2=int2").model
    levels = [attributes(node).get("accuracy_level") for node in nodes(model, "MatMulNBits")]
    assert levels == [None, 4, 4]


@pytest.mark.parametrize("opset", [9, 11, 21])
def test_versions_stay_and_microsofts_domain_is_imported(requant, opset):
    source = matmul(weights(96, 40), opset)
    model = requant.convert(source, "int4").model
    assert model.ir_version == source.ir_version
    assert opsets(model) == {"": opset, "com.microsoft": 1}


def test_a_product_of_two_activations_stays(requant):
    source = build(
        """(float[2, 9, 64] x) => (float[2, 9, 9] scores) {
            queries = MatMul(x, w)
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(queries, keys)
        }""",
        w=weights(64, 64),
    )
    model = requant.convert(source, "int8").model
    assert nodes(model, "MatMul") == nodes(source, "MatMul")[1:]


def test_a_partly_quantized_model_can_be_finished(requant):
    source = matmuls([weights(64, 64), weights(96, 40)])
    half_done = requant.convert(source, "int8 --include w0").model
    model = requant.convert(half_done, "int8").model
    assert_same_nodes(model, Blocks(8).by_peer(source), "MatMulNBits")
    assert_computes(model, source, TOLERANCE["int8"])
    assert sorted(entry.domain for entry in model.opset_import) == ["", "com.microsoft"]
