//! A layer's experts may be two tensors, `[experts, 2F, width]` and `[experts, width, F]`, or both
//! transposed. Loaders read quantized experts only as a module for each projection.

use super::names::parent_of;
use super::{Anatomy, Quirk, module_of};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::tensor::Matrix;

/// The ends of the names of the gate and up projections, and of the down projection.
const FUSED: [[&str; 2]; 2] = [
    ["experts.gate_up_proj", "experts.down_proj"],
    ["input_linear.weight", "output_linear.weight"],
];

pub fn is_fused_experts(tensor: &Tensor) -> bool {
    let is_named = tensor.name.contains(".experts.") || stem_of(tensor).is_some();
    tensor.shape.len() == 3 && is_named
}

/// For an expert's tensor or fused ones, the module that holds all the experts of the layer.
pub fn experts_of(tensor: &Tensor) -> Option<String> {
    let name = &tensor.name;
    let is_numbered = |rest: &str| rest.starts_with(|it: char| it.is_ascii_digit());
    match name.rsplit_once(".experts.") {
        Some((parent, rest)) if is_numbered(rest) || tensor.shape.len() == 3 => {
            Some(format!("{parent}.experts"))
        }
        _ if is_fused_experts(tensor) => Some(format!("{}.experts", parent_of(module_of(tensor)?))),
        _ => None,
    }
}

/// The name of the tensor of `source` that a module of these `experts` was split from.
pub fn fused_origin<'a>(source: &'a Checkpoint, experts: &str, module: &str) -> Option<&'a str> {
    let is_down = module.ends_with("down_proj") || module.ends_with("w2");
    let find = |ends: &[&str; 2]| {
        source.tensor(&format!("{}.{}", parent_of(experts), ends[usize::from(is_down)]))
    };
    FUSED.iter().find_map(find).map(|tensor| &*tensor.name)
}

/// What the tensor's name starts with, and the ends that its pair has.
fn stem_of(tensor: &Tensor) -> Option<(&str, [&'static str; 2])> {
    let stem = |ends: [&str; 2]| ends.iter().find_map(|end| tensor.name.strip_suffix(end));
    FUSED.into_iter().find_map(|ends| Some((stem(ends)?, ends)))
}

struct Fused<'a> {
    stem: &'a str,
    matrix: Matrix,
    is_down: bool,
    is_transposed: bool,
}

impl Anatomy<'_> {
    pub(super) fn can_split(&self, tensor: &Tensor) -> bool {
        (self.suits_vllm || !self.has(Quirk::FusedExperts)) && self.fused(tensor).is_some()
    }

    fn fused<'t>(&self, tensor: &'t Tensor) -> Option<Fused<'t>> {
        let (stem, ends) = stem_of(tensor)?;
        let find = |end: &str| self.model.tensor(&format!("{stem}{end}"));
        let (&[count, a, b], &[same, c, d]) =
            (&find(ends[0])?.shape[..], &find(ends[1])?.shape[..])
        else {
            return None;
        };
        let is_transposed = [a, b] == [d, 2 * c];
        // gpt-oss has biases, and its gate and up rows take turns.
        let is_plain = find("experts.down_proj_bias").is_none() && !tensor.shape.contains(&0);
        let fits = count == same && (is_transposed || [a, b] == [2 * d, c]);
        let (matrix, is_down) = (tensor.matrix()?, tensor.name.ends_with(ends[1]));
        (fits && is_plain).then_some(Fused { stem, matrix, is_down, is_transposed })
    }

    /// The model with a weight for each projection of each expert.
    pub fn split_experts(&self) -> Checkpoint {
        let is_mixtral = self.has(Quirk::MixtralExperts);
        let [gate, up, down] =
            if is_mixtral { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        let mut tensors = Vec::new();
        for tensor in &self.model.tensors {
            let Some(Fused { stem, matrix, is_down, is_transposed }) = self.fused(tensor) else {
                tensors.push(tensor.clone());
                continue;
            };
            let (leaves, rows): (&[_], _) =
                (if is_down { &[down] } else { &[gate, up] }, tensor.shape[1]);
            for index in 0..tensor.shape[0] {
                let expert = matrix.slice(index * rows..(index + 1) * rows);
                let expert = if is_transposed { expert.transposed() } else { expert };
                let outputs = expert.rows / leaves.len();
                tensors.extend(leaves.iter().enumerate().map(|(part, leaf)| Tensor {
                    name: format!("{stem}experts.{index}.{leaf}.weight"),
                    shape: vec![outputs, expert.columns],
                    view: Some(expert.slice(part * outputs..(part + 1) * outputs).into()),
                    data: tensor.data.clone(),
                    ..*tensor
                }));
            }
        }
        for tensor in tensors.iter_mut().filter(|_| is_mixtral) {
            tensor.name =
                tensor.name.replace(".mlp.", ".block_sparse_moe.").replace(".router.", ".gate.");
        }
        self.model.with_tensors(tensors)
    }
}
