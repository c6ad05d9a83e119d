//! Reads the fields of one encoded block.

use half::f16;

/// How many weights are decoded together.
pub const RUN: usize = 16;

#[derive(Clone, Copy)]
pub struct EncodedBlock<'a>(pub &'a [u8]);

impl EncodedBlock<'_> {
    /// The `width` bits from bit `shift` of a byte on, which must end in that byte.
    #[inline(always)]
    pub fn bits(self, byte: usize, shift: usize, width: usize) -> usize {
        usize::from(self.0[byte]) >> shift & ((1 << width) - 1)
    }

    /// The same bits of each of [`RUN`] bytes.
    #[inline(always)]
    pub fn run(self, first_byte: usize, shift: usize, width: usize) -> [u8; RUN] {
        let bytes = &self.0[first_byte..][..RUN];
        let mut fields = [0; RUN];
        for i in 0..RUN {
            fields[i] = bytes[i] >> shift & ((1 << width) - 1);
        }
        fields
    }

    /// Like [`Self::bits`], for a field that may reach into the next three bytes.
    #[inline(always)]
    pub fn wide_bits(self, byte: usize, shift: usize, width: usize) -> usize {
        let bytes = &self.0[byte..][..(shift + width).div_ceil(8)];
        bytes.iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte)) >> shift
            & ((1 << width) - 1)
    }

    /// Nibble `i` of a run of `len` bytes, whose low nibbles come before its high ones.
    #[inline(always)]
    pub fn nibble(self, start: usize, len: usize, i: usize) -> usize {
        self.bits(start + i % len, i / len * 4, 4)
    }

    /// Two-bit code `i` of 256, in the order of Q2_K's `qs`.
    #[inline(always)]
    pub fn two_bits(self, start: usize, i: usize) -> usize {
        self.bits(start + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2)
    }

    #[inline(always)]
    pub fn signed(self, byte: usize) -> f32 {
        self.0[byte].cast_signed().into()
    }

    #[inline(always)]
    pub fn half(self, byte: usize) -> f32 {
        f16::from_le_bytes([self.0[byte], self.0[byte + 1]]).to_f32_const()
    }
}
