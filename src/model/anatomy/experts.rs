//! The experts of an MoE layer. A file has either a module for each projection of each expert, or
//! two fused tensors: `[experts, 2 × FFN width, model width]` for gate and up, and
//! `[experts, model width, FFN width]` for down. Some models transpose each expert in both.

use super::names::{module_of, parent_of};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::tensor::Matrix;

/// The endings of the names of a layer's two fused expert tensors.
struct FusedNames {
    gate_up: &'static str,
    down: &'static str,
}

const FUSED_NAMES: [FusedNames; 2] = [
    FusedNames { gate_up: "experts.gate_up_proj", down: "experts.down_proj" },
    FusedNames { gate_up: "input_linear.weight", down: "output_linear.weight" },
];

impl FusedNames {
    /// Returns the pair of endings that `name` has one of, and the start of `name` before that
    /// ending.
    fn of(name: &str) -> Option<(&'static Self, &str)> {
        FUSED_NAMES.iter().find_map(|names| {
            let stem = name.strip_suffix(names.gate_up).or(name.strip_suffix(names.down))?;
            Some((names, stem))
        })
    }
}

pub fn is_fused_experts(tensor: &Tensor) -> bool {
    let name = &tensor.name;
    tensor.shape.len() == 3 && (name.contains(".experts.") || FusedNames::of(name).is_some())
}

/// If the tensor belongs to one expert or to fused experts, returns the name of the module that
/// holds all the experts of its layer, such as `model.layers.0.mlp.experts`.
pub fn experts_of(tensor: &Tensor) -> Option<String> {
    if let Some((parent, rest)) = tensor.name.rsplit_once(".experts.") {
        let is_numbered = rest.starts_with(|first: char| first.is_ascii_digit());
        if is_numbered || tensor.shape.len() == 3 {
            return Some(format!("{parent}.experts"));
        }
    }
    if !is_fused_experts(tensor) {
        return None;
    }
    Some(format!("{}.experts", parent_of(module_of(tensor)?)))
}

/// Finds the fused tensor in `source` that one expert's `module` was split from. `experts` names
/// the module that holds all the experts of the layer.
pub fn fused_origin<'a>(source: &'a Checkpoint, experts: &str, module: &str) -> Option<&'a Tensor> {
    let is_down = module.ends_with("down_proj") || module.ends_with("w2");
    FUSED_NAMES.iter().find_map(|names| {
        let ending = if is_down { names.down } else { names.gate_up };
        source.tensor(&format!("{}.{ending}", parent_of(experts)))
    })
}

/// How a model names its experts when each expert is a module of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpertNames {
    /// `mlp.experts.N.gate_proj`, `up_proj` and `down_proj`.
    Usual,
    /// `block_sparse_moe.experts.N.w1`, `w3` and `w2`.
    Mixtral,
}

impl ExpertNames {
    /// Returns the name that a tensor has once the model's experts are split. Mixtral's spelling
    /// also renames the MoE block and its router.
    pub fn rename(self, name: &str) -> String {
        match self {
            Self::Usual => name.into(),
            Self::Mixtral => {
                name.replace(".mlp.", ".block_sparse_moe.").replace(".router.", ".gate.")
            }
        }
    }
}

/// A fused tensor of experts that can be split into a weight for each expert.
pub struct FusedExperts<'a> {
    tensor: &'a Tensor,
    matrix: Matrix,
    /// The name of the MoE block, with a dot at its end.
    stem: &'a str,
    is_down: bool,
    is_transposed: bool,
}

impl<'a> FusedExperts<'a> {
    pub fn of(model: &Checkpoint, tensor: &'a Tensor) -> Option<Self> {
        let (names, stem) = FusedNames::of(&tensor.name)?;
        let sibling = |ending: &str| model.tensor(&format!("{stem}{ending}"));
        // gpt-oss's experts cannot be split, because they have biases and interleave the rows of
        // gate and up.
        if sibling("experts.down_proj_bias").is_some() || tensor.shape.contains(&0) {
            return None;
        }
        let &[count, rows, columns] = &sibling(names.down)?.shape[..] else { return None };
        let gate_up_shape = &sibling(names.gate_up)?.shape;
        let is_transposed = *gate_up_shape == [count, columns, 2 * rows];
        if !is_transposed && *gate_up_shape != [count, 2 * columns, rows] {
            return None;
        }
        let is_down = tensor.name.ends_with(names.down);
        Some(Self { tensor, matrix: tensor.matrix()?, stem, is_down, is_transposed })
    }

    /// The names of one expert's weights after the split: gate and then up, or only down.
    pub fn names_of(&self, expert: usize, names: ExpertNames) -> Vec<String> {
        let leaves: &[&str] = match (names, self.is_down) {
            (ExpertNames::Usual, false) => &["gate_proj", "up_proj"],
            (ExpertNames::Usual, true) => &["down_proj"],
            (ExpertNames::Mixtral, false) => &["w1", "w3"],
            (ExpertNames::Mixtral, true) => &["w2"],
        };
        let name = |leaf| names.rename(&format!("{}experts.{expert}.{leaf}.weight", self.stem));
        leaves.iter().map(name).collect()
    }

    /// A view for each projection of each expert, shaped as an `nn.Linear` has it.
    pub fn split(&self, names: ExpertNames) -> Vec<Tensor> {
        let stored_rows = self.tensor.shape[1];
        let mut tensors = Vec::new();
        for expert in 0..self.tensor.shape[0] {
            let stored = self.matrix.slice(expert * stored_rows..(expert + 1) * stored_rows);
            let matrix = if self.is_transposed { stored.transposed() } else { stored };
            let projections = self.names_of(expert, names);
            let rows = matrix.rows / projections.len();
            for (index, name) in projections.into_iter().enumerate() {
                tensors.push(Tensor {
                    name,
                    shape: vec![rows, matrix.columns],
                    view: Some(matrix.slice(index * rows..(index + 1) * rows).into()),
                    data: self.tensor.data.clone(),
                    ..*self.tensor
                });
            }
        }
        tensors
    }
}
