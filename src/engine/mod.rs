//! Runs a plan's tasks on the backends, and writes the results by position into files or memory.
//!
//! A task is one matrix. A worker takes it a piece at a time: a part that is contiguous in the
//! output. It hands the piece to a kernel in chunks, which are rows small enough to stay in cache.

mod devices;
mod encode;
mod files;
mod forecast;
mod kernels;
mod measure;
mod memory_need;
mod merge;
mod progress;
mod queue;
mod settings;
mod sink;
#[cfg(test)]
mod tests;
mod tiles;
mod work;
mod workers;

use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::error::Result;
pub use devices::{Gpus, ManagedGpu};
use encode::PieceEncoder;
use measure::{Absmaxes, is_measured};
pub use memory_need::MemoryNeed;
pub use progress::{Meter, OnProgress, Progress, Stage};
use queue::PieceQueue;
pub use settings::{Backend, Hardware, Outcome, cores, thread_pool};
pub use sink::{Memory, Sink};
use tiles::TileReader;
pub use work::{Destination, Encoding, RowScales, Task, Work};
pub use workers::{Crew, Run};

/// Large enough that mapping, releasing and writing take few system calls per weight.
const PIECE_WEIGHTS: usize = 1 << 21;

/// Small enough that a chunk stays in a core's own cache while it is transposed and encoded.
const CHUNK_WEIGHTS: usize = 1 << 16;

/// Encodes one task on the calling thread, into a buffer for each file that it names.
pub fn encode_into_memory<const FILES: usize>(task: Task) -> Result<[Vec<u8>; FILES]> {
    let (cpu, memory, tasks) = (Cpu::detect(), Memory::new(), [task]);
    let pieces = |is_wanted: fn(&Task) -> bool| {
        let queue = PieceQueue::new(&tasks, is_wanted);
        std::iter::from_fn(move || queue.take(|_, _| Some(PIECE_WEIGHTS)))
    };
    let (absmaxes, mut reader) = (Absmaxes::new(&tasks), TileReader::new(cpu));
    pieces(is_measured)
        .try_for_each(|piece| absmaxes.add(cpu, &mut reader, &piece, CHUNK_WEIGHTS))?;
    let row_scales = absmaxes.into_scales(&tasks, &memory)?;

    let mut encoder = PieceEncoder::new(reader, &memory);
    let on_cpu = || Ok(|chunk: Chunk, output: &mut [u8]| Ok(cpu.encode(chunk, output)));
    pieces(|_| true)
        .try_for_each(|piece| encoder.encode(&piece, &row_scales[0], CHUNK_WEIGHTS, on_cpu))?;
    Ok(memory.into_buffers())
}
