//! Exchanges rows and columns.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::lanes::*;

#[simd]
pub fn matrix<S: Simd>(simd: S, lines: &[f32], line_len: usize, rows: &mut [f32], row_len: usize) {
    let line_count = lines.len() / line_len;
    let (whole_lines, whole_rows) = (line_count / LANES * LANES, line_len / LANES * LANES);
    for first_row in (0..whole_rows).step_by(LANES) {
        for first_line in (0..whole_lines).step_by(LANES) {
            let mut square = [Words::splat(simd, 0); LANES];
            for i in 0..LANES {
                let values = &lines[(first_line + i) * line_len + first_row..][..LANES];
                square[i] = Floats::from_slice(simd, values).to_bits();
            }
            let square = transpose(square);
            for i in 0..LANES {
                let values = &mut rows[(first_row + i) * row_len + first_line..][..LANES];
                Floats::from_bits(square[i]).store_slice(values);
            }
        }
    }
    for line in 0..line_count {
        let first_row = if line < whole_lines { whole_rows } else { 0 };
        for row in first_row..line_len {
            rows[row * row_len + line] = lines[line * line_len + row];
        }
    }
}

/// Each perfect shuffle moves one bit of the row index into the column index.
#[inline(always)]
pub fn transpose<S: Simd>(rows: [Words<S>; LANES]) -> [Words<S>; LANES] {
    shuffle(shuffle(shuffle(shuffle(rows))))
}

#[inline(always)]
fn shuffle<S: Simd>(rows: [Words<S>; LANES]) -> [Words<S>; LANES] {
    let mut shuffled = rows;
    for i in 0..LANES / 2 {
        (shuffled[2 * i], shuffled[2 * i + 1]) = rows[i].interleave(rows[i + LANES / 2]);
    }
    shuffled
}
