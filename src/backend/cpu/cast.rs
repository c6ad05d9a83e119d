//! Conversion between F32, F16 and BF16, which needs no notion of rows.

use fearless_simd::{prelude::*, u8x64, u16x32};
use fearless_simd_macros::simd;

use super::lanes::*;
use crate::backend::chunk::{BadWeight, Chunk};
use crate::format::Format;

/// One vector of 16-bit values, or two of 32-bit values.
pub const STEP: usize = 2 * LANES;

#[simd]
pub fn encode<S: Simd>(simd: S, chunk: Chunk, output: &mut [u8]) -> Result<(), BadWeight> {
    let Chunk { from, to, .. } = chunk;
    let mut inputs = chunk.bytes.chunks_exact(from.bytes_for(STEP));
    let mut outputs = output.chunks_exact_mut(to.bytes_for(STEP));
    let mut largest = Words::splat(simd, 0);
    for (input, output) in inputs.by_ref().zip(outputs.by_ref()) {
        largest = largest.max(convert(simd, from, input, to, output));
    }

    let (input, output) = (inputs.remainder(), outputs.into_remainder());
    let (mut padded_input, mut padded_output) = ([0; 4 * STEP], [0; 4 * STEP]);
    padded_input[..input.len()].copy_from_slice(input);
    largest = largest.max(convert(simd, from, &padded_input, to, &mut padded_output));
    output.copy_from_slice(&padded_output[..output.len()]);

    let rounds_to_infinity = match to {
        Format::F16 => 65_520f32.to_bits(),
        Format::BF16 => 0x7f7f_8000,
        _ => INFINITY_BITS,
    };
    match largest.reduce_max() {
        INFINITY_BITS.. => Err(BadWeight::NotFinite),
        bits if bits >= rounds_to_infinity => Err(BadWeight::TooLarge(to)),
        _ => Ok(()),
    }
}

/// Converts [`STEP`] values, and returns the bits of each lane's absmax.
#[inline(always)]
fn convert<S: Simd>(
    simd: S,
    from: Format,
    input: &[u8],
    to: Format,
    output: &mut [u8],
) -> Words<S> {
    let (low, high) = load(simd, from, input);
    let first = match to {
        Format::F16 => to_half(low).narrow(to_half(high)).to_bytes(),
        Format::BF16 => to_bfloat(low).narrow(to_bfloat(high)).to_bytes(),
        _ => {
            high.to_bytes().store_slice(&mut output[64..128]);
            low.to_bytes()
        }
    };
    first.store_slice(&mut output[..64]);
    magnitude_bits(low).max(magnitude_bits(high))
}

/// Reads [`STEP`] values.
#[inline(always)]
pub fn load<S: Simd>(simd: S, from: Format, input: &[u8]) -> (Floats<S>, Floats<S>) {
    let first = u8x64::from_slice(simd, &input[..64]);
    let (low, high) = first.bitcast::<u16x32<S>>().widen();
    match from {
        Format::F16 => (from_half(low), from_half(high)),
        Format::BF16 => (from_bfloat(low), from_bfloat(high)),
        _ => (first.bitcast(), u8x64::from_slice(simd, &input[64..128]).bitcast()),
    }
}
