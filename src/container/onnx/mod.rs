//! ONNX: as much of its protobuf schema as graph edits need.
//!
//! Each message keeps the fields that it does not model as spans of the input, which are written
//! back as they were. Tensor data is a span too, so weights are never held in memory.

mod data_type;
mod external;
mod fields;
mod paths;
mod properties;
mod read;
pub mod scope;
mod splice;
mod tensor;
mod value_info;
mod write;

use std::sync::Arc;

use crate::io::{Source, Span};
pub use data_type::DataType;
pub use fields::OnnxName;
use fields::Unknown;
pub use properties::properties_of;
pub use read::{looks_like_onnx, read};
pub use splice::{Fill, join};
pub use tensor::{OnnxTensor, TensorData};
pub use value_info::ValueInfo;
pub use write::lay_out;

pub const MICROSOFT_DOMAIN: &str = "com.microsoft";

pub struct Onnx {
    pub file: Arc<Source>,
    pub data_files: Vec<Arc<Source>>,
    pub model: OnnxModel,
}

#[derive(Clone, Default)]
pub struct OnnxModel {
    pub ir_version: i64,
    pub opsets: Vec<Opset>,
    pub graph: Graph,
    functions: Vec<Function>,
    unknown: Unknown,
}

#[derive(Clone, Default)]
pub struct Opset {
    pub domain: OnnxName,
    pub version: i64,
    unknown: Unknown,
}

/// Never edited. Its nodes are parsed only because they may hold external tensors.
#[derive(Clone, Default)]
struct Function {
    nodes: Vec<Node>,
    unknown: Unknown,
}

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub initializers: Vec<OnnxTensor>,
    pub sparse_initializers: Vec<SparseTensor>,
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    pub value_infos: Vec<ValueInfo>,
    unknown: Unknown,
}

#[derive(Clone, Default)]
pub struct SparseTensor {
    pub values: Option<OnnxTensor>,
    indices: Option<OnnxTensor>,
    unknown: Unknown,
}

#[derive(Clone, Default)]
pub struct Node {
    pub name: OnnxName,
    pub op: OnnxName,
    pub domain: OnnxName,
    /// An empty name stands for an optional input that is left out.
    pub inputs: Vec<OnnxName>,
    pub outputs: Vec<OnnxName>,
    pub attributes: Vec<Attribute>,
    unknown: Unknown,
}

#[derive(Clone)]
pub struct Attribute {
    pub name: OnnxName,
    value: AttributeValue,
}

/// Most attributes are one integer, and a graph may have a great many.
#[derive(Clone)]
enum AttributeValue {
    Int(i64),
    Other(Box<Fields>),
}

/// Values of `AttributeProto.type`.
const INT: i64 = 2;
const INTS: i64 = 7;

#[derive(Clone, Default)]
struct Fields {
    kind: Option<i64>,
    float: Option<f32>,
    int: Option<i64>,
    ints: Vec<i64>,
    tensor: Option<Box<OnnxTensor>>,
    /// `value_float` as a scalar tensor, so that such a Constant node reads like any other.
    float_tensor: Option<Box<OnnxTensor>>,
    tensors: Vec<OnnxTensor>,
    sparse_tensor: Option<Box<SparseTensor>>,
    graph: Option<Box<Graph>>,
    graphs: Vec<Graph>,
    unknown: Unknown,
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

impl OnnxModel {
    /// The opset of the default domain, `ai.onnx`.
    pub fn opset(&self) -> i64 {
        self.opsets.iter().find(|opset| is_standard(&opset.domain)).map_or(0, |opset| opset.version)
    }

    /// Whether any graph or function has a node of this type, in any domain.
    pub fn has_op(&self, op: &str) -> bool {
        fn is_in(nodes: &[Node], op: &str) -> bool {
            let is_inside = |node: &Node| node.subgraphs().any(|graph| is_in(&graph.nodes, op));
            nodes.iter().any(|node| node.op == op || is_inside(node))
        }
        is_in(&self.graph.nodes, op)
            || self.functions.iter().any(|function| is_in(&function.nodes, op))
    }

    pub fn with_graph(&self, graph: Graph) -> Self {
        Self {
            ir_version: self.ir_version,
            opsets: self.opsets.clone(),
            graph,
            functions: self.functions.clone(),
            unknown: self.unknown.clone(),
        }
    }

    pub fn import(&mut self, domain: &str, version: i64) {
        if self.opsets.iter().all(|opset| opset.domain != domain) {
            self.opsets.push(Opset { domain: domain.into(), version, ..Opset::default() });
        }
    }
}

impl Graph {
    /// A copy without its nodes and initializers.
    pub fn shell(&self) -> Self {
        Self {
            nodes: Vec::with_capacity(self.nodes.len()),
            initializers: Vec::new(),
            sparse_initializers: self.sparse_initializers.clone(),
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            value_infos: self.value_infos.clone(),
            unknown: self.unknown.clone(),
        }
    }

    pub fn with_subgraphs(&self) -> Vec<&Self> {
        let inner = self.nodes.iter().flat_map(Node::subgraphs).flat_map(Self::with_subgraphs);
        [self].into_iter().chain(inner).collect()
    }

    /// The names of the values that this graph defines, without those of its subgraphs.
    pub fn defined_names(&self) -> impl Iterator<Item = &str> {
        let sparse = self.sparse_initializers.iter().flat_map(|sparse| &sparse.values);
        let tensors = self.initializers.iter().chain(sparse).map(|tensor| &tensor.name);
        let inputs = self.inputs.iter().map(|input| &input.name);
        inputs
            .chain(tensors)
            .chain(self.nodes.iter().flat_map(|node| &node.outputs))
            .map(OnnxName::as_str)
    }

    /// Its initializers and Constant nodes, under the names by which nodes read them.
    pub fn constants(&self) -> impl Iterator<Item = (&OnnxName, &OnnxTensor)> + Clone {
        let initializers = self.initializers.iter().map(|tensor| (&tensor.name, tensor));
        let of_nodes = self.nodes.iter().map(|node| node.outputs.first().zip(node.constant()));
        initializers.chain(of_nodes.flatten())
    }
}

impl Node {
    pub fn new(op: &str, inputs: &[&str]) -> Self {
        Self {
            op: op.into(),
            inputs: inputs.iter().map(|&name| name.into()).collect(),
            ..Self::default()
        }
    }

    pub fn in_domain(self, domain: &str) -> Self {
        Self { domain: domain.into(), ..self }
    }

    pub fn with_int(self, name: &str, value: i64) -> Self {
        self.with(name, AttributeValue::Int(value))
    }

    pub fn with_ints(self, name: &str, values: &[i64]) -> Self {
        let fields = Fields { kind: Some(INTS), ints: values.into(), ..Fields::default() };
        self.with(name, AttributeValue::Other(fields.into()))
    }

    fn with(mut self, name: &str, value: AttributeValue) -> Self {
        self.attributes.retain(|attribute| attribute.name != name);
        self.attributes.push(Attribute { name: name.into(), value });
        self
    }

    /// The `op_type`, or "" outside the default domain, where the same name may mean anything.
    pub fn standard_op(&self) -> &str {
        if is_standard(&self.domain) { &self.op } else { "" }
    }

    /// The value of a Constant node.
    pub fn constant(&self) -> Option<&OnnxTensor> {
        if self.standard_op() == "Constant" { self.attributes.first()?.as_tensor() } else { None }
    }

    pub fn input(&self, index: usize) -> Option<&str> {
        self.inputs.get(index).map(OnnxName::as_str).filter(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    /// Writers that follow proto3 leave out a value of zero.
    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(|attribute| match &attribute.value {
            AttributeValue::Int(value) => *value,
            AttributeValue::Other(fields) => fields.int.unwrap_or(0),
        })
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        self.attribute(name)
            .map(|attribute| attribute.fields().and_then(|fields| fields.float).unwrap_or(0.0))
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.attribute(name)
            .map(|attribute| attribute.fields().map_or(&[][..], |fields| &fields.ints))
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        let fields = self.attributes.iter().filter_map(Attribute::fields);
        fields.flat_map(|fields| fields.graph.as_deref().into_iter().chain(&fields.graphs))
    }

    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        let fields =
            self.attributes.iter_mut().filter_map(|attribute| match &mut attribute.value {
                AttributeValue::Int(_) => None,
                AttributeValue::Other(fields) => Some(&mut **fields),
            });
        fields.flat_map(|fields| fields.graph.as_deref_mut().into_iter().chain(&mut fields.graphs))
    }
}

impl Attribute {
    pub fn as_tensor(&self) -> Option<&OnnxTensor> {
        let fields = self.fields()?;
        fields.tensor.as_deref().or(fields.float_tensor.as_deref())
    }

    fn fields(&self) -> Option<&Fields> {
        if let AttributeValue::Other(fields) = &self.value { Some(fields) } else { None }
    }
}
