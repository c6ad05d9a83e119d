//! A checkpoint whose formats have been chosen. Loaders check whether they can load it, and a
//! layout stores it.

use crate::container::checkpoint::Tensor;
use crate::format::scheme::Scheme;
use crate::format::{Code, Minifloat, Precision, Rtn};
use crate::model::anatomy::{Anatomy, experts_of, module_of};

pub struct QuantizedModel<'a> {
    pub anatomy: &'a Anatomy<'a>,
    /// The type that was asked for. Overrides may give some tensors another.
    pub type_name: &'static str,
    pub scheme: Scheme,
    /// One for each tensor, in the order of the model.
    pub assignments: Vec<Assignment<'a>>,
}

/// What becomes of one tensor.
#[derive(Clone, Copy)]
pub struct Assignment<'a> {
    pub tensor: &'a Tensor,
    /// The quantized format, or None if the tensor stays float.
    pub to: Option<Quantized>,
    /// The precision that the tensor is cast to if it stays float. None if it keeps its own.
    pub cast: Option<Precision>,
    /// Whether the user's pattern or rule decided the format, and not the type's default.
    pub is_users_choice: bool,
}

#[derive(Clone, Copy)]
pub struct Quantized {
    pub type_name: &'static str,
    pub scheme: Scheme,
    pub format: Rtn,
}

impl<'a> QuantizedModel<'a> {
    /// The weights that are quantized, each with its format.
    pub fn quantized(&self) -> impl Iterator<Item = (&'a Tensor, Quantized)> {
        self.assignments.iter().filter_map(|assignment| Some((assignment.tensor, assignment.to?)))
    }

    /// The matrices that each belong to a single expert. Fused tensors of all experts are left out.
    pub fn separate_experts(&self) -> impl Iterator<Item = &Assignment<'a>> {
        self.assignments.iter().filter(|Assignment { tensor, .. }| {
            tensor.shape.len() == 2 && experts_of(tensor).is_some()
        })
    }

    /// The format of each expert's matrix, or None where the user keeps it float. Experts that stay
    /// float by default, such as a tower's, are skipped.
    pub fn expert_formats(&self) -> impl Iterator<Item = Option<Quantized>> {
        self.separate_experts()
            .filter(|expert| expert.to.is_some() || expert.is_users_choice)
            .map(|expert| expert.to)
    }
}

impl<'a> Assignment<'a> {
    /// Returns the module's name if this tensor is a module's two-dimensional `weight`.
    pub fn matrix_module(&self) -> Option<&'a str> {
        module_of(self.tensor).filter(|_| self.tensor.shape.len() == 2)
    }
}

impl Quantized {
    /// Whether several codes share each stored integer.
    pub fn is_packed(self) -> bool {
        !matches!(self.format.code, Code::Int { packed: false, .. } | Code::Float(Minifloat::E4M3))
    }

    /// Whether the two formats look the same to a loader. They may still differ in method, as GPTQ
    /// and RTN do.
    pub fn loads_like(self, other: Self) -> bool {
        self.format.code == other.format.code
            && self.format.scaling == other.format.scaling
            && self.scheme.activations() == other.scheme.activations()
    }
}
