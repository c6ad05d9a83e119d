//! Q1_0, as ggml's `quantize_row_q1_0_ref`: `d: f16` = mean |x|, `qs: [u8; 16]` = bits of x ≥ 0.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let x = block.sub_block::<128>(0);
    let mut sum = splat(block.token(), 0.0);
    for i in 0..128 {
        sum += x[i].abs();
        packed.put(2 + i / 8, i % 8, one_if(x[i].simd_ge(0.0)));
    }
    packed.put_half(0, sum / 128.0);
}
