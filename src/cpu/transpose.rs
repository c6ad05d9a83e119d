//! Exchanges rows and columns.

use fearless_simd::{prelude::*, u16x32};
use fearless_simd_macros::simd;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;

impl Cpu {
    /// [`Cpu::transpose`] for F16 or BF16.
    pub fn transpose_halves(
        self,
        lines: &[u16],
        line_len: usize,
        rows: &mut [u16],
        row_len: usize,
    ) {
        dispatch!(self, simd => halves(simd, lines, line_len, rows, row_len));
    }
}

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
    edges(lines, line_len, rows, row_len, LANES);
}

/// Two neighbouring lines make one line of words, so a square of 32 halves is two squares of words.
#[simd]
fn halves<S: Simd>(simd: S, lines: &[u16], line_len: usize, rows: &mut [u16], row_len: usize) {
    const SIDE: usize = 2 * LANES;
    let line_count = lines.len() / line_len;
    for first_row in (0..line_len / SIDE * SIDE).step_by(SIDE) {
        for first_line in (0..line_count / SIDE * SIDE).step_by(SIDE) {
            let mut squares = [[Words::splat(simd, 0); LANES]; 2];
            for i in 0..LANES {
                let start = (first_line + 2 * i) * line_len + first_row;
                let even = u16x32::from_slice(simd, &lines[start..][..SIDE]);
                let odd = u16x32::from_slice(simd, &lines[start + line_len..][..SIDE]);
                let (upper, lower) = even.interleave(odd);
                (squares[0][i], squares[1][i]) = (upper.bitcast(), lower.bitcast());
            }
            for half in 0..2 {
                let square = transpose(squares[half]);
                for i in 0..LANES {
                    let start = (first_row + half * LANES + i) * row_len + first_line;
                    square[i].bitcast::<u16x32<S>>().store_slice(&mut rows[start..][..SIDE]);
                }
            }
        }
    }
    edges(lines, line_len, rows, row_len, SIDE);
}

/// Moves the values that lie in no whole square of this `side`.
#[inline(always)]
fn edges<T: Copy>(lines: &[T], line_len: usize, rows: &mut [T], row_len: usize, side: usize) {
    let line_count = lines.len() / line_len;
    let (whole_lines, whole_rows) = (line_count / side * side, line_len / side * side);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_change_places_on_every_instruction_set() {
        for cpu in Cpu::all() {
            for (line_count, line_len) in [(1, 1), (32, 32), (31, 70), (97, 65), (64, 5)] {
                let lines: Vec<_> = (0..(line_count * line_len) as u16).collect();
                let row_len = line_count + 3;
                let mut rows = vec![u16::MAX; line_len * row_len];
                cpu.transpose_halves(&lines, line_len, &mut rows, row_len);
                for (at, &found) in rows.iter().enumerate() {
                    let (row, line) = (at / row_len, at % row_len);
                    let expected =
                        if line < line_count { lines[line * line_len + row] } else { u16::MAX };
                    assert_eq!(found, expected, "{cpu:?}, {line_count} lines of {line_len}");
                }
            }
        }
    }
}
