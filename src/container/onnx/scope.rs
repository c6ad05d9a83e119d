//! Resolves the names of values to their definitions, in a graph or the graphs around it.

use std::collections::HashMap;

use super::{DataType, Graph, Node, OnnxTensor};

/// Ends the walk from a node back to its weight in a cyclic graph. Real chains are far shorter.
pub const LONGEST_CHAIN: usize = 64;

#[derive(Clone, Copy)]
pub enum ValueDefinition<'a> {
    Constant(&'a OnnxTensor),
    /// A node, and which of its outputs.
    Output(&'a Node, usize),
    /// A graph input, or a sparse tensor.
    Opaque,
}

pub struct Scope<'a> {
    parent: Option<&'a Scope<'a>>,
    definitions: HashMap<&'a str, ValueDefinition<'a>>,
}

/// A constant as a node sees it, through any Identity, Transpose and Cast.
#[derive(Clone, Copy)]
pub struct GraphWeight<'a> {
    pub tensor: &'a OnnxTensor,
    /// The name under which the graph defines it.
    pub name: &'a str,
    /// The node sees it with its last two axes swapped.
    pub transposed: bool,
    pub data_type: DataType,
}

impl<'a> Scope<'a> {
    pub fn new(graph: &'a Graph, parent: Option<&'a Scope<'a>>) -> Self {
        let mut definitions: HashMap<_, _> =
            graph.defined_names().map(|name| (name, ValueDefinition::Opaque)).collect();
        definitions.extend(
            graph
                .initializers
                .iter()
                .map(|tensor| (&*tensor.name, ValueDefinition::Constant(tensor))),
        );
        for node in &graph.nodes {
            for (index, name) in node.outputs.iter().enumerate() {
                let definition = node
                    .constant()
                    .map_or(ValueDefinition::Output(node, index), ValueDefinition::Constant);
                definitions.insert(name, definition);
            }
        }
        Self { parent, definitions }
    }

    /// Follows Identity nodes back to the first name of a value, and its definition.
    pub fn resolve(&self, mut name: &'a str) -> (&'a str, ValueDefinition<'a>) {
        for _ in 0..LONGEST_CHAIN {
            match self.lookup(name) {
                ValueDefinition::Output(node, _) if node.standard_op() == "Identity" => {
                    name = node.input(0).unwrap_or("")
                }
                definition => return (name, definition),
            }
        }
        (name, ValueDefinition::Opaque)
    }

    fn lookup(&self, name: &str) -> ValueDefinition<'a> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.parent);
        scopes
            .find_map(|scope| scope.definitions.get(name).copied())
            .unwrap_or(ValueDefinition::Opaque)
    }

    /// The node that computes `name`, if it is the given standard operator.
    pub fn producer(&self, name: &'a str, op: &str) -> Option<&'a Node> {
        match self.resolve(name).1 {
            ValueDefinition::Output(node, _) if node.standard_op() == op => Some(node),
            _ => None,
        }
    }

    pub fn constant(&self, name: &'a str) -> Option<&'a OnnxTensor> {
        match self.resolve(name).1 {
            ValueDefinition::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The constant with exactly this name, without following Identity nodes.
    pub fn constant_named(&self, name: &str) -> Option<&'a OnnxTensor> {
        if let ValueDefinition::Constant(tensor) = self.lookup(name) { Some(tensor) } else { None }
    }

    /// [`Self::operand`], if the constant is F32, F16 or BF16.
    pub fn weight(&self, name: &'a str) -> Option<GraphWeight<'a>> {
        self.operand(name).filter(|weight| weight.tensor.data_type.precision().is_some())
    }

    pub fn operand(&self, mut name: &'a str) -> Option<GraphWeight<'a>> {
        let mut permutations = Vec::new();
        let mut data_type = None;
        for _ in 0..LONGEST_CHAIN {
            let node = match self.resolve(name) {
                (name, ValueDefinition::Constant(tensor)) => {
                    let swaps = permutations
                        .into_iter()
                        .map(|node| swaps_last_axes(node, tensor.shape.len()));
                    let transposed = swaps.sum::<Option<usize>>()? % 2 == 1;
                    return Some(GraphWeight {
                        tensor,
                        name,
                        transposed,
                        data_type: data_type.unwrap_or(tensor.data_type),
                    });
                }
                (_, ValueDefinition::Output(node, _)) => node,
                (_, ValueDefinition::Opaque) => return None,
            };
            match node.standard_op() {
                "Transpose" => permutations.push(node),
                "Cast" => {
                    // Only casts to F32, F16 and BF16 are followed: any other changes the values.
                    let to = DataType(node.int("to")?);
                    to.precision()?;
                    data_type.get_or_insert(to);
                }
                _ => return None,
            }
            name = node.input(0)?;
        }
        None
    }
}

/// `Some(1)` if a Transpose swaps the last two axes, `Some(0)` if it does nothing, or else `None`.
pub fn swaps_last_axes(transpose: &Node, rank: usize) -> Option<usize> {
    let mut identity: Vec<i64> = (0..rank as i64).collect();
    let reversed: Vec<i64> = identity.iter().rev().copied().collect();
    let permutation = transpose.ints("perm").unwrap_or(&reversed);
    if permutation == identity {
        return Some(0);
    }
    identity.swap(rank.checked_sub(2)?, rank - 1);
    (permutation == identity).then_some(1)
}

impl GraphWeight<'_> {
    pub fn transposed_if(self, condition: bool) -> Self {
        Self { transposed: self.transposed ^ condition, ..self }
    }

    /// Its last two dimensions, as the node sees them.
    pub fn matrix_shape(&self) -> Option<[usize; 2]> {
        let &[rows, columns] = self.tensor.shape.last_chunk()?;
        Some(if self.transposed { [columns, rows] } else { [rows, columns] })
    }
}
