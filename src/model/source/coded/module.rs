//! The tensors of one quantized module, and what the readers of all layouts share.

use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::tensor::{Coded, CodedField, Element};

/// How to decode a weight, and what reports call its type.
pub struct Recognized {
    pub type_name: String,
    pub coded: Coded,
}

#[derive(Clone, Copy)]
pub struct CodedModule<'a> {
    pub model: &'a Checkpoint,
    /// The module's name, with a trailing dot.
    pub stem: &'a str,
    pub codes: &'a Tensor,
}

impl<'a> CodedModule<'a> {
    /// Parts are read from their bytes, so one that a PyTorch file holds in another order is of no use.
    pub fn part(&self, suffix: &str) -> Option<&'a Tensor> {
        self.model.tensor(&format!("{}{suffix}", self.stem)).filter(|part| part.view.is_none())
    }
}

pub fn positive(value: &Json) -> Option<usize> {
    value.as_u64().filter(|&number| number > 0).map(|number| number as usize)
}

pub fn matrix_shape(scales: &Tensor) -> Option<[usize; 2]> {
    let (&rows, rest) = scales.shape.split_first().unwrap_or((&1, &[]));
    Some([rows, rest.iter().product()]).filter(|shape| !shape.contains(&0))
}

pub fn floats(tensor: &Tensor, shared: [usize; 2]) -> Option<CodedField> {
    let element = Element::Float(tensor.dtype.precision()?);
    Some(CodedField::new(tensor.data.clone(), element, shared, matrix_shape(tensor)?[1]))
}
