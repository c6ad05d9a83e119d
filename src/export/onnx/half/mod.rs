//! Converts a graph from F32 to F16, as far as that is known to be safe in real F16 arithmetic.
//!
//! Products with weights run in F16, and so do the simple operators between them. All else stays
//! F32, as do the inputs and outputs of every graph. A Cast is added where a node needs the other
//! precision. A constant stays F32 behind such a Cast, so that it can still be quantized from its
//! full precision.

mod demands;
mod magnitude;
mod operators;
mod policy;
mod scaled;

use std::collections::{HashMap, HashSet};

use super::builder::Builder;
use crate::container::Fault;
use crate::container::onnx::scope::Scope;
use crate::container::onnx::{DataType, Graph, Node, OnnxModel, OnnxName, OnnxTensor};
use crate::recipe::Reason;
use crate::recipe::onnx::OnnxSettings;
use demands::Demands;
use magnitude::{LARGEST_HALF, Magnitude};
use operators::{HalfForm, reads_only_shape};
use policy::{Arithmetic, ValueFacts, ValueOrigin, is_matrix};

/// A model with these operators is already quantized, and has few weights left that could be
/// converted.
const INTEGER_PRODUCTS: [&str; 4] =
    ["MatMulInteger", "ConvInteger", "QAttention", "DynamicQuantizeLSTM"];

/// Converts the model. For each matrix that stays F32, `reasons` gets the reason under its
/// [`OnnxTensor::id`].
pub fn convert(
    model: &OnnxModel,
    settings: &OnnxSettings,
    builder: &mut Builder,
    reasons: &mut HashMap<usize, String>,
) -> Result<Graph, Fault> {
    if let Some(op) = INTEGER_PRODUCTS.iter().find(|op| model.has_op(op)) {
        let problem =
            format!("it is already quantized, with {op}; start from the original weights");
        return Err(problem.into());
    }
    let mut excluded = Excluded::default();
    if !settings.options.patterns.exclude.is_empty() {
        excluded.find(&model.graph, None, settings);
    }
    let demands = Demands::of(&model.graph);
    let mut converter = Converter { opset: model.opset(), demands, excluded, builder, reasons };
    Ok(converter.convert_graph(&model.graph, None, &[])?.graph)
}

/// The nodes that the user keeps in F32, by naming them or their constants, and the constants of
/// those nodes.
#[derive(Default)]
struct Excluded {
    nodes: HashSet<*const Node>,
    tensor_ids: HashSet<usize>,
}

impl Excluded {
    fn find(&mut self, graph: &Graph, parent: Option<&Scope>, settings: &OnnxSettings) {
        let scope = Scope::new(graph, parent);
        for node in &graph.nodes {
            let mut names = vec![node.name.as_str()];
            let mut tensor_ids = Vec::new();
            for input in &node.inputs {
                if let Some(weight) = scope.weight(input) {
                    names.extend([input.as_str(), weight.name]);
                    tensor_ids.push(weight.tensor.id);
                }
            }
            if settings.is_excluded(&names) {
                self.nodes.insert(node);
                self.tensor_ids.extend(tensor_ids);
            }
            for subgraph in node.subgraphs() {
                self.find(subgraph, Some(&scope), settings);
            }
        }
    }
}

struct Converter<'a> {
    opset: i64,
    demands: Demands<'a>,
    excluded: Excluded,
    builder: &'a mut Builder,
    reasons: &'a mut HashMap<usize, String>,
}

/// The state of one graph while it is converted. Values are identified by their names in the
/// source.
struct GraphFrame<'a> {
    outer: Option<&'a GraphFrame<'a>>,
    scope: Scope<'a>,
    values: HashMap<&'a str, ValueFacts>,
    /// The name of each value's F16 or F32 form, where that differs from its name in the source.
    names: HashMap<(OnnxName, DataType), OnnxName>,
    nodes: Vec<Node>,
}

struct Converted {
    graph: Graph,
    outputs: Vec<ValueFacts>,
}

impl Converter<'_> {
    /// Converts one graph. For a subgraph, `given` describes the inputs of the node that owns it.
    fn convert_graph<'a>(
        &mut self,
        original: &'a Graph,
        outer: Option<&'a GraphFrame<'a>>,
        given: &[ValueFacts],
    ) -> Result<Converted, Fault> {
        let mut frame = GraphFrame {
            outer,
            scope: Scope::new(original, outer.map(|outer| &outer.scope)),
            values: HashMap::new(),
            names: HashMap::new(),
            nodes: Vec::new(),
        };
        for (index, input) in original.inputs.iter().enumerate() {
            let is_integer =
                input.element_type().is_some_and(|element| element.precision().is_none());
            let mut value = if is_integer { ValueFacts::INTEGERS } else { ValueFacts::INPUT };
            if let Some(given) = given.get(index) {
                value.magnitude = value.magnitude.union(given.magnitude);
            }
            frame.values.insert(&input.name, value);
        }
        for sparse in original.sparse_initializers.iter().flat_map(|sparse| &sparse.values) {
            frame.values.insert(&sparse.name, ValueFacts::OTHER_CONSTANT);
        }
        for (name, tensor) in original.constants() {
            frame.values.insert(name, self.constant(tensor)?);
        }

        let outputs: HashSet<_> = original.outputs.iter().map(|output| &output.name).collect();
        for node in &original.nodes {
            if node.constant().is_some() {
                frame.nodes.push(node.clone());
            } else {
                self.convert_node(node, &outputs, &mut frame)?;
            }
        }

        let mut graph = original.shell();
        for output in &mut graph.outputs {
            output.name = frame.name_as(&output.name, DataType::F32, self.builder);
        }
        for info in &mut graph.value_infos {
            if frame.value(&info.name).is_half
                && frame.known_name(&info.name, DataType::F16).is_none()
            {
                info.halve();
            }
        }
        let outputs = original.outputs.iter().map(|output| frame.value(&output.name)).collect();
        graph.nodes = frame.nodes;
        graph.initializers = original.initializers.clone();
        Ok(Converted { graph, outputs })
    }

    fn constant(&mut self, tensor: &OnnxTensor) -> Result<ValueFacts, Fault> {
        let mut value = ValueFacts::of_constant(tensor)?;
        if self.excluded.tensor_ids.contains(&tensor.id) {
            value.constant = None;
            self.explain(tensor, || Reason::Excluded.to_string());
        } else if value.constant.is_none() {
            self.explain(tensor, || "its values are too large or too small for F16".into());
        }
        Ok(value)
    }

    fn explain(&mut self, tensor: &OnnxTensor, reason: impl FnOnce() -> String) {
        if tensor.data_type == DataType::F32 && is_matrix(tensor) {
            self.reasons.entry(tensor.id).or_insert_with(reason);
        }
    }

    fn convert_node<'a>(
        &mut self,
        original: &'a Node,
        graph_outputs: &HashSet<&OnnxName>,
        frame: &mut GraphFrame<'a>,
    ) -> Result<(), Fault> {
        let inputs: Vec<_> = original.inputs.iter().map(|name| frame.value(name)).collect();
        let is_kept = self.excluded.nodes.contains(&std::ptr::from_ref(original));
        let arithmetic = if is_kept || original.outputs.is_empty() {
            Arithmetic::Single
        } else {
            policy::choose(original, &inputs, &frame.scope, &self.demands, self.opset)
        };
        let (half_inputs, half_outputs) = match (arithmetic, HalfForm::of(original)) {
            (Arithmetic::Half, Some(form)) => (HashSet::from_iter(form.operands), form.results),
            (Arithmetic::ScaledHalf, _) => (HashSet::from([1]), 0..0),
            _ => (HashSet::new(), 0..0),
        };

        let mut node = original.clone();
        for (index, name) in original.inputs.iter().enumerate() {
            let takes_any_type = reads_only_shape(original) || original.standard_op() == "Cast";
            let is_half = half_inputs.contains(&index) || (takes_any_type && inputs[index].is_half);
            node.inputs[index] = if is_half {
                frame.name_as(name, DataType::F16, self.builder)
            } else if !is_kept && policy::may_store_in_half(original, index, &inputs, &self.demands)
            {
                frame.rounded_name(name, self.builder)
            } else {
                if let Some(weight) = frame.scope.weight(name) {
                    self.explain(weight.tensor, || format!("read by {} in F32", original.op));
                }
                frame.name_as(name, DataType::F32, self.builder)
            };
        }

        let of_subgraphs = self.convert_subgraphs(original, &mut node, frame, &inputs)?;
        let mut casts = Vec::new();
        for (index, name) in original.outputs.iter().enumerate() {
            if name.is_empty() {
                continue;
            }
            let mut value = match of_subgraphs.get(index) {
                Some(&magnitude) => ValueFacts::new(ValueOrigin::Inputs, magnitude),
                None => {
                    ValueFacts::of_output(original, index, &inputs, &frame.scope, &self.demands)
                }
            };
            value.is_half = half_outputs.contains(&index);
            if value.is_half && value.origin != ValueOrigin::Constants {
                value.origin = ValueOrigin::Activations;
            }
            frame.values.insert(name, value);
            // A graph's output stays F32, so the F32 form keeps the name and the F16 form gets a
            // new one.
            if value.is_half && graph_outputs.contains(name) {
                let half = self.builder.unique(format!("{name}_fp16"));
                casts.push(cast(&half, name.clone(), DataType::F32));
                frame.names.insert((name.clone(), DataType::F32), name.clone());
                frame.names.insert((name.clone(), DataType::F16), half.clone());
                node.outputs[index] = half;
            }
        }
        if arithmetic == Arithmetic::ScaledHalf {
            let largest_weight = inputs[1].magnitude.bound.unwrap_or(LARGEST_HALF);
            frame.nodes.extend(scaled::scaled_product(
                &node,
                largest_weight,
                self.opset,
                self.builder,
            ));
        } else {
            frame.nodes.push(node);
        }
        frame.nodes.extend(casts);
        Ok(())
    }

    /// Converts the node's subgraphs, and returns the magnitude of each of its outputs. The list is
    /// empty if it has no subgraph.
    fn convert_subgraphs(
        &mut self,
        original: &Node,
        node: &mut Node,
        frame: &GraphFrame,
        inputs: &[ValueFacts],
    ) -> Result<Vec<Magnitude>, Fault> {
        let mut magnitudes: Vec<Magnitude> = Vec::new();
        // The first output of a Loop's body is its condition, which is not an output of the node.
        let offset = if original.standard_op() == "Loop" { 1 } else { 0 };
        for (subgraph, source) in node.subgraphs_mut().zip(original.subgraphs()) {
            let Converted { graph, outputs } = self.convert_graph(source, Some(frame), inputs)?;
            *subgraph = graph;
            for (index, output) in outputs.iter().skip(offset).enumerate() {
                match magnitudes.get_mut(index) {
                    Some(magnitude) => *magnitude = magnitude.union(output.magnitude),
                    None => magnitudes.push(output.magnitude),
                }
            }
        }
        Ok(magnitudes)
    }
}

impl GraphFrame<'_> {
    fn owner(&self, name: &str) -> Option<&Self> {
        let mut frames = std::iter::successors(Some(self), |frame| frame.outer);
        frames.find(|frame| frame.values.contains_key(name))
    }

    /// An optional input that is left out counts as a small constant.
    fn value(&self, name: &str) -> ValueFacts {
        self.owner(name).map_or(ValueFacts::OTHER_CONSTANT, |owner| owner.values[name])
    }

    fn known_name(&self, name: &OnnxName, data_type: DataType) -> Option<OnnxName> {
        let key = (name.clone(), data_type);
        [self, self.owner(name)?].into_iter().find_map(|frame| frame.names.get(&key)).cloned()
    }

    /// Returns the name of the value in the precision `wanted`, and adds a Cast if need be. F32
    /// here means whatever type the value has in the source.
    fn name_as(&mut self, name: &OnnxName, wanted: DataType, builder: &mut Builder) -> OnnxName {
        if let Some(known) = self.known_name(name, wanted) {
            return known;
        }
        if self.value(name).is_half == (wanted == DataType::F16) {
            return name.clone();
        }
        let suffix = if wanted == DataType::F16 { "fp16" } else { "fp32" };
        let converted = builder.unique(format!("{name}_as_{suffix}"));
        self.nodes.push(cast(name, converted.clone(), wanted));
        self.names.insert((name.clone(), wanted), converted.clone());
        converted
    }

    /// Returns the name of a constant that is stored as F16 and cast back to F32.
    fn rounded_name(&mut self, name: &OnnxName, builder: &mut Builder) -> OnnxName {
        if self.value(name).is_half {
            return self.name_as(name, DataType::F32, builder);
        }
        let half = self.name_as(name, DataType::F16, builder);
        let rounded = self.names.entry((half.clone(), DataType::F32)).or_insert_with(|| {
            let rounded = builder.unique(format!("{name}_rounded"));
            self.nodes.push(cast(&half, rounded.clone(), DataType::F32));
            rounded
        });
        rounded.clone()
    }
}

fn cast(input: &str, output: OnnxName, to: DataType) -> Node {
    let mut node = Node::new("Cast", &[input]).with_int("to", to.0);
    node.outputs.push(output);
    node
}
