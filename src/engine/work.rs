//! What a plan asks of the engine. Nothing here knows which container it serves.

use std::path::PathBuf;
use std::sync::Arc;

use crate::format::{Format, Order, Plane, RowScale};
use crate::source::Source;

#[derive(Default)]
pub struct Work {
    /// Files that no output may replace.
    pub inputs: Vec<PathBuf>,
    /// A file that refers to others comes after them.
    pub files: Vec<OutputFile>,
    pub tasks: Vec<Task>,
}

/// A file whose layout is settled. What neither a literal nor a task fills is zero.
pub struct OutputFile {
    pub path: PathBuf,
    pub len: u64,
    /// Headers and the like, by offset.
    pub literals: Vec<(u64, Vec<u8>)>,
}

/// A matrix to read, and what to make of it.
pub struct Task {
    /// The tensor, for messages.
    pub name: String,
    pub matrix: Matrix,
    pub to: Format,
    pub importance: Option<Arc<[f32]>>,
    pub row_scales: RowScales,
    /// All in the same order.
    pub planes: Vec<(Plane, Destination)>,
}

#[derive(Clone)]
pub struct Matrix {
    pub source: Arc<Source>,
    pub offset: usize,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub order: Order,
}

/// Where the scales of [`Format::Scaled`] come from.
pub enum RowScales {
    None,
    Given(Arc<[RowScale]>),
    /// Found before any encoding starts, so that the peak of a row maps to the highest code.
    Measured {
        /// One scale for all rows.
        shared: bool,
        /// Where they are stored, as f32.
        destination: Destination,
    },
}

#[derive(Clone, Copy, Default)]
pub struct Destination {
    /// An index into [`Work::files`].
    pub file: usize,
    pub offset: u64,
}

impl Destination {
    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }
}

impl Matrix {
    /// Values whose rows mean nothing. Short rows let the engine cut them anywhere.
    pub fn flat(source: Arc<Source>, offset: usize, format: Format, count: usize) -> Self {
        let columns = format.layout().block_len;
        Self { source, offset, format, rows: count / columns, columns, order: Order::RowMajor }
    }

    pub fn weights(&self) -> usize {
        self.rows * self.columns
    }
}

impl Task {
    /// Stores the blocks of `to` as they are. With the matrix's own format, this is a copy.
    pub fn new(name: String, matrix: Matrix, to: Format, destination: Destination) -> Self {
        let planes = vec![(Plane::BLOCKS, destination)];
        Self { name, matrix, to, importance: None, row_scales: RowScales::None, planes }
    }

    /// Floats are never just copied: a cast to their own format finds any NaN among them.
    pub fn is_copy(&self) -> bool {
        self.matrix.format == self.to && !self.to.is_float()
    }

    pub fn searches(&self) -> bool {
        !self.is_copy() && self.to.searches(self.importance.is_some())
    }

    pub fn output_order(&self) -> Order {
        self.planes[0].0.order()
    }
}
