"""Which weights the flags select, what the reports say, and which flags are refused."""

import json
from pathlib import Path

import pytest

from onnx_models import attributes, build, float_weights, matmul, matmuls, nodes, op_counts, weights
from onnx_tools import TOLERANCE
from program import WRONG_USAGE

GGUF_SAMPLE = Path(__file__).resolve().parents[2] / "samples" / "tiny-llama-bf16.gguf"


def one_of_each_operator():
    return build(
        """(float[M, 96] x, float[1, 16, 20] signal) => (
            float[M, 40] a, float[M, 40] b, float[3, 64] c, float[1, 24, 18] d, float[1, 24, 22] e
        ) {
            a = MatMul(x, matmul)
            b = Gemm(x, gemm)
            ids = Constant<value = int64[3] {0, 7, 69}>()
            c = Gather(gather, ids)
            d = Conv(signal, conv)
            e = ConvTranspose(signal, deconv)
        }""",
        matmul=weights(96, 40, seed=1),
        gemm=weights(96, 40, seed=2),
        gather=weights(70, 64),
        conv=weights(24, 16, 3),
        deconv=weights(16, 24, 3),
    )


def layers():
    """Products whose names overlap, one of them with a name that is no valid regex."""
    model = matmuls(weights(64, 64, seed=seed) for seed in range(4))
    names = {"/attn/MatMul": "w", "/attn/MatMul_1": "w1", "/ffn/MatMul": "w10", "head[": "out.w"}
    for node, tensor, name in zip(model.graph.node, model.graph.initializer, names, strict=True):
        node.name = name
        node.input[1] = tensor.name = names[name]
    return model


@pytest.mark.parametrize(
    ("flags", "still_float"),
    [
        ("", ["conv", "deconv", "gather"]),
        ("--ops matmul", ["conv", "deconv", "gather", "gemm"]),
        ("--ops gemm,gather", ["conv", "deconv", "matmul"]),
        ("--ops conv", ["gather", "gemm", "matmul"]),
        ("--ops all", []),
    ],
)
def test_ops_selects_operators_and_the_report_names_it_for_the_rest(requant, flags, still_float):
    result = requant.convert(one_of_each_operator(), f"int8 {flags}")
    assert float_weights(result.model) == still_float
    for name in still_float:
        assert "--ops" in result.why_float(name)


@pytest.mark.parametrize(
    ("flags", "still_float"),
    [
        ("--exclude /attn/MatMul", ["w"]),
        ("--exclude w1", ["w1"]),
        ("--exclude head[", ["out.w"]),
        ("--exclude ATTN", ["w", "w1"]),
        ("--exclude '^w\\d+$'", ["w1", "w10"]),
        ("--exclude ffn --exclude out.w", ["out.w", "w10"]),
        ("--include attn", ["out.w", "w10"]),
        ("--include w --include ffn", ["out.w", "w1"]),
        ("--include attn --exclude w1", ["out.w", "w1", "w10"]),
        ("--tensor-type '^w1=keep'", ["w1", "w10"]),
    ],
)
def test_an_exact_name_selects_one_weight_and_anything_else_is_a_regex(requant, flags, still_float):
    result = requant.convert(layers(), f"int8 {flags}")
    assert float_weights(result.model) == still_float
    for name in still_float:
        assert any(flag in result.why_float(name) for flag in flags.split() if flag[:2] == "--")


def test_excluding_one_reader_of_a_shared_weight_leaves_it_the_floats(requant):
    source = build(
        """(float[M, 96] x) => (float[M, 40] a, float[M, 40] b) {
            [first] a = MatMul(x, w)
            [second] b = MatMul(x, w)
        }""",
        w=weights(96, 40),
    )
    result = requant.convert(source, "int8 --exclude second")
    assert nodes(result.model, "MatMul") == nodes(source, "MatMul")[1:]
    assert "--exclude" in result.left_alone()["second"]


def test_tensor_type_mixes_precisions(requant):
    flags = "--tensor-type '^w1$=int8' --tensor-type w10=int2 --tensor-type out=int8-dynamic"
    model = requant.convert(layers(), f"int4 {flags}", within=TOLERANCE["int2"]).model
    bits = {node.output[0]: attributes(node)["bits"] for node in nodes(model, "MatMulNBits")}
    assert bits == {"y0": 4, "y1": 8, "y2": 2}
    assert op_counts(model)["MatMulInteger"] == 1


def test_the_json_report_agrees_with_the_files(requant):
    source = one_of_each_operator()
    result = requant.convert(source, "int4")
    (output,) = result.report["outputs"]
    assert result.report["input_bytes"] == requant.source.stat().st_size
    assert (output["path"], output["bytes"]) == (str(requant.output), requant.output.stat().st_size)
    assert output["nodes"]["before"] == op_counts(source)
    assert output["nodes"]["after"] == op_counts(result.model)
    assert {node["op"] for node in output["nodes"]["left_alone"]} == {
        "Gather",
        "Conv",
        "ConvTranspose",
    }
    tensor = result.tensor_report("matmul")
    assert (tensor["quantized"], tensor["shape"]) == (True, [96, 40])
    # A column has 96 nibbles, three f32 scales, and three zero points in two bytes.
    assert tensor["bytes"] == 40 * (48 + 12 + 2)


def test_the_summary_counts_nodes_and_names_the_flag_that_would_take_more(requant):
    requant.save(one_of_each_operator())
    process = requant.run("int4")
    assert process.stdout == ""
    assert "MatMulNBits" in process.stderr
    assert "--ops" in process.stderr


def test_quiet_says_nothing(requant):
    requant.save(one_of_each_operator())
    process = requant.run("int4 --quiet")
    assert (process.stdout, process.stderr, requant.output.exists()) == ("", "", True)


def test_a_dry_run_writes_nothing_and_foretells_the_size(requant):
    requant.save(one_of_each_operator())
    report = json.loads(requant.run("int4 --ops all --dry-run --json").stdout)
    assert list(requant.files()) == [requant.source]
    requant.run("int4 --ops all")
    assert report["outputs"][0]["bytes"] == requant.output.stat().st_size


def test_a_folder_receives_a_file_named_after_the_type(requant):
    requant.save(matmul(weights(64, 64)))
    requant.output = requant.folder
    requant.run("INT4")
    assert set(requant.files()) == {requant.source, requant.folder / "in-int4.onnx"}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("int4 --block-size 8", "--block-size"),
        ("int4 --block-size 48", "--block-size"),
        ("int4 --block-size 512", "--block-size"),
        ("int4 --accuracy-level 5", "--accuracy-level"),
        ("int4 --ops gru", "gru"),
        ("int4 --tensor-type w=Q4_K", "Q4_K"),
        ("int4 --tensor-type w=matmul-integer", "matmul-integer"),
        ("int4 --per-tensor", "--per-tensor"),
        ("int4 --reduce-range", "--reduce-range"),
        ("int4 --signed-weights", "--signed-weights"),
        ("int8 --qdq --ops all --signed-weights", "--signed-weights"),
        ("int4 --pure", "--pure"),
        ("int8-dynamic --block-size 32", "--block-size"),
        ("int8-dynamic --accuracy-level 4", "--accuracy-level"),
        ("int8-dynamic --qdq", "--qdq"),
        ("matmul-integer --symmetric", "--symmetric"),
        ("Q4_K_M", "`requant types` lists the types for onnx"),
    ],
)
def test_what_does_not_apply_is_wrong_usage(requant, arguments, named):
    assert named in requant.refuse(matmul(weights(64, 64), opset=21), arguments, WRONG_USAGE)


@pytest.mark.parametrize(
    "flag", ["--symmetric", "--ops all", "--qdq", "--external-data", "--signed-weights"]
)
def test_onnx_flags_are_wrong_usage_for_a_gguf_file(requant, flag):
    requant.source = GGUF_SAMPLE
    assert flag.split()[0] in requant.refuse(None, f"Q8_0 {flag}", WRONG_USAGE)


def test_each_of_many_types_equals_its_own_run(requant):
    types = ["int4", "int8", "int8-dynamic"]
    requant.save(matmul(weights(100, 40)))
    requant.output = requant.folder / "{type}.onnx"
    requant.run(",".join(types))
    requant.output = requant.folder / "alone.onnx"
    for name in types:
        requant.run(name)
        assert (requant.folder / f"{name}.onnx").read_bytes() == requant.output.read_bytes()
