//! How far two sets of numbers are apart.

use std::iter::Sum;

use serde::Serialize;

use crate::backend::cpu::Cpu;

/// How far quantized weights are from their source.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The root mean square of the errors, divided by that of the source.
    pub relative_rms: f64,
    /// The largest error of any one weight.
    pub largest: f64,
    /// The cosine similarity of the source and the quantized weights, each taken as one vector.
    pub cosine: f64,
    /// Like `relative_rms`, with each square weighed by the imatrix, where that has an entry.
    pub weighted: Option<f64>,
}

/// Sums of squares.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    source: f64,
    other: f64,
    error: f64,
    weighted_source: f64,
    weighted_error: f64,
    largest_error: f64,
}

impl Sums {
    pub fn of_row(cpu: Cpu, source: &[f32], other: &[f32], importance: Option<&[f32]>) -> Self {
        let [source, other, error, weighted_source, weighted_error, largest_error] =
            cpu.differences(source, other, importance);
        Self { source, other, error, weighted_source, weighted_error, largest_error }
    }

    pub fn are_finite(&self) -> bool {
        (self.source + self.other).is_finite()
    }

    pub fn difference(self) -> Difference {
        let norms = (self.source * self.other).sqrt();
        let product = (self.source + self.other - self.error) / 2.0;
        // A relative error is undefined if the source is all zeros, so any difference then counts
        // as an error of 1.
        let any_error = f64::from(self.error > 0.0);
        Difference {
            relative_rms: relative(self.error, self.source).unwrap_or(any_error),
            largest: self.largest_error,
            cosine: if norms > 0.0 { (product / norms).clamp(-1.0, 1.0) } else { 1.0 - any_error },
            weighted: relative(self.weighted_error, self.weighted_source),
        }
    }
}

fn relative(error: f64, source: f64) -> Option<f64> {
    (source > 0.0).then(|| (error / source).sqrt())
}

impl Sum for Sums {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, part| Self {
            source: total.source + part.source,
            other: total.other + part.other,
            error: total.error + part.error,
            weighted_source: total.weighted_source + part.weighted_source,
            weighted_error: total.weighted_error + part.weighted_error,
            largest_error: total.largest_error.max(part.largest_error),
        })
    }
}
