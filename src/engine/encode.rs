//! Reads one piece, encodes it, and writes it to each output.

use std::ops::Range;
use std::sync::Arc;

use super::queue::Piece;
use super::sink::Sink;
use super::task::{Destination, Encoding};
use super::tiles::TileReader;
use crate::backend::chunk::{Chunk, ChunkEncoder, pad_importance};
use crate::backend::seconds::{Seconds, timed};
use crate::error::Result;
use crate::format::{Order, Plane, RowScale};

/// One worker's buffers.
pub struct PieceEncoder<'a> {
    sink: &'a dyn Sink,
    reader: TileReader,
    /// One for each encoding of the task.
    blocks: Vec<Vec<u8>>,
    tile_blocks: Vec<u8>,
    plane: Vec<u8>,
    /// Running totals. Here `kernel` is all the time spent in a backend, or waiting for one.
    pub seconds: Seconds,
}

impl<'a> PieceEncoder<'a> {
    pub fn new(reader: TileReader, sink: &'a dyn Sink) -> Self {
        Self {
            sink,
            reader,
            blocks: Vec::new(),
            tile_blocks: Vec::new(),
            plane: Vec::new(),
            seconds: Seconds::default(),
        }
    }

    /// Reads the piece in chunks of about `chunk_weights`, and encodes each in all its formats. The
    /// backend from `lease` is held for one chunk, and never while reading or writing.
    pub fn encode<B: ChunkEncoder>(
        &mut self,
        piece: &Piece,
        row_scales: &[Arc<[RowScale]>],
        chunk_weights: usize,
        lease: impl FnMut() -> Result<B>,
    ) -> Result<()> {
        let before = self.seconds;
        let mut whole = 0.0;
        let result =
            timed(&mut whole, || self.encode_untimed(piece, row_scales, chunk_weights, lease));
        // All the time that is neither a kernel's nor a write's goes to reading.
        let in_kernels = self.seconds.kernel - before.kernel;
        let in_writes = self.seconds.write - before.write;
        self.seconds.read += whole - in_kernels - in_writes;
        result
    }

    fn encode_untimed<B: ChunkEncoder>(
        &mut self,
        piece: &Piece,
        row_scales: &[Arc<[RowScale]>],
        chunk_weights: usize,
        mut lease: impl FnMut() -> Result<B>,
    ) -> Result<()> {
        let task = piece.task;
        let sink = self.sink;
        let is_wanted = |(encoding, _): &(&Encoding, _)| !is_written(sink, piece, encoding);
        let wanted: Vec<_> = task.encodings.iter().zip(row_scales).filter(is_wanted).collect();
        let Some(&(first, _)) = wanted.first() else { return Ok(()) };
        if task.is_copy() {
            let Self { reader, plane, seconds, .. } = self;
            return reader.visit_bytes(piece, |bytes| {
                timed(&mut seconds.write, || write(sink, piece, first, bytes, plane))
            });
        }

        let padded_width = piece.columns.len().next_multiple_of(task.block_len());
        self.blocks.resize_with(self.blocks.len().max(wanted.len()), Vec::new);
        for ((encoding, _), blocks) in wanted.iter().zip(&mut self.blocks) {
            blocks.resize(encoding.to.bytes_for(piece.rows.len() * padded_width), 0);
        }
        self.reader.for_each(piece, chunk_weights, |tile, chunk| {
            let mut backend = timed(&mut self.seconds.kernel, &mut lease)?;
            for (index, ((encoding, row_scales), blocks)) in
                wanted.iter().zip(&mut self.blocks).enumerate()
            {
                let to = encoding.to;
                let row_bytes = to.bytes_for(padded_width);
                let repeated = if let [shared] = row_scales[..] {
                    vec![shared; tile.rows.len()]
                } else {
                    Vec::new()
                };
                let importance = (encoding.importance.as_deref())
                    .map(|all| pad_importance(&all[tile.columns.clone()], chunk.columns));
                let chunk = Chunk {
                    to,
                    importance: importance.as_deref(),
                    row_scales: row_scales.get(tile.rows.clone()).unwrap_or(&repeated),
                    search: encoding.search(),
                    gptq: encoding.gptq.as_deref(),
                    is_repeat: index > 0 && !task.has_gptq(),
                    ..chunk
                };
                let mut backend = |chunk: Chunk, output: &mut [u8]| {
                    let encoded = timed(&mut self.seconds.kernel, || backend(chunk, output));
                    encoded?.map_err(|bad_weight| piece.blame(bad_weight))
                };
                let rows = &mut blocks[(tile.rows.start - piece.rows.start) * row_bytes..]
                    [..tile.rows.len() * row_bytes];
                if tile.columns == piece.columns {
                    backend(chunk, rows)?;
                    continue;
                }
                self.tile_blocks.resize(chunk.encoded_bytes(), 0);
                backend(chunk, &mut self.tile_blocks)?;
                let start = to.bytes_for(tile.columns.start - piece.columns.start);
                for (row, part) in rows
                    .chunks_mut(row_bytes)
                    .zip(self.tile_blocks.chunks(chunk.encoded_row_bytes()))
                {
                    row[start..][..part.len()].copy_from_slice(part);
                }
            }
            Ok(())
        })?;
        for ((encoding, _), blocks) in wanted.iter().zip(&self.blocks) {
            timed(&mut self.seconds.write, || {
                write(sink, piece, encoding, blocks, &mut self.plane)
            })?;
        }
        Ok(())
    }
}

/// Whether the run that is being resumed has already written this encoding of the piece.
pub fn is_written(sink: &dyn Sink, piece: &Piece, encoding: &Encoding) -> bool {
    encoding.planes.iter().all(|&(plane, to)| sink.has(to.file, place(piece, encoding, plane, to)))
}

/// The byte range that one plane of a piece takes in its output file.
fn place(piece: &Piece, encoding: &Encoding, plane: Plane, destination: Destination) -> Range<u64> {
    let Piece { rows, columns, .. } = piece;
    let to = encoding.to;
    let before = match plane.order() {
        Order::RowMajor => plane.bytes(to, rows.start, columns.len()),
        Order::ColumnMajor => plane.bytes(to, rows.len(), columns.start),
    };
    let start = destination.after(before);
    start.offset..start.after(plane.bytes(to, rows.len(), columns.len())).offset
}

fn write(
    sink: &dyn Sink,
    piece: &Piece,
    encoding: &Encoding,
    blocks: &[u8],
    buffer: &mut Vec<u8>,
) -> Result<()> {
    for &(plane, destination) in &encoding.planes {
        let bytes = plane.extract(encoding.to, blocks, piece.columns.len(), buffer);
        let offset = place(piece, encoding, plane, destination).start;
        sink.write(Destination { offset, ..destination }, bytes)?;
    }
    Ok(())
}
