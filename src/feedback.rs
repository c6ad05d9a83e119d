//! Error feedback, as in GPTQ: later columns make up for the rounding of earlier ones.
//!
//! With the moments of a layer's inputs factored as H = (I + A) D (I + A)ᵀ, where A is strictly
//! upper triangular, the error of the layer's output is least if column k is rounded from
//! W[k] + Σ E[j] A[j, k], over the errors E = W − Q of the columns before it. What is then still
//! lost in column k costs D[k]. Between blocks that sum is a matrix product; within a block, a
//! kernel passes each error on by the block's own (I + A)⁻¹, so that it can fit its scales to values
//! that are already corrected.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::ldlt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_inverse::invert_unit_upper_triangular;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::chunk::{BadWeight, Chunk, ChunkEncoder, Search};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::format::Format;

/// Products are always cut into this many rows, so that their rounding does not depend on how the
/// rows were shared out.
pub const ROW_STEP: usize = 128;

/// Every block length divides this.
const LONGEST_BLOCK: usize = 256;

/// What is added to the diagonal: this share of its mean, and of each entry this share for as many
/// columns as there are tokens.
const DAMPING: f32 = 0.01;
const DOUBT: f32 = 0.25;

pub struct Feedback {
    columns: usize,
    /// Row k starts with column k of A.
    shares: Vec<f32>,
    /// (I + A)⁻¹ for each longest block. That of a shorter one lies on its diagonal.
    inverses: Vec<f32>,
    /// D, padded to whole blocks.
    costs: Vec<f32>,
}

impl Feedback {
    /// `moments` is square, and only its lower triangle is read. The result is none unless that
    /// is positive definite once it is damped.
    pub fn new(mut moments: Vec<f32>, tokens: usize) -> Option<Self> {
        let columns = moments.len().isqrt();
        damp(&mut moments, columns, tokens);

        // Backwards and column by column, the usual factorization is the one that is wanted.
        moments.reverse();
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(
            columns,
            Par::rayon(0),
            Default::default(),
        ));
        let matrix = MatMut::from_column_major_slice_mut(&mut moments, columns, columns);
        let stack = MemStack::new(&mut scratch);
        cholesky_in_place(matrix, Default::default(), Par::rayon(0), stack, Default::default())
            .ok()?;
        moments.reverse();

        let mut costs: Vec<_> = moments.iter().step_by(columns + 1).copied().collect();
        if !costs.iter().all(|cost| cost.is_normal() && *cost > 0.0) {
            return None;
        }
        costs.resize(columns.next_multiple_of(LONGEST_BLOCK), 0.0);
        let mut inverses = vec![0.0; costs.len() * LONGEST_BLOCK];
        let factor = MatRef::from_column_major_slice(&moments, columns, columns);
        inverses.par_chunks_mut(LONGEST_BLOCK.pow(2)).enumerate().for_each(|(index, inverse)| {
            let first = index * LONGEST_BLOCK;
            let len = LONGEST_BLOCK.min(columns - first);
            inverse.iter_mut().step_by(LONGEST_BLOCK + 1).for_each(|one| *one = 1.0);
            let inverse = MatMut::from_row_major_slice_mut(inverse, LONGEST_BLOCK, LONGEST_BLOCK);
            let block = factor.submatrix(first, first, len, len);
            invert_unit_upper_triangular(inverse.submatrix_mut(0, 0, len, len), block, Par::Seq);
        });
        Some(Self { columns, shares: moments, inverses, costs })
    }

    /// Has `backend` encode the chunk one block of columns at a time.
    pub fn encode(
        &self,
        cpu: Cpu,
        chunk: Chunk,
        output: &mut [u8],
        mut backend: impl ChunkEncoder,
    ) -> Result<Result<(), BadWeight>> {
        let (Chunk { to, columns, .. }, len) = (chunk, chunk.to.layout().block_len);
        // Each weight, until its error takes its place.
        let mut errors = vec![0.0; chunk.rows() * columns];
        let decoded = cpu.decode(chunk.from, chunk.bytes, &mut errors);
        let scales = || {
            if chunk.lacks_outer_scales() {
                cpu.outer_scales(chunk)
            } else {
                Ok(chunk.row_scales.into())
            }
        };
        let row_scales = match decoded.and_then(|()| scales()) {
            Ok(row_scales) => row_scales,
            Err(bad_weight) => return Ok(Err(bad_weight)),
        };

        let mut values = vec![0.0; chunk.rows() * len];
        let mut blocks = vec![0; to.bytes_for(values.len())];
        for first in (0..columns).step_by(len) {
            let inverse = self.inverse(first, len);
            let tiles =
                values.par_chunks_mut(ROW_STEP * len).zip(errors.par_chunks(ROW_STEP * columns));
            tiles.for_each(|(values, errors)| self.correct(values, errors, first, &inverse));
            let block = Chunk {
                importance: Some(&self.costs[first..][..len]),
                row_scales: &row_scales,
                search: Search::Feedback,
                feedback: Some(&inverse),
                ..Chunk::new(bytemuck::cast_slice(&values), Format::F32, to, len)
            };
            let encoded = backend(block, &mut blocks)?;
            if let Err(bad_weight) = encoded.and_then(|()| cpu.decode(to, &blocks, &mut values)) {
                return Ok(Err(bad_weight));
            }
            for (row, stored) in errors.chunks_mut(columns).zip(values.chunks(len)) {
                row[first..].iter_mut().zip(stored).for_each(|(weight, stored)| *weight -= stored);
            }
            for (row, block) in
                output.chunks_mut(chunk.encoded_row_bytes()).zip(blocks.chunks(to.bytes_for(len)))
            {
                row[to.bytes_for(first)..][..block.len()].copy_from_slice(block);
            }
        }
        Ok(Ok(()))
    }

    fn inverse(&self, first: usize, len: usize) -> Vec<f32> {
        let rows = self.inverses.chunks(LONGEST_BLOCK).skip(first).take(len);
        rows.flat_map(|row| &row[first % LONGEST_BLOCK..][..len]).copied().collect()
    }

    /// Fills `values` with the block from column `first` on, corrected for the errors before it.
    fn correct(&self, values: &mut [f32], errors: &[f32], first: usize, inverse: &[f32]) {
        let len = inverse.len().isqrt();
        let (rows, width) = (values.len() / len, len.min(self.columns - first));
        let errors = MatRef::from_row_major_slice(errors, rows, errors.len() / rows);
        let mut values = MatMut::from_row_major_slice_mut(values, rows, len);
        values.copy_from(errors.subcols(first, len));

        let shares = MatRef::from_column_major_slice(&self.shares, self.columns, self.columns);
        let mut owed = faer::Mat::zeros(rows, width);
        let shares = shares.submatrix(0, first, first, width);
        matmul(&mut owed, Accum::Replace, errors.subcols(0, first), shares, 1.0, Par::Seq);
        let inverse = MatRef::from_row_major_slice(inverse, len, len).subrows(0, width);
        matmul(values, Accum::Add, &owed, inverse, 1.0, Par::Seq);
    }
}

/// Moments from few tokens are mostly noise off their diagonal, so that is trusted the less, the
/// fewer tokens there are for each column. They also get a mean diagonal of 1.
fn damp(moments: &mut [f32], columns: usize, tokens: usize) {
    let mean = moments.iter().step_by(columns + 1).map(|it| it / columns as f32).sum::<f32>();
    let scale = if mean.is_normal() { 1.0 / mean.abs() } else { 0.0 };
    moments.par_iter_mut().with_min_len(1 << 16).for_each(|moment| *moment *= scale);
    let doubt = DOUBT * columns as f32 / tokens.max(1) as f32;
    moments.iter_mut().step_by(columns + 1).for_each(|it| *it += *it * doubt + DAMPING);
}

#[cfg(test)]
mod tests {
    use faer::Mat;

    use super::*;
    use crate::format::{Code, Precision, Rounded, Scaling};
    use crate::synthetic;

    const ROWS: usize = 20;
    const COLUMNS: usize = 320;

    /// GPTQ as its paper states it: after each column, H⁻¹ loses that row and column.
    fn by_definition(mut row: Vec<f64>, mut inverse: Mat<f64>, scale: f64) -> Vec<f64> {
        for i in 0..COLUMNS {
            let rounded = (row[i] / scale).round_ties_even().clamp(-8.0, 7.0) * scale;
            let error = (row[i] - rounded) / inverse[(i, i)];
            (i..COLUMNS).for_each(|k| row[k] -= error * inverse[(i, k)]);
            eliminate(&mut inverse, i, i + 1..COLUMNS);
        }
        row
    }

    fn eliminate(matrix: &mut Mat<f64>, pivot: usize, rows: impl Iterator<Item = usize>) {
        for row in rows {
            let share = matrix[(row, pivot)] / matrix[(pivot, pivot)];
            (pivot..matrix.ncols()).for_each(|k| matrix[(row, k)] -= share * matrix[(pivot, k)]);
        }
    }

    fn invert(matrix: &[f32]) -> Mat<f64> {
        let beside_identity = |i: usize, k: usize| {
            if k < COLUMNS {
                f64::from(matrix[i * COLUMNS + k])
            } else {
                f64::from(k - COLUMNS == i)
            }
        };
        let mut both = Mat::from_fn(COLUMNS, 2 * COLUMNS, beside_identity);
        (0..COLUMNS).for_each(|pivot| {
            eliminate(&mut both, pivot, (0..COLUMNS).filter(|&row| row != pivot))
        });
        Mat::from_fn(COLUMNS, COLUMNS, |i, k| both[(i, COLUMNS + k)] / both[(i, i)])
    }

    #[test]
    fn blocks_and_products_give_what_gptq_gives_column_by_column() {
        // Neighbouring inputs are much alike, and their sizes differ.
        let sizes = synthetic::importance(0, COLUMNS);
        let moment = |i: usize, k: usize| {
            0.9f32.powi(i.abs_diff(k) as i32) * (sizes[i] * sizes[k]).powf(0.25)
        };
        let mut moments: Vec<_> =
            (0..COLUMNS * COLUMNS).map(|at| moment(at / COLUMNS, at % COLUMNS)).collect();
        let feedback = Feedback::new(moments.clone(), 4096).unwrap();
        damp(&mut moments, COLUMNS, 4096);
        let inverse = invert(&moments);

        let code = Code::int(4, true, true);
        let to = Format::Rounded(Rounded {
            code,
            scaling: Scaling::Row,
            precision: Precision::F32,
            ascend: false,
        });
        let (cpu, weights) = (Cpu::detect(), synthetic::weights(0, ROWS * COLUMNS));
        let chunk = Chunk::new(bytemuck::cast_slice(&weights), Format::F32, to, COLUMNS);
        let (mut encoded, mut found) = (vec![0; chunk.encoded_bytes()], weights.clone());
        feedback
            .encode(cpu, chunk, &mut encoded, |chunk, output| Ok(cpu.encode(chunk, output)))
            .unwrap()
            .unwrap();
        cpu.decode(to, &encoded, &mut found).unwrap();

        let rows = weights
            .chunks(COLUMNS)
            .zip(found.chunks(COLUMNS))
            .zip(cpu.outer_scales(chunk).unwrap());
        let agreeing = rows.filter(|((row, found), scale)| {
            let expected = by_definition(
                row.iter().map(|&it| it.into()).collect(),
                inverse.clone(),
                scale.scale.into(),
            );
            expected
                .iter()
                .zip(*found)
                .all(|(expected, &found)| (expected - f64::from(found)).abs() < 1e-6)
        });
        // A value on the edge between two levels may go either way, and the rest of its row with it.
        assert!(agreeing.count() >= ROWS - 2);
    }

    #[test]
    fn what_cannot_be_moments_is_refused() {
        assert!(Feedback::new(vec![1.0, 3.0, 3.0, 1.0], 4096).is_none());
        assert!(Feedback::new(vec![0.0; 4], 4096).is_some());
    }
}
