//! What a checkpoint stores for one of the source's tensors.

use std::sync::Arc;

use super::calibrated::Measured;
use crate::container::checkpoint::{Dtype, Tensor};
use crate::engine::Task;
use crate::error::Result;
use crate::export::PlannedTensor;
use crate::export::stored::{self, Content};
use crate::format::{Format, Precision, Rtn};
use crate::io::Span;
use crate::method::{absmax, has_tensor_scale, tensor_scale};
use crate::recipe::checkpoint::Choice;
use crate::tensor::Matrix;

pub type Stored = stored::Stored<Header>;
pub type Part = stored::Part<Header>;

pub struct Header {
    pub name: Box<str>,
    pub dtype: Dtype,
    pub shape: Box<[usize]>,
    /// What calibration fills it with, if anything.
    pub measured: Option<Measured>,
}

impl Part {
    pub fn named(name: String, dtype: impl Into<Dtype>, shape: &[usize], content: Content) -> Self {
        let header =
            Header { name: name.into(), dtype: dtype.into(), shape: shape.into(), measured: None };
        Self::new(header, content)
    }

    pub fn measuring(mut self, what: Measured) -> Self {
        self.header.measured = Some(what);
        self
    }

    /// For a part of floats, or of I32.
    pub fn holding(&self, values: &[f32]) -> Task {
        let bytes = match self.header.dtype.precision() {
            Some(precision) => precision.format().to_bytes(values),
            None => values.iter().flat_map(|&value| (value as i32).to_le_bytes()).collect(),
        };
        Task::copy(self.header.name.to_string(), Span::owned(bytes), self.destination)
    }
}

impl Stored {
    pub fn new(&Choice { tensor, to, .. }: &Choice, mut parts: Vec<Part>) -> Self {
        let matrix = tensor.matrix().unwrap_or_else(|| Matrix::of_bytes(tensor.data.clone()));
        parts.shrink_to_fit();
        let format = to.map(|it| Format::Rtn(it.format));
        Self { name: tensor.name.clone(), matrix, format, parts }
    }

    /// Under its own name, and cast if `precision` says so.
    pub fn unquantized(choice: &Choice, precision: Option<Precision>) -> Self {
        let Tensor { name, dtype, shape, view, .. } = choice.tensor;
        // Other tensors than these may be masks, where infinity belongs.
        let is_checked = view.is_some() || name.ends_with("weight") || name.ends_with("_proj.bias");
        let to = dtype.precision().map(|own| precision.unwrap_or(own));
        let part = match to.filter(|&to| is_checked || *dtype != to.into()) {
            Some(to) => Part::named(name.clone(), to, shape, Content::Cast(to.format())),
            None => Part::named(name.clone(), *dtype, shape, Content::Copy),
        };
        Self::new(choice, vec![part])
    }

    pub fn rtn(&self) -> Option<Rtn> {
        if let Some(Format::Rtn(rtn)) = self.format { Some(rtn) } else { None }
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|it| it.header.dtype.bytes_for(&it.header.shape) as u64).sum()
    }

    pub fn describe(&self, Choice { tensor, reason, .. }: &Choice) -> PlannedTensor {
        PlannedTensor {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            from: tensor.dtype.to_string(),
            to: self.format.map_or(self.parts[0].header.dtype.to_string(), |it| it.to_string()),
            quantized: self.format.is_some(),
            bytes: self.bytes(),
            reason: reason.to_string(),
        }
    }

    /// The largest magnitude, if a scale depends on it.
    pub fn absmax(&self, matrix: &Matrix) -> Result<f32> {
        if self.rtn().is_some_and(has_tensor_scale) { absmax(&self.name, matrix) } else { Ok(0.0) }
    }

    /// `absmax` is the largest magnitude that its scale has to hold.
    pub fn tasks_within(&self, matrix: &Matrix, absmax: f32) -> Vec<Task> {
        let scale = self.rtn().and_then(|format| tensor_scale(format, absmax));
        self.tasks(matrix, scale.map(|scale| Arc::from([scale])))
    }
}
