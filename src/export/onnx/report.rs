//! What became of a model's nodes and tensors.

use std::collections::{BTreeMap, HashMap};

use super::rewrite::Rewriter;
use crate::container::onnx::{DataType, Graph, Tensor};
use crate::error::terms::ACCURACY_LEVEL;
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
    let nodes = rewritten.with_subgraphs().into_iter().flat_map(|graph| &graph.nodes);
    let readers: HashMap<_, _> =
        nodes.flat_map(|node| node.inputs.iter().map(|name| (name, &*node.op))).collect();
    for graph in rewritten.with_subgraphs() {
        let kept = graph.constants().filter(|(_, tensor)| tensor.id != 0);
        tensors.extend(kept.filter_map(|(name, tensor)| {
            Some((tensor.id, describe(name, tensor, readers.get(name).copied(), rewriter)?))
        }));
    }
    tensors.sort_by_key(|(id, _)| *id);
    tensors.into_iter().map(|(_, tensor)| tensor).collect()
}

/// What makes an output slow, or keeps it from running, that nothing else would tell.
pub fn notes(rewritten: &Graph, tensors: &[PlannedTensor]) -> Vec<String> {
    let nodes = rewritten.with_subgraphs().into_iter().flat_map(|graph| &graph.nodes);
    let products: Vec<_> = nodes.filter(|it| it.op == "MatMulNBits").collect();
    let in_floats = products.iter().any(|it| it.int("accuracy_level") != Some(4));
    let has_bf16 =
        !products.is_empty() && tensors.iter().any(|it| it.quantized && it.from == "BF16");
    let slow = format!(
        "on a CPU, MatMulNBits computes in floats and may be slower than the source; {ACCURACY_LEVEL} 4 makes it several times faster, with the same weights"
    );
    let absent = "ONNX Runtime's CPU provider has no MatMulNBits for BF16 activations".into();
    [in_floats.then_some(slow), has_bf16.then_some(absent)].into_iter().flatten().collect()
}

/// None for shapes, indices and other integer constants, which are not weights.
fn describe(
    name: &str,
    tensor: &Tensor,
    reader: Option<&str>,
    rewriter: &Rewriter,
) -> Option<PlannedTensor> {
    let is_float = tensor.data_type.precision().is_some() || tensor.data_type == DataType::F64;
    let is_matrix = tensor.shape.iter().filter(|&&len| len > 1).count() > 1;
    let quantized = !is_float && is_matrix && tensor.data_type.bits().is_some_and(|bits| bits <= 8);
    let reason = match rewriter.reasons.get(&tensor.id) {
        _ if quantized => "already quantized",
        Some(reason) => reason,
        None if !is_float => return None,
        None if is_matrix => &reader.map_or("read by no node".into(), |op| {
            format!("read by {op}, which has no quantized form")
        }),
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
