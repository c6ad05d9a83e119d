//! The weights `w` in the error Σw·(x − x̂)², as ggml chooses them.

use fearless_simd::prelude::*;

use crate::backend::cpu::lanes::*;

/// With an imatrix: w = importance · √(variance + x²). `variance` is ggml's `sigma2`.
#[inline(always)]
pub fn by_importance<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    importance: &[f32; N],
    variance: Floats<S>,
) -> [Floats<S>; N] {
    let mut w = *x;
    for i in 0..N {
        w[i] = (variance + x[i] * x[i]).sqrt() * importance[i];
    }
    w
}

#[inline(always)]
pub fn by_importance_alone<S: Simd, const N: usize>(
    simd: S,
    importance: &[f32; N],
) -> [Floats<S>; N] {
    let mut w = [splat(simd, 0.0); N];
    for i in 0..N {
        w[i] = splat(simd, importance[i]);
    }
    w
}

#[inline(always)]
pub fn by_square<S: Simd, const N: usize>(x: &[Floats<S>; N]) -> [Floats<S>; N] {
    let mut w = *x;
    for i in 0..N {
        w[i] = x[i] * x[i];
    }
    w
}

#[inline(always)]
pub fn by_magnitude<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    floor: Floats<S>,
) -> [Floats<S>; N] {
    let mut w = *x;
    for i in 0..N {
        w[i] = floor + x[i].abs();
    }
    w
}
