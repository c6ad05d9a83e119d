//! The scales of a fold: by AWQ, or by SmoothQuant.

use rayon::prelude::*;

use super::folds::Fold;
use crate::calibrate::Inputs;
use crate::chunk::{Chunk, Search};
use crate::cpu::Cpu;
use crate::format::{Format, Rounded};

/// AWQ tries this many powers of the inputs' size, from 0 to 1.
const POWERS: usize = 11;
const SAMPLE_ROWS: usize = 64;

/// No scale is further than this from 1, so that a dead input cannot overflow its producer.
const REACH: f32 = 64.0;

/// A quantized layer that takes the fold's outputs.
pub struct Consumer<'a> {
    pub weights: &'a [f32],
    pub format: Rounded,
}

/// One for each output of the producer.
pub fn scales(fold: &Fold, inputs: &Inputs, consumers: &[Consumer]) -> Vec<f32> {
    if fold.is_for_weights {
        for_weights(fold, &inputs.mean_squares, consumers)
    } else {
        for_activations(fold, inputs, consumers)
    }
}

/// Columns with large inputs are made larger, so that rounding costs them relatively less.
fn for_weights(fold: &Fold, mean_squares: &[f32], consumers: &[Consumer]) -> Vec<f32> {
    let sizes = greatest_by_output(fold, mean_squares);
    let try_power = |step: usize| {
        let scales = centred(
            sizes.iter().map(|size| size.powf(0.5 * step as f32 / (POWERS - 1) as f32)).collect(),
        );
        let by_column: Vec<_> = fold.outputs.iter().map(|&output| scales[output]).collect();
        let errors =
            consumers.iter().map(|consumer| output_error(consumer, &by_column, mean_squares));
        (errors.sum::<Option<f64>>().unwrap_or(f64::INFINITY), scales)
    };
    let trials: Vec<_> = (0..POWERS).into_par_iter().map(try_power).collect();
    trials.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1).unwrap_or_default()
}

/// Inputs and weights each get the geometric mean of their ranges.
fn for_activations(fold: &Fold, inputs: &Inputs, consumers: &[Consumer]) -> Vec<f32> {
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
fn output_error(consumer: &Consumer, scales: &[f32], mean_squares: &[f32]) -> Option<f64> {
    let (cpu, to, columns) = (Cpu::detect(), Format::Rounded(consumer.format), scales.len());
    let search = if to.gains_by_wide_search() { Search::Wide } else { Search::Reference };
    let width = columns.next_multiple_of(to.layout().block_len);
    let padded = |values: &mut dyn Iterator<Item = f32>| {
        values.chain(std::iter::repeat(0.0)).take(width).collect::<Vec<_>>()
    };
    let rows = consumer.weights.chunks(columns);
    let rows = rows.clone().step_by(rows.len().div_ceil(SAMPLE_ROWS));
    let sample: Vec<_> = rows
        .flat_map(|row| padded(&mut row.iter().zip(scales).map(|(weight, scale)| weight * scale)))
        .collect();
    let importance =
        padded(&mut mean_squares.iter().zip(scales).map(|(mean, scale)| mean / (scale * scale)));

    let chunk = Chunk::new(bytemuck::cast_slice(&sample), Format::F32, to, width);
    let (mut encoded, mut decoded) = (vec![0; chunk.encoded_bytes()], vec![0.0; sample.len()]);
    cpu.encode(Chunk { importance: Some(&importance), search, ..chunk }, &mut encoded).ok()?;
    cpu.decode(to, &encoded, &mut decoded).ok()?;
    let weighted = |values: &mut dyn Iterator<Item = f32>| -> f64 {
        values
            .zip(importance.iter().cycle())
            .map(|(value, cost)| f64::from(value * value * cost))
            .sum()
    };
    let error = weighted(&mut sample.iter().zip(decoded).map(|(before, after)| before - after));
    Some(error / weighted(&mut sample.iter().copied()).max(f64::MIN_POSITIVE))
}
