//! The SIMD encoders.
//!
//! Each lane of a vector owns one row. A kernel therefore reads like ggml's scalar code and adds in
//! the same order, which is what makes the bytes equal. Most files in `formats` and `search` have a
//! WGSL twin of the same name under `shaders`.

#![expect(clippy::needless_range_loop, reason = "index loops read side by side with the shaders")]

mod activation;
mod band;
mod block;
mod carry;
mod cast;
mod decode;
mod formats;
mod gptq;
mod instruction_set;
mod lanes;
mod minifloat;
mod outer;
mod pairs;
mod panel;
mod product;
mod reorder;
mod rotation;
mod search;
mod sums;
mod transpose;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::chunk::{BadWeight, Chunk, Search};
use crate::format::Format;
use band::Band;
use block::{FloatBlock, Packed, Row};
pub use instruction_set::Cpu;
use instruction_set::dispatch;
pub use lanes::LANES;
use lanes::splat;
pub use product::{Factor, Term};
pub use search::costs::column_costs;

impl Cpu {
    /// Fills `output`, which is [`Chunk::encoded_bytes`] long.
    pub fn encode(self, chunk: Chunk, output: &mut [u8]) -> Result<(), BadWeight> {
        if chunk.to.is_float() {
            return dispatch!(self, simd => cast::encode(simd, chunk, output));
        }
        if chunk.lacks_outer_scales() {
            return self.encode(Chunk { row_scales: &self.outer_scales(chunk)?, ..chunk }, output);
        }
        if let Some(gptq) = chunk.gptq {
            return self.encode_gptq(gptq, chunk, output);
        }
        let band_bytes = LANES * chunk.encoded_row_bytes();
        chunk
            .split(LANES)
            .zip(output.chunks_mut(band_bytes))
            .try_for_each(|(rows, output)| dispatch!(self, simd => encode_band(simd, rows, output)))
    }

    pub fn row_mean_squares(self, chunk: Chunk) -> Vec<f32> {
        let of_band = |rows| dispatch!(self, simd => *Band::new(simd, rows).mean_square(simd));
        chunk.split(LANES).flat_map(of_band).take(chunk.rows()).collect()
    }

    /// Dequantizes or widens `values.len()` numbers.
    pub fn decode(self, format: Format, bytes: &[u8], values: &mut [f32]) -> Result<(), BadWeight> {
        if format.is_float() {
            return self.encode(
                Chunk::new(bytes, format, Format::F32, 1),
                bytemuck::cast_slice_mut(values),
            );
        }
        dispatch!(self, simd => decode::decode(simd, format, bytes, values));
        Ok(())
    }

    /// `rows[i * row_len + j] = lines[j * line_len + i]`
    pub fn transpose(self, lines: &[f32], line_len: usize, rows: &mut [f32], row_len: usize) {
        dispatch!(self, simd => transpose::matrix(simd, lines, line_len, rows, row_len));
    }
}

#[simd]
fn encode_band<S: Simd>(simd: S, rows: Chunk, output: &mut [u8]) -> Result<(), BadWeight> {
    let layout = rows.to.geometry();
    let mut band = Band::new(simd, rows);
    let mut row = Row::new(simd);
    let span_len = rows.to.outer_span().map_or(rows.columns, |[_, width]| width);
    if rows.needs_row_mean_square() {
        row.mean_square = band.mean_square(simd);
    }
    let mut x = [splat(simd, 0.0); block::MAX_LEN];
    let x = &mut x[..layout.block_len];
    let mut packed = Packed::new(simd);
    let fast_search =
        rows.to.fast_search(rows.importance.is_some()).filter(|_| rows.search == Search::Fast);
    let mut panel = rows.shares.map(|shares| panel::Panel::new(simd, shares));

    for index in 0..rows.columns / layout.block_len {
        let first_column = index * layout.block_len;
        if first_column.is_multiple_of(span_len) {
            row.enter(rows.row_scales, first_column / span_len, rows.to.spans(rows.columns));
        }
        band.load(simd, first_column, x);
        let importance = rows.importance.map(|all| &all[first_column..][..layout.block_len]);
        let block = FloatBlock::new(x, importance, &row);
        if let Some(search) = &fast_search {
            formats::fast::encode(&block, rows.to, search, &mut packed);
        } else if let Some((lattice, panel)) = rows.to.lattice().zip(panel.as_mut()) {
            formats::lattice::encode_with_feedback(&block, rows.to, &lattice, panel, &mut packed);
        } else if rows.search.is_high_effort() {
            formats::high_effort::encode(&block, rows.to, panel.as_mut(), &mut packed);
        } else {
            formats::encode(rows.to, &block, &mut packed);
        }
        band.store(simd, packed.words(), index * layout.block_bytes, layout.block_bytes, output);
        packed.clear(layout.block_bytes);
    }
    band.check_weights()?;
    if packed.overflowed() { Err(BadWeight::TooLarge(rows.to)) } else { Ok(()) }
}
