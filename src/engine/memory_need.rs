//! Estimates a run's peak memory before it starts. Only what grows with the model is counted.

use indicatif::HumanBytes;

use super::{PIECE_WEIGHTS, Task, Work};
use crate::error::terms::THREADS;
use crate::error::{Error, Result};
use crate::io::memory;

/// A run's peak memory. It leaves out the program's own few megabytes, and mapped inputs, whose
/// pages the OS can always reclaim.
#[derive(Default)]
pub struct MemoryNeed {
    pub bytes: u64,
    /// The tensor that needs most of it, if one does.
    pub tensor: Option<String>,
    /// Advice on how to use less, for the error message.
    pub remedy: String,
}

impl Work {
    pub fn need(&self, threads: usize) -> MemoryNeed {
        let planned = self.tasks.iter().max_by_key(|task| task.buffer_bytes(threads));
        let planned = planned.map(|task| MemoryNeed {
            bytes: task.buffer_bytes(threads),
            tensor: Some(task.name.clone()),
            remedy: format!("pass fewer {THREADS}, or write fewer types at once"),
        });
        planned.unwrap_or_default()
    }
}

impl MemoryNeed {
    /// What an integrated GPU may take beside it: half of the rest, since the system and the page
    /// cache live there too.
    pub fn spare(&self, mapped: u64) -> u64 {
        memory::limit(mapped).saturating_sub(self.bytes) / 2
    }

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
            format!("the job needs {bytes} of memory{cause}, but the limit is {limit}; {remedy}");
        Err(Error::Resources { problem, tensor })
    }
}

impl Task {
    /// workers · (a piece in every output format + `row_step` rows as f32, unless read in place).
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
