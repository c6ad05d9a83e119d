//! AWQ (Lin et al., 2023) and SmoothQuant (Xiao et al., 2022). Both divide each input channel of
//! some linear modules by a scale s, and multiply the matching column of their weights by s, so
//! that the outputs do not change.

use rayon::prelude::*;

use super::trial::Trial;
use crate::error::Result;
use crate::format::Format;
use crate::tensor::Matrix;

/// AWQ tries this many values of α, from 0 to 1.
const POWERS: usize = 11;

/// AWQ tries each α on `SAMPLE_ROWS` rows of each weight, and in an MoE on `SAMPLE_CONSUMERS` of
/// the weights.
const SAMPLE_ROWS: usize = 64;
const SAMPLE_CONSUMERS: usize = 16;

/// How many rows are read at a time.
const BAND_ROWS: usize = 256;

/// Every scale is kept between 1 / `REACH` and `REACH`, so that an input that is always near zero
/// cannot make its producer's weights overflow.
const REACH: f32 = 64.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rescale {
    /// Makes the weights easier to round.
    Awq,
    /// Makes the inputs easier to round.
    SmoothQuant,
}

/// A module that reads the scaled input, and will be quantized.
pub struct Consumer<'a> {
    pub name: &'a str,
    pub matrix: &'a Matrix,
    pub format: Format,
}

/// AWQ: s = rms(x)^α, with the α that gives the least error. Columns with large inputs are made
/// larger, so that rounding costs them relatively less.
///
/// `channels` has the channel of each column, and the result a scale for each channel.
pub fn awq(channels: &[usize], mean_squares: &[f32], consumers: &[Consumer]) -> Result<Vec<f32>> {
    let sampled = consumers.iter().step_by(consumers.len().div_ceil(SAMPLE_CONSUMERS).max(1));
    let mut samples = Vec::new();
    for consumer in sampled {
        let matrix = consumer.matrix;
        let rows = (0..matrix.rows).step_by(matrix.rows.div_ceil(SAMPLE_ROWS)).collect();
        samples.push((consumer.format, matrix.clone().reordered(rows).read_all(consumer.name)?));
    }
    let sizes = absmax_by_channel(channels, mean_squares);
    let try_power = |step: usize| {
        let alpha = step as f32 / (POWERS - 1) as f32;
        let scales =
            centred(sizes.iter().map(|mean_square| mean_square.powf(0.5 * alpha)).collect());
        let by_column: Vec<_> = channels.iter().map(|&channel| scales[channel]).collect();
        let errors = samples
            .iter()
            .map(|(format, rows)| error_under(&by_column, mean_squares, rows, *format));
        (errors.sum::<f64>(), scales)
    };
    let trials: Vec<_> = (0..POWERS).into_par_iter().map(try_power).collect();
    let best = trials.into_iter().min_by(|(error, _), (other, _)| error.total_cmp(other));
    Ok(best.map(|(_, scales)| scales).unwrap_or_default())
}

/// SmoothQuant with α = ½: s = √(absmax(x) / absmax(w)), which gives inputs and weights the same range.
///
/// `extremes` are rows with a value of the input for each column.
pub fn smooth_quant(
    channels: &[usize],
    extremes: &[f32],
    consumers: &[Consumer],
) -> Result<Vec<f32>> {
    let mut of_bands = Vec::new();
    for Consumer { name, matrix, .. } in consumers {
        for first in (0..matrix.rows).step_by(BAND_ROWS) {
            let band = matrix.read_rows(name, first..matrix.rows.min(first + BAND_ROWS))?;
            of_bands.push(absmax_by_channel(channels, &band));
        }
    }
    let scale = |(channel, input): (usize, &f32)| {
        let weight = of_bands.iter().map(|band| band[channel]).fold(0.0, f32::max);
        (input / weight).sqrt()
    };
    Ok(centred(absmax_by_channel(channels, extremes).iter().enumerate().map(scale).collect()))
}

/// The mean square of each input, once it is divided by its scale.
pub fn importance_under(scales: &[f32], mean_squares: &[f32]) -> Vec<f32> {
    mean_squares.iter().zip(scales).map(|(mean, scale)| mean / (scale * scale)).collect()
}

/// Returns the largest magnitude of each channel. Each of the `rows` has a value for each column.
fn absmax_by_channel(channels: &[usize], rows: &[f32]) -> Vec<f32> {
    let mut absmaxes = vec![0f32; channels.iter().max().map_or(0, |last| last + 1)];
    for row in rows.chunks(channels.len()) {
        for (value, &channel) in row.iter().zip(channels) {
            absmaxes[channel] = absmaxes[channel].max(value.abs());
        }
    }
    absmaxes
}

/// Divides the scales by their geometric mean. One that is zero or infinite becomes 1.
fn centred(scales: Vec<f32>) -> Vec<f32> {
    let usable = scales.iter().filter(|scale| scale.is_normal());
    let logarithms: Vec<_> = usable.map(|scale| f64::from(scale.ln())).collect();
    let centre = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp() as f32;
    let centre_one = |scale: f32| {
        if scale.is_normal() { (scale / centre).clamp(1.0 / REACH, REACH) } else { 1.0 }
    };
    scales.into_iter().map(centre_one).collect()
}

/// The relative squared error of the outputs of these `rows`, if they are quantized under the `scales`.
fn error_under(scales: &[f32], mean_squares: &[f32], rows: &[f32], format: Format) -> f64 {
    let scaled: Vec<_> =
        rows.iter().zip(scales.iter().cycle()).map(|(weight, scale)| weight * scale).collect();
    let importance = importance_under(scales, mean_squares);
    let trial = Trial {
        importance: Some(&importance),
        prefers_high_effort: true,
        ..Trial::new(&scaled, scales.len())
    };
    trial.error(format)
}
