//! The scales of a fold: by AWQ (Lin et al., 2023) or by SmoothQuant (Xiao et al., 2022).

use rayon::prelude::*;

use super::folds::Fold;
use super::trial::Trial;
use crate::format::{Format, Rtn};
use crate::method::Inputs;

/// AWQ tries this many values of α, from 0 to 1.
const POWERS: usize = 11;
const SAMPLE_ROWS: usize = 64;

/// No scale is further than this from 1, so that a dead input cannot overflow its producer.
const REACH: f32 = 64.0;

/// A quantized layer that takes the fold's outputs.
pub struct Consumer<'a> {
    pub weights: &'a [f32],
    pub format: Rtn,
}

/// One for each output of the producer.
pub fn scales(fold: &Fold, inputs: &Inputs, consumers: &[Consumer]) -> Vec<f32> {
    if fold.is_awq {
        awq(fold, &inputs.mean_squares, consumers)
    } else {
        smooth_quant(fold, inputs, consumers)
    }
}

/// AWQ: s = rms(x)^α, with the α that gives the least error. Columns with large inputs are made
/// larger, so that rounding costs them relatively less.
fn awq(fold: &Fold, mean_squares: &[f32], consumers: &[Consumer]) -> Vec<f32> {
    let sizes = greatest_by_output(fold, mean_squares);
    let try_power = |step: usize| {
        let scales = centred(
            sizes.iter().map(|size| size.powf(0.5 * step as f32 / (POWERS - 1) as f32)).collect(),
        );
        let by_column: Vec<_> = fold.outputs.iter().map(|&output| scales[output]).collect();
        let errors =
            consumers.iter().map(|consumer| output_error(consumer, &by_column, mean_squares));
        (errors.sum::<f64>(), scales)
    };
    let trials: Vec<_> = (0..POWERS).into_par_iter().map(try_power).collect();
    trials.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1).unwrap_or_default()
}

/// SmoothQuant with α = ½: s = √(max|x| / max|w|), which gives inputs and weights the same range.
fn smooth_quant(fold: &Fold, inputs: &Inputs, consumers: &[Consumer]) -> Vec<f32> {
    let inputs = greatest_by_output(fold, inputs.least.iter().chain(&inputs.greatest));
    let weights = greatest_by_output(fold, consumers.iter().flat_map(|consumer| consumer.weights));
    centred(inputs.iter().zip(weights).map(|(input, weight)| (input / weight).sqrt()).collect())
}

/// `values` are rows with one for each column.
fn greatest_by_output<'a>(fold: &Fold, values: impl IntoIterator<Item = &'a f32>) -> Vec<f32> {
    let mut greatest = vec![0f32; fold.outputs.last().map_or(0, |last| last + 1)];
    for (value, &output) in values.into_iter().zip(fold.outputs.iter().cycle()) {
        greatest[output] = greatest[output].max(value.abs());
    }
    greatest
}

/// Divides the scales by their geometric mean.
fn centred(scales: Vec<f32>) -> Vec<f32> {
    let logarithms: Vec<_> =
        scales.iter().filter(|it| it.is_normal()).map(|it| f64::from(it.ln())).collect();
    let centre = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp() as f32;
    scales
        .iter()
        .map(|it| if it.is_normal() { (it / centre).clamp(1.0 / REACH, REACH) } else { 1.0 })
        .collect()
}

/// What quantizing under these scales adds to the squares of the layer's outputs, relative to
/// those, from a sample of its rows.
fn output_error(consumer: &Consumer, scales: &[f32], mean_squares: &[f32]) -> f64 {
    let rows = consumer.weights.chunks(scales.len());
    let rows = rows.clone().step_by(rows.len().div_ceil(SAMPLE_ROWS));
    let sample: Vec<_> =
        rows.flat_map(|row| row.iter().zip(scales).map(|(weight, scale)| weight * scale)).collect();
    let importance = importance_under(scales, mean_squares);
    let trial = Trial {
        gptq: None,
        weights: &sample,
        columns: scales.len(),
        importance: Some(&importance),
        prefers_high_effort: true,
    };
    trial.error(Format::Rtn(consumer.format))
}

/// The mean square of each input, once it is divided by its scale.
pub fn importance_under(scales: &[f32], mean_squares: &[f32]) -> Vec<f32> {
    mean_squares.iter().zip(scales).map(|(mean, scale)| mean / (scale * scale)).collect()
}
