//! What became of a model's nodes and tensors.

use std::collections::{BTreeMap, HashMap};

use super::store::Store;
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
        graphs.iter().flat_map(|it| it.constants()).filter(|(_, tensor)| tensor.id != 0);
    let mut readers: HashMap<_, _> = constants.clone().map(|(name, _)| (name, None)).collect();
    for node in graphs.iter().flat_map(|graph| &graph.nodes) {
        for name in &node.inputs {
            readers.entry(name).and_modify(|reader| *reader = Some(&*node.op));
        }
    }
    constants
        .filter_map(|(name, it)| Some((it.id, describe(name, it, readers[name], reasons)?)))
        .collect()
}

/// Those and the tensors that were encoded, in the order of the source.
pub fn tensors(
    original: &Graph,
    store: Store,
    kept: Vec<(usize, PlannedTensor)>,
) -> Vec<PlannedTensor> {
    let constants = original.with_subgraphs().into_iter().flat_map(Graph::constants);
    let sources: HashMap<_, _> = constants.map(|(_, tensor)| (tensor.id, tensor)).collect();
    let from =
        |source: &OnnxTensor, name: &str, to: String, bytes: usize, reason: String| PlannedTensor {
            name: name.into(),
            shape: source.shape.to_vec(),
            from: source.data_type.to_string(),
            quantized: to != "F16",
            to,
            bytes: bytes as u64,
            reason,
        };
    let encoded = store.weights.into_iter().map(|it| {
        let reason = format!("stored as {}", it.codes);
        (it.id, from(sources[&it.id], &it.name, it.format.to_string(), it.bytes, reason))
    });
    let halves = store.halves.iter().map(|(it, ..)| {
        (it.id, from(it, &it.name, "F16".into(), 2 * it.element_count(), "cast".into()))
    });
    let mut tensors: Vec<_> = encoded.chain(halves).chain(kept).collect();
    tensors.sort_by_cached_key(|(id, _)| *id);
    tensors.into_iter().map(|(_, tensor)| tensor).collect()
}

/// What makes an output slow, or keeps it from running, that nothing else would tell.
pub fn notes(rewritten: &Graph, store: &Store) -> Vec<String> {
    let nodes = rewritten.with_subgraphs().into_iter().flat_map(|graph| &graph.nodes);
    let products: Vec<_> = nodes.filter(|it| it.op == "MatMulNBits").collect();
    let has_kernel = |node: &Node| {
        let size = |name| node.int(name).unwrap_or(0) as usize;
        has_int8_kernel(size("bits"), size("block_size"))
    };
    let in_floats =
        products.iter().any(|node| has_kernel(node) && node.int("accuracy_level") != Some(4));
    let lacks_kernel = products.iter().any(|node| !has_kernel(node));
    let has_bf16 =
        !products.is_empty() && store.weights.iter().any(|it| it.source_format == Format::BF16);
    let slow = format!(
        "on a CPU, MatMulNBits computes in floats and may be slower than the source; {ACCURACY_LEVEL} 4 makes it several times faster, with the same weights"
    );
    let absent = "ONNX Runtime's CPU provider has no MatMulNBits for BF16 activations".into();
    let slowest = format!(
        "on a CPU, int2 is many times slower than the source unless {BLOCK_SIZE} is 32, 64 or 128"
    );
    let notes =
        [in_floats.then_some(slow), lacks_kernel.then_some(slowest), has_bf16.then_some(absent)];
    notes.into_iter().flatten().collect()
}

/// None for shapes, indices and other integer constants, which are not weights.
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
