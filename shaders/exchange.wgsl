// How the invocations of a block pass values to each other.
//
// All functions here but `place`, `post` and `posted` have barriers. Every invocation of the
// workgroup has to call them, so only a constant condition may guard a call.

// Which of its block's sub-blocks the invocation owns.
var<private> sub_block: u32;

// `board` is shared scratch with four rows, or shelves. Each has one entry for each invocation.
const SHELVES = 4u;
var<workgroup> board: array<f32, SHELVES * WORKGROUP_SIZE>;

fn place(shelf: u32, j: u32) -> u32 {
    return shelf * WORKGROUP_SIZE + own_block * SUB_BLOCKS + j;
}

// Writes the entry for sub-block `j` of this invocation's block.
fn post(shelf: u32, j: u32, value: f32) {
    board[place(shelf, j)] = value;
}

fn posted(shelf: u32) -> Scales {
    var values: Scales;
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        values[j] = board[place(shelf, j)];
    }
    return values;
}

// The `value` of each sub-block of the block.
fn gather(value: f32) -> Scales {
    if SUB_BLOCKS == 1u {
        var own: Scales;
        own[0] = value;
        return own;
    }
    // In GPTQ, a block has more invocations than sub-blocks.
    if sub_block < SUB_BLOCKS {
        post(0u, sub_block, value);
    }
    workgroupBarrier();
    let values = posted(0u);
    workgroupBarrier();
    return values;
}

// The signed absmax of `value` over the block's sub-blocks.
fn block_absmax(value: f32) -> f32 {
    var values = gather(value);
    var found = 0.0;
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        found = choose(abs(values[j]) > abs(found), values[j], found);
    }
    return found;
}

fn block_sum(value: f32) -> f32 {
    var values = gather(value);
    var total = 0.0;
    for (var j = 0u; j < SUB_BLOCKS; j++) {
        total = add(total, values[j]);
    }
    return total;
}

// Whether any sub-block of the block has an importance.
fn is_weighted(has_importance: bool) -> bool {
    if !WEIGHTED {
        return false;
    }
    return block_absmax(f32(has_importance)) > 0.0;
}

// Sums the block's terms in ggml's order: each invocation in turn adds its own to the total.
fn sum_in_turn(terms: ptr<function, SubBlock>) -> f32 {
    if SUB_BLOCKS == 1u {
        return sum(terms);
    }
    // Starting at `params.zero` stops the compiler from unrolling this loop.
    for (var turn = params.zero; turn < SUB_BLOCKS; turn++) {
        if turn == sub_block {
            var total = select(board[place(0u, 0u)], 0.0, turn == 0u);
            for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
                total = add(total, terms[i]);
            }
            post(0u, 0u, total);
        }
        workgroupBarrier();
    }
    let total = board[place(0u, 0u)];
    workgroupBarrier();
    return total;
}

// The extremes of all weights that share a scale, from those of the invocation's own.
fn group_extremes(own: Extremes) -> Extremes {
    if WEIGHTS_PER_SCALE == SUB_BLOCK_LEN {
        return own;
    }
    var least = gather(own.min);
    var greatest = gather(own.max);
    var range = Extremes(least[0], greatest[0]);
    for (var j = 1u; j < SUB_BLOCKS; j++) {
        range = Extremes(widened(range, least[j]).min, widened(range, greatest[j]).max);
    }
    return range;
}
