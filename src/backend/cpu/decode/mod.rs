//! Dequantization, in the order of operations of ggml's `dequantize_row_*`.
//!
//! A decoder returns weight `i` of one block. The layouts are described beside the encoders.

mod k;
mod lattice;
mod plain;
mod rtn;

use std::sync::LazyLock;

use fearless_simd::Simd;
use fearless_simd_macros::simd;
use half::f16;

use crate::format::Format::{self, *};
use crate::format::{BlockGeometry, Minifloat};

static E4M3_LEVELS: LazyLock<Vec<f32>> = LazyLock::new(|| Minifloat::E4M3.levels());

/// Decodes anything but F32, F16 and BF16, which are casts.
#[simd]
pub fn decode<S: Simd>(_: S, format: Format, bytes: &[u8], values: &mut [f32]) {
    if let Rtn(format) = format {
        return rtn::decode(format, bytes, values);
    }
    // With the layout a constant, the compiler unrolls each run and makes vectors of it.
    macro_rules! each_weight {
        ($format:ident, $decoder:expr) => {{
            const LAYOUT: BlockGeometry = $format.layout();
            const RUN: usize = if LAYOUT.block_len == 1 { 1 } else { 16 };
            let blocks = bytes.as_chunks::<{ LAYOUT.block_bytes }>().0;
            for (block, values) in
                blocks.iter().zip(values.as_chunks_mut::<{ LAYOUT.block_len }>().0)
            {
                for run in 0..LAYOUT.block_len / RUN {
                    let mut found = [0.0; RUN];
                    for i in 0..RUN {
                        found[i] = $decoder(EncodedBlock(block), RUN * run + i);
                    }
                    values[RUN * run..][..RUN].copy_from_slice(&found);
                }
            }
        }};
    }
    match format {
        U8 => each_weight!(U8, |block: EncodedBlock, _| f32::from(block.0[0])),
        I8 => each_weight!(I8, |block: EncodedBlock, _| block.signed(0)),
        F8_E4M3 => {
            let levels = &*E4M3_LEVELS;
            each_weight!(F8_E4M3, |block: EncodedBlock, _| levels[usize::from(block.0[0])])
        }
        Q1_0 => each_weight!(Q1_0, plain::q1_0),
        Q2_0 => each_weight!(Q2_0, plain::q2_0),
        Q4_0 => each_weight!(Q4_0, plain::q4_0),
        Q4_1 => each_weight!(Q4_1, plain::q4_1),
        Q5_0 => each_weight!(Q5_0, plain::q5_0),
        Q5_1 => each_weight!(Q5_1, plain::q5_1),
        Q8_0 => each_weight!(Q8_0, plain::q8_0),
        TQ1_0 => each_weight!(TQ1_0, plain::tq1_0),
        TQ2_0 => each_weight!(TQ2_0, plain::tq2_0),
        MXFP4 => each_weight!(MXFP4, plain::mxfp4),
        NVFP4 => each_weight!(NVFP4, plain::nvfp4),
        IQ4_NL => each_weight!(IQ4_NL, plain::iq4_nl),
        IQ4_XS => each_weight!(IQ4_XS, k::iq4_xs),
        Q2_K => each_weight!(Q2_K, k::q2_k),
        Q3_K => each_weight!(Q3_K, k::q3_k),
        Q4_K => each_weight!(Q4_K, k::q4_k),
        Q5_K => each_weight!(Q5_K, k::q5_k),
        Q6_K => each_weight!(Q6_K, k::q6_k),
        _ => {
            let lattice = format.lattice().expect("plans read only formats that have a decoder");
            let BlockGeometry { block_len, block_bytes, .. } = format.layout();
            let blocks = bytes.chunks_exact(block_bytes).zip(values.chunks_exact_mut(block_len));
            blocks.for_each(|(block, values)| {
                lattice::decode(format, &lattice, EncodedBlock(block), values)
            });
        }
    }
}

#[derive(Clone, Copy)]
struct EncodedBlock<'a>(&'a [u8]);

impl EncodedBlock<'_> {
    /// The `width` bits from bit `shift` of a byte on, which must end in that byte.
    #[inline(always)]
    fn bits(self, byte: usize, shift: usize, width: usize) -> usize {
        usize::from(self.0[byte]) >> shift & ((1 << width) - 1)
    }

    /// Like [`Self::bits`], for a field that may reach into the next three bytes.
    #[inline(always)]
    fn wide_bits(self, byte: usize, shift: usize, width: usize) -> usize {
        let bytes = &self.0[byte..][..(shift + width).div_ceil(8)];
        bytes.iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte)) >> shift
            & ((1 << width) - 1)
    }

    /// Nibble `i` of a run of `len` bytes, whose low nibbles come before its high ones.
    #[inline(always)]
    fn nibble(self, start: usize, len: usize, i: usize) -> usize {
        self.bits(start + i % len, i / len * 4, 4)
    }

    /// Two-bit code `i` of 256, in the order of Q2_K's `qs`.
    #[inline(always)]
    fn two_bits(self, start: usize, i: usize) -> usize {
        self.bits(start + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2)
    }

    #[inline(always)]
    fn signed(self, byte: usize) -> f32 {
        self.0[byte].cast_signed().into()
    }

    #[inline(always)]
    fn half(self, byte: usize) -> f32 {
        f16::from_le_bytes([self.0[byte], self.0[byte + 1]]).to_f32_const()
    }
}
