//! Scales that span more than one block, such as per-row ones, found in a pass before encoding.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::cast::{STEP, load};
use super::formats::rtn::fit_range;
use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;
use crate::backend::chunk::{BadWeight, Chunk};
use crate::format::{Format, RowScale, Rtn};

/// `[min, max]`, widened to include zero.
type Range = [f32; 2];

impl Cpu {
    pub fn row_absmaxes(self, chunk: Chunk) -> Result<Vec<f32>, BadWeight> {
        let ranges = self.ranges(chunk, chunk.columns)?;
        Ok(ranges.into_iter().map(|[min, max]| max.max(-min).abs()).collect())
    }

    /// The scales for [`Chunk::row_scales`]. The chunk starts where a span does.
    pub fn outer_scales(self, chunk: Chunk) -> Result<Vec<RowScale>, BadWeight> {
        let (Format::Rtn(format), Some([height, width])) = (chunk.to, chunk.to.outer_span()) else {
            return Ok(Vec::new());
        };
        let (mut ranges, spans) =
            (self.ranges(chunk, width.min(chunk.columns))?, chunk.to.spans(chunk.columns));
        for rows in ranges.chunks_mut(height * spans) {
            for span in 0..spans {
                let widen = |all: Range, it: &Range| [all[0].min(it[0]), all[1].max(it[1])];
                let whole = rows[span..].iter().step_by(spans).fold([0.0; 2], widen);
                rows[span..].iter_mut().step_by(spans).for_each(|range| *range = whole);
            }
        }
        Ok(self.scales_for(&ranges, format))
    }

    pub fn scales_for(self, ranges: &[Range], format: Rtn) -> Vec<RowScale> {
        let of_band = |ranges| dispatch!(self, simd => fit_band(simd, ranges, format));
        ranges.chunks(LANES).flat_map(of_band).take(ranges.len()).collect()
    }

    /// The range of each run of `width` values in each row.
    fn ranges(self, chunk: Chunk, width: usize) -> Result<Vec<Range>, BadWeight> {
        let rows = chunk.bytes.chunks(chunk.row_bytes());
        let runs = rows.flat_map(|row| row.chunks(chunk.from.bytes_for(width)));
        runs.map(|run| dispatch!(self, simd => range_of(simd, chunk.from, run))).collect()
    }
}

#[simd]
fn range_of<S: Simd>(simd: S, from: Format, bytes: &[u8]) -> Result<Range, BadWeight> {
    // As u32 the bits of the most negative float are greatest, and as i32 of the most positive.
    let (mut least, mut greatest) = (Words::splat(simd, 1 << 31), Ints::splat(simd, 0));
    let steps = bytes.chunks_exact(from.bytes_for(STEP));
    let mut rest = [0; 4 * STEP];
    rest[..steps.remainder().len()].copy_from_slice(steps.remainder());
    for step in steps.chain([&rest[..]]) {
        let (first, second) = load(simd, from, step);
        least = least.max(first.to_bits()).max(second.to_bits());
        greatest = greatest.max(first.to_bits().cast_signed()).max(second.to_bits().cast_signed());
    }
    let range = [least.reduce_max(), greatest.reduce_max() as u32].map(f32::from_bits);
    if range.iter().all(|it| it.is_finite()) { Ok(range) } else { Err(BadWeight::NotFinite) }
}

#[simd]
fn fit_band<S: Simd>(simd: S, ranges: &[Range], format: Rtn) -> [RowScale; LANES] {
    let (mut min, mut max) = (splat(simd, 0.0), splat(simd, 0.0));
    for (lane, range) in ranges.iter().enumerate() {
        [min[lane], max[lane]] = *range;
    }
    let (scale, zero_point) = fit_range(min, max, format);
    std::array::from_fn(|lane| RowScale { scale: scale[lane], zero_point: zero_point[lane] })
}
