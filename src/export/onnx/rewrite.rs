//! Walks the graphs, and replaces each node that has a weight with its quantized [`Form`].

use std::collections::HashMap;

use super::matmul_integer::rewrite_to_integer;
use super::product::replace_product;
use super::prune::prune;
use super::rewriter::{NodeRefusal, Rewriter};
use super::weight_only::{replace_conv, replace_gather};
use super::whole_layer::{replace_attention, replace_lstm};
use crate::container::Fault;
use crate::container::onnx::scope::{GraphWeight, Scope};
use crate::container::onnx::{DataType, Graph, Node, OnnxName};
use crate::export::summary::LeftAlone;
use crate::recipe::catalog::Form;
use crate::recipe::onnx::Op;

pub fn rewrite(
    rewriter: &mut Rewriter,
    original: &Graph,
    parent: Option<&Scope>,
) -> Result<Graph, Fault> {
    let scope = Scope::new(original, parent);
    let outer_activations = std::mem::take(&mut rewriter.activations);
    let mut graph = original.shell();
    for original_node in &original.nodes {
        let mut node = original_node.clone();
        for (subgraph, original) in node.subgraphs_mut().zip(original_node.subgraphs()) {
            *subgraph = rewrite(rewriter, original, Some(&scope))?;
        }
        match replace(rewriter, original_node, &scope) {
            Ok(()) => {
                rewriter.replaced_count += 1;
                graph.nodes.extend(rewriter.builder.finish(&node));
                continue;
            }
            Err(NodeRefusal::Fatal(fault)) => return Err(fault),
            Err(NodeRefusal::Because(reason)) => {
                note_left_alone(rewriter, original_node, &scope, reason)
            }
            Err(NodeRefusal::NoWeight) => {}
        }
        graph.nodes.push(node);
    }
    rewriter.activations = outer_activations;
    drop(scope);
    prune(&mut graph, original);
    Ok(graph)
}

fn replace<'g>(
    rewriter: &mut Rewriter,
    node: &'g Node,
    scope: &Scope<'g>,
) -> Result<(), NodeRefusal> {
    let op = Op::of(node).ok_or(NodeRefusal::NoWeight)?;
    let has_usual_outputs = match op {
        Op::Lstm | Op::Attention => !node.outputs.is_empty(),
        _ => node.outputs.len() == 1,
    };
    if !has_usual_outputs || matches!(rewriter.settings.form, Form::Web(_)) {
        return Err(NodeRefusal::NoWeight);
    }
    let (first, second) = node.input(0).zip(node.input(1)).ok_or(NodeRefusal::NoWeight)?;
    let weight_name = [first, second][op.weight_input()];
    rewriter.builder.start(node);
    if rewriter.settings.form == Form::MatMulInteger {
        let is_product = matches!(op, Op::MatMul | Op::Gemm);
        return if is_product {
            rewrite_to_integer(rewriter, op, node, scope)
        } else {
            Err(NodeRefusal::NoWeight)
        };
    }

    let Some(weight) = scope.weight(weight_name).filter(|weight| weight.tensor.element_count() > 0)
    else {
        return Err(why_no_weight(op, [first, second], scope));
    };
    if op == Op::Gather && weight.tensor.shape.len() < 2 {
        return Err(NodeRefusal::NoWeight);
    }
    let form = rewriter
        .settings
        .choose(op, &[&node.name, weight_name, weight.name])
        .map_err(NodeRefusal::Because)?;
    match op {
        Op::MatMul | Op::Gemm => replace_product(rewriter, node, scope, weight, form),
        Op::Gather => replace_gather(rewriter, node, weight, form),
        Op::Conv => replace_conv(rewriter, node, weight, form),
        Op::Lstm => replace_lstm(rewriter, node, scope, weight),
        Op::Attention => replace_attention(rewriter, node, weight),
    }
}

/// Replaces each Cast of an F32 constant to F16 with a constant of its own.
pub fn store_halves(
    rewriter: &mut Rewriter,
    original: &Graph,
    parent: Option<&Scope>,
) -> Result<Graph, Fault> {
    let scope = Scope::new(original, parent);
    let mut graph = original.shell();
    let mut halves = HashMap::<OnnxName, OnnxName>::new();
    for original_node in &original.nodes {
        let mut node = original_node.clone();
        for (subgraph, original) in node.subgraphs_mut().zip(original_node.subgraphs()) {
            *subgraph = store_halves(rewriter, original, Some(&scope))?;
        }
        for input in &mut node.inputs {
            if let Some(half) = halves.get(input) {
                input.clone_from(half);
            }
        }
        let is_cast_to_half =
            node.standard_op() == "Cast" && node.int("to") == Some(DataType::F16.0);
        if is_cast_to_half
            && let Some(name) = original_node.input(0)
            && let Some(tensor) = scope.constant(name)
            && tensor.data_type == DataType::F32
            && let [output] = &original_node.outputs[..]
        {
            let half = rewriter.store.half(&mut rewriter.builder, name, tensor)?;
            // Pruning removes this Identity later, unless a graph output or a subgraph uses its
            // name.
            node = Node::new("Identity", &[&half]);
            node.outputs.push(output.clone());
            halves.insert(output.clone(), half);
            rewriter.replaced_count += 1;
        }
        graph.nodes.push(node);
    }
    prune(&mut graph, original);
    Ok(graph)
}

fn note_left_alone<'g>(rewriter: &mut Rewriter, node: &'g Node, scope: &Scope<'g>, reason: String) {
    for input in node.inputs.iter().take(if node.op == "LSTM" { 3 } else { 2 }) {
        let tensor = scope.weight(input).map(|weight| weight.tensor).or(scope.constant(input));
        if let Some(tensor) = tensor {
            rewriter.reasons.entry(tensor.id).or_insert(reason.clone());
        }
    }
    rewriter.left_alone.push(LeftAlone {
        name: node.name.to_string(),
        op: node.op.to_string(),
        reason,
    });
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
