//! What becomes of one tensor.

use super::file_type::FileType;
use super::recipe::Decision;
use crate::container::gguf::{Tensor, TensorHeader};
use crate::engine::{Destination, Encoding, Task};
use crate::error::{Error, Result};
use crate::model::Role;
use crate::plan::PlannedTensor;

pub struct Choice<'a> {
    pub tensor: &'a Tensor,
    /// As it is written.
    pub shape: &'a [usize],
    pub decision: Decision,
    /// Its entry in the imatrix.
    pub entry: Option<&'a [f32]>,
}

impl Choice<'_> {
    pub fn is_conversion(&self) -> bool {
        self.decision.format != self.tensor.format()
    }

    /// The entry, if the format has a use for it.
    pub fn importance(&self) -> Option<&[f32]> {
        self.entry.filter(|_| self.is_conversion() && self.decision.format.uses_importance())
    }

    pub fn requantizes(&self) -> bool {
        self.is_conversion() && self.tensor.format().is_quantized()
    }

    /// Its format would ruin it without an imatrix entry, and it has none.
    pub fn lacks_importance(&self, file_type: FileType) -> bool {
        file_type.needs_importance_for(self.decision.format)
            && !matches!(Role::of(&self.tensor.name()), Role::Embedding | Role::Output)
            && self.importance().is_none()
    }

    pub fn check(
        &self,
        file_type: FileType,
        allows_requantizing: bool,
        ignores_overrides: bool,
    ) -> Result<()> {
        let (name, from, to) = (self.tensor.name(), self.tensor.format(), self.decision.format);
        let problem = if self.requantizes() && !allows_requantizing {
            format!(
                "tensor '{name}' is already {from}; start from an F32, F16 or BF16 model, or pass --allow-requantize"
            )
        } else if self.lacks_importance(file_type) {
            // The suggestion may be pasted into a shell, so it takes no other character from a model.
            let pattern = name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '_', ".");
            let remedy = match &*self.decision.reason {
                _ if ignores_overrides => {
                    format!("a --recipe with the rule name = '{pattern}', type = 'Q4_K'")
                }
                reason if reason.contains("--tensor-type") => {
                    format!("--tensor-type {pattern}=Q4_K before the one that chose {to}")
                }
                _ => format!("--tensor-type {pattern}=Q4_K"),
            };
            format!(
                "{to} needs an imatrix entry for tensor '{name}'; pass an --imatrix that has one, or {remedy}"
            )
        } else {
            return Ok(());
        };
        Err(Error::input(self.tensor.path(), problem).in_tensor(&name))
    }

    pub fn header(&self) -> TensorHeader<'_> {
        TensorHeader {
            name: &self.tensor.raw_name,
            shape: self.shape,
            format: self.decision.format,
        }
    }

    /// One task, or with an imatrix one for each expert's matrix.
    pub fn tasks(&self, destination: Destination) -> Vec<Task> {
        let (tensor, to) = (self.tensor, self.decision.format);
        // A float is rounded once, from the source's own values.
        let matrix = if to.is_float() { tensor.matrix.uncast() } else { &tensor.matrix };
        let columns = matrix.columns;
        let rows = if self.importance().is_some() { tensor.dimension(1) } else { matrix.rows };
        // A cast needs no rows, but with them it can share its reading with other outputs.
        let keeps_rows = (to.is_float() && (32..=1 << 16).contains(&columns))
            || (self.is_conversion() && to.is_quantized());
        let task = |index: usize| {
            let part = matrix.slice(index * rows..(index + 1) * rows);
            let part = if keeps_rows { part } else { part.recut(matrix.format.layout().block_len) };
            let importance =
                self.importance().map(|all| all[index * columns % all.len()..][..columns].into());
            let destination = destination.after(to.bytes_for(index * rows * columns));
            Task::new(tensor.name().into(), part, Encoding::blocks(to, importance, destination))
        };
        (0..tensor.weights().checked_div(rows * columns).unwrap_or(0)).map(task).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.decision.format.bytes_for(self.tensor.weights()) as u64
    }

    pub fn describe(&self) -> PlannedTensor {
        let format = self.decision.format;
        PlannedTensor {
            name: self.tensor.name().into(),
            shape: self.shape.into(),
            from: self.tensor.matrix.uncast().format.to_string(),
            to: format.to_string(),
            quantized: format.is_quantized(),
            bytes: self.bytes(),
            reason: self.decision.reason.clone(),
        }
    }
}
