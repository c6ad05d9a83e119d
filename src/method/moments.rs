//! The error that each format would leave in a module's output, from GPTQ on a sample of its rows.

use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, Mat, MatRef, Par};
use rayon::prelude::*;

use super::gptq::{Hessian, factor};
use super::trial::{Trial, sample_rows};
use crate::backend::gptq::GptqFactors;
use crate::error::Result;
use crate::format::Format;
use crate::runtime::{Multiplier, Observation};
use crate::tensor::Matrix;

/// The second moments of a module's input x.
pub struct Moments {
    mean_squares: Vec<f32>,
    factored: Option<Factored>,
}

struct Factored {
    /// The mean of x xᵀ.
    hessian: Hessian,
    factors: GptqFactors,
}

/// The mean squared error of each format, divided by the mean square of the weights.
pub struct FormatErrors {
    pub of_outputs: Vec<f64>,
    pub of_weights: Vec<f64>,
}

impl Moments {
    /// Returns moments that give every column the same importance.
    pub fn uniform(columns: usize) -> Self {
        Self { mean_squares: vec![1.0; columns], factored: None }
    }

    /// Pools the tokens of all the `members`, such as the experts of an MoE layer. The list must
    /// not be empty, and may have a Hessian only if it has one member.
    pub fn pooled(mut members: Vec<Observation>, multiplier: &Multiplier) -> Result<Self> {
        let tokens: usize = members.iter().map(|member| member.tokens).sum();
        let mean_square = |column: usize| {
            let sum: f64 = members.iter().map(|member| member.squares[column]).sum();
            (sum / tokens as f64) as f32
        };
        let mean_squares = (0..members[0].squares.len()).map(mean_square).collect();

        let mut hessian = Hessian { sums: std::mem::take(&mut members[0].hessian), tokens };
        if hessian.sums.is_empty() {
            return Ok(Self { mean_squares, factored: None });
        }
        hessian.sums.par_iter_mut().with_min_len(1 << 16).for_each(|sum| *sum /= tokens as f32);
        let factored =
            factor(&mut hessian, multiplier)?.map(|factors| Factored { hessian, factors });
        Ok(Self { mean_squares, factored })
    }

    /// Measures the errors of each format on a sample of the rows of `matrix`. `name` is for
    /// messages. A format that cannot hold the matrix gets infinite errors.
    pub fn errors(&self, name: &str, matrix: &Matrix, formats: &[Format]) -> Result<FormatErrors> {
        let weights = sample_rows(name, matrix)?;
        let trial = Trial {
            importance: Some(&self.mean_squares),
            prefers_high_effort: true,
            gptq: self.factored.as_ref().map(|factored| &factored.factors),
            ..Trial::new(&weights, matrix.columns)
        };
        let total = sum_of_squares(&weights);
        let of_format = |&format: &Format| match trial.errors(format) {
            Ok(errors) => {
                let of_outputs = self.output_error(&errors) * matrix.columns as f64 / total;
                (of_outputs, sum_of_squares(&errors) / total)
            }
            Err(_) => (f64::INFINITY, f64::INFINITY),
        };
        let (of_outputs, of_weights) = formats.par_iter().map(of_format).unzip();
        Ok(FormatErrors { of_outputs, of_weights })
    }

    /// Estimates the output error on unseen text: Σ e H eᵀ over the rows e of `errors`. With few
    /// tokens, GPTQ moves its errors into directions that those tokens miss, and the full H
    /// understates them. So for K columns, a share of K / (K + tokens) of the estimate uses only
    /// the diagonal of H.
    fn output_error(&self, errors: &[f32]) -> f64 {
        let columns = self.mean_squares.len();
        let by_column = errors.iter().zip(self.mean_squares.iter().cycle());
        let diagonal: f64 = by_column.map(|(error, mean)| f64::from(error * error * mean)).sum();
        let Some(Factored { hessian, .. }) = &self.factored else { return diagonal };

        let errors = MatRef::from_row_major_slice(errors, errors.len() / columns, columns);
        let lower = MatRef::from_row_major_slice(&hessian.sums, columns, columns);
        let mut products = Mat::zeros(errors.nrows(), columns);
        triangular::matmul(
            &mut products,
            BlockStructure::Rectangular,
            Accum::Replace,
            errors,
            BlockStructure::Rectangular,
            lower,
            BlockStructure::TriangularLower,
            1.0,
            Par::Seq,
        );
        let mut of_triangle = 0.0;
        faer::zip!(&products, errors)
            .for_each(|faer::unzip!(product, error)| of_triangle += f64::from(product * error));
        // Doubling the lower triangle counts the diagonal twice, so it is subtracted once.
        let whole = (2.0 * of_triangle - diagonal).max(0.0);
        let doubt = columns as f64 / (columns + hessian.tokens) as f64;
        (1.0 - doubt) * whole + doubt * diagonal
    }
}

fn sum_of_squares(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum()
}
