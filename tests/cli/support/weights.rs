//! Seeded weights that have the same bits on every platform, as the committed digests require.
//!
//! That rules out the math library, whose last bit varies, and generators from other crates, whose
//! streams may change between releases.

use half::bf16;

#[derive(Clone, Copy)]
pub enum Texture {
    /// Heavy-tailed and bf16-valued like trained weights. So few distinct values make the exact
    /// ties that random f32 values would hide.
    Ordinary,
    /// Ordinary, with stretches that are zero, constant, tiny or of one sign.
    Awkward,
    /// Heavy-tailed with every mantissa bit in use, so that a cast has to round.
    Unrounded,
}

/// The SplitMix64 generator.
pub struct Random(u64);

impl Random {
    /// Seeding by name keeps a tensor's values the same when others come or go.
    pub fn named(name: &str) -> Self {
        Self(name.bytes().fold(0, |seed, byte| Self(seed ^ u64::from(byte)).bits()))
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn uniform(&mut self) -> f32 {
        self.below(1 << 24) as f32 * power_of_two(-24)
    }

    /// A bell curve of about unit width, stretched by 2, 4, 8 or 16 ever more rarely.
    pub fn heavy_tailed(&mut self) -> f32 {
        let bell = self.uniform() + self.uniform() + self.uniform() + self.uniform() - 2.0;
        let doublings = (self.bits().trailing_zeros() / 3).min(4);
        bell * power_of_two(doublings as i32 + 1)
    }

    pub fn weights(&mut self, count: usize, texture: Texture) -> Vec<f32> {
        let mut weights: Vec<f32> = (0..count).map(|_| 0.02 * self.heavy_tailed()).collect();
        match texture {
            Texture::Unrounded => return weights,
            Texture::Ordinary => {}
            Texture::Awkward => self.spoil(&mut weights),
        }
        weights.into_iter().map(|weight| bf16::from_f32(weight).to_f32()).collect()
    }

    /// Stretches line up with blocks and sub-blocks, since that is where encoders branch.
    fn spoil(&mut self, weights: &mut [f32]) {
        for block in weights.chunks_mut(256) {
            let length = self.pick(&[16, 32, 32, 256]);
            for stretch in block.chunks_mut(length) {
                let first = stretch[0];
                // These give a subnormal f16 scale, a scale that rounds to zero, a block that ggml
                // takes for zero, and squares that underflow.
                let tiny = power_of_two(self.pick(&[-12, -30, -52, -70]));
                let kind = self.below(16);
                for weight in stretch {
                    *weight = match kind {
                        0 => 0.0,
                        1 => 0.0f32.copysign(*weight),
                        2 => first,
                        3 => first.copysign(*weight),
                        4 | 5 => *weight * tiny,
                        6 => weight.abs(),
                        7 => -weight.abs(),
                        _ => *weight,
                    };
                }
            }
        }
    }
}

pub fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}
