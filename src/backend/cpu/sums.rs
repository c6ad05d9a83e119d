//! Sums over activations, logits and weights.

use fearless_simd::{f64x8, prelude::*};
use fearless_simd_macros::simd;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;

impl Cpu {
    /// Σ p · (a − b)
    pub fn mean_gap(self, p: &[f32], a: &[f32], b: &[f32]) -> f32 {
        dispatch!(self, simd => mean_gap(simd, p, a, b))
    }

    /// Three rows: Σx², the minimum and the maximum of each column.
    pub fn summarize(self, rows: &[f32], columns: usize) -> Vec<f32> {
        let mut summary = [0.0, f32::MAX, f32::MIN].map(|start| vec![start; columns]);
        for rows in rows.chunks(8 * columns) {
            dispatch!(self, simd => include(simd, rows, &mut summary));
        }
        summary.concat()
    }

    /// Σx², Σy² and Σ(x − y)², the first and last again with each term weighted, and the largest
    /// |x − y|.
    pub fn differences(self, x: &[f32], y: &[f32], weights: Option<&[f32]>) -> [f64; 6] {
        dispatch!(self, simd => differences(simd, x, y, weights))
    }
}

#[simd]
fn mean_gap<S: Simd>(simd: S, p: &[f32], a: &[f32], b: &[f32]) -> f32 {
    let mut sum = splat(simd, 0.0);
    for first in (0..p.len()).step_by(LANES) {
        sum += load(simd, &p[first..]) * (load(simd, &a[first..]) - load(simd, &b[first..]));
    }
    sum.reduce_sum()
}

#[simd]
fn include<S: Simd>(simd: S, rows: &[f32], summary: &mut [Vec<f32>; 3]) {
    let columns = summary[0].len();
    for first in (0..columns).step_by(LANES) {
        let mut found = [splat(simd, 0.0); 3];
        for i in 0..3 {
            found[i] = load(simd, &summary[i][first..]);
        }
        for row in rows.chunks_exact(columns) {
            let x = load(simd, &row[first..]);
            found = [found[0] + x * x, found[1].min(x), found[2].max(x)];
        }
        for i in 0..3 {
            match summary[i][first..].first_chunk_mut() {
                Some(whole) => *whole = *found[i],
                None => {
                    summary[i][first..].copy_from_slice(&found[i].as_slice()[..columns - first])
                }
            }
        }
    }
}

/// In f64, whose range has the square of any weight.
#[simd]
fn differences<S: Simd>(simd: S, x: &[f32], y: &[f32], weights: Option<&[f32]>) -> [f64; 6] {
    let (mut sums, mut largest) = ([f64x8::splat(simd, 0.0); 5], splat(simd, 0.0));
    for first in (0..x.len()).step_by(LANES) {
        let (x, y) = (load(simd, &x[first..]), load(simd, &y[first..]));
        largest = largest.max((x - y).abs());
        let ((x, x_high), (y, y_high)) = (x.widen(), y.widen());
        let (error, error_high) = (x - y, x_high - y_high);
        sums[0] += x * x + x_high * x_high;
        sums[1] += y * y + y_high * y_high;
        sums[2] += error * error + error_high * error_high;
        if let Some(weights) = weights {
            let (weight, weight_high) = load(simd, &weights[first..]).widen();
            sums[3] += weight * x * x + weight_high * x_high * x_high;
            sums[4] += weight * error * error + weight_high * error_high * error_high;
        }
    }
    // In the lanes' order, so that every instruction set gives the same bits.
    let [a, b, c, d, e] = sums.map(|sum| sum.as_slice().iter().sum());
    [a, b, c, d, e, largest.reduce_max().into()]
}

/// The first vector of `values`, with zeros past their end.
#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32]) -> Floats<S> {
    if let Some(whole) = values.first_chunk::<LANES>() {
        return Floats::from_slice(simd, whole);
    }
    let mut padded = [0.0; LANES];
    padded[..values.len()].copy_from_slice(values);
    Floats::from_slice(simd, &padded)
}
