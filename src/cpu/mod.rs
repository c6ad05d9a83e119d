//! The SIMD encoders.
//!
//! Each lane of a vector owns one row. A kernel therefore reads like the scalar definition of its
//! format, and adds in the same order, which is what makes its bytes equal the reference's. The
//! files in `formats` and `search` have twins of the same name under `shaders`.

#![expect(clippy::needless_range_loop, reason = "index loops read side by side with the shaders")]

mod block;
mod cast;
mod formats;
mod instruction_set;
mod lanes;
mod search;
#[cfg(test)]
mod tests;
mod tile;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::chunk::{BadWeight, Chunk};
use block::{Block, Packed};
pub use instruction_set::Cpu;
use instruction_set::dispatch;
pub use lanes::LANES;
use lanes::splat;
use tile::Band;

impl Cpu {
    /// Fills `output`, which is [`Chunk::encoded_bytes`] long.
    pub fn encode(self, chunk: Chunk, output: &mut [u8]) -> Result<(), BadWeight> {
        if chunk.to.is_float() {
            return dispatch!(self, simd => cast::encode(simd, chunk, output));
        }
        let band_bytes = LANES * chunk.encoded_row_bytes();
        bands(chunk)
            .zip(output.chunks_mut(band_bytes))
            .try_for_each(|(rows, output)| dispatch!(self, simd => encode_band(simd, rows, output)))
    }

    pub fn row_mean_squares(self, chunk: Chunk) -> Vec<f32> {
        let of_band = |rows| dispatch!(self, simd => *Band::new(simd, rows).mean_square(simd));
        bands(chunk).flat_map(of_band).take(chunk.rows()).collect()
    }
}

/// Cuts a chunk into pieces of one row per lane.
fn bands(chunk: Chunk) -> impl Iterator<Item = Chunk> {
    chunk.bytes.chunks(LANES * chunk.row_bytes()).map(move |bytes| Chunk { bytes, ..chunk })
}

#[simd]
fn encode_band<S: Simd>(simd: S, rows: Chunk, output: &mut [u8]) -> Result<(), BadWeight> {
    let layout = rows.to.layout();
    let mut band = Band::new(simd, rows);
    let row_mean_square =
        if rows.needs_row_mean_square() { band.mean_square(simd) } else { splat(simd, 0.0) };
    let mut x = [splat(simd, 0.0); block::MAX_LEN];
    let x = &mut x[..layout.block_len];
    let mut packed = Packed::new(simd);

    for index in 0..rows.columns / layout.block_len {
        let first_column = index * layout.block_len;
        band.load(simd, first_column, x);
        let importance = rows.importance.map(|all| &all[first_column..][..layout.block_len]);
        formats::encode(rows.to, &Block::new(x, importance, row_mean_square), &mut packed);
        band.store(simd, packed.words(), index * layout.block_bytes, layout.block_bytes, output);
        packed.clear(layout.block_bytes);
    }
    band.check_weights()?;
    if packed.overflowed() { Err(BadWeight::TooLarge(rows.to)) } else { Ok(()) }
}
