//! Takes one piece from its source to its place in the output.

use super::queue::Piece;
use super::staged::StagedFile;
use super::tiles::TileReader;
use crate::chunk::{BadWeight, Chunk};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::format::{Order, RowScale};

/// One worker's buffers.
pub struct PieceEncoder<'a> {
    files: &'a [StagedFile],
    reader: TileReader,
    blocks: Vec<u8>,
    tile_blocks: Vec<u8>,
    plane: Vec<u8>,
}

impl<'a> PieceEncoder<'a> {
    pub fn new(cpu: Cpu, files: &'a [StagedFile]) -> Self {
        Self {
            files,
            reader: TileReader::new(cpu),
            blocks: Vec::new(),
            tile_blocks: Vec::new(),
            plane: Vec::new(),
        }
    }

    /// `backend` gets chunks of about `chunk_weights`. Its outer error is its own fault, and the
    /// inner one the model's.
    pub fn encode(
        &mut self,
        piece: &Piece,
        row_scales: &[RowScale],
        chunk_weights: usize,
        mut backend: impl FnMut(Chunk, &mut [u8]) -> Result<Result<(), BadWeight>>,
    ) -> Result<()> {
        let (task, to) = (piece.task, piece.task.to);
        if let Some(range) = piece.contiguous_range().filter(|_| task.is_copy()) {
            return task
                .matrix
                .source
                .visit(range, |bytes| write(self.files, piece, bytes, &mut self.plane));
        }

        let row_bytes = to.bytes_for(piece.columns.len().next_multiple_of(to.layout().block_len));
        self.blocks.resize(piece.rows.len() * row_bytes, 0);
        self.reader.for_each(piece, chunk_weights, |tile, chunk| {
            let chunk = Chunk {
                importance: task.importance.as_deref().map(|all| &all[tile.columns.clone()]),
                row_scales: row_scales.get(tile.rows.clone()).unwrap_or_default(),
                ..chunk
            };
            let rows = &mut self.blocks[(tile.rows.start - piece.rows.start) * row_bytes..]
                [..tile.rows.len() * row_bytes];
            if tile.columns == piece.columns {
                return backend(chunk, rows)?.map_err(|bad_weight| piece.blame(bad_weight));
            }
            self.tile_blocks.resize(chunk.encoded_bytes(), 0);
            backend(chunk, &mut self.tile_blocks)?.map_err(|bad_weight| piece.blame(bad_weight))?;
            let start = to.bytes_for(tile.columns.start - piece.columns.start);
            for (row, part) in
                rows.chunks_mut(row_bytes).zip(self.tile_blocks.chunks(chunk.encoded_row_bytes()))
            {
                row[start..][..part.len()].copy_from_slice(part);
            }
            Ok(())
        })?;
        write(self.files, piece, &self.blocks, &mut self.plane)
    }
}

fn write(files: &[StagedFile], piece: &Piece, blocks: &[u8], buffer: &mut Vec<u8>) -> Result<()> {
    let Piece { task, rows, columns, .. } = piece;
    task.planes.iter().try_for_each(|(plane, destination)| {
        let before = match plane.order() {
            Order::RowMajor => plane.bytes(task.to, rows.start, columns.len()),
            Order::ColumnMajor => plane.bytes(task.to, rows.len(), columns.start),
        };
        let bytes = plane.extract(task.to, blocks, columns.len(), buffer);
        files[destination.file].write_at(destination.after(before).offset, bytes)
    })
}
