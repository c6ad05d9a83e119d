//! Estimates a run's peak memory before it starts. Only what grows with the model is counted.

use indicatif::HumanBytes;

use super::queue::{PIECE_WEIGHTS, crosswise_lines};
use super::task::Task;
use crate::error::terms::THREADS;
use crate::error::{Error, Result};
use crate::format::Order;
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

impl MemoryNeed {
    /// That of the task whose buffers are the largest.
    pub fn of_tasks(tasks: &[Task], threads: usize) -> Self {
        let Some(largest) = tasks.iter().max_by_key(|task| buffer_bytes(task, threads)) else {
            return Self::default();
        };
        Self {
            bytes: buffer_bytes(largest, threads),
            tensor: Some(largest.name.clone()),
            remedy: format!("pass fewer {THREADS}, or write fewer types at once"),
        }
    }

    /// What an integrated GPU may take beside it: half of the rest, since the system and the page
    /// cache live there too.
    pub fn spare(&self, mapped: u64) -> u64 {
        memory::limit(mapped).saturating_sub(self.bytes) / 2
    }

    /// `mapped` is the size of the inputs, which use up address space.
    pub fn check(self, mapped: u64) -> Result<()> {
        let Self { bytes, tensor, remedy } = self;
        let limit = memory::limit(mapped);
        if bytes <= limit {
            return Ok(());
        }
        let bytes = HumanBytes(bytes);
        let limit = HumanBytes(limit);
        let cause = tensor.as_ref().map(|name| format!(", most of it for tensor '{name}'"));
        let cause = cause.unwrap_or_default();
        let problem =
            format!("the job needs {bytes} of memory{cause}, but the limit is {limit}; {remedy}");
        Err(Error::Resources { problem, tensor })
    }
}

/// workers · (a piece in every output format + `row_step` rows as f32, unless read in place).
fn buffer_bytes(task: &Task, threads: usize) -> u64 {
    let matrix = &task.matrix;
    if task.is_copy() || matrix.weights() == 0 {
        return 0;
    }
    let block_len = task.block_len();
    let mut band_rows = task.row_step();
    if matrix.order() == Order::ColumnMajor && task.needs_whole_rows() {
        band_rows = band_rows.max(crosswise_lines(matrix.columns));
    }
    let band = band_rows.min(matrix.rows) * matrix.columns.next_multiple_of(block_len);
    let piece = band.max(PIECE_WEIGHTS.min(matrix.weights())).next_multiple_of(block_len);
    let encoded: usize = task.encodings.iter().map(|encoding| encoding.to.bytes_for(piece)).sum();
    let decoded = if task.is_read_in_place() { 0 } else { size_of::<f32>() * band };
    let workers = threads.min(matrix.weights().div_ceil(piece));
    (workers * (encoded + decoded)) as u64
}
