//! A row of activations for each token, with the operations that need no weights.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use faer::MatRef;
use rayon::prelude::*;

use crate::backend::buffer::Buffer;
use crate::backend::cpu::Cpu;
use crate::backend::fake_quant::FakeQuant;
use crate::backend::formula::{Binary, Unary};
use crate::backend::gpu::{Array, ShufflePlace, Stream};
use crate::error::Result;

pub static CPU: LazyLock<Cpu> = LazyLock::new(Cpu::detect);

/// A row of numbers for each token.
#[derive(Clone)]
pub struct Rows {
    values: Values,
    pub width: usize,
}

#[derive(Clone)]
enum Values {
    Host(Buffer),
    Device(Array),
}

impl Default for Rows {
    fn default() -> Self {
        Self::new(Vec::new(), 1)
    }
}

impl Rows {
    pub fn new(values: impl Into<Buffer>, width: usize) -> Self {
        Self { values: Values::Host(values.into()), width }
    }

    pub fn of_array(array: Array, width: usize) -> Self {
        Self { values: Values::Device(array), width }
    }

    /// Returns rows of zeros on the same device as `self`.
    pub fn zeros(&self, tokens: usize, width: usize) -> Self {
        match self.array() {
            Some(array) => Self::of_array(array.stream.zeros(tokens * width), width),
            None => Self::new(Buffer::zeros(tokens * width), width),
        }
    }

    /// Allocates the output of an operation on the same device as `self`. On the host it is
    /// unfilled, since the operation overwrites it. On a GPU it is zeroed, since the kernels add to
    /// it.
    pub(super) fn blank(&self, tokens: usize, width: usize) -> Self {
        match self.array() {
            Some(_) => self.zeros(tokens, width),
            None => Self::new(Buffer::unfilled(tokens * width), width),
        }
    }

    pub fn tokens(&self) -> usize {
        self.array().map_or_else(|| self.host().len(), Array::len) / self.width
    }

    /// Moves the rows to a GPU, if there is one and they are not there yet.
    pub fn on(self, stream: Option<&Arc<Stream>>) -> Self {
        match (&self.values, stream) {
            (Values::Host(values), Some(stream)) => {
                Self::of_array(stream.upload(values), self.width)
            }
            _ => self,
        }
    }

    pub fn into_values(self) -> Result<Buffer> {
        match self.values {
            Values::Host(values) => Ok(values),
            Values::Device(array) => array.download().map(Buffer::from),
        }
    }

    pub fn array(&self) -> Option<&Array> {
        if let Values::Device(array) = &self.values { Some(array) } else { None }
    }

    pub fn host(&self) -> &[f32] {
        let Values::Host(values) = &self.values else { unreachable!("operands are in one place") };
        values
    }

    pub(super) fn host_mut(&mut self) -> &mut [f32] {
        let Values::Host(values) = &mut self.values else {
            unreachable!("operands are in one place")
        };
        values
    }

    pub(super) fn row(&self, token: usize) -> &[f32] {
        &self.host()[token * self.width..][..self.width]
    }

    pub fn matrix(&self) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(self.host(), self.tokens(), self.width)
    }

    pub fn change_rows(&mut self, change: impl Fn(usize, &mut [f32]) + Sync) {
        let width = self.width;
        let rows = self.host_mut().par_chunks_mut(width).with_min_len(16);
        rows.enumerate().for_each(|(token, row)| change(token, row));
    }

    pub fn map(mut self, formula: Unary) -> Self {
        match self.array() {
            Some(y) => y.map(formula),
            None => self.change_rows(|_, row| CPU.map(formula, row)),
        }
        self
    }

    /// Combines each value with the matching one of `other`. `other` is broadcast along both axes,
    /// so it may be a vector, or one number for each token.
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

    /// RMSNorm without its gain, over each group of `len` values. With `is_centred` it is
    /// LayerNorm.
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

    /// Scales each row to a mean square of 1. A row of zeros stays so.
    pub fn normalized(self) -> Self {
        let width = self.width;
        self.standardize(width, false, 1e-20)
    }

    /// Reshapes the values into rows of another width, such as a row for each head.
    pub fn recut(self, width: usize) -> Self {
        Self { width, ..self }
    }

    pub fn columns(&self, columns: Range<usize>) -> Self {
        let mut part = self.blank(self.tokens(), columns.len());
        part.fill_columns(0, self, columns);
        part
    }

    /// The first `columns` of each row, and the rest.
    pub fn split(&self, columns: usize) -> (Self, Self) {
        (self.columns(0..columns), self.columns(columns..self.width))
    }

    /// Concatenates the parts side by side, so that each token still has one row.
    pub fn join(parts: &[Self]) -> Self {
        let width = parts.iter().map(|part| part.width).sum();
        let mut whole = parts[0].blank(parts[0].tokens(), width);
        let mut first = 0;
        for part in parts {
            whole.fill_columns(first, part, 0..part.width);
            first += part.width;
        }
        whole
    }

    /// Copies out the rows of these `tokens`. The list must not be empty.
    pub fn gather(&self, tokens: &[usize]) -> Self {
        let mut chosen = self.blank(tokens.len(), self.width);
        let size = [tokens.len(), self.width];
        match chosen.array().zip(self.array()) {
            Some((y, x)) => y.shuffle(chosen.place(0, false), x, self.place(0, true), size, tokens),
            None => chosen.change_rows(|index, row| row.copy_from_slice(self.row(tokens[index]))),
        }
        chosen
    }

    /// Adds row i of `other` to the row of `tokens[i]`. No token occurs twice.
    pub fn add_to(&mut self, tokens: &[usize], other: &Self) {
        let width = self.width;
        let size = [tokens.len(), width];
        if let Some((y, x)) = self.array().zip(other.array()) {
            return y.shuffle(self.place(0, true), x, other.place(0, false), size, tokens);
        }
        for (index, token) in tokens.iter().enumerate() {
            let row = &mut self.host_mut()[token * width..];
            for (sum, term) in row.iter_mut().zip(other.row(index)) {
                *sum += term;
            }
        }
    }

    /// Copies some `columns` of `other` into these [blank](Self::blank) rows, from column `first`
    /// on.
    fn fill_columns(&mut self, first: usize, other: &Self, columns: Range<usize>) {
        let len = columns.len();
        let size = [self.tokens(), len];
        match self.array().zip(other.array()) {
            Some((y, x)) => {
                y.shuffle(self.place(first, false), x, other.place(columns.start, false), size, &[])
            }
            None => self.change_rows(|token, row| {
                row[first..][..len].copy_from_slice(&other.row(token)[columns.clone()])
            }),
        }
    }

    /// Describes the source or target of the GPU's shuffle kernel. With `is_listed`, the kernel
    /// takes the row numbers from its list of tokens.
    fn place(&self, column: usize, is_listed: bool) -> ShufflePlace {
        ShufflePlace { width: self.width, column, is_listed }
    }
}

/// The mean of `term` over the values. It sums in 16 lanes, because a compiler may not reorder a
/// float sum to vectorize it.
fn mean(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for vector in vectors {
        for (sum, &x) in sums.iter_mut().zip(vector) {
            *sum += term(x);
        }
    }
    sums.into_iter().chain(rest.iter().map(|&x| term(x))).sum::<f32>() / values.len() as f32
}
