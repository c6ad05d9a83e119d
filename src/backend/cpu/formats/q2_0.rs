//! Q2_0: `d: f16`, `qs: [u8; 16]`, where x ≈ d · (q − 1).
//!
//! It is for ternary models. As in ggml's `quantize_row_q2_0_ref`, d is the absmax, so the code 3
//! is never chosen.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let x = block.sub_block::<64>(0);
    let scale = absmax(x).abs();
    packed.put_half(0, scale);
    let multiplier = ratio(1.0, scale);
    for i in 0..64 {
        packed.put(2 + i / 4, i % 4 * 2, to_code((x[i] * multiplier).round() + 1.0));
    }
}
