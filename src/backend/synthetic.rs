//! Generated weights, for the self-test, the benchmark and the tests.

use half::bf16;

use crate::format::RowScale;

/// Heavy-tailed values of about the size that trained weights have. They have the precision of a
/// bf16, because only coarse values land on the ties where encoders differ.
pub fn weights(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let weight = move || {
        let bell = random.f32() + random.f32() + random.f32() - 1.5;
        let spread = 0.02 / (0.05 + random.f32()).sqrt();
        bf16::from_f32(bell * spread).to_f32()
    };
    std::iter::repeat_with(weight).take(count).collect()
}

/// Mean squared activations: most are small, and a few are hundreds of times larger.
pub fn importance(seed: u64, columns: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..columns).map(|_| 0.02 / (0.01 + random.f32()).powi(2)).collect()
}

/// Scales that clip the largest of [`weights`], and put some others on rounding ties.
pub fn row_scales(rows: usize) -> Vec<RowScale> {
    let of_row = |row: usize| RowScale {
        scale: (1 + row % 5) as f32 / 4096.0,
        zero_point: (row % 3) as f32,
    };
    (0..rows).map(of_row).collect()
}
