//! How far two sets of numbers are apart.

use std::array::from_fn;
use std::iter::Sum;

use serde::Serialize;

/// How far quantized weights are from their source.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The root mean square of the errors, over that of the source.
    pub relative_rms: f64,
    /// The largest error of any one weight.
    pub largest: f64,
    /// The cosine between the two, each taken as one vector.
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
    pub fn of_row(source: &[f32], other: &[f32], importance: Option<&[f32]>) -> Self {
        let errors: Vec<_> = source.iter().zip(other).map(|(x, y)| (x - y).abs()).collect();
        let squares = |values| sum_over(values, values, |x, _| x * x);
        let weighted = |values| importance.map_or(0.0, |it| sum_over(values, it, |x, w| w * x * x));
        // Floats that are not negative order as their bits do.
        let largest_bits = errors.iter().map(|error| error.to_bits()).max().unwrap_or(0);
        Self {
            source: squares(source),
            other: squares(other),
            error: squares(&errors),
            weighted_source: weighted(source),
            weighted_error: weighted(&errors),
            largest_error: f32::from_bits(largest_bits).into(),
        }
    }

    pub fn difference(self) -> Difference {
        let norms = (self.source * self.other).sqrt();
        let product = (self.source + self.other - self.error) / 2.0;
        // Against a source of zeros, anything but zeros is wholly wrong.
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

/// Several running sums, so that the compiler is free to use vectors.
fn sum_over(first: &[f32], second: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let term = |(a, b): (&f32, &f32)| term((*a).into(), (*b).into());
    let ((first, first_rest), (second, second_rest)) = (first.as_chunks(), second.as_chunks());
    let add = |sums: [f64; 8], (a, b): (&[f32; 8], &[f32; 8])| {
        from_fn(|lane| sums[lane] + term((&a[lane], &b[lane])))
    };
    let sums = first.iter().zip(second).fold([0.0; 8], add);
    sums.into_iter().chain(first_rest.iter().zip(second_rest).map(term)).sum()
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
