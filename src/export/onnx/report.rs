//! What became of a model's nodes and tensors.

use std::collections::{BTreeMap, HashMap};

use super::store::{Encoded, HalvedConstant, Store};
use crate::container::onnx::{DataType, Graph, Node, OnnxTensor};
use crate::error::terms::{ACCURACY_LEVEL, BLOCK_SIZE};
use crate::export::summary::PlannedTensor;
use crate::format::Format;
use crate::recipe::onnx::has_int8_kernel;

pub fn count_ops(graph: &Graph) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for node in graph.with_subgraphs().into_iter().flat_map(|graph| &graph.nodes) {
        *counts.entry(node.op.to_string()).or_default() += 1;
    }
    counts
}

/// The tensors that stay as they are, each with its [`OnnxTensor::id`].
pub fn kept(rewritten: &Graph, reasons: &HashMap<usize, String>) -> Vec<(usize, PlannedTensor)> {
    let graphs = rewritten.with_subgraphs();
    let constants =
        graphs.iter().flat_map(|graph| graph.constants()).filter(|(_, tensor)| tensor.id != 0);
    let mut readers: HashMap<_, _> = constants.clone().map(|(name, _)| (name, None)).collect();
    for node in graphs.iter().flat_map(|graph| &graph.nodes) {
        for name in &node.inputs {
            readers.entry(name).and_modify(|reader| *reader = Some(&*node.op));
        }
    }
    constants
        .filter_map(|(name, tensor)| {
            Some((tensor.id, describe(name, tensor, readers[name], reasons)?))
        })
        .collect()
}

/// The `kept` tensors and the converted ones, in the order of the source.
pub fn tensors(
    original: &Graph,
    store: Store,
    kept: Vec<(usize, PlannedTensor)>,
) -> Vec<PlannedTensor> {
    let constants = original.with_subgraphs().into_iter().flat_map(Graph::constants);
    let sources: HashMap<_, _> = constants.map(|(_, tensor)| (tensor.id, tensor)).collect();
    let converted =
        |source: &OnnxTensor, name: &str, to: Format, bytes: usize, reason: String| PlannedTensor {
            name: name.into(),
            shape: source.shape.to_vec(),
            from: source.data_type.to_string(),
            to: to.to_string(),
            quantized: to != Format::F16,
            bytes: bytes as u64,
            reason,
        };
    let mut tensors = Vec::new();
    for Encoded { id, name, codes, bytes, format, .. } in store.weights {
        let reason = format!("stored as {codes}");
        tensors.push((id, converted(sources[&id], &name, format, bytes, reason)));
    }
    for HalvedConstant { source, .. } in store.halves {
        let bytes = Format::F16.bytes_for(source.element_count());
        tensors
            .push((source.id, converted(&source, &source.name, Format::F16, bytes, "cast".into())));
    }
    tensors.extend(kept);
    tensors.sort_by_cached_key(|(id, _)| *id);
    tensors.into_iter().map(|(_, tensor)| tensor).collect()
}

/// Notes on what would make the output slow in ONNX Runtime, or keep it from running there.
pub fn notes(rewritten: &Graph, store: &Store) -> Vec<String> {
    let nodes = rewritten.with_subgraphs().into_iter().flat_map(|graph| &graph.nodes);
    let products: Vec<_> = nodes.filter(|node| node.op == "MatMulNBits").collect();
    let has_kernel = |node: &Node| {
        let size = |name| node.int(name).unwrap_or(0) as usize;
        has_int8_kernel(size("bits"), size("block_size"))
    };
    let in_floats =
        products.iter().any(|node| has_kernel(node) && node.int("accuracy_level") != Some(4));
    let lacks_kernel = products.iter().any(|node| !has_kernel(node));
    let has_bf16 = !products.is_empty()
        && store.weights.iter().any(|weight| weight.source_format == Format::BF16);
    let mut notes = Vec::new();
    if in_floats {
        notes.push(format!(
            "on a CPU, MatMulNBits computes in floats and may be slower than the source; {ACCURACY_LEVEL} 4 makes it several times faster, with the same weights"
        ));
    }
    if lacks_kernel {
        notes.push(format!(
            "on a CPU, int2 is many times slower than the source unless {BLOCK_SIZE} is 32, 64 or 128"
        ));
    }
    if has_bf16 {
        notes.push("ONNX Runtime's CPU provider has no MatMulNBits for BF16 activations".into());
    }
    notes
}

/// Describes a tensor for the report. None for shapes, indices and other integer constants, which
/// are not weights.
fn describe(
    name: &str,
    tensor: &OnnxTensor,
    reader: Option<&str>,
    reasons: &HashMap<usize, String>,
) -> Option<PlannedTensor> {
    let is_float = tensor.data_type.precision().is_some() || tensor.data_type == DataType::F64;
    let is_matrix = tensor.shape.iter().filter(|&&len| len > 1).count() > 1;
    let quantized = !is_float && is_matrix && tensor.data_type.bits().is_some_and(|bits| bits <= 8);
    let reason = match reasons.get(&tensor.id) {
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
        shape: tensor.shape.to_vec(),
        from: tensor.data_type.to_string(),
        to: tensor.data_type.to_string(),
        quantized,
        bytes: tensor.stored_len() as u64,
        reason: reason.into(),
    })
}
