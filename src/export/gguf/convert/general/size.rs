//! The size label of a model whose name has none.

use crate::container::gguf::GgufTensor;

/// Returns a label such as 135M. For an MoE it is such as 8x7.2B, where the size counts the shared
/// weights and one expert.
pub fn label(tensors: &[GgufTensor]) -> String {
    let experts_in = |tensor: &GgufTensor| match tensor.shape[..] {
        // The name is checked too, because MLA's stacks of heads also have three dimensions.
        [_, _, experts] if experts > 0 && tensor.name().contains("_exps.") => Some(experts),
        _ => None,
    };
    let with_one_expert = |tensor| GgufTensor::weights(tensor) / experts_in(tensor).unwrap_or(1);
    let size = rounded(tensors.iter().map(with_one_expert).sum());
    match tensors.iter().filter_map(experts_in).max() {
        Some(experts) => format!("{experts}x{size}"),
        None => size,
    }
}

/// Formats a count with at least two digits and a suffix such as M or B.
fn rounded(weights: usize) -> String {
    let mut units = [(1e12, 'T'), (1e9, 'B'), (1e6, 'M')].into_iter();
    let (scale, unit) = units.find(|(scale, _)| weights as f64 > *scale).unwrap_or((1e3, 'K'));
    let number = weights as f64 / scale;
    let decimals = match number.round_ties_even() {
        ..1.0 => 2,
        ..10.0 => 1,
        _ => 0,
    };
    format!("{number:.decimals$}{unit}")
}
