//! Lays out a model and its data file. The field numbers are those of `onnx.proto`.

use super::splice::{Fill, Splice};
use super::{
    Attribute, AttributeValue, DataType, Fields, Graph, INT, Node, OnnxModel, OnnxTensor,
    SparseTensor, TensorData, ValueInfo, paths,
};

/// Smaller tensors stay inline, since a reference to external data would save next to nothing.
const SMALLEST_EXTERNAL: usize = 1024;

/// Lays out the model, and the file named `data_file` if its large tensors are to go there.
pub fn lay_out(model: &OnnxModel, data_file: Option<&str>) -> (Splice, Splice) {
    let mut writer = Writer { data_file, data: Splice::default() };
    (writer.model(model), writer.data)
}

struct Writer<'a> {
    data_file: Option<&'a str>,
    data: Splice,
}

impl Writer<'_> {
    fn model(&mut self, model: &OnnxModel) -> Splice {
        let mut splice = Splice::default();
        splice.int(1, model.ir_version);
        paths::copy_fields(&mut splice, &model.unknown, &paths::MODEL);
        splice.message(7, self.graph(&model.graph));
        for opset in &model.opsets {
            let mut message = Splice::default();
            message.text(1, &opset.domain);
            message.int(2, opset.version);
            message.push_spans(&opset.unknown);
            splice.message(8, message);
        }
        for function in &model.functions {
            let mut message = Splice::default();
            paths::copy_fields(&mut message, &function.unknown, &paths::FUNCTION);
            function.nodes.iter().for_each(|node| message.message(7, self.node(node)));
            splice.message(25, message);
        }
        splice
    }

    fn graph(&mut self, graph: &Graph) -> Splice {
        let mut splice = Splice::default();
        graph.nodes.iter().for_each(|node| splice.message(1, self.node(node)));
        paths::copy_fields(&mut splice, &graph.unknown, &paths::GRAPH);
        graph.initializers.iter().for_each(|tensor| splice.message(5, self.tensor(tensor)));
        for (number, infos) in [(11, &graph.inputs), (12, &graph.outputs), (13, &graph.value_infos)]
        {
            infos.iter().for_each(|info| splice.message(number, value_info(info)));
        }
        graph
            .sparse_initializers
            .iter()
            .for_each(|sparse| splice.message(15, Self::sparse_tensor(sparse)));
        splice
    }

    fn node(&mut self, node: &Node) -> Splice {
        let mut splice = Splice::default();
        node.inputs.iter().for_each(|name| splice.text(1, name));
        node.outputs.iter().for_each(|name| splice.text(2, name));
        splice.text_unless_empty(3, &node.name);
        splice.text(4, &node.op);
        node.attributes.iter().for_each(|attribute| splice.message(5, self.attribute(attribute)));
        splice.text_unless_empty(7, &node.domain);
        paths::copy_fields(&mut splice, &node.unknown, &paths::NODE);
        splice
    }

    fn attribute(&mut self, attribute: &Attribute) -> Splice {
        let mut splice = Splice::default();
        splice.text(1, &attribute.name);
        let fields = match &attribute.value {
            AttributeValue::Int(value) => {
                &Fields { kind: Some(INT), int: Some(*value), ..Fields::default() }
            }
            AttributeValue::Other(fields) => fields,
        };
        fields.float.iter().for_each(|&value| splice.float(2, value));
        fields.int.iter().for_each(|&value| splice.int(3, value));
        fields.tensor.iter().for_each(|tensor| splice.message(5, self.tensor(tensor)));
        fields.graph.iter().for_each(|graph| splice.message(6, self.graph(graph)));
        fields.ints.iter().for_each(|&value| splice.int(8, value));
        fields.tensors.iter().for_each(|tensor| splice.message(10, self.tensor(tensor)));
        fields.graphs.iter().for_each(|graph| splice.message(11, self.graph(graph)));
        fields.kind.iter().for_each(|&kind| splice.int(20, kind));
        fields
            .sparse_tensor
            .iter()
            .for_each(|sparse| splice.message(22, Self::sparse_tensor(sparse)));
        paths::copy_fields(&mut splice, &fields.unknown, &paths::ATTRIBUTE);
        splice
    }

    fn sparse_tensor(sparse: &SparseTensor) -> Splice {
        // The ONNX checker reads a sparse tensor's values and indices, so they must stay inline.
        let mut inline = Writer { data_file: None, data: Splice::default() };
        let mut splice = Splice::default();
        sparse.values.iter().for_each(|tensor| splice.message(1, inline.tensor(tensor)));
        sparse.indices.iter().for_each(|tensor| splice.message(2, inline.tensor(tensor)));
        splice.push_spans(&sparse.unknown);
        splice
    }

    fn tensor(&mut self, tensor: &OnnxTensor) -> Splice {
        let mut splice = Splice::default();
        tensor.shape.iter().for_each(|&len| splice.int(1, len as i64));
        splice.int(2, tensor.data_type.0);
        splice.text_unless_empty(8, &tensor.name);
        // Shape inference reads lists of integers, such as Reshape's shape, so they stay inline.
        let is_list =
            tensor.shape.len() <= 1 && matches!(tensor.data_type, DataType::I32 | DataType::I64);
        match &tensor.data {
            TensorData::Typed(fields) => splice.push_spans(fields),
            TensorData::Raw(span) if is_list => {
                splice.start_bytes(9, span.range.len());
                splice.push_spans(std::slice::from_ref(span));
            }
            TensorData::Raw(span) => {
                self.raw_data(&mut splice, Fill::Copy(span.clone().into()), span.range.len())
            }
            TensorData::Planned { index, len } => {
                self.raw_data(&mut splice, Fill::Planned(*index), *len)
            }
        }
        paths::copy_fields(&mut splice, &tensor.unknown, &paths::TENSOR);
        splice
    }

    fn raw_data(&mut self, tensor: &mut Splice, fill: Fill, len: usize) {
        let Some(location) = self.data_file.filter(|_| len >= SMALLEST_EXTERNAL) else {
            tensor.start_bytes(9, len);
            return tensor.push_fill(fill, len);
        };
        // A runtime can mmap a page-aligned tensor, and Windows maps in units of 64 KiB.
        let offset = self.data.len.next_multiple_of(if len >= 1 << 20 { 1 << 16 } else { 64 });
        self.data.push_fill(Fill::Zeros, offset - self.data.len);
        self.data.push_fill(fill, len);
        for (key, value) in
            [("location", location), ("offset", &offset.to_string()), ("length", &len.to_string())]
        {
            let mut entry = Splice::default();
            entry.text(1, key);
            entry.text(2, value);
            tensor.message(13, entry);
        }
        tensor.int(14, 1);
    }
}

fn value_info(info: &ValueInfo) -> Splice {
    let mut splice = Splice::default();
    splice.text(1, &info.name);
    paths::copy_fields(&mut splice, &info.unknown, &paths::VALUE_INFO);
    splice
}
