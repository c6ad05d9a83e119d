//! What a plan asks of the engine. Nothing here knows which container it serves.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crate::chunk::Chunk;
use crate::format::Format;
use crate::mapped::MappedFile;

#[derive(Default)]
pub struct Work {
    /// Files that no output may replace.
    pub inputs: Vec<PathBuf>,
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
    pub source: Arc<MappedFile>,
    pub offset: usize,
    pub rows: usize,
    pub columns: usize,
    pub from: Format,
    pub to: Format,
    pub importance: Option<Arc<[f32]>>,
    pub destination: Destination,
}

#[derive(Clone, Copy)]
pub struct Destination {
    /// An index into [`Work::files`].
    pub file: usize,
    pub offset: u64,
}

impl Task {
    /// Floats are never just copied: a cast to their own format finds any NaN among them.
    pub fn is_copy(&self) -> bool {
        self.from == self.to && !self.from.is_float()
    }

    pub fn searches(&self) -> bool {
        !self.is_copy() && self.to.searches(self.importance.is_some())
    }

    pub fn source_range(&self, rows: &Range<usize>) -> Range<usize> {
        let row_bytes = self.from.bytes_for(self.columns);
        self.offset + rows.start * row_bytes..self.offset + rows.end * row_bytes
    }

    pub fn chunk<'a>(&'a self, bytes: &'a [u8]) -> Chunk<'a> {
        let Self { from, to, columns, .. } = *self;
        Chunk { bytes, from, to, columns, importance: self.importance.as_deref() }
    }
}
