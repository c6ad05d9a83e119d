//! Undoes each [`RowLayout`], so that a module has GGUF's order of rows. The results are views.

use std::ops::Range;
use std::sync::Arc;

use super::faults::misfit;
use crate::container::Fault;
use crate::model::hyperparameters::{Arrangement, DeltaHeads, Hyperparameters};
use crate::model::module::Module;
use crate::model::names::bias_of;
use crate::model::role::Role;
use crate::model::structure::RowLayout;
use crate::tensor::Matrix;

/// Undoes those of the `layouts` that concern this module, and notes them in its origin.
pub fn rearrange(
    module: &mut Module,
    layouts: impl IntoIterator<Item = RowLayout>,
    model: &Hyperparameters,
) -> Result<(), Fault> {
    for layout in layouts {
        let is_kept =
            layout == RowLayout::GroupedValueHeads && model.arrangement == Arrangement::Checkpoint;
        if concerns(layout, module) && !is_kept {
            undo(layout, module, model)?;
            module.origin.row_layouts.push(layout);
        }
    }
    Ok(())
}

fn concerns(layout: RowLayout, module: &Module) -> bool {
    use Role::*;
    let role = module.role;
    match layout {
        RowLayout::Conv1d => matches!(role, Qkv | AttentionOutput | Up | Down),
        RowLayout::QkvByHead => role == Qkv,
        RowLayout::QkvzByKeyHead => matches!(role, DeltaQkv | DeltaGate),
        RowLayout::GroupedValueHeads => matches!(
            role,
            DeltaQkv | DeltaGate | Convolution | Beta | Alpha | TimeStep | Decay | DeltaOutput
        ),
        RowLayout::KvByHead => matches!(role, KeyB | ValueB),
        RowLayout::GateThenUp | RowLayout::InterleavedGateUp => {
            matches!(role, ExpertGate | ExpertUp)
        }
        RowLayout::MlpGateThenUp => matches!(role, Gate | Up | SharedGate | SharedUp),
        RowLayout::FlatMambaVectors => matches!(role, MambaDecay | MambaSkip | MambaNorm),
        RowLayout::TransposedExperts | RowLayout::ExpertsEitherWay => {
            matches!(role, ExpertGate | ExpertUp | ExpertDown) && module.weights.format.is_float()
        }
    }
}

fn undo(layout: RowLayout, module: &mut Module, model: &Hyperparameters) -> Result<(), Fault> {
    let role = module.role;
    let heads = model.heads();
    let delta_heads = || model.delta_heads.expect("a family with this layout has DeltaNet");
    match layout {
        RowLayout::Conv1d => module.weights = module.weights.clone().transposed(),
        RowLayout::QkvByHead => gather_sections(module, heads.queries, &[heads.len; 3], 0..3)?,
        RowLayout::QkvzByKeyHead => {
            let delta = delta_heads();
            let value_rows = delta.values_per_key() * delta.len;
            let q_k_v_z = [delta.len, delta.len, value_rows, value_rows];
            let wanted = if role == Role::DeltaQkv { 0..3 } else { 3..4 };
            gather_sections(module, delta.keys, &q_k_v_z, wanted)?;
        }
        RowLayout::GroupedValueHeads => tile_value_heads(module, delta_heads())?,
        RowLayout::KvByHead => {
            let latent = model.latent.expect("a family with this layout has MLA");
            let key_rows = heads.len - latent.rope_len;
            check_rows(module, heads.queries * (key_rows + latent.value_len))?;
            module.stacked = Some(heads.queries);
            if role == Role::KeyB {
                // llama.cpp applies this matrix to Q instead of to the latent, so it needs the
                // transpose.
                map_stack(module, |head| head.slice(0..key_rows).transposed());
            } else {
                map_stack(module, |head| head.slice(key_rows..head.rows));
            }
        }
        RowLayout::GateThenUp => {
            let rows = rows_of_gate(module)?;
            let first = if role == Role::ExpertUp { rows } else { 0 };
            map_stack(module, |expert| expert.slice(first..first + rows));
        }
        RowLayout::MlpGateThenUp => {
            let rows = rows_of_gate(module)?;
            let first = if matches!(role, Role::Up | Role::SharedUp) { rows } else { 0 };
            map_stack(module, |fused| fused.slice(first..first + rows));
            reorder_bias(module, 2 * rows, (first..first + rows).collect())?;
        }
        RowLayout::FlatMambaVectors => {
            let mamba = model.mamba_heads.expect("a layer with this role has Mamba-2");
            cut_into_rows(
                module,
                if role == Role::MambaNorm { mamba.groups } else { mamba.count },
            )?;
        }
        RowLayout::InterleavedGateUp => {
            let rows = rows_of_gate(module)?;
            let first = usize::from(role == Role::ExpertUp);
            let order: Arc<[_]> = (first..2 * rows).step_by(2).collect();
            map_stack(module, |expert| expert.reordered(order.clone()));
            reorder_bias(module, 2 * rows, order)?;
        }
        RowLayout::TransposedExperts | RowLayout::ExpertsEitherWay => {
            map_stack(module, Matrix::transposed)
        }
    }
    Ok(())
}

fn check_rows(module: &Module, rows: usize) -> Result<(), Fault> {
    if module.weights.rows == rows { Ok(()) } else { Err(misfit(&module.name, &module.weights)) }
}

/// Cuts a vector into this many `rows`.
fn cut_into_rows(module: &mut Module, rows: usize) -> Result<(), Fault> {
    let Module { name, weights, .. } = module;
    if weights.rows != 1 || !weights.columns.is_multiple_of(rows) {
        return Err(misfit(name, weights));
    }
    let cut = weights.clone().with_row_len(weights.columns / rows);
    *weights = cut.ok_or_else(|| misfit(name, weights))?;
    Ok(())
}

/// For a fused gate and up, returns the number of gate rows, in each expert if it is a stack. Up has
/// as many.
fn rows_of_gate(module: &Module) -> Result<usize, Fault> {
    let halves = 2 * module.stacked.unwrap_or(1);
    let rows = module.weights.rows / halves;
    check_rows(module, halves * rows)?;
    Ok(rows)
}

fn map_stack(module: &mut Module, change: impl Fn(Matrix) -> Matrix) {
    let count = module.stacked.unwrap_or(1);
    let rows = module.weights.rows / count;
    let members = (0..count).map(|index| module.weights.slice(index * rows..(index + 1) * rows));
    module.weights = Matrix::stacked(members.map(change).collect());
}

/// Permutes the module's bias by `order`. It is an error unless the stored bias has `len` values.
fn reorder_bias(module: &mut Module, len: usize, order: Arc<[usize]>) -> Result<(), Fault> {
    let Some(bias) = module.bias.take() else { return Ok(()) };
    if bias.columns != len {
        return Err(misfit(&bias_of(&module.name), &bias));
    }
    module.bias = Some(bias.with_columns(order));
    Ok(())
}

/// The rows come head by head, and each head has sections of these `lengths`, such as q, k and v.
/// This keeps the `wanted` sections: the first of every head, then the second of every head, and so on.
fn gather_sections(
    module: &mut Module,
    heads: usize,
    lengths: &[usize],
    wanted: Range<usize>,
) -> Result<(), Fault> {
    let head_rows: usize = lengths.iter().sum();
    check_rows(module, heads * head_rows)?;
    let mut order = Vec::new();
    for section in wanted {
        let offset: usize = lengths[..section].iter().sum();
        for head in 0..heads {
            let first = head * head_rows + offset;
            order.extend(first..first + lengths[section]);
        }
    }
    let order: Arc<[_]> = order.into();
    module.weights = module.weights.clone().reordered(order.clone());
    reorder_bias(module, heads * head_rows, order)
}

fn tile_value_heads(module: &mut Module, heads: DeltaHeads) -> Result<(), Fault> {
    use Role::*;
    let role = module.role;
    let before_values =
        if matches!(role, DeltaQkv | Convolution) { 2 * heads.key_width() } else { 0 };
    let per_head = if matches!(role, Beta | Alpha | TimeStep | Decay) { 1 } else { heads.len };
    let moves_columns = matches!(role, TimeStep | Decay | DeltaOutput);

    let weights = module.weights.clone();
    let len = if moves_columns { weights.columns } else { weights.rows };
    if len != before_values + heads.values * per_head {
        return Err(misfit(&module.name, &weights));
    }
    let mut order = Vec::from_iter(0..before_values);
    order.extend(heads.grouped_order(per_head).into_iter().map(|entry| before_values + entry));
    module.weights = if moves_columns {
        weights.with_columns(order.into())
    } else {
        weights.reordered(order.into())
    };
    Ok(())
}
