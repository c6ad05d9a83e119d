//! SVDQuant's low-rank branch (Li et al., 2024): W = U Σ Vᵀ + R, where the leading singular vectors
//! stay in floating point and only R is quantized.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::householder::apply_block_householder_sequence_on_the_left_in_place_with_conj as apply_reflections;
use faer::linalg::matmul::matmul;
use faer::linalg::qr::no_pivoting::factor::{qr_in_place, qr_in_place_scratch};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par};

use crate::error::Result;
use crate::format::Precision;
use crate::tensor::Matrix;

/// The rounds of subspace iteration, each of which brings the directions nearer to the leading
/// singular vectors. Slow convergence does little harm, since it means that the next singular
/// values are nearly as large.
const ROUNDS: usize = 24;

/// The two factors of a low-rank branch, in row-major order and already rounded to their precision.
pub struct LowRank {
    /// Vᵀ
    pub input_factor: Vec<f32>,
    /// U Σ
    pub output_factor: Vec<f32>,
    pub residual: Matrix,
}

/// Splits `matrix`, which has at least `rank` rows and columns, into a low-rank branch and a
/// residual. `name` is for messages.
pub fn split(name: &str, matrix: &Matrix, rank: usize, precision: Precision) -> Result<LowRank> {
    let &Matrix { rows, columns, .. } = matrix;
    let mut values = matrix.read_all(name)?;
    let weights = MatRef::from_row_major_slice(&values, rows, columns);
    let threads = Par::rayon(0);

    let mut random = fastrand::Rng::with_seed(0);
    let mut directions = Mat::from_fn(columns, rank, |_, _| random.f32() - 0.5);
    let mut images = Mat::zeros(rows, rank);
    for _ in 0..ROUNDS {
        matmul(&mut images, Accum::Replace, weights, &directions, 1.0, threads);
        images = orthonormal_basis(images);
        matmul(&mut directions, Accum::Replace, weights.transpose(), &images, 1.0, threads);
        directions = orthonormal_basis(directions);
    }
    matmul(&mut images, Accum::Replace, weights, &directions, 1.0, threads);

    let as_stored = |factor: MatRef<f32>| -> Vec<f32> {
        factor.row_iter().flat_map(|row| row.iter().map(|&value| precision.round(value))).collect()
    };
    let input_factor = as_stored(directions.transpose());
    let output_factor = as_stored(images.as_ref());
    matmul(
        MatMut::from_row_major_slice_mut(&mut values, rows, columns),
        Accum::Add,
        MatRef::from_row_major_slice(&output_factor, rows, rank),
        MatRef::from_row_major_slice(&input_factor, rank, columns),
        -1.0,
        threads,
    );
    Ok(LowRank { input_factor, output_factor, residual: matrix.with_values(&values) })
}

/// Returns the Q of a thin QR decomposition. It runs on one thread, so that its rounding does not
/// depend on the number of threads.
fn orthonormal_basis(mut matrix: Mat<f32>) -> Mat<f32> {
    let (rows, rank) = matrix.shape();
    let scratch = qr_in_place_scratch::<f32>(rows, rank, 1, Par::Seq, Default::default());
    let mut scratch = MemBuffer::new(scratch);
    let stack = MemStack::new(&mut scratch);
    let mut factors = Mat::zeros(1, rank);
    qr_in_place(matrix.as_mut(), factors.as_mut(), Par::Seq, stack, Default::default());
    let mut basis = Mat::identity(rows, rank);
    apply_reflections(matrix.as_ref(), factors.as_ref(), Conj::No, basis.as_mut(), Par::Seq, stack);
    basis
}
