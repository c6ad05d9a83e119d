//! Transposes a band of 16 rows from memory order to one row per SIMD lane, and back.

use fearless_simd::{prelude::*, u8x32, u16x32, u32x8};
use fearless_simd_macros::simd;

use super::lanes::*;
use super::transpose::{to_columns, to_rows};
use crate::backend::chunk::{BadWeight, Chunk};
use crate::format::Format;

/// How much of each row is transposed at a time: eight 32-bit words.
const STEP_BYTES: usize = 32;
const CACHE_LINE: usize = 64;

/// Up to [`LANES`] rows. Spare lanes repeat the last row.
pub struct Band<'a, S: Simd> {
    chunk: Chunk<'a>,
    rows: [&'a [u8]; LANES],
    row_count: usize,
    /// The bits of the absmax of all weights loaded so far.
    largest: Words<S>,
}

impl<'a, S: Simd> Band<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, chunk: Chunk<'a>) -> Self {
        let (row_count, row_bytes) = (chunk.rows(), chunk.row_bytes());
        let row = |lane: usize| &chunk.bytes[lane.min(row_count - 1) * row_bytes..][..row_bytes];
        Self { chunk, rows: std::array::from_fn(row), row_count, largest: Words::splat(simd, 0) }
    }

    /// Reads one column into each vector of `x`, whose length is a multiple of 32.
    #[simd]
    pub fn load(&mut self, simd: S, first_column: usize, x: &mut [Floats<S>]) {
        let mut largest = self.largest;
        if self.chunk.from == Format::F32 {
            for (index, x) in x.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let words = self.load_words(4 * first_column + index * STEP_BYTES);
                for i in 0..8 {
                    x[i] = Floats::from_bits(words[i]);
                    largest = largest.max(magnitude_bits(x[i]));
                }
            }
            self.largest = largest;
            return;
        }
        let is_bfloat = self.chunk.from == Format::BF16;
        let mut largest_pair = u16x32::splat(simd, 0);
        for (index, x) in x.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let pairs = self.load_words(2 * first_column + index * STEP_BYTES);
            for i in 0..8 {
                largest_pair = largest_pair.max(pairs[i].bitcast::<u16x32<S>>() & 0x7fff);
            }
            if is_bfloat {
                for i in 0..8 {
                    x[2 * i] = from_bfloat(pairs[i]);
                    x[2 * i + 1] = Floats::from_bits(pairs[i] & 0xffff_0000);
                }
            } else {
                for i in 0..8 {
                    x[2 * i] = from_half(pairs[i]);
                    x[2 * i + 1] = from_half(pairs[i] >> 16);
                }
            }
        }
        let pair: Words<S> = largest_pair.bitcast();
        let half = (pair & 0xffff).max(pair >> 16);
        self.largest =
            largest.max(if is_bfloat { from_bfloat(half) } else { from_half(half) }.to_bits());
    }

    #[inline(always)]
    fn load_words(&self, offset: usize) -> [Words<S>; 8] {
        let simd = self.largest.simd;
        let mut words = [u32x8::splat(simd, 0); LANES];
        for lane in 0..LANES {
            let bytes = &self.rows[lane][offset..][..STEP_BYTES];
            words[lane] = u8x32::from_slice(simd, bytes).bitcast();
        }
        // The hardware prefetcher does not track 16 rows at once, so prefetch the next band.
        let next_band = self.chunk.bytes.as_ptr_range().end.wrapping_add(LANES * offset);
        for line in 0..LANES * STEP_BYTES / CACHE_LINE {
            prefetch(next_band.wrapping_add(line * CACHE_LINE));
        }
        to_columns(words)
    }

    #[simd]
    pub fn mean_square(&mut self, simd: S) -> Floats<S> {
        let mut sum = splat(simd, 0.0);
        let mut x = [sum; 32];
        for column in (0..self.chunk.columns).step_by(32) {
            self.load(simd, column, &mut x);
            for value in x {
                sum += value * value;
            }
        }
        sum / self.chunk.columns as f32
    }

    /// Writes `len` bytes of each lane at `offset` in its row of `output`. Rows must be filled
    /// from left to right, because whole vectors are stored wherever they fit.
    #[simd]
    pub fn store(&self, _: S, words: &[Words<S>], offset: usize, len: usize, output: &mut [u8]) {
        let row_bytes = output.len() / self.row_count;
        for (index, words) in words.as_chunks().0[..len.div_ceil(STEP_BYTES)].iter().enumerate() {
            let start = offset + index * STEP_BYTES;
            let rows = to_rows(*words);
            if self.row_count == LANES && start + STEP_BYTES <= row_bytes {
                for lane in 0..LANES {
                    rows[lane]
                        .to_bytes()
                        .store_slice(&mut output[lane * row_bytes + start..][..STEP_BYTES]);
                }
                continue;
            }
            for lane in 0..self.row_count {
                let bytes = rows[lane].to_bytes();
                let rest = &mut output[lane * row_bytes + start..(lane + 1) * row_bytes];
                let len = rest.len().min(STEP_BYTES);
                rest[..len].copy_from_slice(&bytes.as_slice()[..len]);
            }
        }
    }

    /// Fails if any weight loaded so far is NaN, infinite or too large for the format.
    #[inline(always)]
    pub fn check_weights(&self) -> Result<(), BadWeight> {
        match self.largest.reduce_max() {
            INFINITY_BITS.. => Err(BadWeight::NotFinite),
            bits if bits > weight_limit(self.chunk.to).to_bits() => {
                Err(BadWeight::TooLarge(self.chunk.to))
            }
            _ => Ok(()),
        }
    }
}

#[inline(always)]
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "it makes plain rounding faster"))]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: Every x86-64 has the instruction, and it is a hint that cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The magnitude up to which a format's arithmetic cannot overflow.
fn weight_limit(format: Format) -> f32 {
    match format {
        Format::Int8 { .. } => f32::MAX,
        // max − min has to be finite, and so does the next power of two above the absmax.
        Format::NBits(_) | Format::Rtn(_) | Format::MXFP4 => f32::MAX / 2.0,
        // No format with an f16 scale reaches this, and the searches cube their values.
        _ => (1 << 30) as f32,
    }
}
