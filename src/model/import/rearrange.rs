//! From the order of a checkpoint's rows to llama.cpp's. All of these are views.

use std::sync::Arc;

use super::misfit;
use crate::container::Fault;
use crate::model::families::Layout;
use crate::model::{Heads, Hyperparameters, Module, Part, Role, bias_of};
use crate::tensor::Matrix;

/// `is_fused` tells that a module of experts is one tensor, and not one for each.
pub fn rearrange(
    module: &mut Module,
    layout: Layout,
    is_fused: bool,
    model: &Hyperparameters,
) -> Result<(), Fault> {
    use Role::*;
    let (role, heads) = (module.role, model.heads());
    let delta = model.delta_heads.unwrap_or(heads);
    if role == Convolution {
        // Its shape is [channels, 1, kernel].
        module.stacked = None;
    }
    match (role, layout) {
        (Qkv | AttentionOutput | Up | Down, Layout::Conv1d) => {
            module.weights = module.weights.clone().transposed()
        }
        (Qkv, Layout::QkvByHead) => module.take_rows(heads.queries, &[heads.len; 3], &[0, 1, 2])?,
        (DeltaQkv | DeltaGate, Layout::QkvzByHead) => {
            let values = delta.queries / delta.keys * delta.len;
            let wanted: &[_] = if role == DeltaQkv { &[0, 1, 2] } else { &[3] };
            module.take_rows(delta.keys, &[delta.len, delta.len, values, values], wanted)?;
        }
        (_, Layout::ValuesByKey) if role.part() == Part::DeltaNet => module.go_round_keys(delta)?,
        (KeyB | ValueB, _) => {
            let Some(latent) = model.latent else { return Ok(()) };
            let (key_len, value_len) = (heads.len - latent.rope_len, latent.value_len);
            module.check_rows(heads.queries * (key_len + value_len))?;
            module.stacked = Some(heads.queries);
            // llama.cpp multiplies the queries by the keys' matrix, and never expands the keys.
            module.map_stack(|head| match role {
                KeyB => head.slice(0..key_len).transposed(),
                _ => head.slice(key_len..head.rows),
            });
        }
        (ExpertGate | ExpertUp | ExpertDown, Layout::InterleavedExperts) => {
            if module.weights.format.is_float() {
                module.map_stack(Matrix::transposed);
            }
            if role != ExpertDown {
                let rows = module.half_of_each()?;
                let order: Arc<[_]> =
                    (0..rows).map(|row| 2 * row + usize::from(role == ExpertUp)).collect();
                module.map_stack(|expert| expert.reordered(order.clone()));
                module.reorder_bias(2 * rows, order)?;
            }
        }
        (ExpertGate | ExpertUp, _) if is_fused => {
            let rows = module.half_of_each()?;
            let first = if role == ExpertUp { rows } else { 0 };
            module.map_stack(|expert| expert.slice(first..first + rows));
        }
        _ => {}
    }
    Ok(())
}

impl Module {
    fn check_rows(&self, rows: usize) -> Result<(), Fault> {
        (self.weights.rows == rows).then_some(()).ok_or_else(|| misfit(&self.name, &self.weights))
    }

    /// The rows of each matrix of its stack, which has to be an even number, halved.
    fn half_of_each(&self) -> Result<usize, Fault> {
        let halves = 2 * self.stacked.unwrap_or(1);
        self.check_rows(self.weights.rows / halves * halves).map(|()| self.weights.rows / halves)
    }

    fn map_stack(&mut self, change: impl Fn(Matrix) -> Matrix) {
        let count = self.stacked.unwrap_or(1);
        let rows = self.weights.rows / count;
        let members = (0..count).map(|index| self.weights.slice(index * rows..(index + 1) * rows));
        self.weights = Matrix::stacked(members.map(change).collect());
    }

    fn reorder_bias(&mut self, len: usize, order: Arc<[usize]>) -> Result<(), Fault> {
        match self.bias.take() {
            Some(bias) if bias.columns != len => return Err(misfit(&bias_of(&self.name), &bias)),
            bias => self.bias = bias.map(|bias| bias.with_columns(order)),
        }
        Ok(())
    }

    /// Its rows come in `groups`, each with sections of these `lengths`. Keeps the `wanted` sections,
    /// each from all the groups before the next.
    fn take_rows(
        &mut self,
        groups: usize,
        lengths: &[usize],
        wanted: &[usize],
    ) -> Result<(), Fault> {
        let stride: usize = lengths.iter().sum();
        self.check_rows(groups * stride)?;
        let rows_of = |&section: &usize| {
            let (start, len) = (lengths[..section].iter().sum::<usize>(), lengths[section]);
            (0..groups).flat_map(move |group| (0..len).map(move |row| group * stride + start + row))
        };
        let order: Arc<[_]> = wanted.iter().flat_map(rows_of).collect();
        self.weights = self.weights.clone().reordered(order.clone());
        self.reorder_bias(groups * stride, order)
    }

    /// With K key heads and r value heads for each, value head j · K + k is the source's k · r + j.
    fn go_round_keys(&mut self, heads: Heads) -> Result<(), Fault> {
        use Role::*;
        let [_, keys, _] = heads.widths();
        // What comes before the values, how many entries a head has, and whether they are columns.
        let (start, len, are_columns) = match self.role {
            DeltaQkv | Convolution => (2 * keys, heads.len, false),
            DeltaGate => (0, heads.len, false),
            Beta | Alpha => (0, 1, false),
            TimeStep | Decay => (0, 1, true),
            DeltaOutput => (0, heads.len, true),
            _ => return Ok(()),
        };
        let (weights, ratio) = (self.weights.clone(), heads.queries / heads.keys);
        if start + heads.queries * len != if are_columns { weights.columns } else { weights.rows } {
            return Err(misfit(&self.name, &weights));
        }
        let source_head = |head: usize| head % heads.keys * ratio + head / heads.keys;
        let values =
            (0..heads.queries * len).map(|at| start + source_head(at / len) * len + at % len);
        let order = (0..start).chain(values).collect();
        self.weights =
            if are_columns { weights.with_columns(order) } else { weights.reordered(order) };
        Ok(())
    }
}
