//! Reorders MXFP4 from gpt-oss's two tensors into ggml's blocks.

use super::Tile;
use crate::io::Span;

pub const BLOCK_LEN: usize = 32;
const CODE_BYTES: usize = BLOCK_LEN / 2;

/// The source has weights 2i and 2i + 1 in byte i of a block. ggml has the scale, and then weights
/// i and i + 16 in byte i. The low nibble comes first in both.
pub fn read(codes: &Span, scales: &Span, columns: usize, tile: &Tile, output: &mut [u8]) {
    let row_blocks = columns / BLOCK_LEN;
    let first_block = tile.rows.start * row_blocks + tile.columns.start / BLOCK_LEN;
    let tile_blocks = tile.columns.len() / BLOCK_LEN;
    let read_tile = |span: &Span, block_bytes: usize| {
        let mut bytes = vec![0; tile.rows.len() * tile_blocks * block_bytes];
        let start = span.range.start + first_block * block_bytes;
        span.source.read_lines(
            start,
            tile_blocks * block_bytes,
            row_blocks * block_bytes,
            &mut bytes,
        );
        bytes
    };
    let codes = read_tile(codes, CODE_BYTES);
    let scales = read_tile(scales, 1);
    let (blocks, _) = output.as_chunks_mut::<{ 1 + CODE_BYTES }>();
    let (codes, _) = codes.as_chunks::<CODE_BYTES>();
    for ((block, codes), scale) in blocks.iter_mut().zip(codes).zip(scales) {
        block[0] = scale;
        for i in 0..8 {
            block[1 + 2 * i] = codes[i] & 0x0f | codes[i + 8] << 4;
            block[2 + 2 * i] = codes[i] >> 4 | codes[i + 8] & 0xf0;
        }
    }
}
