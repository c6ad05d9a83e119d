//! The size label of a model whose name has none.

use crate::container::gguf::GgufTensor;

/// Such as 135M. With experts it is such as 8x7.2B, which counts the shared weights and one expert.
pub fn label(tensors: &[GgufTensor]) -> String {
    let experts_in = |tensor: &GgufTensor| match tensor.shape[..] {
        // Latent attention stacks its heads in three dimensions too.
        [_, _, experts] if experts > 0 && tensor.name().contains("_exps.") => Some(experts),
        _ => None,
    };
    let weights = tensors.iter().map(|it| it.weights() / experts_in(it).unwrap_or(1)).sum();
    let experts = tensors.iter().filter_map(experts_in).max();
    experts.map(|count| format!("{count}x")).unwrap_or_default() + &rounded(weights)
}

/// To at least two digits.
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
