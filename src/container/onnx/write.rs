//! Lays out a model and its data file. The field numbers are those of `onnx.proto`.

use super::rope::{Fill, Rope};
use super::{Attribute, Data, DataType, Graph, Model, Node, SparseTensor, Tensor, ValueInfo};

/// Below this size, a reference saves next to nothing.
const SMALLEST_EXTERNAL: usize = 1024;

/// Lays out the model, and the file named `data_file` if its large tensors are to go there.
pub fn lay_out(model: &Model, data_file: Option<&str>) -> (Rope, Rope) {
    let mut writer = Writer { data_file, data: Rope::default() };
    (writer.model(model), writer.data)
}

struct Writer<'a> {
    data_file: Option<&'a str>,
    data: Rope,
}

impl Writer<'_> {
    fn model(&mut self, model: &Model) -> Rope {
        let mut rope = Rope::default();
        rope.int(1, model.ir_version);
        rope.push_spans(&model.unknown);
        rope.message(7, self.graph(&model.graph));
        for opset in &model.opsets {
            let mut message = Rope::default();
            message.text(1, &opset.domain);
            message.int(2, opset.version);
            message.push_spans(&opset.unknown);
            rope.message(8, message);
        }
        for function in &model.functions {
            let mut message = Rope::default();
            message.push_spans(&function.unknown);
            function.nodes.iter().for_each(|node| message.message(7, self.node(node)));
            rope.message(25, message);
        }
        rope
    }

    fn graph(&mut self, graph: &Graph) -> Rope {
        let mut rope = Rope::default();
        graph.nodes.iter().for_each(|node| rope.message(1, self.node(node)));
        rope.push_spans(&graph.unknown);
        graph.initializers.iter().for_each(|tensor| rope.message(5, self.tensor(tensor)));
        for (number, infos) in [(11, &graph.inputs), (12, &graph.outputs), (13, &graph.value_infos)]
        {
            infos.iter().for_each(|info| rope.message(number, value_info(info)));
        }
        graph
            .sparse_initializers
            .iter()
            .for_each(|sparse| rope.message(15, Self::sparse_tensor(sparse)));
        rope
    }

    fn node(&mut self, node: &Node) -> Rope {
        let mut rope = Rope::default();
        node.inputs.iter().for_each(|name| rope.text(1, name));
        node.outputs.iter().for_each(|name| rope.text(2, name));
        rope.text_unless_empty(3, &node.name);
        rope.text(4, &node.op);
        node.attributes.iter().for_each(|attribute| rope.message(5, self.attribute(attribute)));
        rope.text_unless_empty(7, &node.domain);
        rope.push_spans(&node.unknown);
        rope
    }

    fn attribute(&mut self, attribute: &Attribute) -> Rope {
        let mut rope = Rope::default();
        rope.text(1, &attribute.name);
        attribute.float.iter().for_each(|&value| rope.float(2, value));
        attribute.int.iter().for_each(|&value| rope.int(3, value));
        attribute.tensor.iter().for_each(|tensor| rope.message(5, self.tensor(tensor)));
        attribute.graph.iter().for_each(|graph| rope.message(6, self.graph(graph)));
        attribute.ints.iter().for_each(|&value| rope.int(8, value));
        attribute.tensors.iter().for_each(|tensor| rope.message(10, self.tensor(tensor)));
        attribute.graphs.iter().for_each(|graph| rope.message(11, self.graph(graph)));
        attribute.kind.iter().for_each(|&kind| rope.int(20, kind));
        attribute
            .sparse_tensor
            .iter()
            .for_each(|sparse| rope.message(22, Self::sparse_tensor(sparse)));
        rope.push_spans(&attribute.unknown);
        rope
    }

    fn sparse_tensor(sparse: &SparseTensor) -> Rope {
        // The checker reads these, and cannot if they are external.
        let mut inline = Writer { data_file: None, data: Rope::default() };
        let mut rope = Rope::default();
        sparse.values.iter().for_each(|tensor| rope.message(1, inline.tensor(tensor)));
        sparse.indices.iter().for_each(|tensor| rope.message(2, inline.tensor(tensor)));
        rope.push_spans(&sparse.unknown);
        rope
    }

    fn tensor(&mut self, tensor: &Tensor) -> Rope {
        let mut rope = Rope::default();
        tensor.shape.iter().for_each(|&len| rope.int(1, len as i64));
        rope.int(2, tensor.data_type.0);
        rope.text_unless_empty(8, &tensor.name);
        // Shape inference reads lists of integers, and cannot if they are external.
        let is_list =
            tensor.shape.len() <= 1 && matches!(tensor.data_type, DataType::I32 | DataType::I64);
        match &tensor.data {
            Data::Typed(fields) => rope.push_spans(fields),
            Data::Raw(span) if is_list => {
                rope.start_bytes(9, span.range.len());
                rope.push_spans(std::slice::from_ref(span));
            }
            Data::Raw(span) => self.raw_data(&mut rope, Fill::Copy(span.clone()), span.range.len()),
            Data::Planned { index, len } => self.raw_data(&mut rope, Fill::Planned(*index), *len),
        }
        rope.push_spans(&tensor.unknown);
        rope
    }

    fn raw_data(&mut self, tensor: &mut Rope, fill: Fill, len: usize) {
        let Some(location) = self.data_file.filter(|_| len >= SMALLEST_EXTERNAL) else {
            tensor.start_bytes(9, len);
            return tensor.push_fill(fill, len);
        };
        // A runtime can map a tensor that starts on a page, and Windows maps in units of 64 KiB.
        let offset = self.data.len.next_multiple_of(if len >= 1 << 20 { 1 << 16 } else { 64 });
        self.data.holes.push((offset, fill));
        self.data.len = offset + len;
        for (key, value) in
            [("location", location), ("offset", &offset.to_string()), ("length", &len.to_string())]
        {
            let mut entry = Rope::default();
            entry.text(1, key);
            entry.text(2, value);
            tensor.message(13, entry);
        }
        tensor.int(14, 1);
    }
}

fn value_info(info: &ValueInfo) -> Rope {
    let mut rope = Rope::default();
    rope.text(1, &info.name);
    rope.push_spans(&info.unknown);
    rope
}
