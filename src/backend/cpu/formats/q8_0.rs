//! Q8_0, as ggml's `quantize_row_q8_0_ref`: `d: f16` = absmax / 127, `qs: [i8; 32]`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, packed: &mut Packed<S>) {
    let x = block.sub_block::<32>(0);
    let scale = largest(x) / 127.0;
    packed.put_half(0, scale);
    let multiplier = ratio(1.0, scale);
    for i in 0..32 {
        packed.put(2 + i, 0, to_code((x[i] * multiplier).round()) & 0xff);
    }
}

/// `code` is the signed value plus 127.
#[inline(always)]
pub fn put_code<S: Simd>(packed: &mut Packed<S>, i: usize, code: Words<S>) {
    packed.put(2 + i, 0, (code + 1) ^ 0x80);
}
