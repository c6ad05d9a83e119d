"""No absolute path of the user's machine reaches an output."""

import onnx
import pytest
from onnx import helper

from onnx_models import build, matmul, nodes, weights

WITH_PATHS = {
    'File "/home/alice/net/model.py", line 7, in forward': 'File "model.py", line 7, in forward',
    "/opt/alice/a.py(12): forward\n/gpfs/alice/b.py(3): run": "a.py(12): forward\nb.py(3): run",
    r'File "C:\Users\Alice Smith\My big project\net.py", line 7': 'File "net.py", line 7',
    r"trained on \\server\alice\data.yaml for 3 epochs": "trained on data.yaml for 3 epochs",
    r'{"from": "D:\\alice\\best.pt", "to": "/Users/alice/out"}': '{"from": "best.pt", "to": "out"}',
    "converted from /mnt/alice/saved_model by hand": "converted from saved_model by hand",
    "Read from /gpfs/alice/best.pt.": "Read from best.pt.",
    "source=file:///home/alice/é.pt": "source=file://é.pt",
}
WITHOUT_PATHS = [
    "/encoder/layer.0/attention/MatMul_output_0",
    "see https://example.org/docs/model.html and/or data/set.yaml",
    r"\s+(?!\S)|/ə/ 1/2 a \ b /",
    r'{"prompt": "Q:\n{question}\n A:\n\n", "split": "\\s+\\w.x"}',
]


@pytest.mark.parametrize("flags", ["int4", "fp16 --external-data"])
def test_a_path_in_metadata_becomes_its_file_name_and_other_text_stays(requant, flags):
    texts = WITH_PATHS | {text: text for text in WITHOUT_PATHS}
    source = matmul(weights(64, 64))
    helper.set_model_props(source, {str(index): text for index, text in enumerate(texts)})
    model = requant.quantize(source, flags).model
    assert [entry.value for entry in model.metadata_props] == list(texts.values())
    assert str(requant.folder).encode() not in requant.output.read_bytes()


def test_every_message_with_free_text_is_cleaned(requant):
    source = build(
        """(float[4, 64] x) => (float[4, 64] y) {
            h = MatMul(x, w)
            a = Add(h, bias)
            s = Softmax<axis = 1>(a)
            y = local.Twice(s)
        }
        <domain: "local", opset_import: ["" : 17]> Twice (a) => (b) { b = Add(a, a) }""",
        w=weights(64, 64),
        bias=weights(64),
    )
    source.functions[0].value_info.append(helper.make_empty_tensor_value_info("b"))

    def messages(model):
        (softmax,), (function,) = nodes(model, "Softmax"), model.functions
        (bias,) = (tensor for tensor in model.graph.initializer if tensor.name == "bias")
        inner = [function, function.node[0], function.value_info[0]]
        return [model, model.graph, model.graph.input[0], bias, softmax, *softmax.attribute, *inner]

    source.graph.name = "/home/alice/net.pb"
    for message in messages(source):
        message.doc_string = "/home/alice/net.py(7): forward"
        if not isinstance(message, onnx.AttributeProto):
            message.metadata_props.add(key="trace", value="/home/alice/net.py")
    model = requant.quantize(source, "int4").model
    assert b"alice" not in requant.output.read_bytes()
    assert {message.doc_string for message in messages(model)} == {"net.py(7): forward"}
