// Every encoder's entry point: one invocation for each sub-block, whole blocks in each workgroup.
//
// The host prepends constants that describe the format: BLOCK_LEN, SUB_BLOCK_LEN, BLOCK_BYTES, a
// flag such as FORMAT_Q4_K for each format, and WEIGHTED if there is an imatrix. Where
// WEIGHTS_PER_SCALE is over 32, a sub-block here is 32 of those weights.

var<private> block_index: u32;

// Values `i` to `i + 3` of the sub-block, with no check of their range.
fn load_quad(i: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(source_bits(block_index * BLOCK_LEN + sub_block * SUB_BLOCK_LEN + i));
}

fn importance_quad(i: u32) -> vec4<f32> {
    let column = block_index % params.blocks_per_row * BLOCK_LEN + sub_block * SUB_BLOCK_LEN + i;
    return side_quad((GRID_LEN + column) / 4u);
}

fn set_quad(x: ptr<function, SubBlock>, i: u32, quad: vec4<f32>) {
    x[i] = quad.x;
    x[i + 1u] = quad.y;
    x[i + 2u] = quad.z;
    x[i + 3u] = quad.w;
}

fn load_sub_block() -> SubBlock {
    var x: SubBlock;
    var seen = NO_MAGNITUDES;
    for (var i = 0u; i < SUB_BLOCK_LEN; i += 4u) {
        let quad = load_quad(i);
        set_quad(&x, i, quad);
        seen = including(seen, quad);
    }
    check_values(seen);
    return x;
}

// Loads the sub-block's imatrix into `w`. Returns false if there is none or it is all zero.
fn load_importance(w: ptr<function, SubBlock>) -> bool {
    var seen = NO_MAGNITUDES;
    for (var i = 0u; WEIGHTED && i < SUB_BLOCK_LEN; i += 4u) {
        let quad = importance_quad(i);
        set_quad(w, i, quad);
        seen = including(seen, quad);
    }
    check_importance(seen);
    return seen.greatest != 0u;
}

// The row's mean square, or the scale (0) or zero point (1) of this span of the row.
fn row_input(index: u32) -> f32 {
    let first = GRID_LEN + select(0u, params.blocks_per_row * BLOCK_LEN, WEIGHTED);
    let spans = (params.blocks_per_row - 1u) / SPAN_BLOCKS + 1u;
    let span = block_index / params.blocks_per_row * spans + block_index % params.blocks_per_row / SPAN_BLOCKS;
    return checked_row_input(first + span * ROW_INPUTS + index);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    lane = index;
    group_index = group.x;
    own_block = lane / SUB_BLOCKS;
    sub_block = lane % SUB_BLOCKS;
    // Every invocation has to reach every barrier, so those past the end repeat the last block.
    block_index = min(group.x * WORKGROUP_BLOCKS + own_block, params.block_count - 1u);
    encode_block();
    finish();
}
