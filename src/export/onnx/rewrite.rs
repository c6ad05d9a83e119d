//! Walks the graphs, and replaces each node that has a weight with its quantized [`Form`].

use std::collections::HashMap;

use super::builder::Builder;
use super::prune::prune;
use super::store::Store;
use crate::container::Fault;
use crate::container::onnx::scope::{GraphWeight, Scope};
use crate::container::onnx::{DataType, Graph, Node, OnnxName};
use crate::export::summary::LeftAlone;
use crate::recipe::catalog::Form;
use crate::recipe::onnx::{OnnxSettings, Op};

/// Why a node is not replaced. Any refusal that is not fatal must come before a node is built.
pub enum NodeRefusal {
    /// It has no weight, like a MatMul of two activations, so it is not reported as left alone.
    NoWeight,
    Because(String),
    /// The model is damaged.
    Fatal(Fault),
}

impl From<&str> for NodeRefusal {
    fn from(reason: &str) -> Self {
        Self::Because(reason.into())
    }
}

pub struct Rewriter<'a> {
    pub settings: &'a OnnxSettings<'a>,
    pub opset: i64,
    pub builder: Builder,
    pub store: Store,
    pub replaced_count: usize,
    /// `Options::signed_weights` has kept int8 weights that can saturate.
    pub can_saturate: bool,
    pub left_alone: Vec<LeftAlone>,
    /// Why a tensor was left as it is, by its id.
    pub reasons: HashMap<usize, String>,
    /// The outputs of each DynamicQuantizeLinear in the current graph, by its input.
    pub activations: HashMap<OnnxName, [OnnxName; 3]>,
}

impl Rewriter<'_> {
    pub fn rewrite(&mut self, original: &Graph, parent: Option<&Scope>) -> Result<Graph, Fault> {
        let scope = Scope::new(original, parent);
        let outer_activations = std::mem::take(&mut self.activations);
        let mut graph = original.shell();
        for original_node in &original.nodes {
            let mut node = original_node.clone();
            for (subgraph, original) in node.subgraphs_mut().zip(original_node.subgraphs()) {
                *subgraph = self.rewrite(original, Some(&scope))?;
            }
            match self.replace(original_node, &scope) {
                Ok(()) => {
                    self.replaced_count += 1;
                    graph.nodes.extend(self.builder.finish(&node));
                    continue;
                }
                Err(NodeRefusal::Fatal(fault)) => return Err(fault),
                Err(NodeRefusal::Because(reason)) => self.note(original_node, &scope, reason),
                Err(NodeRefusal::NoWeight) => {}
            }
            graph.nodes.push(node);
        }
        self.activations = outer_activations;
        drop(scope);
        prune(&mut graph, original);
        Ok(graph)
    }

    fn replace<'g>(&mut self, node: &'g Node, scope: &Scope<'g>) -> Result<(), NodeRefusal> {
        let op = Op::of(node)
            .filter(|op| node.outputs.len() == 1 || matches!(op, Op::Lstm | Op::Attention))
            .filter(|_| !node.outputs.is_empty() && !matches!(self.settings.form, Form::Web(_)))
            .ok_or(NodeRefusal::NoWeight)?;
        let (first, second) = node.input(0).zip(node.input(1)).ok_or(NodeRefusal::NoWeight)?;
        let weight_name = [first, second][op.weight_input()];
        self.builder.start(node);
        if self.settings.form == Form::MatMulInteger {
            let is_product = matches!(op, Op::MatMul | Op::Gemm);
            return if is_product {
                self.rewrite_to_integer(op, node, scope)
            } else {
                Err(NodeRefusal::NoWeight)
            };
        }

        let Some(weight) =
            scope.weight(weight_name).filter(|weight| weight.tensor.element_count() > 0)
        else {
            return Err(why_no_weight(op, [first, second], scope));
        };
        if op == Op::Gather && weight.tensor.shape.len() < 2 {
            return Err(NodeRefusal::NoWeight);
        }
        let form = self
            .settings
            .choose(op, &[&node.name, weight_name, weight.name])
            .map_err(NodeRefusal::Because)?;
        match op {
            Op::MatMul | Op::Gemm => self.replace_product(node, scope, weight, form),
            Op::Gather => self.replace_gather(node, weight, form),
            Op::Conv => self.replace_conv(node, weight, form),
            Op::Lstm => self.replace_lstm(node, scope, weight),
            Op::Attention => self.replace_attention(node, weight),
        }
    }

    /// Replaces each Cast of an F32 constant to F16 with a constant of its own.
    pub fn store_halves(
        &mut self,
        original: &Graph,
        parent: Option<&Scope>,
    ) -> Result<Graph, Fault> {
        let (scope, mut graph) = (Scope::new(original, parent), original.shell());
        let mut halves = HashMap::new();
        for original_node in &original.nodes {
            let mut node = original_node.clone();
            for (subgraph, original) in node.subgraphs_mut().zip(original_node.subgraphs()) {
                *subgraph = self.store_halves(original, Some(&scope))?;
            }
            node.inputs
                .iter_mut()
                .for_each(|name| *name = halves.get(name).unwrap_or(name).clone());
            let is_to_half =
                node.standard_op() == "Cast" && node.int("to") == Some(DataType::F16.0);
            let constant = original_node
                .input(0)
                .filter(|_| is_to_half)
                .and_then(|it| Some((it, scope.constant(it)?)));
            if let (Some((name, tensor)), [output]) =
                (constant.filter(|it| it.1.data_type == DataType::F32), &original_node.outputs[..])
            {
                let half = self.store.half(&mut self.builder, name, tensor)?;
                // Pruning removes this, unless an output or a subgraph has the name.
                node = Node::new("Identity", &[&half]);
                node.outputs.push(output.clone());
                halves.insert(output.clone(), half);
                self.replaced_count += 1;
            }
            graph.nodes.push(node);
        }
        prune(&mut graph, original);
        Ok(graph)
    }

    fn note<'g>(&mut self, node: &'g Node, scope: &Scope<'g>, reason: String) {
        for input in node.inputs.iter().take(if node.op == "LSTM" { 3 } else { 2 }) {
            let tensor = scope.weight(input).map(|weight| weight.tensor).or(scope.constant(input));
            tensor.map(|tensor| self.reasons.entry(tensor.id).or_insert(reason.clone()));
        }
        self.left_alone.push(LeftAlone {
            name: node.name.to_string(),
            op: node.op.to_string(),
            reason,
        });
    }

    pub fn needs_opset(&self, version: i64, purpose: &str) -> Result<(), NodeRefusal> {
        if self.opset < version {
            Err(NodeRefusal::Because(format!("{purpose} needs opset {version}")))
        } else {
            Ok(())
        }
    }
}

fn why_no_weight<'g>(op: Op, [first, second]: [&'g str; 2], scope: &Scope<'g>) -> NodeRefusal {
    let is_matrix = |weight: GraphWeight| weight.tensor.shape.len() >= 2;
    match (op, scope.constant(second)) {
        (Op::Gather, _) => NodeRefusal::NoWeight,
        (_, Some(tensor)) if tensor.element_count() > 0 => {
            NodeRefusal::Because(format!("its weight is {}", tensor.data_type))
        }
        _ if scope.weight(first).is_some_and(is_matrix) => {
            "its constant is the left operand".into()
        }
        _ => NodeRefusal::NoWeight,
    }
}
