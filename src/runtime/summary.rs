//! Summaries of a list of measurements.

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The variance of the values themselves, with no correction for the size of the sample.
pub fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64
}

/// The standard error of the mean.
pub fn standard_error(values: &[f64]) -> f64 {
    (variance(values) / (values.len() as f64 - 1.0)).sqrt()
}

/// Returns the quantile at `share`, interpolated between the two nearest values.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    let place = share * (values.len() as f64 - 1.0);
    let below = values[place.floor() as usize];
    let above = values[place.ceil() as usize];
    below + place.fract() * (above - below)
}
