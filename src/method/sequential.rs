//! Fits quantized weights to the source's output from the student's input, as in Qronos (Zhang et al.,
//! 2025) and QEP (Arai and Ichikawa, 2025).
//!
//! With x̂ and the drift as in [`Drift`], and Ĥ the damped Σ x̂ x̂ᵀ, GPTQ runs on Ĥ and on
//!
//! ```text
//! V = W + α · Σ (what the output lacks) x̂ᵀ · Ĥ⁻¹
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
use crate::runtime::{Drift, Observation};
use crate::tensor::Matrix;

/// The rows of each matrix on which a damping is tried.
const SAMPLE_ROWS: usize = 32;

/// Times that of plain GPTQ.
const DAMPINGS: [f32; 2] = [1.5, 3.0];

/// The share that is taken of the blend which is best for the layer alone. More gives a worse model.
const CAUTION: f32 = 0.6;

/// A matrix of a group, and its format to be.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: &'a str,
    pub matrix: &'a Matrix,
    pub to: Format,
}

/// How to encode the matrices of one group. All but `order` has its columns in that order.
pub struct Fit {
    pub order: Vec<usize>,
    pub gptq: Arc<GptqFactors>,
    /// α · Σ drift · x̂ᵀ · Ĥ⁻¹, or nothing if α is 0.
    correction: Vec<f32>,
    is_of_outputs: bool,
}

/// Some rows of the group's matrices.
struct Sample {
    weights: Vec<f32>,
    formats: Vec<(Format, usize)>,
    /// Σ (what the output lacks) x̂ᵀ
    pull: Vec<f32>,
    /// What each output lacks for each held-out token.
    lacking: Vec<f32>,
}

impl Fit {
    /// A matrix that is also an embedding has to stay as it is, and so does not `blend`. None if the
    /// inputs have overflowed.
    pub fn new(drift: Drift, subjects: &[Subject], blends: bool) -> Result<Option<Self>> {
        let (columns, tokens) = (drift.inputs.squares.len(), drift.inputs.tokens);
        let importance: Vec<_> = drift.inputs.squares.iter().map(|&it| it as f32).collect();
        let order = nested_order(&importance, &Vec::from_iter(subjects.iter().map(|it| it.to)));
        let mut sample = Sample::new(&drift, subjects)?;
        let Drift {
            inputs: Observation { hessian, .. },
            mut cross,
            held_out: [mut inputs, _],
            is_of_outputs,
        } = drift;
        for rows in [&mut sample.weights, &mut sample.pull, &mut cross, &mut inputs] {
            reorder(rows, &order);
        }
        let triangle = Triangle::new(hessian, &order);
        let decompose = |damping| Decomposition::new(triangle.square(), tokens, damping);

        let try_damping = |damping: f32| {
            let (blend, error) =
                sample.best_blend(decompose(damping)?, &inputs, columns, blends)?;
            Some((damping, blend, error)).filter(|_| error.is_finite())
        };
        let tried = DAMPINGS.into_iter().filter_map(try_damping);
        let (damping, blend, _) =
            tried.min_by(|a, b| a.2.total_cmp(&b.2)).unwrap_or((DAMPINGS[1], 0.0, 0.0));
        let Some(decomposition) = decompose(damping) else { return Ok(None) };
        drop(triangle);
        cross.truncate(if blend > 0.0 { cross.len() } else { 0 });
        decomposition.solve(&mut cross);
        cross.par_iter_mut().for_each(|it| *it *= blend);
        Ok(decomposition.into_factors().map(|it| Self {
            order,
            gptq: it.into(),
            correction: cross,
            is_of_outputs,
        }))
    }

    /// V, for the rows of W from `first` on.
    pub fn target(&self, mut weights: Vec<f32>, first: usize) -> Vec<f32> {
        let columns = self.order.len();
        let change = match self.is_of_outputs {
            _ if self.correction.is_empty() => &[][..],
            true => &self.correction[first * columns..],
            false => &product(rows(&weights, columns), rows(&self.correction, columns).transpose()),
        };
        reorder(&mut weights, &self.order);
        weights.iter_mut().zip(change).for_each(|(it, change)| *it += change);
        weights
    }
}

impl Sample {
    fn new(drift: &Drift, subjects: &[Subject]) -> Result<Self> {
        let (columns, Drift { cross, held_out: [_, held_out], .. }) =
            (drift.inputs.squares.len(), drift);
        let mut sample = Self {
            weights: Vec::new(),
            formats: Vec::new(),
            pull: Vec::new(),
            lacking: Vec::new(),
        };
        for Subject { name, matrix, to } in subjects {
            let chosen = spread_rows(matrix.rows, SAMPLE_ROWS.min(matrix.rows));
            let weights = Matrix::clone(matrix).reordered(chosen.clone().into()).read_all(name)?;
            if drift.is_of_outputs {
                sample
                    .pull
                    .extend(chosen.iter().flat_map(|row| &cross[row * columns..][..columns]));
                sample.lacking.extend(
                    chosen.iter().flat_map(|&row| held_out.iter().skip(row).step_by(matrix.rows)),
                );
            } else {
                sample
                    .pull
                    .extend(product(rows(&weights, columns), rows(cross, columns).transpose()));
                sample.lacking.extend(product(rows(&weights, columns), rows(held_out, columns)));
            }
            sample.formats.extend(chosen.chunks(LANES).map(|band| (*to, band.len())));
            sample.weights.extend(weights);
        }
        Ok(sample)
    }

    /// The blend for this damping, and the error that is then left over the held-out `inputs`.
    fn best_blend(
        &self,
        hessian: Decomposition,
        inputs: &[f32],
        columns: usize,
        blends: bool,
    ) -> Option<(f32, f64)> {
        if inputs.is_empty() {
            return None;
        }
        let outputs = |weights: &[f32]| product(rows(weights, columns), rows(inputs, columns));
        let mut change = self.pull.clone();
        hessian.solve(&mut change);
        let gained = outputs(&change);
        let best = (dot(&gained, &self.lacking) / dot(&gained, &gained)) as f32;
        let blend = if blends && best > 0.0 { best.min(1.0) * CAUTION } else { 0.0 };

        let (gptq, mut target) = (hessian.into_factors()?, self.weights.clone());
        target.iter_mut().zip(&change).for_each(|(it, change)| *it += blend * change);
        let mut rest = &target[..];
        let bands: Vec<_> = self
            .formats
            .iter()
            .filter_map(|&(to, rows)| Some((to, rest.split_off(..rows * columns)?)))
            .collect();
        let errors = bands
            .par_iter()
            .map(|&(to, band)| Trial { gptq: Some(&gptq), ..Trial::new(band, columns) }.errors(to));
        let lost = outputs(&errors.collect::<Result<Vec<_>, _>>().ok()?.concat());
        let left: Vec<_> =
            (0..lost.len()).map(|at| self.lacking[at] - blend * gained[at] + lost[at]).collect();
        Some((blend, dot(&left, &left)))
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
        let mut square = vec![0.0; self.0.len().pow(2)];
        square
            .par_chunks_mut(self.0.len())
            .zip(&self.0)
            .for_each(|(to, row)| to[..row.len()].copy_from_slice(row));
        square
    }
}

fn reorder(rows: &mut [f32], order: &[usize]) {
    rows.par_chunks_mut(order.len()).for_each(|row| {
        let own = row.to_vec();
        row.iter_mut().zip(order).for_each(|(to, &from)| *to = own[from]);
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
