//! A model's tensors during a merge. An adapter names them as transformers held them in memory,
//! which depends on its version and need not be what the checkpoint calls them.

use std::collections::HashMap;

use crate::container::Fault;
use crate::container::checkpoint::Tensor;
use crate::model::anatomy::Anatomy;
use crate::model::names::bare_name;
use crate::tensor::Matrix;

/// Pairs of a part of a name in a checkpoint and its replacement in transformers 5.
const RENAMES: [(&str, &str); 10] = [
    ("backbone.", ""),
    ("encoder.layer.", "layers."),
    ("vision_tower.vision_model.", "vision_tower."),
    (".block_sparse_moe.", ".mlp."),
    (".router.layer.", ".router."),
    (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),
    (".mlp.output_linear.weight", ".mlp.experts.down_proj"),
    ("embed_out.", "lm_head."),
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
];

pub struct BaseWeights<'a> {
    /// The anatomy of the model before the merge.
    pub anatomy: Anatomy<'a>,
    pub tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    /// The index of each tensor, by the name that transformers 5 gives it in memory. None where
    /// several tensors would get that name.
    by_usual_name: HashMap<String, Option<usize>>,
}

impl<'a> BaseWeights<'a> {
    pub fn new(anatomy: Anatomy<'a>) -> Self {
        let model = anatomy.model;
        let mut weights = Self {
            anatomy,
            tensors: Vec::new(),
            by_name: HashMap::new(),
            by_usual_name: HashMap::new(),
        };
        for tensor in &model.tensors {
            weights.add(tensor.clone());
        }
        weights
    }

    /// Appends a tensor, and returns its index.
    pub fn add(&mut self, tensor: Tensor) -> usize {
        let index = self.tensors.len();
        let usual_name = self.usual_name(&tensor.name);
        self.by_usual_name
            .entry(usual_name)
            .and_modify(|found| *found = None)
            .or_insert(Some(index));
        self.by_name.insert(tensor.name.clone(), index);
        self.tensors.push(tensor);
        index
    }

    pub fn find(&self, parameter: &str) -> Option<usize> {
        let exact = self.by_name.get(parameter).copied();
        exact.or_else(|| *self.by_usual_name.get(&self.usual_name(parameter))?)
    }

    fn usual_name(&self, name: &str) -> String {
        let loaded = self.anatomy.loaded_name(bare_name(name)).into_owned();
        RENAMES.iter().fold(loaded, |name, (old, new)| name.replace(old, new))
    }

    /// Returns the tensor as a matrix, or None if it is empty or not of floats.
    pub fn floats(&self, index: usize) -> Option<Matrix> {
        let matrix = self.tensors[index].matrix();
        matrix.filter(|matrix| matrix.format.is_float() && matrix.weights() > 0)
    }

    /// Replaces a tensor's values, rounded to its own dtype. A matrix or a vector may change its
    /// length.
    pub fn set(&mut self, index: usize, values: Matrix) {
        let tensor = &mut self.tensors[index];
        match &mut tensor.shape[..] {
            [len] => *len = values.columns,
            [rows, _] => *rows = values.rows,
            _ => {}
        }
        let format = tensor.dtype.precision().map_or(values.format, |precision| precision.format());
        tensor.view = Some(values.cast(format).into());
    }
}

pub fn misfit(tensor: &str) -> Fault {
    foreign(tensor, "does not fit its weight")
}

pub fn no_such_weight(tensor: &str) -> Fault {
    foreign(tensor, "belongs to no weight of this one")
}

fn foreign(tensor: &str, why: &str) -> Fault {
    Fault::naming(tensor, format!("it was made for another model: tensor '{tensor}' {why}"))
}
