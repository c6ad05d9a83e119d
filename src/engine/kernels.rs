//! What a task asks of a GPU, known before any of it is read: its kernels, and the size of a batch.

use super::tiles::gpu_format;
use super::work::{Encoding, Task};
use crate::chunk::{Chunk, Search};
use crate::format::Format;
use crate::gpu::{Encoder, Kernel};

/// Feedback sends a GPU one block of each row at a time, so it takes many rows to fill one.
const FEEDBACK_WEIGHTS: usize = 1 << 23;

/// One for each encoding, and none for a copy.
pub fn kernels_of(task: &Task) -> Vec<Kernel> {
    let kernel = |encoding: &Encoding| {
        let chunk = Chunk {
            importance: encoding.importance.as_deref(),
            search: encoding.search,
            ..Chunk::new(&[], gpu_format(&task.matrix), encoding.to, task.block_len())
        };
        // `Feedback::encode` hands on corrected values, with an importance of its own.
        let corrected =
            Chunk { from: Format::F32, importance: Some(&[]), search: Search::Feedback, ..chunk };
        Kernel::for_chunk(if encoding.feedback.is_some() { &corrected } else { &chunk })
    };
    task.encodings.iter().filter(|_| !task.is_copy()).map(kernel).collect()
}

/// How many weights of the task the slot should get at once.
pub fn batch_weights(task: &Task, slot: &Encoder) -> usize {
    if task.has_feedback() { FEEDBACK_WEIGHTS } else { slot.batch_weights() }
}
