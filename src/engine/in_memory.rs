//! Encodes a small task at once, with no threads and no files.

use super::encode::PieceEncoder;
use super::measure::Absmaxes;
use super::queue::{CHUNK_WEIGHTS, PIECE_WEIGHTS, PieceQueue};
use super::sink::Memory;
use super::task::Task;
use super::tiles::TileReader;
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::error::Result;

/// Encodes one task on the calling thread, into a buffer for each file that it names.
pub fn encode_into_memory<const FILES: usize>(task: Task) -> Result<[Vec<u8>; FILES]> {
    let cpu = Cpu::detect();
    let memory = Memory::new();
    let tasks = [task];
    let pieces = |is_wanted: fn(&Task) -> bool| {
        let queue = PieceQueue::new(&tasks, is_wanted);
        std::iter::from_fn(move || queue.take(|_, _| Some(PIECE_WEIGHTS)))
    };

    let absmaxes = Absmaxes::new(&tasks);
    let mut reader = TileReader::new(cpu);
    for piece in pieces(Task::measures_scales) {
        absmaxes.add(cpu, &mut reader, &piece, CHUNK_WEIGHTS)?;
    }
    let row_scales = absmaxes.into_scales(&tasks, &memory)?;

    let mut encoder = PieceEncoder::new(reader, &memory);
    let on_cpu = || Ok(|chunk: Chunk, output: &mut [u8]| Ok(cpu.encode(chunk, output)));
    for piece in pieces(|_| true) {
        encoder.encode(&piece, &row_scales[0], CHUNK_WEIGHTS, on_cpu)?;
    }
    Ok(memory.into_buffers())
}
