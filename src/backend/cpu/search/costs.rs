//! What an error costs in each column of a block, for the high-effort searches.

use fearless_simd::prelude::*;

use crate::backend::cpu::block::FloatBlock;
use crate::backend::cpu::lanes::*;

/// The floor on a column's error weight, relative to the block's most important column.
const LEAST_COST: f32 = 1.0 / 65_536.0;

/// The error weight of each column of one block: importance / max(importance) + 2⁻¹⁶.
pub fn column_costs(importance: &[f32]) -> impl Iterator<Item = f32> {
    let greatest = importance.iter().copied().fold(0.0, f32::max);
    importance.iter().map(move |it| if greatest > 0.0 { it / greatest + LEAST_COST } else { 1.0 })
}

#[inline(always)]
pub fn find_costs<S: Simd>(block: &FloatBlock<S>, w: &mut [Floats<S>]) {
    w.fill(splat(block.token(), 1.0));
    let importance = block.importance_of(0, w.len()).unwrap_or_default();
    for (w, cost) in w.iter_mut().zip(column_costs(importance)) {
        *w = splat(block.token(), cost);
    }
}
