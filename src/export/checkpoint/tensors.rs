//! What a checkpoint stores for each of the source's tensors, and the tasks that fill it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::engine::{Destination, Task};
use crate::error::Result;
use crate::export::stored;
use crate::export::summary::PlannedTensor;
use crate::format::{Format, Rtn};
use crate::layout::{DraftPart, Layout, PartHeader, Storage};
use crate::method::{absmax, has_tensor_scale, tensor_scale};
use crate::recipe::checkpoint::Choice;
use crate::tensor::Matrix;

pub type StoredInShard = stored::Stored<PartHeader>;
pub type ShardPart = stored::StoredPart<PartHeader>;

impl ShardPart {
    pub fn bytes(&self) -> u64 {
        self.header.dtype.bytes_for(&self.header.shape) as u64
    }
}

impl StoredInShard {
    /// The tensor's parts get their places in a file later.
    pub fn new(choice: &Choice, Storage { matrix, parts }: Storage) -> Self {
        let part = |DraftPart { header, content }| ShardPart {
            header,
            content,
            destination: Destination::default(),
        };
        Self {
            name: choice.tensor.name.clone(),
            matrix,
            format: choice.to.map(|to| Format::Rtn(to.format)),
            parts: parts.into_iter().map(part).collect(),
        }
    }

    pub fn rtn(&self) -> Option<Rtn> {
        if let Some(Format::Rtn(rtn)) = self.format { Some(rtn) } else { None }
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(ShardPart::bytes).sum()
    }

    pub fn describe(&self, Choice { tensor, reason, .. }: &Choice) -> PlannedTensor {
        let to = match self.format {
            Some(format) => format.to_string(),
            None => self.parts[0].header.dtype.to_string(),
        };
        PlannedTensor {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            from: tensor.dtype.to_string(),
            to,
            quantized: self.format.is_some(),
            bytes: self.bytes(),
            reason: reason.to_string(),
        }
    }

    /// The largest magnitude in `matrix` if its format has a per-tensor scale, and otherwise 0.
    pub fn absmax(&self, matrix: &Matrix) -> Result<f32> {
        if self.rtn().is_some_and(has_tensor_scale) { absmax(&self.name, matrix) } else { Ok(0.0) }
    }

    /// Returns the tasks that encode `matrix`. `absmax` is the largest magnitude that a per-tensor
    /// scale has to cover.
    pub fn tasks_within(&self, matrix: &Matrix, absmax: f32) -> Vec<Task> {
        let scale = self.rtn().and_then(|format| tensor_scale(format, absmax));
        self.tasks(matrix, scale.map(|scale| Arc::from([scale])))
    }
}

/// Returns the tasks for the tensors that need no calibration. A tensor with a per-tensor scale is
/// read here, to find that scale.
pub fn tasks(
    tensors: Vec<StoredInShard>,
    layout: &dyn Layout,
) -> Result<impl Iterator<Item = Task>> {
    let key_of = |stored: &StoredInShard| {
        let format = stored.rtn().filter(|&format| has_tensor_scale(format))?;
        Some(layout.scale_sharing_key(&stored.name, format).unwrap_or_else(|| stored.name.clone()))
    };
    let mut absmaxes = HashMap::<String, f32>::new();
    for stored in &tensors {
        if let Some(key) = key_of(stored) {
            let absmax = absmaxes.entry(key).or_default();
            *absmax = absmax.max(stored.absmax(&stored.matrix)?);
        }
    }
    Ok(tensors.into_iter().flat_map(move |stored| {
        let absmax = key_of(&stored).map_or(0.0, |key| absmaxes[&key]);
        stored.tasks_within(&stored.matrix, absmax)
    }))
}
