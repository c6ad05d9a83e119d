//! Finds which values need more precision than F16 because of the nodes that read them, by walking
//! the graph backwards.

use std::collections::{HashMap, HashSet};

use super::operators::{
    HalfForm, OperatorClass, gives_integers, has_learned_weights, reads_only_shape,
};
use crate::container::onnx::{DataType, Graph, Node, OnnxName};

/// The values that need F32. Sibling subgraphs may use one name for two values, and both then count
/// as needing it.
pub struct Demands<'a> {
    /// Values that become an angle, an integer or a coordinate with no matrix product in between.
    /// The absolute error matters for those, and from 1,024 on, F16 holds only whole numbers.
    pub exact: HashSet<&'a str>,
    /// Values that reach an F32 operator or a graph output with no product in between. That path
    /// needs a Cast to F32 anyway, so the Cast goes first and the arithmetic is done in F32.
    pub single: HashSet<&'a str>,
}

impl<'a> Demands<'a> {
    pub fn of(model: &'a Graph) -> Self {
        let mut sources = Sources::default();
        let mut exact = Vec::new();
        let mut single = Vec::new();
        for graph in model.with_subgraphs() {
            single.extend(graph.outputs.iter().map(|output| output.name.as_str()));
            for node in &graph.nodes {
                sources.add(node);
                exact.extend(exact_inputs(node).iter().map(OnnxName::as_str));
                if HalfForm::of(node).is_none() && !reads_only_shape(node) {
                    single.extend(node.inputs.iter().map(OnnxName::as_str));
                }
            }
        }
        Self { exact: sources.upstream_of(exact), single: sources.upstream_of(single) }
    }
}

fn exact_inputs(node: &Node) -> &[OnnxName] {
    let is_float = |to: DataType| to.precision().is_some() || to == DataType::F64;
    match node.standard_op() {
        "Sin" | "Cos" | "Tan" | "Floor" | "Ceil" | "Round" | "Mod" | "Range" | "OneHot" => {
            &node.inputs
        }
        "Cast" if !node.int("to").map(DataType).is_some_and(is_float) => &node.inputs,
        "Resize" | "Upsample" | "GridSample" | "RoiAlign" | "MaxRoiPool" | "QuantizeLinear"
        | "DequantizeLinear" => node.inputs.get(1..).unwrap_or_default(),
        _ => &[],
    }
}

/// Where each value comes from.
#[derive(Default)]
struct Sources<'a> {
    producers: HashMap<&'a str, Vec<&'a Node>>,
    /// For a value that crosses the boundary of a subgraph, the values on the other side that it is
    /// a copy of.
    aliases: HashMap<&'a str, Vec<&'a str>>,
}

impl<'a> Sources<'a> {
    fn add(&mut self, node: &'a Node) {
        for output in node.outputs.iter().filter(|output| !output.is_empty()) {
            self.producers.entry(output).or_default().push(node);
        }
        // A Loop's body has a counter and a condition as its first inputs, and a condition as its
        // first output.
        let offset = usize::from(node.standard_op() == "Loop");
        for body in node.subgraphs() {
            let inputs = body.inputs.iter().map(|input| &input.name);
            let outputs = body.outputs.iter().map(|output| &output.name);
            let given = inputs.clone().zip(&node.inputs);
            let carried = inputs.skip(offset).zip(outputs.clone());
            let returned = node.outputs.iter().zip(outputs.skip(offset));
            for (copy, original) in given.chain(carried).chain(returned) {
                self.aliases.entry(copy).or_default().push(original);
            }
        }
    }

    /// Returns these values and everything that they are computed from, back to the nearest matrix
    /// product.
    fn upstream_of(&self, mut pending: Vec<&'a str>) -> HashSet<&'a str> {
        let mut found = HashSet::new();
        let mut visited = HashSet::new();
        while let Some(name) = pending.pop() {
            if name.is_empty() || !found.insert(name) {
                continue;
            }
            pending.extend(self.aliases.get(name).into_iter().flatten());
            for &node in self.producers.get(name).into_iter().flatten() {
                if visited.insert(std::ptr::from_ref(node)) {
                    pending.extend(inputs_that_pass(node));
                }
            }
        }
        found
    }
}

/// The inputs whose rounding errors reach the node's outputs undiminished.
fn inputs_that_pass(node: &Node) -> Vec<&str> {
    let is_opaque =
        gives_integers(node) || has_learned_weights(node) || node.subgraphs().next().is_some();
    match HalfForm::of(node) {
        _ if is_opaque => Vec::new(),
        Some(HalfForm { operation: OperatorClass::Selection, operands, .. }) => {
            operands.iter().map(|&index| node.inputs[index].as_str()).collect()
        }
        _ => node.inputs.iter().map(OnnxName::as_str).collect(),
    }
}
