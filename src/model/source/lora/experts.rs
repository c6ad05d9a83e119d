//! LoRA on the fused experts of a MoE, which PEFT calls `target_parameters`.
//!
//! transformers holds a layer's experts as `gate_up_proj` and `down_proj`, each a stack of
//! matrices. One pair of factors A and B serves a whole stack, and their names do not say which
//! stack. The checkpoint may store those two stacks, their transposes, or a tensor for each
//! projection of each expert.

use super::changes::LoraFactors;
use super::settings::{ExpertColumnOrder, LoraSettings};
use super::weights::{BaseWeights, misfit, no_such_weight};
use crate::container::Fault;
use crate::format::Format;
use crate::tensor::Matrix;

/// The names of an expert's gate, up and down projections.
const PROJECTIONS: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

/// One of a layer's two stacks of expert matrices: `gate_up_proj` or `down_proj`.
struct Stack {
    parameter: &'static str,
    experts: usize,
    outputs: usize,
    inputs: usize,
    storage: ExpertStorage,
}

enum ExpertStorage {
    /// `[experts, outputs, inputs]`, or if transposed `[experts, inputs, outputs]`.
    Fused { index: usize, is_transposed: bool },
    /// For each expert, the indices of the tensors that hold its rows: gate and up, or only down.
    Apart(Vec<Vec<usize>>),
}

pub fn add_all(
    weights: &mut BaseWeights,
    low_ranks: &[&LoraFactors],
    settings: &LoraSettings,
) -> Result<(), Fault> {
    let mut targets = Vec::new();
    for &low_rank in low_ranks {
        let LoraFactors { module, tensor_name, a, b, .. } = low_rank;
        let stacks = fused(weights, module).or_else(|| apart(weights, module));
        // Only one of the two stacks can fit these factors, since `gate_up_proj` is twice as wide
        // as `down_proj`.
        let fits = |stack: &Stack| {
            [[stack.outputs, stack.inputs], [stack.inputs, stack.outputs]]
                .contains(&[b.rows, a.columns])
                && a.rows.is_multiple_of(stack.experts)
                && low_rank.magnitudes.is_none()
                && low_rank.bias.is_none()
        };
        let stack = stacks.ok_or_else(|| no_such_weight(tensor_name))?.into_iter().find(fits);
        targets.push((low_rank, stack.ok_or_else(|| misfit(tensor_name))?));
    }
    let Some((first, first_stack)) = targets.first() else { return Ok(()) };
    // A and B may be swapped. Their shapes can show that only for a stack whose matrices are not
    // square.
    let oblong = targets.iter().find(|(_, stack)| stack.outputs != stack.inputs);
    let is_swapped = match oblong {
        Some((low_rank, stack)) => low_rank.a.columns != stack.inputs,
        None if has_usual_factors(weights, first_stack, settings) => false,
        None => {
            let problem = "is for square experts, and its version of PEFT may have swapped their axes; merge it with that version, and quantize the result";
            return Err(Fault::of_tensor(&first.tensor_name, problem));
        }
    };
    for (low_rank, stack) in &targets {
        add(weights, low_rank, stack, is_swapped, settings)?;
    }
    Ok(())
}

/// Whether A is known to be the factor on the input side, as it usually is. Up to 0.18, PEFT
/// assumed that every stack is `[experts, inputs, outputs]` as in gpt-oss, and 0.19.0 had its test
/// for that layout the wrong way round.
fn has_usual_factors(weights: &BaseWeights, stack: &Stack, settings: &LoraSettings) -> bool {
    let version = settings.peft_version.as_deref().unwrap_or_default();
    if weights.anatomy.model_type == Some("gpt_oss") {
        return version != [0, 19, 0];
    }
    let is_transposed = matches!(stack.storage, ExpertStorage::Fused { is_transposed: true, .. });
    version >= &[0, 19, 1][..] && !is_transposed
}

/// Adds B A to each expert of the stack. With `is_swapped`, B A is `[inputs, outputs]`.
fn add(
    weights: &mut BaseWeights,
    low_rank: &LoraFactors,
    stack: &Stack,
    is_swapped: bool,
    settings: &LoraSettings,
) -> Result<(), Fault> {
    let LoraFactors { module, tensor_name, a, b, .. } = low_rank;
    let expected_columns = if is_swapped { stack.outputs } else { stack.inputs };
    if a.columns != expected_columns {
        return Err(misfit(tensor_name));
    }
    let rank = a.rows / stack.experts;
    let scale = settings.scale(&format!("{module}.{}", stack.parameter), rank)?;
    let column_order = settings.expert_column_order(stack.parameter)?;
    // Returns the two factors whose product is added to one expert.
    let factors = |expert: usize, is_transposed: bool| {
        let column = |step| match column_order {
            ExpertColumnOrder::RankMajor => step * stack.experts + expert,
            ExpertColumnOrder::GroupedByExpert => expert * rank + step,
        };
        let a = a.slice(expert * rank..(expert + 1) * rank);
        let b = b.clone().with_columns((0..rank).map(column).collect());
        if is_transposed == is_swapped { (b, a) } else { (a.transposed(), b.transposed()) }
    };

    match stack.storage {
        ExpertStorage::Fused { index, is_transposed } => {
            let stored = weights.tensors[index].matrix().ok_or_else(|| misfit(tensor_name))?;
            let rows = stored.rows / stack.experts;
            let is_mxfp4 = stored.format == Format::MXFP4;
            let merged = |expert| {
                let (left, right) = factors(expert, is_transposed);
                let weight = stored.slice(expert * rows..(expert + 1) * rows);
                if is_mxfp4 {
                    // transformers decodes gpt-oss's MXFP4 experts to BF16 and holds them
                    // transposed, so the merged weight has that form too.
                    weight.cast(Format::BF16).plus_product(left, right, scale).transposed()
                } else {
                    weight.plus_product(left, right, scale)
                }
            };
            let members = (0..stack.experts).map(merged).collect();
            let tensor = &mut weights.tensors[index];
            tensor.view = Some(Matrix::stacked(members).into());
            if is_mxfp4 {
                tensor.shape.swap(1, 2);
            }
        }
        ExpertStorage::Apart(ref experts) => {
            for (expert, projections) in experts.iter().enumerate() {
                let (left, right) = factors(expert, false);
                let rows = stack.outputs / projections.len();
                for (part, &index) in projections.iter().enumerate() {
                    let fits = weights.tensors[index].shape == [rows, stack.inputs];
                    let weight = weights.floats(index).filter(|_| fits);
                    let weight = weight.ok_or_else(|| misfit(tensor_name))?;
                    let left = left.slice(part * rows..(part + 1) * rows);
                    weights.set(index, weight.plus_product(left, right.clone(), scale));
                }
            }
        }
    }
    Ok(())
}

/// Returns the layer's gate-and-up stack and its down stack, if the checkpoint stores each as one
/// tensor.
fn fused(weights: &BaseWeights, module: &str) -> Option<[Stack; 2]> {
    let gate_up = weights.find(&format!("{module}.gate_up_proj"))?;
    let down = weights.find(&format!("{module}.down_proj"))?;
    let gate_up_shape = &weights.tensors[gate_up].shape;
    let down_shape = &weights.tensors[down].shape;
    let &[experts, rows, columns] = &down_shape[..] else { return None };
    if down_shape.contains(&0) || gate_up_shape.len() != 3 || gate_up_shape[0] != experts {
        return None;
    }
    // The model's width comes from the config, since the shapes cannot tell it. gpt-oss's stacks
    // are transposed as floats but not as MXFP4, and an earlier adapter may have turned just one of
    // the two into floats.
    let width: usize = weights.anatomy.model.setting("hidden_size").ok()??;
    let ffn_width = if rows == width { columns } else { rows };
    let is_mxfp4 = |index: usize| weights.floats(index).is_none();
    let is_gpt_oss = weights.anatomy.model_type == Some("gpt_oss");
    let are_transposed = gate_up_shape[1..] == [columns, 2 * rows];
    let stack = |parameter, index: usize, outputs, inputs| {
        let is_transposed = if is_gpt_oss { !is_mxfp4(index) } else { are_transposed };
        let shape = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        let storage = ExpertStorage::Fused { index, is_transposed };
        let fits = weights.tensors[index].shape[1..] == shape;
        fits.then_some(Stack { parameter, experts, outputs, inputs, storage })
    };
    Some([
        stack("gate_up_proj", gate_up, 2 * ffn_width, width)?,
        stack("down_proj", down, width, ffn_width)?,
    ])
}

/// Returns the layer's gate-and-up stack and its down stack, if the checkpoint has a tensor for
/// each projection of each expert.
fn apart(weights: &BaseWeights, module: &str) -> Option<[Stack; 2]> {
    let find =
        |expert: usize, name: &str| weights.find(&format!("{module}.{expert}.{name}.weight"));
    let [gate, up, down] = PROJECTIONS.into_iter().find(|names| find(0, names[0]).is_some())?;
    let experts = (0..).take_while(|&expert| find(expert, gate).is_some()).count();
    let &[width, ffn_width] = &weights.tensors[find(0, down)?].shape[..] else { return None };
    let stack = |parameter, names: &[&str], outputs, inputs| {
        let of_expert = |expert| names.iter().map(|name| find(expert, name)).collect();
        let storage = ExpertStorage::Apart((0..experts).map(of_expert).collect::<Option<_>>()?);
        Some(Stack { parameter, experts, outputs, inputs, storage })
    };
    Some([
        stack("gate_up_proj", &[gate, up], 2 * ffn_width, width)?,
        stack("down_proj", &[down], width, ffn_width)?,
    ])
}
