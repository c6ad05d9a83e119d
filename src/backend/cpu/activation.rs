//! The activation functions of a model. These need not be bit-exact.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;
use crate::backend::formula::{Binary, Unary};

impl Cpu {
    pub fn map(self, formula: Unary, values: &mut [f32]) {
        const SLOPE: f32 = 1.595_769;
        let mut each = |f: &dyn Fn(f32) -> f32| values.iter_mut().for_each(|it| *it = f(*it));
        match formula {
            Unary::Sigmoid => each(&sigmoid),
            Unary::Softplus => each(&|x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
            Unary::Exp => each(&f32::exp),
            Unary::SoftCap(cap) => each(&|x| cap * (x / cap).tanh()),
            Unary::Times(factor) => values.iter_mut().for_each(|it| *it *= factor),
            // A comparison lets NaN through, which `max` would turn into 0.
            Unary::SquaredRelu => {
                values.iter_mut().for_each(|it| *it = if *it < 0.0 { 0.0 } else { *it * *it })
            }
            Unary::Silu => dispatch!(self, simd => gate(simd, values, 1.0, 0.0)),
            Unary::Gelu => dispatch!(self, simd => gate(simd, values, SLOPE, SLOPE * 0.044_715)),
        }
    }

    /// `others` repeats to the length of `values`.
    pub fn combine(self, formula: Binary, values: &mut [f32], others: &[f32]) {
        if let (Binary::Multiply, &[factor]) = (formula, others) {
            return self.map(Unary::Times(factor), values);
        }
        for part in values.chunks_mut(others.len()) {
            let pairs = part.iter_mut().zip(others);
            match formula {
                Binary::Add => pairs.for_each(|(a, b)| *a += b),
                Binary::Subtract => pairs.for_each(|(a, b)| *a -= b),
                Binary::Multiply => pairs.for_each(|(a, b)| *a *= b),
                Binary::ClampedSwiglu => pairs.for_each(|(a, up)| {
                    let gate = a.min(7.0);
                    *a = gate * sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1.0);
                }),
            }
        }
    }

    /// Returns the greatest value, and Σ exp(value − greatest).
    pub fn softmax(self, values: &mut [f32]) -> [f32; 2] {
        dispatch!(self, simd => softmax(simd, values))
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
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
fn softmax<S: Simd>(simd: S, values: &mut [f32]) -> [f32; 2] {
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
    [greatest, total.reduce_sum()]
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
