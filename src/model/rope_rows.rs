//! Orders of the rows of Q and K that turn one kind of RoPE's [`Pairs`](super::structure::Pairs)
//! into the other. Entry r of an order is the source's row for row r.

use std::sync::Arc;

/// The converter's `permute`: within each head of d rows, row 2i + j is the source's row
/// j · d/2 + i.
pub fn halves_to_neighbours(rows: usize, head_len: usize) -> Arc<[usize]> {
    let source_row = |row: usize| {
        let in_head = row % head_len;
        let pair = in_head / 2;
        let half = in_head % 2;
        row - in_head + half * head_len / 2 + pair
    };
    (0..rows).map(source_row).collect()
}

/// The inverse, for the first `rotated` rows of each head: the even ones come first, then the odd.
pub fn neighbours_to_halves(rows: usize, head_len: usize, rotated: usize) -> Arc<[usize]> {
    let pairs = rotated / 2;
    let source_row = |row: usize| match row % head_len {
        in_head if in_head < rotated => row - in_head + in_head % pairs * 2 + in_head / pairs,
        _ => row,
    };
    (0..rows).map(source_row).collect()
}
