//! The unit in which a matrix is read.

use std::ops::Range;

/// A rectangle of a matrix. Its columns are whole blocks of the matrix's format.
#[derive(Clone)]
pub struct Tile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Tile {
    pub fn weights(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub fn transposed(&self) -> Self {
        Self { rows: self.columns.clone(), columns: self.rows.clone() }
    }
}
