//! What became of a model's nodes and tensors.

use std::collections::BTreeMap;

use super::rewrite::Rewriter;
use crate::container::onnx::{DataType, Graph, Tensor};
use crate::export::summary::PlannedTensor;

pub fn count_ops(graph: &Graph) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for node in graph.with_subgraphs().into_iter().flat_map(|graph| &graph.nodes) {
        *counts.entry(node.op.clone()).or_default() += 1;
    }
    counts
}

/// The tensors that were encoded and those that stayed, in the order of the source.
pub fn tensors(rewritten: &Graph, rewriter: &Rewriter) -> Vec<PlannedTensor> {
    let mut tensors = rewriter.store.report.clone();
    for graph in rewritten.with_subgraphs() {
        let kept = graph.constants().filter(|(_, tensor)| tensor.id != 0);
        tensors.extend(
            kept.filter_map(|(name, tensor)| Some((tensor.id, describe(name, tensor, rewriter)?))),
        );
    }
    tensors.sort_by_key(|(id, _)| *id);
    tensors.into_iter().map(|(_, tensor)| tensor).collect()
}

/// None for shapes, indices and other integer constants, which are not weights.
fn describe(name: &str, tensor: &Tensor, rewriter: &Rewriter) -> Option<PlannedTensor> {
    let is_float = tensor.data_type.precision().is_some() || tensor.data_type == DataType::F64;
    let is_matrix = tensor.shape.iter().filter(|&&len| len > 1).count() > 1;
    let quantized = !is_float && is_matrix && tensor.data_type.bits().is_some_and(|bits| bits <= 8);
    let reason = match rewriter.reasons.get(&tensor.id) {
        _ if quantized => "already quantized",
        Some(reason) => reason,
        None if !is_float => return None,
        None if is_matrix => "read by an operator that has no quantized form",
        None => "one dimension",
    };
    Some(PlannedTensor {
        name: name.into(),
        shape: tensor.shape.clone(),
        from: tensor.data_type.to_string(),
        to: tensor.data_type.to_string(),
        quantized,
        bytes: tensor.stored_len() as u64,
        reason: reason.into(),
    })
}
