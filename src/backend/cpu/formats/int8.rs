//! ONNX's QuantizeLinear with a scale for each row: q = clamp(round(x / scale) + zero_point).

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::block::{FloatBlock, Packed};
use crate::backend::cpu::lanes::*;

#[simd]
pub fn encode<S: Simd>(block: &FloatBlock<S>, low: f32, high: f32, packed: &mut Packed<S>) {
    let x = block.sub_block::<32>(0);
    for i in 0..32 {
        let q = (x[i] / block.row.scale).round_ties_even() + block.row.zero_point;
        packed.put(i, 0, to_code(q.max(low).min(high)) & 0xff);
    }
}
