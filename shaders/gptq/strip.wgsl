// What the two GPTQ kernels share. `Strip` is defined in src/backend/gptq/strip.rs.
//
// A strip is 256 i16 values, then their unit, which is a power of two. Their squares sum to under
// 2²⁴, so every partial sum of the dot product of two strips is exact in f32, fused or not.

const PANEL = 256u;
const STRIP_VECTORS = PANEL / 8u + 1u;

// The side inputs: the panel's U and D, each row's scale and zero point, the strips of B, and
// any grid.
const COSTS_AT = PANEL * PANEL;
const ROW_INPUTS_AT = COSTS_AT + PANEL;

// The host pads the rows to a multiple of 64.
fn row_count() -> u32 {
    return params.block_count / params.blocks_per_row;
}

// The word of `source` at which a row's E · B starts, after the panel's weights.
fn owed_at(row: u32) -> u32 {
    return (row_count() + row) * PANEL;
}
