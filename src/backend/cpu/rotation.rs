//! ConvRot's rotation (Huang et al., 2025), which spreads an outlier over a whole group of columns.
//!
//! The matrix is H₄ ⊗ H₄ ⊗ … over the root of its size, where H₄ has 1 everywhere but −1 on its
//! anti-diagonal. It is symmetric and its own inverse. Unlike Sylvester's matrix it has no row of
//! ones, which would gather the mean of a group into one new outlier.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;
use super::transpose::transpose;

/// The longest group, which is also how many values are rotated at once.
const SQUARE: usize = LANES * LANES;

impl Cpu {
    /// Rotates each run of `group_len` values, which is 16, 64 or 256.
    pub fn rotate(self, group_len: usize, values: &mut [f32]) {
        let (squares, rest) = values.as_chunks_mut();
        dispatch!(self, simd => rotate_squares(simd, group_len, squares));
        if !rest.is_empty() {
            let mut padded = [[0.0; SQUARE]];
            padded[0][..rest.len()].copy_from_slice(rest);
            dispatch!(self, simd => rotate_squares(simd, group_len, &mut padded));
            rest.copy_from_slice(&padded[0][..rest.len()]);
        }
    }
}

/// Each factor H₄ acts on one base-4 digit of a value's index. The two high digits choose the
/// vector, and the two low ones do once the square is transposed.
#[simd]
fn rotate_squares<S: Simd>(simd: S, group_len: usize, squares: &mut [[f32; SQUARE]]) {
    let norm = 1.0 / (group_len as f32).sqrt();
    for values in squares {
        let mut square = [Words::splat(simd, 0); LANES];
        for i in 0..LANES {
            square[i] = (Floats::from_slice(simd, &values[i * LANES..][..LANES]) * norm).to_bits();
        }
        square = transpose(square);
        butterflies::<S, 1>(&mut square);
        butterflies::<S, 4>(&mut square);
        square = transpose(square);
        if group_len >= 64 {
            butterflies::<S, 1>(&mut square);
        }
        if group_len >= 256 {
            butterflies::<S, 4>(&mut square);
        }
        for i in 0..LANES {
            Floats::from_bits(square[i]).store_slice(&mut values[i * LANES..][..LANES]);
        }
    }
}

/// Applies H₄ to each four vectors that lie `STRIDE` apart.
#[inline(always)]
fn butterflies<S: Simd, const STRIDE: usize>(square: &mut [Words<S>; LANES]) {
    for set in 0..4 {
        let first = if STRIDE == 1 { 4 * set } else { set };
        let a = Floats::from_bits(square[first]);
        let b = Floats::from_bits(square[first + STRIDE]);
        let c = Floats::from_bits(square[first + 2 * STRIDE]);
        let d = Floats::from_bits(square[first + 3 * STRIDE]);
        square[first] = ((a + b) + (c - d)).to_bits();
        square[first + STRIDE] = ((a + b) - (c - d)).to_bits();
        square[first + 2 * STRIDE] = ((c + d) + (a - b)).to_bits();
        square[first + 3 * STRIDE] = ((c + d) - (a - b)).to_bits();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_is_the_product_with_a_kronecker_power() {
        for group_len in [16usize, 64, 256] {
            let digits = group_len.ilog(4);
            let entry = |row: usize, column: usize| {
                let is_on_anti_diagonal =
                    |digit: &u32| (row >> (2 * digit) & 3) + (column >> (2 * digit) & 3) == 3;
                let signs = (0..digits).filter(is_on_anti_diagonal).count();
                (-1f32).powi(signs as i32) / (group_len as f32).sqrt()
            };
            // Small integers make every sum exact.
            let values = Vec::from_iter((0..5 * group_len).map(|i| (i * i % 23) as f32 - 9.0));
            let mut expected = Vec::<f32>::new();
            for group in values.chunks(group_len) {
                let product = |row| (0..group_len).map(|k| entry(row, k) * group[k]).sum::<f32>();
                expected.extend((0..group_len).map(product));
            }
            for cpu in Cpu::all() {
                let mut found = values.clone();
                cpu.rotate(group_len, &mut found);
                assert_eq!(found, expected, "groups of {group_len} on {cpu:?}");
            }
        }
    }
}
