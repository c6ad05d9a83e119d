//! The linear modules of a model, grouped by the input that they share.

use std::slice;

use super::module::Module;
use super::purpose::Purpose;
use super::role::{Half, Role};
use super::transformer::Transformer;

/// Identifies the input of a group of linear modules. Calibration looks statistics up by these ids,
/// and never by the names of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InputId {
    /// The index of the layer. The LM head counts as one more layer after the last.
    pub layer: usize,
    /// The index of the group within its layer.
    pub group: usize,
    /// The expert or the head, if the group's modules are stacks. Each has an input of its own.
    pub member: Option<usize>,
}

/// Modules with one input, such as Q, K and V.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    layer: usize,
    index: usize,
    /// Whether the group is in the layer's attention or in its FFN. None after the layers.
    pub half: Option<Half>,
    /// Never empty.
    pub modules: &'a [Module],
}

impl<'a> Group<'a> {
    /// Returns the groups of a layer. The index after the last layer gives the LM head, or else the
    /// modules after the pooling, each as a group of its own.
    pub fn in_layer(model: &'a Transformer, layer: usize) -> Vec<Self> {
        let Some(modules) = model.layers.get(layer) else {
            let modules = match model.purpose() {
                Purpose::Generating => vec![model.head()],
                _ => model.modules_after_pooling().collect(),
            };
            let group = |(index, module)| Self {
                layer,
                index,
                half: None,
                modules: slice::from_ref(module),
            };
            return modules.into_iter().enumerate().map(group).collect();
        };
        let mut groups = Vec::new();
        for half in Half::BOTH {
            for modules in modules.groups_in(half) {
                groups.push(Self { layer, index: groups.len(), half: Some(half), modules });
            }
        }
        groups
    }

    pub fn all(model: &'a Transformer) -> impl Iterator<Item = Self> {
        (0..=model.layers.len()).flat_map(move |layer| Self::in_layer(model, layer))
    }

    /// The group's first module, whose name and shape represent the group.
    pub fn first(self) -> &'a Module {
        &self.modules[0]
    }

    pub fn role(self) -> Role {
        self.first().role
    }

    /// The length of the group's input vector.
    pub fn columns(self) -> usize {
        self.first().weights.columns
    }

    pub fn is_experts(self) -> bool {
        self.first().is_experts()
    }

    /// The ids of the group's inputs: one, or for stacks one for each expert or head.
    pub fn inputs(self) -> impl Iterator<Item = InputId> {
        let Self { layer, index: group, .. } = self;
        let stacked = self.first().stacked;
        (0..stacked.unwrap_or(1)).map(move |index| InputId {
            layer,
            group,
            member: stacked.map(|_| index),
        })
    }

    pub fn has(self, input: InputId) -> bool {
        input.layer == self.layer && input.group == self.index
    }
}
