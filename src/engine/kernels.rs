//! The GPU kernels that a task needs, known before any of its weights are read.

use super::task::{Encoding, Task};
use crate::backend::chunk::Chunk;
use crate::backend::gpu::Kernel;

/// One for each encoding, and none for a copy.
pub fn kernels_of(task: &Task) -> Vec<Kernel> {
    if task.is_copy() {
        return Vec::new();
    }
    let kernel = |encoding: &Encoding| {
        Kernel::for_chunk(&Chunk {
            importance: encoding.importance.as_deref(),
            search: encoding.search(),
            ..Chunk::new(&[], task.matrix.float_format(), encoding.to, task.block_len())
        })
    };
    task.encodings.iter().map(kernel).collect()
}
