//! Activations: a row of numbers for each token.

use std::ops::Range;

use faer::MatRef;
use rayon::prelude::*;

#[derive(Clone, Default)]
pub struct Rows {
    pub values: Vec<f32>,
    pub width: usize,
}

impl Rows {
    pub fn zeros(tokens: usize, width: usize) -> Self {
        Self { values: vec![0.0; tokens * width], width }
    }

    /// `fill` writes the row of each token.
    pub fn from_fn(tokens: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        Self::zeros(tokens, width).map_rows(fill)
    }

    pub fn tokens(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, token: usize) -> &[f32] {
        &self.values[token * self.width..][..self.width]
    }

    pub fn matrix(&self) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(&self.values, self.tokens(), self.width)
    }

    pub fn map_rows(mut self, change: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        let rows = self.values.par_chunks_mut(self.width).with_min_len(16);
        rows.enumerate().for_each(|(token, row)| change(token, row));
        self
    }

    pub fn map(self, change: impl Fn(f32) -> f32 + Sync) -> Self {
        self.map_rows(|_, row| row.iter_mut().for_each(|it| *it = change(*it)))
    }

    /// Element by element, with rows of the same size.
    pub fn zip(self, other: &Self, combine: impl Fn(f32, f32) -> f32 + Sync) -> Self {
        self.map_rows(|token, row| {
            row.iter_mut().zip(other.row(token)).for_each(|(a, &b)| *a = combine(*a, b))
        })
    }

    pub fn plus(self, other: &Self) -> Self {
        self.zip(other, |a, b| a + b)
    }

    pub fn times(self, factor: f32) -> Self {
        if factor == 1.0 { self } else { self.map(|it| it * factor) }
    }

    /// The same numbers in rows of another width, such as a row for each head.
    pub fn recut(self, width: usize) -> Self {
        Self { width, ..self }
    }

    pub fn columns(&self, columns: Range<usize>) -> Self {
        Self::from_fn(self.tokens(), columns.len(), |token, row| {
            row.copy_from_slice(&self.row(token)[columns.clone()])
        })
    }

    /// The first `columns` of each row, and the rest.
    pub fn split(&self, columns: usize) -> (Self, Self) {
        (self.columns(0..columns), self.columns(columns..self.width))
    }

    /// The rows of all the parts, side by side.
    pub fn join(parts: &[Self]) -> Self {
        let width = parts.iter().map(|it| it.width).sum();
        Self::from_fn(parts[0].tokens(), width, |token, row| {
            row.iter_mut()
                .zip(parts.iter().flat_map(|it| it.row(token)))
                .for_each(|(to, from)| *to = *from);
        })
    }

    pub fn gather(&self, tokens: &[usize]) -> Self {
        Self::from_fn(tokens.len(), self.width, |index, row| {
            row.copy_from_slice(self.row(tokens[index]))
        })
    }
}
