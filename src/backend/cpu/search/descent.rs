//! Coordinate descent on q in x ≈ scale · q, as in ggml's `make_q3_quants` and `make_qp_quants`.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::lanes::*;

const PASSES: usize = 5;

/// Rounds each value again with the least-squares scale of all the others, and keeps the new code
/// if the error falls. Returns the final scale, Σw·x·q / Σw·q².
#[simd]
pub fn descend<S: Simd, const N: usize>(
    simd: S,
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    q: &mut [Floats<S>; N],
    low: f32,
    high: f32,
) -> Floats<S> {
    let (mut sum_xq, mut sum_qq) = (splat(simd, 0.0), splat(simd, 0.0));
    for i in 0..N {
        sum_xq += w[i] * x[i] * q[i];
        sum_qq += w[i] * q[i] * q[i];
    }
    let signed = Mask::splat(simd, low < 0.0);
    // A lane that has settled would only repeat its last pass, so all lanes can go on together.
    for _ in 0..PASSES {
        let mut changed = Mask::splat(simd, false);
        for i in 0..N {
            let others_xq = sum_xq - w[i] * x[i] * q[i];
            let others_qq = sum_qq - w[i] * q[i] * q[i];
            let moved = nearest_level_wrapping(x[i] * others_qq / others_xq, low, high);
            let moves =
                others_xq.simd_gt(0.0) & (signed | others_qq.simd_gt(0.0)) & moved.simd_ne(q[i]);
            let new_xq = others_xq + w[i] * x[i] * moved;
            let new_qq = others_qq + w[i] * moved * moved;
            let wins = moves
                & new_qq.simd_gt(0.0)
                & (new_xq * new_xq * sum_qq).simd_gt(sum_xq * sum_xq * new_qq);
            // Few moves win, and a branch lets the next division start before this one ends.
            if wins.any_true() {
                q[i] = wins.select(moved, q[i]);
                sum_xq = wins.select(new_xq, sum_xq);
                sum_qq = wins.select(new_qq, sum_qq);
                changed |= wins;
            }
        }
        if changed.all_false() {
            break;
        }
    }
    only(sum_qq.simd_gt(0.0), sum_xq / sum_qq)
}
