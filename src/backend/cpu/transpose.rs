//! SIMD transposes.

use fearless_simd::{prelude::*, u16x32, u32x8};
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

/// Interleaves pairs of lines into 32-bit words, so a 32×32 tile is two 16×16 tiles of words.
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

#[inline(always)]
pub fn transpose<S: Simd>(rows: [Words<S>; LANES]) -> [Words<S>; LANES] {
    let (mut halves, mut columns) = ([[rows[0].split().0; LANES]; 2], rows);
    for lane in 0..LANES {
        (halves[0][lane], halves[1][lane]) = rows[lane].split();
    }
    columns[..8].copy_from_slice(&to_columns(halves[0]));
    columns[8..].copy_from_slice(&to_columns(halves[1]));
    columns
}

/// From eight words of each of sixteen rows, to a vector for each word.
#[inline(always)]
pub fn to_columns<S: Simd>(rows: [u32x8<S>; LANES]) -> [Words<S>; 8] {
    let mut words = [Words::splat(rows[0].simd, 0); 8];
    let (upper, lower) = (*rows.first_chunk().unwrap(), *rows.last_chunk().unwrap());
    if let Some((upper, lower)) = square(upper).zip(square(lower)) {
        for i in 0..8 {
            words[i] = upper[i].combine(lower[i]);
        }
        return words;
    }
    for i in 0..8 {
        words[i] = rows[2 * i].combine(rows[2 * i + 1]);
    }
    unshuffle(unshuffle(unshuffle(words)))
}

/// The inverse of [`to_columns`].
#[inline(always)]
pub fn to_rows<S: Simd>(words: [Words<S>; 8]) -> [u32x8<S>; LANES] {
    let mut rows = [words[0].split().0; LANES];
    let (mut upper, mut lower) = ([rows[0]; 8], [rows[0]; 8]);
    for i in 0..8 {
        (upper[i], lower[i]) = words[i].split();
    }
    if let Some((upper, lower)) = square(upper).zip(square(lower)) {
        rows[..8].copy_from_slice(&upper);
        rows[8..].copy_from_slice(&lower);
        return rows;
    }
    let pairs = shuffle(shuffle(shuffle(words)));
    for i in 0..8 {
        (rows[2 * i], rows[2 * i + 1]) = pairs[i].split();
    }
    rows
}

/// Each perfect shuffle moves one bit of the vector's index into the lane's.
#[inline(always)]
fn shuffle<S: Simd>(words: [Words<S>; 8]) -> [Words<S>; 8] {
    let mut shuffled = words;
    for i in 0..4 {
        (shuffled[2 * i], shuffled[2 * i + 1]) = words[i].interleave(words[i + 4]);
    }
    shuffled
}

#[inline(always)]
fn unshuffle<S: Simd>(shuffled: [Words<S>; 8]) -> [Words<S>; 8] {
    let mut words = shuffled;
    for i in 0..4 {
        (words[i], words[i + 4]) = shuffled[2 * i].deinterleave(shuffled[2 * i + 1]);
    }
    words
}

/// An 8×8 transpose, or `None` except on AVX2. Its shuffles stay within 128-bit halves, so there a
/// perfect shuffle takes twice as many instructions as this does.
#[inline(always)]
fn square<S: Simd>(rows: [u32x8<S>; 8]) -> Option<[u32x8<S>; 8]> {
    #[cfg(target_arch = "x86_64")]
    if let fearless_simd::Level::Avx2(avx2) = rows[0].simd.level() {
        use std::arch::x86_64::*;
        fearless_simd::kernel!(
            #[inline(always)]
            fn on_avx2(avx2: Avx2, rows: [__m256i; 8]) -> [__m256i; 8] {
                let [mut halves, mut pairs, mut columns] = [rows; 3];
                for i in 0..4 {
                    halves[i] = _mm256_permute2x128_si256::<0x20>(rows[i], rows[i + 4]);
                    halves[i + 4] = _mm256_permute2x128_si256::<0x31>(rows[i], rows[i + 4]);
                }
                for i in [0, 2, 4, 6] {
                    pairs[i] = _mm256_unpacklo_epi32(halves[i], halves[i + 1]);
                    pairs[i + 1] = _mm256_unpackhi_epi32(halves[i], halves[i + 1]);
                }
                for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                    columns[to] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
                    columns[to + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
                }
                columns
            }
        );
        let simd = rows[0].simd;
        let columns = on_avx2(avx2, rows.map(Into::into));
        return Some(columns.map(|column| column.simd_into(simd)));
    }
    let _ = rows;
    None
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
