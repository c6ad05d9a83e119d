// What the two kernels of error feedback share. The twin of a strip is in gptq/strip.rs.
//
// A strip is 256 values as i16 multiples of a unit, then that unit, which is a power of two. The
// squares of the integers sum to under 2²⁴. So by Cauchy–Schwarz every partial sum of the dot product of
// two strips is an integer under 2²⁴, which an f32 holds exactly: fused or not, and in any order.

const PANEL = 256u;
const STRIP_VECTORS = PANEL / 8u + 1u;

// The side inputs: the panel's shares, its costs, two numbers for each row, then the strips of B.
const COSTS_AT = PANEL * PANEL;
const ROW_INPUTS_AT = COSTS_AT + PANEL;

// The host pads the rows to a multiple of 64.
fn row_count() -> u32 {
    return params.block_count / params.blocks_per_row;
}

// What earlier panels add to a row follows the panel's weights in the source, from this word on.
fn owed_at(row: u32) -> u32 {
    return (row_count() + row) * PANEL;
}
