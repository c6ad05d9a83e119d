//! SVDQuant's low-rank branch (Li et al., 2024): W = U Σ Vᵀ + R, where the leading singular vectors
//! stay in floating point and only R is quantized.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use crate::format::Precision;

/// Each round of subspace iteration brings the directions nearer to the leading singular vectors.
/// Where it converges slowly, the others are nearly as strong.
const ROUNDS: usize = 24;

/// Returns Vᵀ and U · Σ, row by row and as `precision` holds them, and takes their product off
/// `weights`.
pub fn split(
    weights: &mut [f32],
    columns: usize,
    rank: usize,
    precision: Precision,
) -> [Vec<f32>; 2] {
    let rows = weights.len() / columns;
    let matrix = MatRef::from_row_major_slice(weights, rows, columns);
    let mut random = fastrand::Rng::with_seed(0);
    let mut directions = Mat::from_fn(columns, rank, |_, _| random.f32() - 0.5);
    let mut images = Mat::zeros(rows, rank);
    for _ in 0..ROUNDS {
        matmul(&mut images, Accum::Replace, matrix, &directions, 1.0, Par::rayon(0));
        orthonormalize(&mut images);
        matmul(&mut directions, Accum::Replace, matrix.transpose(), &images, 1.0, Par::rayon(0));
        orthonormalize(&mut directions);
    }
    matmul(&mut images, Accum::Replace, matrix, &directions, 1.0, Par::rayon(0));

    let stored = |matrix: MatRef<f32>| -> Vec<f32> {
        matrix.row_iter().flat_map(|row| row.iter().map(|&value| precision.round(value))).collect()
    };
    let [input, output] = [directions.transpose(), images.as_ref()].map(stored);
    let left = MatRef::from_row_major_slice(&output, rows, rank);
    let right = MatRef::from_row_major_slice(&input, rank, columns);
    let residual = MatMut::from_row_major_slice_mut(weights, rows, columns);
    matmul(residual, Accum::Add, left, right, -1.0, Par::rayon(0));
    [input, output]
}

/// By Gram and Schmidt. A column that only repeats earlier ones becomes zero.
fn orthonormalize(matrix: &mut Mat<f32>) {
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    for index in 0..matrix.ncols() {
        let mut column = matrix.col_as_slice(index).to_vec();
        let before = dot(&column, &column).sqrt();
        // A second pass removes what rounding left of the first.
        for earlier in (0..index).chain(0..index).map(|earlier| matrix.col_as_slice(earlier)) {
            let share = dot(&column, earlier) as f32;
            column.iter_mut().zip(earlier).for_each(|(value, earlier)| *value -= share * earlier);
        }
        let length = dot(&column, &column).sqrt();
        let scale = if length > 1e-6 * before { (1.0 / length) as f32 } else { 0.0 };
        matrix
            .col_as_slice_mut(index)
            .iter_mut()
            .zip(column)
            .for_each(|(stored, value)| *stored = value * scale);
    }
}
