//! What a kernel reads and what it writes: one block in each lane.

use fearless_simd::prelude::*;

use super::lanes::*;
use crate::format::RowScale;

pub const MAX_LEN: usize = 256;
pub const MAX_SUB_BLOCKS: usize = 16;
const MAX_WORDS: usize = 80;

pub struct FloatBlock<'a, S: Simd> {
    pub x: &'a [Floats<S>],
    /// The same in every lane, since the lanes hold the same columns.
    importance: Option<&'a [f32]>,
    pub row: &'a Row<S>,
}

/// Values that span more than one block, for the formats that need them.
pub struct Row<S: Simd> {
    pub mean_square: Floats<S>,
    pub scale: Floats<S>,
    pub zero_point: Floats<S>,
}

impl<S: Simd> Row<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = splat(simd, 0.0);
        Self { mean_square: zero, scale: splat(simd, 1.0), zero_point: zero }
    }

    /// Loads each lane's scale and zero point for span `span`, of the `spans` in a row.
    #[inline(always)]
    pub fn enter(&mut self, scales: &[RowScale], span: usize, spans: usize) {
        for (lane, given) in scales.iter().skip(span).step_by(spans).enumerate() {
            (self.scale[lane], self.zero_point[lane]) = (given.scale, given.zero_point);
        }
    }
}

impl<S: Simd> ExtractToken for FloatBlock<'_, S> {
    type S = S;

    #[inline(always)]
    fn token(&self) -> S {
        self.row.scale.simd
    }
}

impl<'a, S: Simd> FloatBlock<'a, S> {
    #[inline(always)]
    pub fn new(x: &'a [Floats<S>], importance: Option<&'a [f32]>, row: &'a Row<S>) -> Self {
        Self { x, importance: importance.filter(|values| any_counts(values)), row }
    }

    #[inline(always)]
    pub fn is_weighted(&self) -> bool {
        self.importance.is_some()
    }

    #[inline(always)]
    pub fn sub_block<const N: usize>(&self, j: usize) -> &'a [Floats<S>; N] {
        &self.x.as_chunks().0[j]
    }

    /// Values `i` to `i + 3`, where `i` is a multiple of four.
    #[inline(always)]
    pub fn four(&self, i: usize) -> &'a [Floats<S>; 4] {
        self.sub_block(i / 4)
    }

    /// The imatrix over sub-block `j`, or `None` if it is all zero and so cannot rank the fits.
    #[inline(always)]
    pub fn importance_of(&self, j: usize, len: usize) -> Option<&'a [f32]> {
        Some(&self.importance?[j * len..][..len]).filter(|values| any_counts(values))
    }

    #[inline(always)]
    pub fn importance<const N: usize>(&self, j: usize) -> Option<&'a [f32; N]> {
        self.importance_of(j, N)?.first_chunk()
    }
}

#[inline(always)]
fn any_counts(importance: &[f32]) -> bool {
    importance.iter().any(|&value| value > 0.0)
}

/// The bytes of a block, zero until a field is put there.
pub struct Packed<S: Simd> {
    words: [Words<S>; MAX_WORDS],
    overflow: Mask<S>,
}

impl<S: Simd> Packed<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { words: [Words::splat(simd, 0); MAX_WORDS], overflow: Mask::splat(simd, false) }
    }

    /// ORs `field` in at bit `shift` of `byte`. It must not cross into the next 32-bit word.
    #[inline(always)]
    pub fn put(&mut self, byte: usize, shift: usize, field: Words<S>) {
        self.words[byte / 4] |= field << (byte % 4 * 8 + shift) as u32;
    }

    /// ORs a 32-bit `field` in at an even `byte`. It may straddle two words.
    #[inline(always)]
    pub fn put_across(&mut self, byte: usize, field: Words<S>) {
        self.put(byte, 0, field & 0xffff);
        self.put(byte + 2, 0, field >> 16);
    }

    /// Packs the code of each value, low bits first. The run has to start and end on a word.
    #[inline(always)]
    pub fn put_all(
        &mut self,
        byte: usize,
        bits: usize,
        x: &[Floats<S>],
        code: impl Fn(Floats<S>) -> Words<S>,
    ) {
        let zero = Words::splat(x[0].simd, 0);
        let (mut index, mut word, mut used) = (byte / 4, zero, 0);
        for &value in x {
            let code = code(value);
            word |= code << used;
            used += bits as u32;
            if used >= 32 {
                self.words[index] = word;
                (index, used) = (index + 1, used - 32);
                word = code >> (bits as u32 - used);
            }
        }
    }

    /// Stores `value` as an f16, and returns what a decoder will read back.
    #[inline(always)]
    pub fn put_half(&mut self, byte: usize, value: Floats<S>) -> Floats<S> {
        let half = self.checked_half(value);
        self.put(byte, 0, half);
        from_half(half)
    }

    #[inline(always)]
    pub fn checked_half(&mut self, value: Floats<S>) -> Words<S> {
        let half = to_half(value);
        self.note_overflow((half & 0x7fff).simd_eq(0x7c00));
        half
    }

    #[inline(always)]
    pub fn note_overflow(&mut self, lanes: Mask<S>) {
        self.overflow |= lanes;
    }

    #[inline(always)]
    pub fn clear_lanes(&mut self, mask: Mask<S>, bytes: usize) {
        for word in &mut self.words[..bytes.div_ceil(4)] {
            *word = mask.select(Words::splat(word.simd, 0), *word);
        }
    }

    #[inline(always)]
    pub fn clear(&mut self, bytes: usize) {
        self.clear_lanes(Mask::splat(self.words[0].simd, true), bytes);
    }

    #[inline(always)]
    pub fn words(&self) -> &[Words<S>] {
        &self.words
    }

    /// Whether any scale so far was too large to store.
    #[inline(always)]
    pub fn overflowed(&self) -> bool {
        self.overflow.any_true()
    }
}
