//! Measures the loss of each format that a size target may choose for each tensor.

use crate::calibrate::{Contender, Measuring, measure_losses};
use crate::error::Result;
use crate::recipe::gguf::{Entry, GgufChoice, Offer, candidates, usual_sensitivities};
use crate::runtime::Text;

/// For each of the `choices`, what each of its candidates would cost.
pub fn offers(
    choices: &[GgufChoice],
    text: Option<&Text>,
    measuring: Measuring,
) -> Result<Vec<Vec<Offer>>> {
    let mut contenders = Vec::new();
    for (choice, usual_sensitivity) in choices.iter().zip(usual_sensitivities(choices)) {
        let tensor = choice.tensor;
        contenders.push(Contender {
            name: tensor.name().into(),
            matrix: &tensor.matrix,
            formats: candidates(choice),
            importance: choice.entry.map(|entry| importance_of(entry, tensor.shape[0])),
            usual_sensitivity,
        });
    }
    let losses = measure_losses(&contenders, text, measuring)?;
    let offers_of = |(contender, losses): (Contender, Vec<f64>)| {
        contender
            .formats
            .into_iter()
            .zip(losses)
            .map(|(format, loss)| Offer { format, loss })
            .collect()
    };
    Ok(contenders.into_iter().zip(losses).map(offers_of).collect())
}

/// Reduces an imatrix entry to one value for each column, since a sample of rows mixes all the
/// experts.
fn importance_of(entry: Entry, columns: usize) -> Vec<f32> {
    // An entry that calibration has yet to measure gives every column the same importance.
    let Entry::Given(values) = entry else { return vec![1.0; columns] };
    let experts = values.len().checked_div(columns).unwrap_or(1) as f32;
    let mean = |column| values[column..].iter().step_by(columns).sum::<f32>() / experts;
    (0..columns).map(mean).collect()
}
