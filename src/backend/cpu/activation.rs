//! Activation functions and statistics for calibration. These need not be bit-exact.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;

impl Cpu {
    /// x · σ(x), in place.
    pub fn silu(self, values: &mut [f32]) {
        dispatch!(self, simd => gate(simd, values, 1.0, 0.0));
    }

    /// GELU as GPT-2 approximates it with a tanh, which is x · σ(√(8/π) · (x + 0.044715 x³)).
    pub fn gelu(self, values: &mut [f32]) {
        const SLOPE: f32 = 1.595_769;
        dispatch!(self, simd => gate(simd, values, SLOPE, SLOPE * 0.044_715));
    }

    pub fn softmax(self, values: &mut [f32]) {
        dispatch!(self, simd => softmax(simd, values));
    }

    /// For each column: Σx², the minimum and the maximum.
    pub fn summarize(self, rows: &[f32], columns: usize) -> [Vec<f32>; 3] {
        let mut summary = [0.0, f32::MAX, f32::MIN].map(|start| vec![start; columns]);
        let [squares, least, greatest] = &mut summary;
        for row in rows.chunks_exact(columns) {
            dispatch!(self, simd => include(simd, row, squares, least, greatest));
        }
        summary
    }
}

/// The compiler vectorizes comparisons, but not `min` and `max` with their rules for NaN.
#[simd]
fn include<S: Simd>(
    _: S,
    row: &[f32],
    squares: &mut [f32],
    least: &mut [f32],
    greatest: &mut [f32],
) {
    for ((&value, square), (least, greatest)) in
        row.iter().zip(squares).zip(least.iter_mut().zip(greatest))
    {
        *square += value * value;
        *least = if value < *least { value } else { *least };
        *greatest = if value > *greatest { value } else { *greatest };
    }
}

#[simd]
fn gate<S: Simd>(simd: S, values: &mut [f32], linear: f32, cubic: f32) {
    map(
        simd,
        values,
        0.0,
        #[inline(always)]
        |x| x / (exp(-x * (x * x * cubic + linear)) + 1.0),
    );
}

#[simd]
fn softmax<S: Simd>(simd: S, values: &mut [f32]) {
    let (mut greatest, mut total) = (splat(simd, f32::MIN), splat(simd, 0.0));
    map(
        simd,
        values,
        f32::MIN,
        #[inline(always)]
        |x| {
            greatest = greatest.max(x);
            x
        },
    );
    let greatest = greatest.reduce_max();
    map(
        simd,
        values,
        f32::MIN,
        #[inline(always)]
        |x| {
            let power = exp(x - greatest);
            total += power;
            power
        },
    );
    let inverse = 1.0 / total.reduce_sum();
    values.iter_mut().for_each(|value| *value *= inverse);
}

/// The lanes past the last value hold `filler`.
#[inline(always)]
fn map<S: Simd>(
    simd: S,
    values: &mut [f32],
    filler: f32,
    mut change: impl FnMut(Floats<S>) -> Floats<S>,
) {
    let (vectors, rest) = values.as_chunks_mut::<LANES>();
    for vector in vectors {
        change(Floats::from_slice(simd, vector)).store_slice(vector);
    }
    let mut last = [filler; LANES];
    last[..rest.len()].copy_from_slice(rest);
    rest.copy_from_slice(&change(Floats::from_slice(simd, &last)).as_slice()[..rest.len()]);
}

/// Accurate to a few parts in a million. Clamping x to ±30 keeps later products from becoming
/// subnormal, which is slow.
#[inline(always)]
fn exp<S: Simd>(x: Floats<S>) -> Floats<S> {
    let power = x.max(-30.0).min(30.0) * std::f32::consts::LOG2_E;
    let whole = power.round_ties_even();
    let rest = (power - whole) * std::f32::consts::LN_2;
    let mut series = splat(x.simd, 1.0);
    for term in [6.0, 5.0, 4.0, 3.0, 2.0, 1.0] {
        series = series * rest * (1.0 / term) + 1.0;
    }
    series * Floats::from_bits(to_code(whole + 127.0) << 23)
}
