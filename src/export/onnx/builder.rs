//! Makes new nodes and initializers, under names that nothing else in the model has.

use std::collections::{HashMap, HashSet};

use xxhash_rust::xxh3::xxh3_64;

use super::saturation::SymmetricCodes;
use crate::container::onnx::{DataType, Graph, Node, OnnxName, OnnxTensor, TensorData};
use crate::format::Format;

pub struct Builder {
    /// The hashes of the names in use. A hash collision only gives a new name a suffix that it did
    /// not need.
    taken: HashSet<u64>,
    /// The last suffix tried for each name, so that finding a free one stays fast.
    suffixes: HashMap<String, usize>,
    /// The new initializers. They all go in the main graph, where every subgraph can see them.
    pub initializers: Vec<OnnxTensor>,
    /// Nodes that read only initializers. They go first in the main graph, because ONNX Runtime
    /// cannot fuse a DequantizeLinear whose tensors are in another graph.
    pub prologue: Vec<Node>,
    /// The names of prologue outputs and shared constants, by a key that describes their contents.
    made: HashMap<String, OnnxName>,
    /// The nodes built so far to replace the current node.
    nodes: Vec<Node>,
    stem: OnnxName,
}

/// Every name of a value or a node in the model.
pub fn names_in(graph: &Graph) -> impl Iterator<Item = &str> {
    graph.with_subgraphs().into_iter().flat_map(|graph| {
        let nodes = graph.nodes.iter().map(|node| node.name.as_str());
        let described = graph.value_infos.iter().map(|info| info.name.as_str());
        graph.defined_names().chain(nodes).chain(described)
    })
}

impl Builder {
    pub fn new(graph: &Graph) -> Self {
        Self {
            taken: names_in(graph).map(|it| xxh3_64(it.as_bytes())).collect(),
            suffixes: HashMap::new(),
            initializers: Vec::new(),
            prologue: Vec::new(),
            made: HashMap::new(),
            nodes: Vec::new(),
            stem: OnnxName::default(),
        }
    }

    pub fn unique(&mut self, wanted: String) -> OnnxName {
        let mut name = wanted.clone();
        while !self.taken.insert(xxh3_64(name.as_bytes())) {
            let suffix = self.suffixes.entry(wanted.clone()).or_insert(1);
            *suffix += 1;
            name = format!("{wanted}_{suffix}");
        }
        name.into()
    }

    /// Begins to replace `node`. New nodes and constants are named after it.
    pub fn start(&mut self, node: &Node) {
        self.stem = [&node.name, &node.outputs[0]]
            .into_iter()
            .find(|it| !it.is_empty())
            .cloned()
            .unwrap_or_default();
    }

    /// Returns the nodes that replace `node`. The last of them takes over its outputs.
    pub fn finish(&mut self, node: &Node) -> Vec<Node> {
        let mut nodes = std::mem::take(&mut self.nodes);
        if let Some(last) = nodes.last_mut() {
            last.outputs.clone_from(&node.outputs);
        }
        nodes
    }

    pub fn add(&mut self, node: Node) -> OnnxName {
        let [output] = self.add_with_outputs(node);
        output
    }

    pub fn add_with_outputs<const N: usize>(&mut self, mut node: Node) -> [OnnxName; N] {
        node.name = self.unique(format!("{}_{}", self.stem, node.op));
        let outputs =
            std::array::from_fn(|index| self.unique(format!("{}_output_{index}", node.name)));
        node.outputs = outputs.to_vec();
        self.nodes.push(node);
        outputs
    }

    /// Adds a DequantizeLinear to the prologue, unless one exists for the same codes, and returns
    /// its output.
    pub fn dequantize(&mut self, node: Node) -> OnnxName {
        self.once(node.inputs[0].to_string(), |builder| {
            let output = builder.add(node);
            builder.prologue.extend(builder.nodes.pop());
            output
        })
    }

    /// Like [`Self::numbers`], but all the nodes that ask for equal values share one constant.
    pub fn shared_numbers(
        &mut self,
        role: &str,
        shape: &[usize],
        data_type: DataType,
        values: &[f32],
    ) -> OnnxName {
        self.once(format!("{role} {shape:?} {data_type} {values:?}"), |builder| {
            builder.numbers(role, shape, data_type, values)
        })
    }

    /// A constant that repeats the zero point of `codes` for each scale of the tensor `name`.
    pub fn zero_points(&mut self, name: &str, codes: SymmetricCodes, shape: &[usize]) -> OnnxName {
        let name = format!("{name}_zero_point");
        self.once(name.clone(), |builder| {
            let data = TensorData::owned(vec![codes.zero_point as u8; shape.iter().product()]);
            builder.tensor(name, shape, DataType::integer(8, codes.is_signed()), data)
        })
    }

    pub fn once(&mut self, key: String, make: impl FnOnce(&mut Self) -> OnnxName) -> OnnxName {
        let name = self.made.get(&key).cloned().unwrap_or_else(|| make(self));
        self.made.entry(key).or_insert(name).clone()
    }

    pub fn op(&mut self, op: &str, inputs: &[&str]) -> OnnxName {
        self.add(Node::new(op, inputs))
    }

    /// Adds `node` itself, under its own name, with one input changed.
    pub fn keep_with_input(&mut self, node: &Node, index: usize, input: OnnxName) {
        let mut node = node.clone();
        node.inputs[index] = input;
        self.nodes.push(node);
    }

    pub fn cast(&mut self, value: OnnxName, from: DataType, to: DataType) -> OnnxName {
        if from == to { value } else { self.add(Node::new("Cast", &[&value]).with_int("to", to.0)) }
    }

    pub fn transpose_if(&mut self, condition: bool, matrix: OnnxName) -> OnnxName {
        if condition {
            self.add(Node::new("Transpose", &[&matrix]).with_ints("perm", &[1, 0]))
        } else {
            matrix
        }
    }

    pub fn tensor(
        &mut self,
        name: String,
        shape: &[usize],
        data_type: DataType,
        data: TensorData,
    ) -> OnnxName {
        let name = self.unique(name);
        self.initializers.push(OnnxTensor::new(name.clone(), shape, data_type, data));
        name
    }

    /// A small constant of a type that has a [`DataType::format`].
    pub fn numbers(
        &mut self,
        role: &str,
        shape: &[usize],
        data_type: DataType,
        values: &[f32],
    ) -> OnnxName {
        let bytes = data_type.format().unwrap_or(Format::F32).to_bytes(values);
        self.tensor(format!("{}_{role}", self.stem), shape, data_type, TensorData::owned(bytes))
    }

    /// An int64 vector, for indices or a shape.
    pub fn integers(&mut self, role: &str, values: &[i64]) -> OnnxName {
        let data = TensorData::owned(bytemuck::cast_slice(values).into());
        self.tensor(format!("{}_{role}", self.stem), &[values.len()], DataType::I64, data)
    }
}
