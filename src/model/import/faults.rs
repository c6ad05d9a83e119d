//! What can be wrong with a model's tensors.

use crate::container::Fault;
use crate::tensor::Matrix;

pub fn missing(tensor: &str) -> Fault {
    Fault::naming(tensor, format!("it has no tensor '{tensor}'"))
}

pub fn stray(tensor: &str) -> Fault {
    Fault::naming(tensor, format!("the tensor '{tensor}' has no place in its architecture"))
}

pub fn misfit(tensor: &str, matrix: &Matrix) -> Fault {
    let Matrix { rows, columns, format, .. } = matrix;
    let size = format!("{rows} by {columns}, {format}");
    Fault::of_tensor(tensor, format!("({size}) does not fit the rest of the model"))
}

pub fn not_finite(tensor: &str) -> Fault {
    Fault::of_tensor(tensor, "has NaN or infinity")
}
