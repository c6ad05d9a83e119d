//! Activation functions, sums and norms.

use super::{CPU, Rows};
use crate::backend::fake_quant::FakeQuant;
use crate::backend::formula::{Binary, Unary};

impl Rows {
    pub fn map(mut self, formula: Unary) -> Self {
        match self.array() {
            Some(y) => y.map(formula),
            None => self.change_rows(|_, row| CPU.map(formula, row)),
        }
        self
    }

    /// `other` repeats across and down, so it may be a vector, or a number for each token.
    pub fn combine(mut self, formula: Binary, other: &Self) -> Self {
        let period = other.tokens();
        match self.array().zip(other.array()) {
            Some((y, x)) => y.combine(formula, self.width, x, other.width),
            None => {
                self.change_rows(|token, row| CPU.combine(formula, row, other.row(token % period)))
            }
        }
        self
    }

    pub fn plus(self, other: &Self) -> Self {
        self.combine(Binary::Add, other)
    }

    pub fn minus(self, other: &Self) -> Self {
        self.combine(Binary::Subtract, other)
    }

    pub fn times(self, other: &Self) -> Self {
        self.combine(Binary::Multiply, other)
    }

    pub fn scaled(self, factor: f32) -> Self {
        if factor == 1.0 { self } else { self.map(Unary::Times(factor)) }
    }

    pub fn fake_quant(mut self, formula: FakeQuant) -> Self {
        let len = formula.group_len.unwrap_or(self.width);
        match self.array() {
            Some(y) => y.fake_quant(formula, len),
            None => self.change_rows(|_, row| {
                row.chunks_mut(len).for_each(|group| formula.apply_to_group(group));
            }),
        }
        self
    }

    /// A norm without its gain, of each stretch of `len` values by itself. LayerNorm is centred, and
    /// RMSNorm is not.
    pub fn standardize(mut self, len: usize, is_centred: bool, epsilon: f32) -> Self {
        let standardize = |x: &mut [f32]| {
            let centre = if is_centred { mean(x, |x| x) } else { 0.0 };
            let scale = (mean(x, |x| (x - centre).powi(2)) + epsilon).sqrt().recip();
            x.iter_mut().for_each(|x| *x = (*x - centre) * scale);
        };
        match self.array() {
            Some(y) => y.standardize(len, is_centred, epsilon),
            None => self.change_rows(|_, row| row.chunks_mut(len).for_each(standardize)),
        }
        self
    }
}

/// Sums in several lanes, which a compiler may not do of its own accord.
fn mean(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    vectors
        .iter()
        .for_each(|vector| sums.iter_mut().zip(vector).for_each(|(sum, &x)| *sum += term(x)));
    sums.into_iter().chain(rest.iter().map(|&x| term(x))).sum::<f32>() / values.len() as f32
}
