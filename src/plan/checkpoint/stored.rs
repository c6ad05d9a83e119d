//! The tensors that stand for one of the source's, and the tasks that fill them.

use std::sync::Arc;

use super::calibrated::Measured;
use super::choice::Choice;
use crate::container::checkpoint::{Dtype, Tensor};
use crate::engine::{Destination, Encoding, RowScales, Task};
use crate::error::Result;
use crate::examine::{absmax, has_tensor_scale, tensor_scale};
use crate::format::{Code, Field, Format, Order, Packing, Plane, Precision, Rtn};
use crate::io::Span;
use crate::plan::PlannedTensor;
use crate::scheme::Scheme;
use crate::tensor::Matrix;

pub struct Stored {
    pub tensor: Tensor,
    pub format: Option<Rtn>,
    pub scheme: Option<Scheme>,
    pub reason: String,
    pub parts: Vec<Part>,
}

/// A tensor of the output.
pub struct Part {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub content: Content,
    /// Settled when the files are laid out.
    pub destination: Destination,
}

pub enum Content {
    /// The source's own values, in this part's type.
    Source,
    Plane(Plane),
    Bytes(Vec<u8>),
    Zeros,
    /// The scale that covers the whole tensor, in every element.
    TensorScale,
    Measured(Measured),
}

impl Content {
    pub fn rows_of(field: Field) -> Self {
        Self::Plane(Plane { field, packing: Packing::Flat(Order::RowMajor) })
    }
}

impl Part {
    pub fn new(name: String, dtype: impl Into<Dtype>, shape: &[usize], content: Content) -> Self {
        Self {
            name,
            dtype: dtype.into(),
            shape: shape.into(),
            content,
            destination: Destination::default(),
        }
    }

    /// For a part of floats, or of I32.
    pub fn holding(&self, values: &[f32]) -> Task {
        let bytes = match self.dtype.precision() {
            Some(precision) => precision.format().to_bytes(values),
            None => values.iter().flat_map(|&value| (value as i32).to_le_bytes()).collect(),
        };
        Task::copy(self.name.clone(), Span::owned(bytes), self.destination)
    }
}

impl Stored {
    pub fn new(choice: &Choice, parts: Vec<Part>) -> Self {
        let (format, scheme) = choice.quantized.map(|it| (it.format, it.scheme)).unzip();
        Self { tensor: choice.tensor.clone(), format, scheme, reason: choice.reason.clone(), parts }
    }

    /// Under its own name, and cast if `precision` says so.
    pub fn unquantized(choice: &Choice, precision: Option<Precision>) -> Self {
        let Tensor { name, dtype, shape, .. } = choice.tensor;
        let dtype = precision.filter(|_| dtype.precision().is_some()).map_or(*dtype, Into::into);
        Self::new(choice, vec![Part::new(name.clone(), dtype, shape, Content::Source)])
    }

    pub fn describe(&self) -> PlannedTensor {
        PlannedTensor {
            name: self.tensor.name.clone(),
            shape: self.tensor.shape.clone(),
            from: self.tensor.dtype.to_string(),
            to: self.format.map_or(self.parts[0].dtype.to_string(), |format| format.to_string()),
            quantized: self.format.is_some(),
            bytes: self.parts.iter().map(|part| part.dtype.bytes_for(&part.shape) as u64).sum(),
            reason: self.reason.clone(),
        }
    }

    /// The largest magnitude, if a scale depends on it.
    pub fn absmax(&self, matrix: Option<&Matrix>) -> Result<f32> {
        let needs_it = self.format.is_some_and(has_tensor_scale);
        matrix.filter(|_| needs_it).map_or(Ok(0.0), |matrix| absmax(&self.tensor.name, matrix))
    }

    /// `matrix` has the values to store, and `absmax` is the largest that its scale has to hold.
    pub fn tasks(&self, matrix: Option<Matrix>, absmax: f32) -> Vec<Task> {
        let scale = self.format.and_then(|format| tensor_scale(format, absmax));
        let (mut tasks, mut planes) = (Vec::new(), Vec::new());
        for part in &self.parts {
            match &part.content {
                Content::Source => tasks.push(self.copy(matrix.as_ref(), part)),
                Content::Plane(plane) => planes.push((*plane, part.destination)),
                Content::Bytes(bytes) => tasks.push(Task::copy(
                    part.name.clone(),
                    Span::owned(bytes.clone()),
                    part.destination,
                )),
                Content::TensorScale => tasks.extend(
                    scale.map(|it| part.holding(&vec![it.scale; part.shape.iter().product()])),
                ),
                Content::Zeros | Content::Measured(_) => {}
            }
        }
        if let Some((format, mut matrix)) = self.format.zip(matrix) {
            if matches!(format.code, Code::Level(_)) && !Format::Rtn(format).fits(matrix.columns) {
                matrix = matrix.recut(format.group_len());
            }
            let row_scales =
                scale.map_or(RowScales::None, |scale| RowScales::Given(Arc::new([scale])));
            let encoding = Encoding::new(Format::Rtn(format), row_scales, planes);
            tasks.push(Task::new(self.tensor.name.clone(), matrix, encoding));
        }
        tasks
    }

    fn copy(&self, matrix: Option<&Matrix>, part: &Part) -> Task {
        let Tensor { name, dtype, data, .. } = &self.tensor;
        // A cast finds any NaN. Other tensors may be masks, where infinity belongs.
        let is_cast =
            *dtype != part.dtype || name.ends_with("weight") || name.ends_with("_proj.bias");
        match matrix.zip(part.dtype.precision()).filter(|_| is_cast) {
            Some((matrix, to)) => {
                let values = matrix.clone().recut(1);
                Task::new(
                    name.clone(),
                    values,
                    Encoding::blocks(to.format(), None, part.destination),
                )
            }
            None => Task::copy(name.clone(), data.clone(), part.destination),
        }
    }
}
