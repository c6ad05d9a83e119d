//! Removes the nodes and initializers that the rewrite left unused. What was unused before stays.

use std::collections::{HashMap, HashSet};

use crate::container::onnx::{Graph, Node, OnnxName};

/// The names that a node reads, including those that its subgraphs capture from outside.
fn reads(node: &Node) -> Vec<&str> {
    let mut names: Vec<&str> = node.inputs.iter().map(OnnxName::as_str).collect();
    for graph in node.subgraphs() {
        let local: HashSet<_> = graph.defined_names().collect();
        names.extend(graph_reads(graph).filter(|name| !local.contains(name)));
    }
    names
}

fn graph_reads(graph: &Graph) -> impl Iterator<Item = &str> {
    graph
        .nodes
        .iter()
        .flat_map(reads)
        .chain(graph.outputs.iter().map(|output| output.name.as_str()))
}

/// Removes the unused nodes and initializers. `graph` starts as a [`Graph::shell`] of `original`,
/// and gets the initializers that are still read.
pub fn prune(graph: &mut Graph, original: &Graph) {
    let mut readers = HashMap::<&str, usize>::new();
    graph_reads(graph).for_each(|name| *readers.entry(name).or_default() += 1);
    let outputs = graph
        .nodes
        .iter()
        .flat_map(|node| node.outputs.iter().map(move |name| (name.as_str(), node)));
    let producers: HashMap<_, _> = outputs.collect();

    let mut unread: Vec<_> =
        graph_reads(original).filter(|name| !readers.contains_key(name)).collect();
    let mut dead = HashSet::<OnnxName>::new();
    while let Some(name) = unread.pop() {
        if name.is_empty() || dead.contains(name) {
            continue;
        }
        let Some(node) = producers.get(name) else {
            dead.insert(name.into());
            continue;
        };
        if node
            .outputs
            .iter()
            .all(|output| readers.get(output.as_str()).is_none_or(|&count| count == 0))
        {
            dead.extend(node.outputs.iter().filter(|output| !output.is_empty()).cloned());
            for input in reads(node) {
                let count = readers.entry(input).or_insert(1);
                *count -= 1;
                unread.extend((*count == 0).then_some(input));
            }
        }
    }

    drop((readers, producers, unread));
    let initializers: HashSet<_> =
        original.initializers.iter().map(|tensor| &tensor.name).collect();
    graph
        .inputs
        .retain(|input| !(dead.contains(&input.name) && initializers.contains(&input.name)));
    graph.nodes.retain(|node| !node.outputs.iter().any(|output| dead.contains(output)));
    graph.initializers = original
        .initializers
        .iter()
        .filter(|tensor| !dead.contains(&tensor.name))
        .cloned()
        .collect();
    graph.value_infos.retain(|info| !dead.contains(&info.name));
}
