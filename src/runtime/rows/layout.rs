//! Cuts rows up and puts them together.

use std::ops::Range;

use super::Rows;
use crate::backend::gpu::Place;

impl Rows {
    /// The same numbers in rows of another width, such as a row for each head.
    pub fn recut(self, width: usize) -> Self {
        Self { width, ..self }
    }

    pub fn columns(&self, columns: Range<usize>) -> Self {
        let mut part = self.zeros(self.tokens(), columns.len());
        part.fill_columns(0, self, columns);
        part
    }

    /// The first `columns` of each row, and the rest.
    pub fn split(&self, columns: usize) -> (Self, Self) {
        (self.columns(0..columns), self.columns(columns..self.width))
    }

    /// The rows of all the parts, side by side.
    pub fn join(parts: &[Self]) -> Self {
        let width = parts.iter().map(|it| it.width).sum();
        let (mut whole, mut first) = (parts[0].zeros(parts[0].tokens(), width), 0);
        for part in parts {
            whole.fill_columns(first, part, 0..part.width);
            first += part.width;
        }
        whole
    }

    /// `tokens` is not empty.
    pub fn gather(&self, tokens: &[usize]) -> Self {
        let (mut chosen, size) = (self.zeros(tokens.len(), self.width), [tokens.len(), self.width]);
        match chosen.array().zip(self.array()) {
            Some((y, x)) => y.shuffle(chosen.place(0, false), x, self.place(0, true), size, tokens),
            None => chosen.change_rows(|index, row| row.copy_from_slice(self.row(tokens[index]))),
        }
        chosen
    }

    /// Adds each row of `other` to that of one of the `tokens`, which all differ.
    pub fn add_to(&mut self, tokens: &[usize], other: &Self) {
        let size @ [_, width] = [tokens.len(), self.width];
        if let Some((y, x)) = self.array().zip(other.array()) {
            return y.shuffle(self.place(0, true), x, other.place(0, false), size, tokens);
        }
        for (index, token) in tokens.iter().enumerate() {
            let row = &mut self.host_mut()[token * width..];
            row.iter_mut().zip(other.row(index)).for_each(|(sum, it)| *sum += it);
        }
    }

    /// Puts some `columns` of `other` in place of the zeros from column `first` on.
    fn fill_columns(&mut self, first: usize, other: &Self, columns: Range<usize>) {
        let size @ [_, len] = [self.tokens(), columns.len()];
        match self.array().zip(other.array()) {
            Some((y, x)) => {
                y.shuffle(self.place(first, false), x, other.place(columns.start, false), size, &[])
            }
            None => self.change_rows(|token, row| {
                row[first..][..len].copy_from_slice(&other.row(token)[columns.clone()])
            }),
        }
    }

    fn place(&self, column: usize, is_listed: bool) -> Place {
        Place { width: self.width, column, is_listed }
    }
}
