//! Fills a [`Transformer`] from a container.
//!
//! A [`Fault`] from here names what the model has or lacks, in words that follow "a model with".

mod checkpoint;
mod gguf;
mod rope;

use std::collections::HashMap;
use std::path::Path;

use super::families::{Attention, Positions};
use super::names::bias_of;
use super::{DecoderLayer, Family, FeedForward, Hyperparameters, Module, Norm, Role, Transformer};
use crate::container::Fault;
use crate::tensor::Matrix;

/// Takes each tensor as it finds its place. One that is left over belongs to a feature that would
/// otherwise be ignored.
struct Assembly<'a> {
    family: &'static Family,
    tensors: HashMap<String, Matrix>,
    /// What the container calls a module.
    name_of: &'a dyn Fn(Role, Option<usize>) -> String,
    /// The layer that is being filled.
    layer: Option<usize>,
}

impl Assembly<'_> {
    fn finish(
        mut self,
        path: &Path,
        hyperparameters: Hyperparameters,
    ) -> Result<Transformer, Fault> {
        let embedding = self.module(Role::Embedding, None, None)?;
        let (tokens, width) = (embedding.weights.rows, embedding.weights.columns);
        let positions = (self.family.positions == Positions::Learned)
            .then(|| self.module(Role::Positions, None, Some(width)))
            .transpose()?;
        let final_norm = self.norm(Role::FinalNorm, width)?;
        let output = (self.tensors.contains_key(&self.weight_name(Role::Output)))
            .then(|| self.module(Role::Output, Some(tokens), Some(width)))
            .transpose()?;
        let mut layers = Vec::new();
        for index in 0..hyperparameters.layers {
            self.layer = Some(index);
            layers.push(self.decoder_layer(&hyperparameters, width)?);
        }
        if let Some(name) = self.tensors.keys().min() {
            return Err(Fault::naming(name, format!("the tensor '{name}'")));
        }
        let (path, family) = (path.into(), self.family);
        Ok(Transformer {
            path,
            family,
            hyperparameters,
            embedding,
            positions,
            layers,
            final_norm,
            output,
        })
    }

    fn decoder_layer(
        &mut self,
        &Hyperparameters { heads, .. }: &Hyperparameters,
        width: usize,
    ) -> Result<DecoderLayer, Fault> {
        let (family, [queries, keys, values]) = (self.family, heads.widths());
        let mut linear = |role, rows, columns| self.module(role, rows, Some(columns));
        let attention_inputs = match family.attention {
            Attention::Fused => vec![linear(Role::Qkv, Some(queries + keys + values), width)?],
            Attention::Separate | Attention::QkNorm => vec![
                linear(Role::Query, Some(queries), width)?,
                linear(Role::Key, Some(keys), width)?,
                linear(Role::Value, Some(values), width)?,
            ],
        };
        let attention_output = linear(Role::AttentionOutput, Some(width), queries)?;
        let up = linear(Role::Up, None, width)?;
        let ffn_output = linear(Role::Down, Some(width), up.weights.rows)?;
        let ffn_inputs = match family.feed_forward {
            FeedForward::SwiGlu => vec![linear(Role::Gate, Some(up.weights.rows), width)?, up],
            FeedForward::Gelu => vec![up],
        };
        let head_norms = match family.attention {
            Attention::QkNorm => {
                Some([self.norm(Role::QueryNorm, heads.len)?, self.norm(Role::KeyNorm, heads.len)?])
            }
            Attention::Fused | Attention::Separate => None,
        };
        Ok(DecoderLayer {
            attention_norm: self.norm(Role::AttentionNorm, width)?,
            attention_inputs,
            head_norms,
            attention_output,
            ffn_norm: self.norm(Role::FfnNorm, width)?,
            ffn_inputs,
            ffn_output,
        })
    }

    fn weight_name(&self, role: Role) -> String {
        (self.name_of)(role, self.layer) + ".weight"
    }

    /// Any length will do where none is given.
    fn module(
        &mut self,
        role: Role,
        rows: Option<usize>,
        columns: Option<usize>,
    ) -> Result<Module, Fault> {
        let name = self.weight_name(role);
        let (weights, bias) = (self.take(&name, [rows, columns])?, bias_of(&name));
        let bias = (self.tensors.contains_key(&bias))
            .then(|| self.take(&bias, [Some(1), Some(weights.rows)]))
            .transpose()?;
        Ok(Module { role, layer: self.layer, name, weights, bias })
    }

    fn norm(&mut self, role: Role, len: usize) -> Result<Module, Fault> {
        let (name, shape) = (self.weight_name(role), [Some(1), Some(len)]);
        let has_bias = self.family.norm == Norm::Layer;
        let bias = has_bias.then(|| self.take(&bias_of(&name), shape)).transpose()?;
        Ok(Module { role, layer: self.layer, weights: self.take(&name, shape)?, name, bias })
    }

    fn take(&mut self, name: &str, shape: [Option<usize>; 2]) -> Result<Matrix, Fault> {
        let missing = || Fault::naming(name, format!("no tensor '{name}'"));
        let matrix = self.tensors.remove(name).ok_or_else(missing)?;
        let Matrix { rows, columns, format, .. } = matrix;
        let fits = [rows, columns]
            .into_iter()
            .zip(shape)
            .all(|(len, wanted)| len > 0 && wanted.is_none_or(|it| it == len));
        if fits && format.holds_weights() {
            return Ok(matrix);
        }
        let problem = format!(
            "a tensor '{name}' of {rows} by {columns} in {format}, which does not fit the rest of the model"
        );
        Err(Fault::naming(name, problem))
    }
}
