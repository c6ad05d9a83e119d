//! The memory that a run needs for what grows with a layer's width, worked out before it starts.

use indicatif::HumanBytes;

use super::{PIECE_WEIGHTS, Task, Work};
use crate::error::terms::THREADS;
use crate::error::{Error, Result};
use crate::io::memory;

/// The most memory that a run holds at one time. The program's own few megabytes are not counted,
/// nor mapped inputs, whose pages the system can always take back.
#[derive(Default)]
pub struct Demand {
    pub bytes: u64,
    /// The one that most of it is for, if any is.
    pub tensor: Option<String>,
    /// How to do with less.
    pub remedy: String,
}

impl Work {
    pub fn demand(&self, threads: usize) -> Demand {
        let planned = self.tasks.iter().max_by_key(|task| task.buffer_bytes(threads));
        let planned = planned.map(|task| Demand {
            bytes: task.buffer_bytes(threads),
            tensor: Some(task.name.clone()),
            remedy: format!("pass fewer {THREADS}, or fewer types at once"),
        });
        planned.unwrap_or_default()
    }
}

impl Demand {
    /// `mapped` is the size of the inputs, which use up address space.
    pub fn check(self, mapped: u64) -> Result<()> {
        let (Self { bytes, tensor, remedy }, limit) = (self, memory::limit(mapped));
        if bytes <= limit {
            return Ok(());
        }
        let (bytes, limit) = (HumanBytes(bytes), HumanBytes(limit));
        let cause = tensor.as_ref().map(|name| format!(", most of it for tensor '{name}'"));
        let cause = cause.unwrap_or_default();
        let problem =
            format!("the job needs {bytes} of memory{cause}, and can have {limit} here; {remedy}");
        Err(Error::Resources { problem, tensor })
    }
}

impl Task {
    /// Each worker holds a piece in every format, and a piece is at least one band of whole rows.
    fn buffer_bytes(&self, threads: usize) -> u64 {
        let (matrix, block_len) = (&self.matrix, self.block_len());
        if self.is_copy() || matrix.weights() == 0 {
            return 0;
        }
        let band = self.row_step().min(matrix.rows) * matrix.columns.next_multiple_of(block_len);
        let piece = band.max(PIECE_WEIGHTS.min(matrix.weights())).next_multiple_of(block_len);
        let encoded: usize = self.encodings.iter().map(|it| it.to.bytes_for(piece)).sum();
        let decoded = if self.is_read_in_place() { 0 } else { size_of::<f32>() * band };
        (threads.min(matrix.weights().div_ceil(piece)) * (encoded + decoded)) as u64
    }
}
