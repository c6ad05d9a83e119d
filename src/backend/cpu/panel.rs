//! GPTQ within a panel: passes each column's rounding error on to the columns after it.

use fearless_simd::prelude::*;

use super::lanes::*;
use crate::backend::gptq::PANEL;

/// GPTQ's state within one panel of columns, whose blocks are encoded from left to right.
pub struct Panel<'a, S: Simd> {
    shares: &'a [f32],
    /// The rounding errors of the first `rounded` columns.
    errors: [Floats<S>; PANEL],
    rounded: usize,
}

impl<'a, S: Simd> Panel<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, shares: &'a [f32]) -> Self {
        Self { shares, errors: [splat(simd, 0.0); PANEL], rounded: 0 }
    }

    /// `x[k] −= Σ error[j] · U[j, k]` over the columns rounded so far, four `k` at a time.
    #[inline(always)]
    pub fn correct(&self, next: &mut [Floats<S>]) {
        let (shares, errors) = (self.shares.as_chunks::<PANEL>().0, &self.errors[..self.rounded]);
        for (index, quad) in next.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let ([mut a, mut b, mut c, mut d], first) = (*quad, self.rounded + 4 * index);
            for (&error, shares) in errors.iter().zip(shares) {
                let shares = &shares[first..first + 4];
                a -= error * shares[0];
                b -= error * shares[1];
                c -= error * shares[2];
                d -= error * shares[3];
            }
            *quad = [a, b, c, d];
        }
    }

    /// Records the next column's error, and subtracts `error · U[j, k]` from the `later` columns of
    /// its sub-block. Both factors have 12 significant bits, so a GPU may fuse their exact product.
    #[inline(always)]
    pub fn pass_on(&mut self, error: Floats<S>, later: &mut [Floats<S>]) {
        let error = Floats::from_bits((error.to_bits() + 0x800) & !0xfff);
        let shares = &self.shares[self.rounded * (PANEL + 1) + 1..];
        for (later, &share) in later.iter_mut().zip(shares) {
            *later -= error * share;
        }
        self.errors[self.rounded] = error;
        self.rounded += 1;
    }
}
