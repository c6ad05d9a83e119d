//! Fits quantized weights to the source's output from the student's input, as in Qronos (Zhang et al.,
//! 2025) and QEP (Arai and Ichikawa, 2025).
//!
//! With x̂ and the drift as in [`Drift`], and Ĥ the damped Hessian Σ x̂ x̂ᵀ, GPTQ runs on Ĥ and on
//!
//! ```text
//! V = W + α · Σ (the output's drift) x̂ᵀ · Ĥ⁻¹
//! ```
//!
//! in place of W. The blend α and the damping are chosen by the error on held-out tokens.

use std::sync::Arc;

use faer::MatRef;
use rayon::prelude::*;

use super::gptq::Decomposition;
use super::order::nested_order;
use super::trial::{Trial, spread_rows};
use crate::backend::cpu::{Cpu, LANES};
use crate::backend::gptq::GptqFactors;
use crate::error::Result;
use crate::format::Format;
use crate::runtime::Drift;
use crate::tensor::Matrix;

/// The rows of each matrix on which a damping is tried.
const SAMPLE_ROWS: usize = 32;

/// Times that of plain GPTQ. With no held-out tokens to judge by, the last is taken.
const DAMPINGS: [f32; 2] = [1.5, 3.0];

/// α is this share of the blend that is best for the layer alone. More gives a worse model.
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
    /// The order in which GPTQ takes the columns. The other fields have their columns in it.
    pub order: Vec<usize>,
    pub gptq: Arc<GptqFactors>,
    /// α · Σ drift · x̂ᵀ · Ĥ⁻¹, or nothing if α is 0.
    correction: Vec<f32>,
    /// Whether the drift is that of the output already, or has to be multiplied by W.
    is_of_outputs: bool,
}

/// Some rows of the group's matrices, and the held-out tokens.
struct Validation {
    columns: usize,
    weights: Vec<f32>,
    bands: Vec<EncodedBand>,
    /// Σ (the output's drift) x̂ᵀ, for each of the rows.
    cross: Vec<f32>,
    /// The x̂ of each token.
    inputs: Vec<f32>,
    /// For each of the rows, its output's drift at each token.
    drifts: Vec<f32>,
}

/// Rows that are encoded together.
struct EncodedBand {
    rows: usize,
    to: Format,
}

struct Candidate {
    damping: f32,
    blend: f32,
    /// The sum of the squared errors that it leaves on the held-out tokens.
    error: f64,
}

impl Fit {
    /// Without `may_blend`, α is 0. None if the inputs have overflowed.
    pub fn new(drift: Drift, subjects: &[Subject], may_blend: bool) -> Result<Option<Self>> {
        let importance: Vec<_> = drift.inputs.squares.iter().map(|&sum| sum as f32).collect();
        let formats: Vec<_> = subjects.iter().map(|subject| subject.to).collect();
        let order = nested_order(&importance, &formats);
        let validation = Validation::new(&drift, subjects, &order)?;

        let Drift { inputs, is_of_outputs, cross: mut correction, .. } = drift;
        let hessian = Triangle::new(inputs.hessian, &order);
        let decompose = |damping| Decomposition::new(hessian.square(), inputs.tokens, damping);
        let try_damping = |damping| validation.candidate(damping, decompose(damping)?, may_blend);
        let candidates = DAMPINGS.into_iter().filter_map(try_damping);
        let best = candidates.min_by(|a, b| a.error.total_cmp(&b.error));
        let Candidate { damping, blend, .. } =
            best.unwrap_or(Candidate { damping: DAMPINGS[1], blend: 0.0, error: 0.0 });

        let Some(decomposition) = decompose(damping) else { return Ok(None) };
        drop(hessian);
        if blend == 0.0 {
            correction.clear();
        }
        reorder_columns(&mut correction, &order);
        decomposition.solve(&mut correction);
        correction.par_iter_mut().for_each(|value| *value *= blend);
        let fit =
            |factors: GptqFactors| Self { order, gptq: factors.into(), correction, is_of_outputs };
        Ok(decomposition.into_factors().map(fit))
    }

    /// V, for the rows of W from `first_row` on.
    pub fn target(&self, mut weights: Vec<f32>, first_row: usize) -> Vec<f32> {
        let columns = self.order.len();
        let change = if self.correction.is_empty() {
            &[][..]
        } else if self.is_of_outputs {
            &self.correction[first_row * columns..]
        } else {
            &product(rows(&weights, columns), rows(&self.correction, columns).transpose())
        };
        reorder_columns(&mut weights, &self.order);
        for (weight, change) in weights.iter_mut().zip(change) {
            *weight += change;
        }
        weights
    }
}

impl Validation {
    /// Its columns are put in `order`.
    fn new(drift: &Drift, subjects: &[Subject], order: &[usize]) -> Result<Self> {
        let columns = order.len();
        let mut validation = Self {
            columns,
            weights: Vec::new(),
            bands: Vec::new(),
            cross: Vec::new(),
            inputs: drift.held_out.inputs.clone(),
            drifts: Vec::new(),
        };
        let held_out = &drift.held_out.drifts;
        for &Subject { name, matrix, to } in subjects {
            let chosen = spread_rows(matrix.rows, SAMPLE_ROWS.min(matrix.rows));
            let weights = matrix.clone().reordered(chosen.clone().into()).read_all(name)?;
            if drift.is_of_outputs {
                for &row in &chosen {
                    validation.cross.extend(&drift.cross[row * columns..][..columns]);
                    validation.drifts.extend(held_out.iter().skip(row).step_by(matrix.rows));
                }
            } else {
                let weights = rows(&weights, columns);
                validation.cross.extend(product(weights, rows(&drift.cross, columns).transpose()));
                validation.drifts.extend(product(weights, rows(held_out, columns)));
            }
            validation
                .bands
                .extend(chosen.chunks(LANES).map(|band| EncodedBand { rows: band.len(), to }));
            validation.weights.extend(weights);
        }
        for values in [&mut validation.weights, &mut validation.cross, &mut validation.inputs] {
            reorder_columns(values, order);
        }
        Ok(validation)
    }

    /// With the best blend for this `damping`, which `hessian` has. None if it cannot be judged.
    fn candidate(
        &self,
        damping: f32,
        hessian: Decomposition,
        may_blend: bool,
    ) -> Option<Candidate> {
        if self.inputs.is_empty() {
            return None;
        }
        let columns = self.columns;
        let outputs_of =
            |weights: &[f32]| product(rows(weights, columns), rows(&self.inputs, columns));

        // Least squares: how much of the whole correction undoes most of the held-out drift.
        let mut change = self.cross.clone();
        hessian.solve(&mut change);
        let undone = outputs_of(&change);
        let best = (dot(&undone, &self.drifts) / dot(&undone, &undone)) as f32;
        let blend = if may_blend && best > 0.0 { best.min(1.0) * CAUTION } else { 0.0 };

        let mut target = self.weights.clone();
        for (weight, change) in target.iter_mut().zip(&change) {
            *weight += blend * change;
        }
        let rounding = outputs_of(&self.rounding_errors(&target, &hessian.into_factors()?)?);
        let error_at = |at: usize| self.drifts[at] - blend * undone[at] + rounding[at];
        let errors: Vec<_> = (0..rounding.len()).map(error_at).collect();
        let error = dot(&errors, &errors);
        error.is_finite().then_some(Candidate { damping, blend, error })
    }

    /// Each of the `weights` minus what GPTQ makes of it.
    fn rounding_errors(&self, mut weights: &[f32], gptq: &GptqFactors) -> Option<Vec<f32>> {
        let mut trials = Vec::new();
        for band in &self.bands {
            let rows = weights.split_off(..band.rows * self.columns)?;
            trials.push((Trial { gptq: Some(gptq), ..Trial::new(rows, self.columns) }, band.to));
        }
        let errors = trials.par_iter().map(|(trial, to)| trial.errors(*to).ok());
        Some(errors.collect::<Option<Vec<_>>>()?.concat())
    }
}

/// A symmetric matrix in half the memory.
struct Triangle(Vec<Vec<f32>>);

impl Triangle {
    /// `square` has its lower triangle. Both its rows and its columns are put in `order`.
    fn new(square: Vec<f32>, order: &[usize]) -> Self {
        let entry = |i: usize, j: usize| square[i.max(j) * order.len() + i.min(j)];
        let row = |k: usize| order[..=k].iter().map(|&j| entry(order[k], j)).collect();
        Self((0..order.len()).into_par_iter().map(row).collect())
    }

    fn square(&self) -> Vec<f32> {
        let side = self.0.len();
        let mut square = vec![0.0; side * side];
        let rows = square.par_chunks_mut(side).zip(&self.0);
        rows.for_each(|(whole, lower)| whole[..lower.len()].copy_from_slice(lower));
        square
    }
}

fn reorder_columns(rows: &mut [f32], order: &[usize]) {
    rows.par_chunks_mut(order.len()).for_each(|row| {
        let before = row.to_vec();
        for (value, &column) in row.iter_mut().zip(order) {
            *value = before[column];
        }
    });
}

fn rows(values: &[f32], columns: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / columns, columns)
}

/// A Bᵀ
fn product(a: MatRef<f32>, b: MatRef<f32>) -> Vec<f32> {
    if b.nrows() == 0 { Vec::new() } else { Cpu::detect().product(a, b) }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
