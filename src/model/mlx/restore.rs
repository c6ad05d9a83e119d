//! Gives the decoded tensors of an MLX checkpoint the names and shapes that transformers has.

use super::arrange::{is_shifted_norm, with_added};
use super::classes::MlxClass;
use crate::container::Fault;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::model::anatomy::is_conv1d;
use crate::model::families;
use crate::model::structure::RowLayout;
use crate::tensor::Matrix;

/// Two tensors of mlx-lm that are one in transformers, by the endings of their names.
struct Pair {
    first: &'static str,
    second: &'static str,
    joined: &'static str,
}

const HEADS_OF_MLA: Pair =
    Pair { first: "embed_q.weight", second: "unembed_out.weight", joined: "kv_b_proj.weight" };
const GRANITE_FFN: Pair = Pair {
    first: ".mlp.gate_proj.weight",
    second: ".mlp.up_proj.weight",
    joined: ".shared_mlp.input_linear.weight",
};
const GPT_OSS_EXPERTS: Pair =
    Pair { first: "gate_proj.weight", second: "up_proj.weight", joined: "gate_up_proj" };
const GPT_OSS_BIASES: Pair =
    Pair { first: "gate_proj.bias", second: "up_proj.bias", joined: "gate_up_proj_bias" };

pub fn is_mlx(model: &Checkpoint) -> bool {
    model.config.get("quantization").is_some_and(|settings| settings.get("group_size").is_some())
}

pub fn restore(decoded: &Checkpoint) -> Result<Checkpoint, Fault> {
    let class = MlxClass::of(decoded)?;
    let family = families::of_checkpoint(decoded)?;
    let is_gpt_oss = family.has_row_layout(RowLayout::InterleavedGateUp);
    let pairs: &[Pair] = if is_gpt_oss {
        &[GPT_OSS_EXPERTS, GPT_OSS_BIASES]
    } else if family.has_row_layout(RowLayout::MlpGateThenUp) {
        &[GRANITE_FFN]
    } else {
        &[HEADS_OF_MLA]
    };

    let mut tensors = Vec::new();
    for tensor in &decoded.tensors {
        let name = &tensor.name;
        let Some(matrix) = tensor.matrix().filter(|matrix| matrix.weights() > 0) else {
            tensors.push(tensor.clone());
            continue;
        };
        if let Some(pair) = pairs.iter().find(|pair| name.ends_with(pair.first)) {
            tensors.push(pair.join(decoded, tensor, matrix)?);
            continue;
        } else if pairs.iter().any(|pair| name.ends_with(pair.second)) {
            continue;
        }
        let own_name = class.name_in_transformers(name, None);
        match tensor.shape[..] {
            [experts, rows, columns] if is_gpt_oss => {
                let name = name.trim_end_matches(".weight").into();
                let view = each_transposed(&matrix, experts);
                tensors.push(tensor.with_view(name, vec![experts, columns, rows], view));
            }
            [experts, rows, columns] if class.is_stack_of_experts(name) => {
                for expert in 0..experts {
                    let name = class.name_in_transformers(name, Some(expert));
                    let view = matrix.slice(expert * rows..(expert + 1) * rows);
                    tensors.push(tensor.with_view(name, vec![rows, columns], view));
                }
            }
            [channels, kernel, 1] => {
                tensors.push(Tensor { shape: vec![channels, 1, kernel], ..tensor.clone() });
            }
            [outputs, inputs] if family.has_row_layout(RowLayout::Conv1d) && is_conv1d(tensor) => {
                tensors.push(tensor.with_view(
                    own_name,
                    vec![inputs, outputs],
                    matrix.transposed(),
                ));
            }
            [_] if class.text.adds_one_to_norms && is_shifted_norm(name) => {
                tensors.push(with_added(tensor, &matrix, -1.0)?);
            }
            _ => {
                let mut name = own_name;
                if is_gpt_oss {
                    name = name.replace("down_proj.bias", "down_proj_bias");
                } else if family.has_row_layout(RowLayout::MlpGateThenUp) {
                    name = name.replace(".mlp.down_proj.", ".shared_mlp.output_linear.");
                }
                tensors.push(Tensor { name, ..tensor.clone() });
            }
        }
    }
    Ok(decoded.with_tensors(tensors))
}

impl Pair {
    /// `matrix` has the values of `first`.
    fn join(&self, model: &Checkpoint, first: &Tensor, matrix: Matrix) -> Result<Tensor, Fault> {
        let stem = &first.name[..first.name.len() - self.first.len()];
        let second_name = format!("{stem}{}", self.second);
        let misfit =
            || Fault::of_tensor(&first.name, format!("has no '{second_name}' that fits it"));
        let second = model.tensor(&second_name).ok_or_else(misfit)?;
        let other = second.matrix().filter(|other| other.weights() > 0).ok_or_else(misfit)?;

        let (shape, view) = match (&first.shape[..], &second.shape[..]) {
            // `embed_q` is applied to Q, and so is the transpose of each head's rows for K.
            (&[heads, latent, keys], &[other_heads, values, other_latent])
                if self.joined == HEADS_OF_MLA.joined
                    && [heads, latent] == [other_heads, other_latent] =>
            {
                let view = Matrix::interleaved(each_transposed(&matrix, heads), other, heads);
                (vec![heads * (keys + values), latent], view)
            }
            _ if first.shape != second.shape => return Err(misfit()),
            (&[experts, rows, columns], _) => {
                let view = Matrix::interleaved(matrix, other, experts * rows);
                (vec![experts, columns, 2 * rows], each_transposed(&view, experts))
            }
            (&[experts, len], _) if self.joined == GPT_OSS_BIASES.joined => {
                let view = Matrix::interleaved(matrix.transposed(), other.transposed(), len);
                (vec![experts, 2 * len], view.transposed())
            }
            (&[rows, columns], _) => {
                (vec![2 * rows, columns], Matrix::interleaved(matrix, other, 1))
            }
            _ => return Err(misfit()),
        };
        Ok(first.with_view(format!("{stem}{}", self.joined), shape, view))
    }
}

fn each_transposed(stack: &Matrix, count: usize) -> Matrix {
    let rows = stack.rows / count;
    let members = (0..count).map(|index| stack.slice(index * rows..(index + 1) * rows));
    Matrix::stacked(members.map(Matrix::transposed).collect())
}
