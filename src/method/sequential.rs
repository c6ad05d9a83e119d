//! Fits quantized weights so that, on the input of the partly quantized model (the student), they
//! give the source's output. This follows Qronos (Zhang et al., 2025) and QEP (Arai and Ichikawa,
//! 2025).
//!
//! With x̂ and the drift as in [`Drift`], and Ĥ the damped Hessian Σ x̂ x̂ᵀ, GPTQ runs on Ĥ and on
//!
//! ```text
//! V = W + α · Σ (the output's drift) x̂ᵀ · Ĥ⁻¹
//! ```
//!
//! in place of W. The blend α is chosen by the error on held-out tokens.

use std::sync::Arc;

use faer::{Accum, MatMut, MatRef};
use rayon::prelude::*;

use super::gptq::{Decomposition, Hessian};
use super::order::nested_order;
use super::trial::spread_rows;
use crate::backend::buffer::Buffer;
use crate::backend::gptq::GptqFactors;
use crate::error::Result;
use crate::format::Format;
use crate::runtime::{Drift, HeldOut, Multiplier, Operand};
use crate::tensor::Matrix;

/// How many rows of each matrix are sampled to choose the blend α.
const SAMPLE_ROWS: usize = 64;

/// The share of the best blend that is used. The held-out tokens are of the same kind as the rest,
/// and on other text the whole blend gives a worse model.
const CAUTION: f32 = 0.6;

/// A matrix of a group, and the format that it is to get.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: &'a str,
    pub matrix: &'a Matrix,
    pub to: Format,
}

/// How to encode the matrices of one group.
pub struct Fit {
    /// The order in which GPTQ takes the columns. The other fields have their columns in this
    /// order.
    pub order: Vec<usize>,
    pub gptq: Arc<GptqFactors>,
    correction: Correction,
    blend: f32,
}

/// Σ drift · x̂ᵀ · Ĥ⁻¹
enum Correction {
    None,
    /// The correction from the drift of the outputs, which is added to W. It has the shape of W.
    OfWeights(Buffer),
    /// The correction from the drift of the inputs, a square matrix C, of which W C is added to W.
    /// C is stored in bands of columns, each transposed.
    OfInputs {
        bands: Vec<Operand>,
        band_len: usize,
        multiplier: Multiplier,
    },
}

impl Fit {
    /// Factors the Hessian and chooses α, which is 0 without `may_blend`. Returns None if the
    /// inputs have overflowed.
    pub fn new(
        drift: Drift,
        subjects: &[Subject],
        may_blend: bool,
        multiplier: &Multiplier,
    ) -> Result<Option<Self>> {
        let Drift { inputs, is_of_outputs, mut cross, held_out } = drift;
        let importance: Vec<_> = inputs.squares.iter().map(|&sum| sum as f32).collect();
        let formats: Vec<_> = subjects.iter().map(|subject| subject.to).collect();
        let order = nested_order(&importance, &formats);

        let mut hessian = Hessian { sums: inputs.hessian, tokens: inputs.tokens };
        let decomposition = Decomposition::new(&mut hessian, &order, multiplier)?;
        let Some(decomposition) = decomposition else { return Ok(None) };
        drop(hessian);

        let mut correction = Correction::None;
        // Before the first quantized module, nothing has drifted.
        if may_blend && !held_out.inputs.is_empty() && cross.iter().any(|&sum| sum != 0.0) {
            reorder_columns(&mut cross, &order);
            decomposition.solve(&mut cross)?;
            correction = Correction::new(cross, is_of_outputs, order.len(), multiplier);
        }
        let blend = correction.best_blend(subjects, held_out, &order)?.min(1.0) * CAUTION;
        let fit = |factors: GptqFactors| Self { order, gptq: factors.into(), correction, blend };
        Ok(decomposition.into_factors().map(fit))
    }

    /// Replaces `weights`, the rows of W from `first_row` on, with the same rows of V, with their
    /// columns in GPTQ's order.
    pub fn correct(&self, weights: &mut [f32], first_row: usize) -> Result<()> {
        let columns = self.order.len();
        let rows = Vec::from_iter(first_row..first_row + weights.len() / columns);
        let change = if self.blend > 0.0 { self.correction.of_rows(weights, &rows)? } else { None };
        reorder_columns(weights, &self.order);
        if let Some(change) = change {
            let rows = weights.par_chunks_mut(columns).zip(change.par_chunks(columns));
            rows.for_each(|(row, change)| {
                for (weight, change) in row.iter_mut().zip(change) {
                    *weight += self.blend * change;
                }
            });
        }
        Ok(())
    }
}

impl Correction {
    fn new(solved: Buffer, is_of_outputs: bool, columns: usize, multiplier: &Multiplier) -> Self {
        if is_of_outputs {
            return Self::OfWeights(solved);
        }
        let band_len = multiplier.rows_at_once(columns);
        let band = |first: usize| {
            let band = matrix_of(&solved, columns).subcols(first, band_len.min(columns - first));
            multiplier.operand(band.transpose())
        };
        let bands = (0..columns).step_by(band_len).map(band).collect();
        Self::OfInputs { bands, band_len, multiplier: multiplier.clone() }
    }

    /// Returns the correction at α = 1 for some `rows` of W, whose values are `weights`.
    fn of_rows(&self, weights: &[f32], rows: &[usize]) -> Result<Option<Buffer>> {
        let columns = weights.len() / rows.len();
        let mut change = Buffer::unfilled(weights.len());
        match self {
            Self::None => return Ok(None),
            Self::OfWeights(all) => {
                for (change, row) in change.chunks_mut(columns).zip(rows) {
                    change.copy_from_slice(&all[row * columns..][..columns]);
                }
            }
            Self::OfInputs { bands, band_len, multiplier } => {
                let step = band_len * columns;
                for (weights, change) in weights.chunks(step).zip(change.chunks_mut(step)) {
                    let rows = weights.len() / columns;
                    let weights = multiplier.operand(matrix_of(weights, columns));
                    let mut change = MatMut::from_row_major_slice_mut(change, rows, columns);
                    for (first, band) in (0..).step_by(*band_len).zip(bands) {
                        let part =
                            change.as_mut().subcols_mut(first, (columns - first).min(*band_len));
                        multiplier.multiply(
                            part,
                            Accum::Replace,
                            &[[weights.from(0), band.from(0)]],
                        )?;
                    }
                }
            }
        }
        Ok(Some(change))
    }

    /// Finds by least squares the blend α ≥ 0 that cancels the most drift on the held-out tokens.
    fn best_blend(
        &self,
        subjects: &[Subject],
        mut held_out: HeldOut,
        order: &[usize],
    ) -> Result<f32> {
        let columns = order.len();
        let tokens = held_out.inputs.len() / columns;
        reorder_columns(&mut held_out.inputs, order);
        let mut undone = Vec::new();
        let mut drifts = Vec::new();
        for &Subject { name, matrix, .. } in subjects {
            let rows = spread_rows(matrix.rows, SAMPLE_ROWS.min(matrix.rows));
            let weights = matrix.clone().reordered(rows.clone().into()).read_all(name)?;
            let Some(change) = self.of_rows(&weights, &rows)? else { return Ok(0.0) };
            // `undone` and `drifts` both get one value for each sampled row and held-out token.
            undone.extend(product(&change, &held_out.inputs, columns)?);
            if let Self::OfWeights(_) = self {
                let outputs = held_out.drifts.len() / tokens;
                drifts.extend(
                    rows.iter().flat_map(|&row| held_out.drifts[row..].iter().step_by(outputs)),
                );
            } else {
                drifts.extend(product(&weights, &held_out.drifts, columns)?);
            }
        }
        let best = (dot(&undone, &drifts) / dot(&undone, &undone)) as f32;
        // `max` also turns the NaN of 0 / 0 into 0.
        Ok(best.max(0.0))
    }
}

fn reorder_columns(rows: &mut [f32], order: &[usize]) {
    rows.par_chunks_mut(order.len()).for_each_init(Vec::new, |before, row| {
        row.clone_into(before);
        for (value, &column) in row.iter_mut().zip(order) {
            *value = before[column];
        }
    });
}

fn matrix_of(values: &[f32], columns: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / columns, columns)
}

/// Computes A Bᵀ on the host, for two small matrices with this many `columns`.
fn product(a: &[f32], b: &[f32], columns: usize) -> Result<Vec<f32>> {
    let [a, b] = [a, b].map(|values| matrix_of(values, columns));
    let mut sums = vec![0.0; a.nrows() * b.nrows()];
    let all = MatMut::from_row_major_slice_mut(&mut sums, a.nrows(), b.nrows());
    let [a, b] = [a, b].map(|matrix| Multiplier::HOST.operand(matrix));
    Multiplier::HOST.multiply(all, Accum::Replace, &[[a.from(0), b.from(0)]])?;
    Ok(sums)
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
